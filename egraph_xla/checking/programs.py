"""Random well-typed programs, built so that rules often have something to match. Each op's record draws its uses."""

import math
from collections.abc import Sequence
from random import Random
from typing import Any

from egraph_xla.checking.cases import Case
from egraph_xla.ir.dtypes import DTYPES, is_integer
from egraph_xla.ir.types import Number, Shape, TensorType
from egraph_xla.language.helpers import loops
from egraph_xla.language.helpers.builders import broadcast, convert, reshape
from egraph_xla.language.printing import show_term
from egraph_xla.language.terms import Reject, Term, make, splat
from egraph_xla.ops import OPS, Op, ShapeError

_LARGEST = 20_000
_CONSTANTS = (0, 0, 1, 1, -1, 2, 3, 8, 0.5, 1.5, -0.0, math.inf, -math.inf)


def random_case(
    random: Random, dtypes: Sequence[str] = tuple(DTYPES), ops: Sequence[Op] = (), long_axes: bool = True
) -> Case:
    """With `ops`, a program of just those in turn, as far as they fit. Some rules only pay on `long_axes`."""
    frequencies = [op.frequency for op in OPS.values()]
    ops = ops or random.choices(list(OPS.values()), frequencies, k=random.randint(3, 10))
    return RandomTerms(random, dtypes).build(ops, long_axes)


class RandomTerms:
    def __init__(self, random: Random, dtypes: Sequence[str]) -> None:
        self.random, self._dtypes = random, [*dtypes, *["f32"] * len(dtypes), *["s32"] * 3]
        self.inputs: dict[str, Term] = {}
        self._terms: list[Term] = []

    def build(self, ops: Sequence[Op], long_axes: bool) -> Case:
        shape = [self.size() for _ in range(self.random.randint(1, 3))]
        shape[0] = 700 if long_axes and self.one_in(12) else shape[0]
        x = self.input(TensorType(self.random.choice(self._dtypes), tuple(shape)))
        for op in ops:
            try:
                made = op.example(self, x)
            except (ShapeError, Reject):
                continue
            if all(part.type.size <= _LARGEST for part in made.new_parts(set(self._terms))):
                x = made
                self._terms.append(x)
        return self.case(x)

    def case(self, root: Term) -> Case:
        names = {term: f"{name}:{term.type}" for name, term in self.inputs.items()}
        return Case(show_term(root, names), root, self.inputs)

    def make(self, op: str, *values: Any) -> Term:
        return make(op, *values)

    def input(self, type: TensorType) -> Term:
        return self.inputs.setdefault(f"x{len(self.inputs)}", Term(type))

    def operand(self, type: TensorType) -> Term:
        kind, earlier = self.random.randrange(7), [t for t in (*self._terms, *self.inputs.values()) if t.type == type]
        if kind == 1:
            return splat(self.random.choice(_CONSTANTS), type)
        if kind == 2:
            axes = self.axes(type.rank)
            return make("BroadcastInDim", self.input(type.with_shape(type.shape[a] for a in axes)), axes, type.shape)
        if kind == 3:
            order = self.shuffled(range(type.rank))
            before = type.with_shape(type.shape[order.index(axis)] for axis in range(type.rank))
            return make("Transpose", self.input(before), order)
        if kind == 4 and type.rank:
            return make("Convert", self.mask(type.shape), type.dtype)
        if kind == 5 and 0 < type.size <= 64:
            constant: Term = OPS["Constant"].example(self, Term(type))
            return constant
        return self.random.choice(earlier) if kind == 6 and earlier else self.input(type)

    def splat(self, value: Number, type: TensorType) -> Term:
        return splat(value, type)

    def mask(self, shape: Shape) -> Term:
        axis, others = self.random.randrange(len(shape)), self.axes(len(shape))
        if self.one_in(3):
            indices = make("Iota", "s32", shape, self.random.randrange(len(shape)))
        else:
            few = self.input(TensorType("s32", tuple(shape[a] for a in others)))
            indices = make("BroadcastInDim", few, others, shape)
        return make("Compare", indices, make("Iota", "s32", shape, axis), "EQ")

    def dtype(self, *kinds: str) -> str:
        fitting = [name for name in self._dtypes if DTYPES[name].kind in kinds]
        if not fitting:
            raise Reject
        return self.random.choice(fitting)

    def size(self) -> int:
        return self.random.choice([2, 3, 4, 3, 1, 6, 5])

    def axis(self, x: Term) -> int:
        if not x.type.rank:
            raise Reject
        return self.random.randrange(x.type.rank)

    def axes(self, rank: int, least: int = 0) -> Shape:
        return tuple(axis for axis in range(rank) if self.one_in(2)) or tuple(range(rank))[:least]

    def amounts(self, count: int, *choices: int) -> Shape:
        return tuple(self.random.choice(choices) for _ in range(count))

    def shuffled(self, items: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(self.random.sample(list(items), len(items)))

    def one_in(self, count: int) -> bool:
        return self.random.randrange(count) == 0


class RandomLoop:
    """A loop in the making, counted or not. `lengths` are numbers of trips that are worth a try."""

    def __init__(self, draw: RandomTerms, lengths: Sequence[int]) -> None:
        self._draw, self._carries = draw, list[Term]()
        self._count = draw.random.choice(lengths if lengths and draw.one_in(6) else [0, 1, 2, 2, 3, 3, 4, 5, 7])
        self._loop, self._is_open = loops.counted(self._count), draw.one_in(4)

    def carry(self, start: Term) -> Term:
        self._carries.append(loops.carry(start, self._loop))
        return self._carries[-1]

    def trip(self, type: TensorType) -> Term:
        if (trip := loops.trip(self._loop)).type != type:
            raise Reject
        return trip

    def varying(self, type: TensorType) -> Term:
        """A row of a table, a counter, another carry, or something of a carry so far."""
        draw, trip, alike = self._draw, loops.trip(self._loop), [own for own in self._carries if own.type == type]
        kind = draw.random.randrange(4) if type.shape or not is_integer(type.dtype) else 1 + draw.one_in(4)
        if kind == 0:
            table = draw.input(type.with_shape((max(1, self._count), *type.shape)))
            return reshape(make("DynamicSlice", table, trip, 0, 1), type.shape)
        if kind == 1:
            scaled = make("Multiply", trip, draw.random.choice([-1, 2])) if draw.one_in(3) else trip
            return broadcast(
                convert(make("Add", scaled, draw.random.choice([0, 0, 1, -1, 3])), type.dtype), (), type.shape
            )
        if kind == 2 or not alike:
            return self.carry(draw.input(type))
        return make(draw.random.choice(["Maximum", "Multiply"]), draw.random.choice(alike), draw.input(type))

    def closed(self, carry: Term, next: Term) -> Term:
        """With the other carries' next values, and a test."""
        others = [own for own in self._carries if own is not carry]
        steps = [make("Add", own, carry if own.type == carry.type else self._draw.input(own.type)) for own in others]
        loop = loops.with_nexts(self._loop, (carry, *others), (next, *steps))
        if not self._is_open:
            return loop
        count = self.carry(splat(0, TensorType("s32", ())))
        limit = make("And", self._draw.input(count.type), 3)
        return loops.with_test(
            loops.with_nexts(loop, (count,), (make("Add", count, 1),)), make("Compare", count, limit, "NE")
        )
