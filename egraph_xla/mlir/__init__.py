"""MLIR and HLO as data, and every call into a private part of jaxlib."""
