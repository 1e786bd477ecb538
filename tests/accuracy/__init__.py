"""Results as XLA computes them, against float64 and beside those of `jax.jit`."""
