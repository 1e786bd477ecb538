"""A compiled rule: the joins that egglog finds, then the guards and actions that run on each match."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from egraph_xla.language.expressions import Evaluator
from egraph_xla.language.schedule import DIRECT, EXPAND
from egraph_xla.language.syntax import Form
from egraph_xla.language.terms import VIEWS
from egraph_xla.ops import OPS
from egraph_xla.options import TARGETS

RESULT = "result"  # in a `:check`, the right side


class Variable(NamedTuple):
    name: str


class Atom(NamedTuple):
    """One row to find. Its columns are `terms` e-classes and then attributes, each a Variable or a value."""

    table: str
    columns: tuple[Any, ...]
    terms: int


class Guard(NamedTuple):
    text: str
    holds: Evaluator
    binds: bool = False


class Action(NamedTuple):
    """Merges two terms, or states a fact about some."""

    relation: "Relation | None"
    arguments: tuple[Evaluator, ...]


class Relation(NamedTuple):
    name: str
    table: str
    terms: int
    parameters: tuple[str, ...]
    meaning: Evaluator  # a pred term over `parameters` that is true everywhere
    summary: str
    source: Form


class Example(NamedTuple):
    fires: bool
    line: int
    text: str


@dataclass(frozen=True, eq=False)
class Rule:
    name: str
    path: Path
    source: Form
    tier: str | None  # None for a file outside any tier's folder, which applies in every tier
    layer: int  # 0 for the rules that come with the package, 1 for those that are added to them
    named: bool
    summary: str
    examples: tuple[Example, ...]
    atoms: tuple[Atom, ...]
    guards: tuple[Guard, ...]
    worth: tuple[Guard, ...]  # conditions on profit alone; the rule is true without them
    ruleset: str
    actions: tuple[Action, ...]
    operand_lists: tuple[str, ...] = ()  # the variables that each match all of a variadic op's further operands
    subsumes: bool = False  # the rules of its layer and below stop matching the node that it rewrote
    is_forced: bool = False  # its result is used whatever it costs
    fan_out: int | None = None  # how often it may apply to one node under its root
    group: tuple[str, ...] | None = None  # matches that agree on these variables are applied together
    check: Evaluator | None = None  # what must hold at run time, or else the program runs as written
    is_everywhere: bool = False  # if a program uses it at all, it does so wherever it matches
    is_tried: bool = False  # its form is timed even where the cost model dislikes it
    prior: float = 1.0  # the chance that a program is no slower with its form
    targets: tuple[str, ...] = TARGETS  # the devices that it serves

    @property
    def where(self) -> str:
        return f"{self.path}:{self.source.line}"

    @property
    def expands(self) -> bool:
        """Whether it runs once, so that it need not settle."""
        return self.ruleset in (EXPAND, *DIRECT)

    @cached_property
    def variables(self) -> tuple[tuple[str, int, int, bool], ...]:
        """For each matched variable: its name, an atom that has it, its place there, and whether it is a term."""
        places = {
            column.name: (column.name, number, at if at < atom.terms else at - atom.terms, at < atom.terms)
            for number, atom in enumerate(self.atoms)
            for at, column in enumerate(atom.columns)
            if isinstance(column, Variable)
        }
        return tuple(places.values())

    @property
    def states_facts(self) -> bool:
        return any(action.relation for action in self.actions)


def op_of(atom: Atom) -> str:
    """The constructor that an atom matches, or "" for a fact."""
    name = atom.table.partition(" of ")[0]
    return name if name in OPS or name in VIEWS else ""


def roots_of(rule: Rule) -> list[str]:
    nodes = [atom for atom in rule.atoms if op_of(atom)]
    operands = {column for atom in nodes for column in atom.columns[1 : atom.terms]}
    return list(dict.fromkeys(atom.columns[0].name for atom in nodes if atom.columns[0] not in operands))
