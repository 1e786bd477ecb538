"""The pure functions that rules can call. Their docstrings are the reference in `rules/README.md`."""

from egraph_xla.language.helpers import (  # noqa: F401
    blocks,
    builders,
    checks,
    complex_parts,
    constants,
    contractions,
    factors,
    known,
    lists,
    shapes,
    sparsity,
)
from egraph_xla.language.helpers.registry import HELPERS

__all__ = ["HELPERS"]
