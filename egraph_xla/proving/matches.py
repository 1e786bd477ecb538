"""A match of a rule's pattern with unknown sizes, and the same match again with the sizes of a solution."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

from egraph_xla.checking.cases import Case
from egraph_xla.checking.patterns import Match, need
from egraph_xla.checking.trial import Instance
from egraph_xla.ir.types import Number, Shape, TensorType
from egraph_xla.language.printing import show_term
from egraph_xla.language.rules import Relation, Rule, Variable, op_of, roots_of
from egraph_xla.language.terms import Reject, Term, Undecided, Unknown, splat
from egraph_xla.ops import OPS, ShapeError
from egraph_xla.ops.reduction import COMBINERS
from egraph_xla.ops.services import Choices
from egraph_xla.proving.constants import Element, any_number, settled
from egraph_xla.proving.paths import Path
from egraph_xla.proving.scopes import ANY_COMBINER, ANY_OPERATOR, Scope

_INDEX = "s64"  # among opaque elements, the one type whose values are numbers


class EveryChoice:
    """Between all paths, it makes every choice of a scope. It notes its answers."""

    def __init__(self, path: Path, scope: Scope, most_rank: int, root_dtypes: Sequence[str]) -> None:
        self._path, self._scope, self._root_dtypes, self.most_rank = path, scope, root_dtypes, most_rank
        self.answers: list[Any] = []

    def _noted(self, answer: Any) -> Any:
        self.answers.append(answer)
        return answer

    def choice(self, options: Sequence[Any]) -> Any:
        is_fixed = options is COMBINERS and not self._scope.varies_ops
        return self._noted(self._path.choose([ANY_COMBINER] if is_fixed else options))

    def operator(self, options: Sequence[str]) -> str:
        return str(self.choice([own for own in options if own in ANY_OPERATOR or not self._scope.is_opaque]))

    def arrangement(self, items: Sequence[Any], count: int | None = None) -> tuple[Any, ...]:
        counts = range(len(items) + 1) if count is None else [count]
        return tuple(self.choice([own for n in counts for own in itertools.permutations(items, n)]))

    def element_type(self, options: Sequence[str]) -> str:
        fitting = [name for name in self._scope.dtypes if name in options]
        return str(self.choice(fitting[:1] if self._scope.is_opaque else fitting))

    def index_dtype(self) -> str:
        integers = [name for name in self._scope.dtypes if name[0] in "su"]
        return str(self.choice([_INDEX] if self._scope.is_opaque else integers))

    def size(self) -> Any:
        return self.integer(1)

    def integer(self, low: int | None, high: int | None = None) -> Any:
        return self._noted(self._path.integer(low, high))

    def factors(self, size: int) -> Shape:
        shape = tuple(self._path.integer(1) for _ in range(self._path.choose(range(self.most_rank + 1))))
        need(math.prod(shape) == size)
        return tuple(self._noted(shape))

    def root(self) -> TensorType:
        dtype, rank = self._path.choose(self._root_dtypes), self._path.choose(range(self.most_rank + 1))
        return TensorType(self._noted(dtype), self._noted(tuple(self._path.integer(1) for _ in range(rank))))

    def number(self, dtype: str) -> Any:
        if not self._scope.is_opaque:
            return self._noted(any_number(self._path, dtype))
        return self._noted(self._path.integer() if dtype == _INDEX else Element(dtype))


class Replay:
    """Gives back the answers of `EveryChoice`, made concrete."""

    def __init__(self, answers: Iterable[Any], most_rank: int) -> None:
        self._answers, self.most_rank = iter(answers), most_rank

    def _next(self, *_: Any) -> Any:
        return next(self._answers)

    choice = operator = arrangement = element_type = index_dtype = size = integer = factors = number = _next

    def root(self) -> TensorType:
        return TensorType(self._next(), self._next())


class Matched(Term):
    """As in an e-graph, helpers see a matched value without what computes it, which is `definition`."""

    __slots__ = ("definition",)

    def __init__(self, type: TensorType, id: int, definition: Term | None = None) -> None:
        super().__init__(type, id=id)
        self.definition = definition

    @property
    def made(self) -> Term:
        raise Undecided("it looks at how a value was computed")

    def __eq__(self, other: object) -> bool:
        if other is not self and isinstance(other, Term):
            raise Undecided("it compares terms")
        return other is self

    __hash__ = Term.__hash__


class WholeMatch(Match):
    """The pattern, its facts and its guards. Raises one of MISFITS if the choices give no match."""

    draw: Any

    def __init__(self, rule: Rule, relations: Sequence[Relation], draw: Choices) -> None:
        super().__init__(rule, draw)
        self.inputs: dict[str, Term] = {}
        self.facts: list[tuple[Term, Term]] = []  # each subject, and what is true of it
        self._ids, self.relations = itertools.count(), relations
        self.root = self.build(roots_of(rule)[0], self.draw.root())
        for atom in (atom for atom in rule.atoms if not op_of(atom)):
            self._assume(next(own for own in relations if own.table == atom.table), atom.columns)

    def leaf(self, name: str, type: TensorType) -> Term:
        label = f"x{len(self.inputs)}" if name.startswith(" ") else name
        return self.inputs.setdefault(label, Matched(type, next(self._ids)))

    def node(self, op: str, args: Sequence[Term], attrs: tuple[Any, ...], type: TensorType) -> Term:
        try:
            need(OPS[op].type(*(arg.type for arg in args), *attrs) == type)
        except KeyError:
            raise Reject from None
        return Matched(type, next(self._ids), Term(type, op, tuple(args), attrs))

    def number(self, type: TensorType) -> Any:
        return self.draw.number(type.dtype)

    def splat(self, value: Any, type: TensorType) -> tuple[Term, Any]:
        term = splat(value, type)
        return Matched(type, next(self._ids), term), value if isinstance(value, Unknown) else term.attrs[0].first

    def literal(self, type: TensorType) -> Any:
        raise Undecided("it matches constants of any contents")

    def operator(self, options: Sequence[str]) -> str:
        return str(self.draw.operator(options))

    def _assume(self, relation: Relation, columns: Sequence[Any]) -> None:
        for column in columns[relation.terms :]:
            if isinstance(column, Variable) and column.name not in self.bindings:
                self.bindings[column.name] = self.draw.integer(None)
        arguments = [self.bindings[own.name] if isinstance(own, Variable) else own for own in columns]
        self.facts.append((arguments[0], _meaning(relation, arguments)))

    def claims(self) -> list[tuple[Term | None, Term]]:
        """None of them if the rule refuses. Each is two equal terms, or one that is true everywhere."""
        bindings, claims = dict(self.bindings), list[tuple[Term | None, Term]]()
        try:
            for guard in self.rule.guards:
                need(guard.holds(bindings) is not False)
                bindings = {name: settled(value) for name, value in bindings.items()}
            actions = [(relation, [own(bindings) for own in arguments]) for relation, arguments in self.rule.actions]
            for left, right in (arguments for relation, arguments in actions if not relation):
                claims.append((left, splat(right, left.type) if isinstance(right, Number | Unknown) else right))
        except Reject:
            return []
        if any(left and left.type != right.type for left, right in claims):
            raise ShapeError("it changes the shape or type of a value")
        try:
            return claims + [(None, _meaning(relation, arguments)) for relation, arguments in actions if relation]
        except Reject:
            raise ShapeError("it states a fact that has no meaning") from None

    def as_case(self) -> Case:
        root = _spelled(self.root, {})
        text = show_term(root, {term: f"{name}:{term.type}" for name, term in self.inputs.items()})
        return Case(text, root, self.inputs)

    def instances(self) -> list[Instance]:
        copies: dict[Term, Term] = {}
        premises = tuple(_spelled(meaning, copies) for _, meaning in self.facts)
        sides = [(left and _spelled(left, copies), _spelled(right, copies)) for left, right in self.claims()]
        return [Instance(self.rule, self.as_case(), *own, premises) for own in sides]


def _meaning(relation: Relation, arguments: Sequence[Any]) -> Term:
    meaning: Term = relation.meaning(dict(zip(relation.parameters, arguments, strict=True)))
    return meaning


def _spelled(term: Term, copies: dict[Term, Term]) -> Term:
    own = term.definition or term if isinstance(term, Matched) else term
    if own.op and term not in copies:
        copies[term] = Term(own.type, own.op, tuple(_spelled(arg, copies) for arg in own.args), own.attrs)
    return copies.get(term, term)
