"""Random programs through the whole pipeline and XLA, against NumPy and the StableHLO reference interpreter."""
