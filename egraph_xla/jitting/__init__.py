"""`jit` and `install`: JAX traces and lowers as it always does, and the finished module is optimized."""
