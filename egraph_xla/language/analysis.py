"""E-class analyses: a fact about each value, made once from the facts about its operands, however far back they lie."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from egraph_xla.language.terms import Term

_Fact = TypeVar("_Fact")


class Analysis(Generic[_Fact]):
    """A class's fact comes from the op that first gave it, and is made when a rule first asks for it."""

    def __init__(self, reads: Callable[[Term], Sequence[Term]], make: Callable[..., _Fact]) -> None:
        """Both take that op. `reads` gives the operands that matter, whose facts `make` then takes too."""
        self._reads, self._make = reads, make

    def __call__(self, term: Term) -> _Fact:
        pending = [term]
        while self not in _facts(term):
            operands = self._reads(made := pending[-1].made)
            if missing := [own for own in operands if self not in _facts(own)]:
                pending += missing
            else:
                _facts(pending.pop())[self] = self._make(made, *(_facts(own)[self] for own in operands))
        fact: _Fact = _facts(term)[self]
        return fact


def _facts(term: Term) -> dict[Any, Any]:
    if term.facts is None:
        term.facts = {}
    return term.facts
