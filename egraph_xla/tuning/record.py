"""What was decided for a program, by name. It holds no code: the rules must propose each change again."""

from dataclasses import dataclass, field
from typing import NamedTuple

from egraph_xla.ir.graph import NO_ORIGIN
from egraph_xla.search.outcome import Variation

UNNAMED = "the changes that no rule made"


@dataclass(frozen=True)
class NamedChange:
    name: str  # of its leading rule, or of its transform
    site: int
    extraction: int | None = None  # which of the record's variations proposes it, unless a transform does
    ordinal: int = 0  # among the changes that share all that
    # The rest is for people.
    rules: tuple[str, ...] = field(default=(), compare=False, repr=False)
    origin: int = field(default=NO_ORIGIN, compare=False, repr=False)
    source: str = field(default="", compare=False, repr=False)


class TuningRecord(NamedTuple):
    variations: tuple[Variation, ...] = ()
    changes: tuple[NamedChange, ...] = ()
    is_raced: bool = False  # transforms take more risks then
    is_input: bool = False  # even writing the graph out again was slower
    may_communicate: bool = False
