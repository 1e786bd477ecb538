"""What the cases of a check reached: ranks, element types, and the branches of guards, `if` and `or`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from egraph_xla.ir.dtypes import DTYPES
from egraph_xla.language.expressions import Bindings, Compiler, Definition, Evaluator
from egraph_xla.language.reach import parts_of
from egraph_xla.language.rules import Rule
from egraph_xla.language.syntax import Form, show


class Branch(NamedTuple):
    line: int
    condition: str
    outcome: bool

    def __str__(self) -> str:
        return f"line {self.line}, `{self.condition[:70]}` {'true' if self.outcome else 'false'}"


class Probe:
    """Notes the branches that one file's expressions take."""

    def __init__(self) -> None:
        self.taken: set[Branch] = set()
        self.branches: dict[int, list[Branch]] = {}  # by the identity of an `if` or an `or`

    def compiler(self, definitions: dict[str, Definition]) -> Compiler:
        return _ProbingCompiler(definitions, self)

    def branches_in(self, sources: Sequence[Form]) -> list[Branch]:
        return [branch for source in sources for part in parts_of(source) for branch in self.branches.get(id(part), ())]


class _ProbingCompiler(Compiler):
    def __init__(self, definitions: dict[str, Definition], probe: Probe) -> None:
        super().__init__(definitions)
        self._probe = probe

    def condition(self, within: Form, source: Any, bound: frozenset[str]) -> Evaluator:
        evaluate, taken = super().condition(within, source, bound), self._probe.taken
        branches = [Branch(getattr(source, "line", within.line), show(source), outcome) for outcome in (False, True)]
        self._probe.branches.setdefault(id(within), []).extend(branches[within.head == "or" :])

        def noting(bindings: Bindings) -> Any:
            value = evaluate(bindings)
            taken.add(branches[bool(value)])
            return value

        return noting


@dataclass
class Coverage:
    claims: int = 0  # that were evaluated
    ranks: set[int] = field(default_factory=set)
    dtypes: set[str] = field(default_factory=set)
    longest_axis: int = 0
    branches: dict[Branch, bool] = field(default_factory=dict)  # whether each was reached

    @staticmethod
    def of(rule: Rule, branches: Iterable[Branch]) -> "Coverage":
        """Nothing yet. A guard is true in every claim, so its branch is the one that refuses."""
        refusals = [Branch(rule.source.line, guard.text, False) for guard in rule.guards if not guard.binds]
        return Coverage(branches=dict.fromkeys([*refusals, *branches], False))

    def reach(self, branches: Iterable[Branch]) -> None:
        self.branches |= {branch: True for branch in branches if branch in self.branches}

    @property
    def missed(self) -> list[Branch]:
        return [branch for branch, was_reached in self.branches.items() if not was_reached]

    def row(self) -> tuple[str, ...]:
        names = [name for name in DTYPES if name in self.dtypes]
        dtypes = " ".join(names) if len(names) <= 6 else f"{len(names)} of {len(DTYPES)}"
        branches = f"{len(self.branches) - len(self.missed)} of {len(self.branches)}"
        return str(self.claims), " ".join(map(str, sorted(self.ranks))), dtypes, str(self.longest_axis), branches


HEADINGS = ("claims", "ranks", "element types", "longest axis", "branches")
