"""Every modelled op, each as one record. Nothing here imports JAX."""

from egraph_xla.ops import (  # noqa: F401
    blocks,
    control,
    convolution,
    dots,
    dynamic_slices,
    elementwise,
    fourier,
    gathers,
    guards,
    kernels,
    linear_algebra,
    movement,
    reduction,
    scatters,
    searching,
    sorting,
    special,
    spectra,
    storage,
    tridiagonal,
    windows,
)
from egraph_xla.ops.record import OPS, Op, ShapeError, Trait, evaluate, infer, ops_with

__all__ = ["OPS", "Op", "ShapeError", "Trait", "evaluate", "infer", "ops_with"]
