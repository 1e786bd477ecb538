"""The pure functions that rules can call. Their docstrings are the reference in `rules/README.md`."""

from egraph_xla.language.helpers import (  # noqa: F401
    bands,
    blocks,
    builders,
    checks,
    complex_parts,
    constants,
    contractions,
    factors,
    known,
    lanes,
    lists,
    loops,
    ops,
    places,
    shapes,
    sparsity,
)
from egraph_xla.language.helpers.registry import HELPERS

__all__ = ["HELPERS"]
