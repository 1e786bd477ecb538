"""Random well-typed programs, built so that rules often have something to match."""

import math
from collections.abc import Callable, Sequence
from random import Random

import numpy as np

from egraph_xla.checking.cases import Case
from egraph_xla.ir import einsum
from egraph_xla.ir.dtypes import DTYPES, is_inexact
from egraph_xla.ir.types import Literal, Shape, TensorType
from egraph_xla.language.printing import show_term
from egraph_xla.language.terms import Reject, Term, make, splat
from egraph_xla.ops import OPS, ShapeError
from egraph_xla.ops.elementwise import COMPARISONS
from egraph_xla.ops.reduction import COMBINERS, window_counts

_LARGEST = 20_000
_UNARY, _BINARY = (
    [op.name for op in OPS.values() if op.elementwise and not op.attributes and len(op.operands) == n] for n in (1, 2)
)
_CONSTANTS = (0, 0, 1, 1, -1, 2, 3, 8, 0.5, 1.5, -0.0, math.inf, -math.inf)


def random_case(random: Random, dtypes: Sequence[str] = tuple(DTYPES)) -> Case:
    return _Builder(random, dtypes).build()


class _Builder:
    def __init__(self, random: Random, dtypes: Sequence[str]) -> None:
        self._random, self._dtypes = random, [*dtypes, *["f32"] * len(dtypes), *["s32"] * 3]
        self._inputs: dict[str, Term] = {}
        self._terms: list[Term] = []

    def build(self) -> Case:
        steps: list[Callable[[Term], Term]] = [
            *(self._binary, self._binary, self._binary, self._unary, self._convert, self._select, self._one_hot),
            *(self._broadcast, self._reshape, self._transpose, self._slice, self._slice, self._reverse),
            *(self._concatenate, self._pad, self._reduce, self._reduce, self._dot, self._dot, self._gather),
            *(self._dynamic_slice, self._window, self._convolution, self._sort, self._bitcast, self._scatter),
        ]
        shape = [self._size() for _ in range(self._random.randint(1, 3))]
        # Rules for speed only look at large arrays.
        shape[0] = 700 if self._random.randrange(12) == 11 else shape[0]
        x = self._input(TensorType(self._random.choice(self._dtypes), tuple(shape)))
        for _ in range(self._random.randint(3, 10)):
            try:
                made = self._random.choice(steps)(x)
            except (ShapeError, Reject):
                continue
            if all(part.type.size <= _LARGEST for part in made.new_parts(set(self._terms))):
                x = made
                self._terms.append(x)
        return Case(show_term(x, {term: f"{name}:{term.type}" for name, term in self._inputs.items()}), x, self._inputs)

    def _size(self) -> int:
        return self._random.choice([2, 3, 4, 3, 1, 6, 5])

    def _input(self, type: TensorType) -> Term:
        return self._inputs.setdefault(f"x{len(self._inputs)}", Term(type))

    def _axes(self, rank: int, least: int = 0) -> Shape:
        return tuple(axis for axis in range(rank) if self._random.randrange(2)) or tuple(range(rank))[:least]

    def _axis(self, x: Term) -> int:
        if not x.type.rank:
            raise Reject
        return self._random.randrange(x.type.rank)

    def _order(self, count: int) -> Shape:
        return tuple(self._random.sample(range(count), count))

    def _operand(self, type: TensorType) -> Term:
        """Something of this type: a constant, a view of a new input, a mask, or a value from before."""
        kind, earlier = self._random.randrange(7), [t for t in (*self._terms, *self._inputs.values()) if t.type == type]
        if kind == 1:
            return splat(self._random.choice(_CONSTANTS), type)
        if kind == 2:
            axes = self._axes(type.rank)
            return make("BroadcastInDim", self._input(type.with_shape(type.shape[a] for a in axes)), axes, type.shape)
        if kind == 3:
            order = self._order(type.rank)
            return make(
                "Transpose", self._input(type.with_shape(type.shape[order.index(a)] for a in range(type.rank))), order
            )
        if kind == 4 and type.rank:
            return make("Convert", self._mask(type.shape), type.dtype)
        if kind == 5 and 0 < type.size <= 64:
            return make(
                "Constant", Literal.of((np.arange(type.size) % 5).astype(DTYPES[type.dtype].numpy).reshape(type.shape))
            )
        return self._random.choice(earlier) if kind == 6 and earlier else self._input(type)

    def _mask(self, shape: Shape) -> Term:
        axis, others = self._random.randrange(len(shape)), self._axes(len(shape))
        indices = make("BroadcastInDim", self._input(TensorType("s32", tuple(shape[a] for a in others))), others, shape)
        indices = (
            make("Iota", "s32", shape, self._random.randrange(len(shape)))
            if self._random.randrange(3) == 2
            else indices
        )
        return make("Compare", indices, make("Iota", "s32", shape, axis), "EQ")

    def _binary(self, x: Term) -> Term:
        name = self._random.choice(["Multiply", "Add", "Multiply", "Subtract", self._random.choice(_BINARY)])
        return make(name, *self._random.sample([x, self._operand(x.type)], 2))

    def _unary(self, x: Term) -> Term:
        return make(self._random.choice(["Negate", "Abs", self._random.choice(_UNARY)]), x)

    def _convert(self, x: Term) -> Term:
        converted = make("Convert", x, self._random.choice(self._dtypes))
        return make("Convert", converted, x.type.dtype) if self._random.randrange(2) else converted

    def _bitcast(self, x: Term) -> Term:
        return make("BitcastConvert", x, self._random.choice([name for name in self._dtypes if not is_inexact(name)]))

    def _select(self, x: Term) -> Term:
        test = make("Compare", x, self._operand(x.type), self._random.choice(list(COMPARISONS)))
        return make("Select", test, *self._random.sample([x, self._operand(x.type)], 2))

    def _one_hot(self, x: Term) -> Term:
        self._axis(x)
        return make("Select", self._mask(x.type.shape), x, 0)

    def _broadcast(self, x: Term) -> Term:
        order = self._order(x.type.rank + 1) if self._random.randrange(3) == 2 else tuple(range(x.type.rank + 1))
        axes = einsum.without(order, [self._random.randrange(len(order))])
        shape = tuple(x.type.shape[axes.index(axis)] if axis in axes else self._size() for axis in range(len(order)))
        return make("BroadcastInDim", x, axes, shape)

    def _reshape(self, x: Term) -> Term:
        axis, shape = self._axis(x), x.type.shape
        parts = [(math.prod(shape[axis : axis + 2]),), (1, *shape[axis : axis + 2]), shape[axis : axis + 2][::-1]]
        return make("Reshape", x, (*shape[:axis], *self._random.choice(parts), *shape[axis + 2 :]))

    def _transpose(self, x: Term) -> Term:
        return make("Transpose", x, self._order(x.type.rank))

    def _reverse(self, x: Term) -> Term:
        return make("Reverse", x, self._axes(x.type.rank))

    def _slice(self, x: Term) -> Term:
        cut = self._axes(x.type.rank, 1)
        starts = tuple(self._random.randrange(n) if a in cut and n else 0 for a, n in enumerate(x.type.shape))
        limits = tuple(
            self._random.randint(s + 1, n) if a in cut and n else n
            for a, (s, n) in enumerate(zip(starts, x.type.shape, strict=True))
        )
        return make(
            "Slice",
            x,
            starts,
            limits,
            tuple(self._random.choice([1, 1, 2]) if a in cut else 1 for a in range(x.type.rank)),
        )

    def _concatenate(self, x: Term) -> Term:
        axis = self._axis(x)
        other = self._operand(x.type.with_shape(self._size() if a == axis else n for a, n in enumerate(x.type.shape)))
        return make("Concatenate", *self._random.sample([x, other], 2), axis)

    def _amounts(self, count: int, *choices: int) -> Shape:
        return tuple(self._random.choice(choices) for _ in range(count))

    def _pad(self, x: Term) -> Term:
        low, high = (self._amounts(x.type.rank, 0, 0, 1, 2, -1) for _ in range(2))
        return make("Pad", x, self._operand(x.type.with_shape(())), low, high, self._amounts(x.type.rank, 0, 0, 0, 1))

    def _reduce(self, x: Term) -> Term:
        return make("Reduce", x, self._random.choice(["Add", "Add", "Add", *COMBINERS]), self._axes(x.type.rank, 1))

    def _dot(self, x: Term) -> Term:
        own = tuple(range(x.type.rank))
        shared = self._axes(x.type.rank, 1)
        summed = einsum.without(shared, self._axes(x.type.rank)[1:])
        sizes = dict(enumerate(x.type.shape)) | {-1: self._size()}
        other = [*shared, *([-1] if self._random.randrange(3) else [])]
        other = self._random.sample(other, len(other))
        result = (*einsum.without(own, summed), *einsum.without(other, own))
        operand = self._operand(x.type.with_shape(sizes[label] for label in other))
        return make(
            "DotGeneral", x, operand, einsum.spec_of(own, other, result), self._random.choice(["DEFAULT", "HIGHEST"])
        )

    def _gather(self, x: Term) -> Term:
        axis, own = self._axis(x), tuple(range(x.type.rank))
        labels = (*einsum.without(self._axes(x.type.rank), [axis]), -1)[: self._random.randint(1, 2)]
        shape = tuple(x.type.shape[label] if label >= 0 else self._size() for label in labels)
        indices = (
            make("Iota", "s32", shape, 0) if self._random.randrange(3) == 2 else self._operand(TensorType("s32", shape))
        )
        return make("Gather", x, indices, einsum.spec_of(own, labels, (*labels, *einsum.without(own, (*labels, axis)))))

    def _scatter(self, x: Term) -> Term:
        own, rest = tuple(range(x.type.rank)), einsum.without(range(x.type.rank), [axis := self._axis(x)])
        table = x.type.with_shape((self._random.randint(1, 3), *(x.type.shape[at] for at in rest)))
        start = splat(0, table) if self._random.randrange(3) else self._operand(table)
        indices = self._operand(TensorType("s32", (x.type.shape[axis],)))
        return make("ScatterAdd", start, indices, x, einsum.spec_of((-1, *rest), [axis], own))

    def _dynamic_slice(self, x: Term) -> Term:
        axis, start = self._axis(x), self._operand(TensorType("s32", ()))
        part = make("DynamicSlice", x, start, axis, self._random.randint(1, 2))
        return (
            make("DynamicUpdateSlice", x, self._operand(part.type), start, axis)
            if self._random.randrange(3) == 2
            else part
        )

    def _window(self, x: Term) -> Term:
        axis, rank = self._axis(x), x.type.rank
        sizes, strides = self._amounts(rank, 1, 2, 3), self._amounts(rank, 1, 2)
        kind, combiner = self._random.randrange(4), self._random.choice(["Add", "Maximum"])
        if kind == 3:
            strides = self._random.choice([sizes, strides])
            source = self._input(x.type.with_shape(window_counts(x.type.shape, sizes, strides)))
            return make("SelectAndScatter", x, source, "GE", sizes, strides)
        if kind == 2 and x.type.shape[axis] < 64:
            sizes = tuple(n if a == axis else 1 for a, n in enumerate(x.type.shape))
            return make("ReduceWindow", x, combiner, sizes, (1,) * rank, tuple(n - 1 for n in sizes), (0,) * rank)
        return make("ReduceWindow", x, combiner, sizes, strides, self._amounts(rank, 0, 1), self._amounts(rank, 0, 1))

    def _convolution(self, x: Term) -> Term:
        if x.type.rank < 2:
            raise Reject
        if x.type.rank == 2:  # a volume, which the other steps hardly ever make
            x = self._input(x.type.with_shape(self._size() for _ in range(5)))
        spatial = [str(axis) for axis in range(x.type.rank - 2)]
        own, kernel, result = (self._random.sample([*spatial, *pair], x.type.rank) for pair in ("bf", "io", "bf"))
        features, batch = (x.type.shape[own.index(label)] for label in "fb")
        groups = self._random.choice([(1, 1), (features, 1), (1, batch)])
        sizes = {label: self._random.randint(1, 3) for label in spatial}
        sizes |= {"i": features // max(1, groups[0]), "o": max(groups) * self._random.randint(1, 2)}
        window = tuple(
            self._amounts(len(spatial), *choices) for choices in ((1, 2), (0, 1, -1), (0, 1), (1, 1, 2), (1, 1, 2))
        )
        layout = "{},{}->{}".format(*map("".join, (own, kernel, result)))
        return make(
            "Convolution",
            x,
            self._input(x.type.with_shape(sizes[label] for label in kernel)),
            layout,
            window,
            groups,
            "DEFAULT",
        )

    def _sort(self, x: Term) -> Term:
        return self._slice(make(self._random.choice(["Sort", "ArgSort"]), x, self._axis(x)))
