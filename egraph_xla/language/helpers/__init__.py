"""The pure functions that rules can call. Their docstrings are the reference in `rules/README.md`."""

from egraph_xla.language.helpers import builders, constants, contractions, factors, lists, scales, shapes  # noqa: F401
from egraph_xla.language.helpers.registry import HELPERS

__all__ = ["HELPERS"]
