"""One element of a term, as a tree of elementwise ops over elements of its inputs. This is each op's index map."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from egraph_xla.ir.dtypes import DTYPES, is_inexact
from egraph_xla.ir.types import Literal
from egraph_xla.language.terms import Term, Undecided
from egraph_xla.ops import OPS
from egraph_xla.proving import polynomials
from egraph_xla.proving.constants import Element, Float, settled
from egraph_xla.proving.matches import Matched
from egraph_xla.proving.paths import Integer, Path

_IDEMPOTENT = ("Maximum", "Minimum", "And", "Or")
READ, KNOWN, INTEGER, FOLD = "read", "known", "integer", "fold"


class Tree(NamedTuple):
    """`op` is an op's name, or one of these, with what `attrs` then holds.

    READ: a number for the unknown, and perhaps its bounds. KNOWN: the bytes. INTEGER: a polynomial, which wraps.
    FOLD: the combiner and the extents of a reduction of its one operand.
    """

    op: str
    dtype: str
    attrs: tuple[Any, ...]
    args: tuple["Tree", ...] = ()


class Place(NamedTuple):
    """An index into a shape. A reshape keeps it as it is, since it names a position in row-major order."""

    at: tuple[Any, ...]
    shape: tuple[Any, ...]

    @property
    def offset(self) -> Any:
        return sum(at * math.prod(self.shape[axis + 1 :]) for axis, at in enumerate(self.at))


class Elements:
    """If `is_bitwise`, each term has a last axis more, for its bits, and a bitcast is a reshape."""

    def __init__(self, path: Path, is_bitwise: bool) -> None:
        self._path, self._is_bitwise = path, is_bitwise
        self._splits: list[tuple[tuple[Any, ...], list[Any]]] = []  # an offset with a shape, and its index there
        self._starts: dict[Tree, Any] = {}
        self._reduced: list[Any] = []  # the variables of the first reduction, which a second shares
        self._folds, self._is_in_fold = 0, False
        self.unknowns: list[tuple[Any, Place | None]] = []  # of each READ: an input and where, or a constant
        self.visits: list[tuple[Term, Place]] = []

    def _shape(self, term: Term) -> tuple[Any, ...]:
        return (*term.type.shape, *[DTYPES[term.type.dtype].bits] * self._is_bitwise)

    def anywhere(self, term: Term) -> Place:
        shape = self._shape(term)
        return Place(tuple(self._path.integer(0, size - 1) for size in shape), shape)

    def tree(self, term: Term, place: Place) -> Tree:
        """Equal trees are equal values."""
        self._folds = 0
        return self._numbered(self._at(term, place))

    def _at(self, term: Term, place: Place) -> Tree:
        """Its leaves still hold their places, since a reduction's variables are only known once it is whole."""
        dtype = term.type.dtype
        if isinstance(term, Matched):
            self.visits.append((term, place))
            return self._at(term.definition, place) if term.definition else Tree(READ, dtype, (term, place))
        if term.op in ("Reshape", "Materialize") or (term.op == "BitcastConvert" and self._is_bitwise):
            return self._at(term.args[0], place)
        same_width = term.op == "BitcastConvert" and DTYPES[dtype].bits == DTYPES[term.args[0].type.dtype].bits
        if OPS[term.op].elementwise or same_width:
            return Tree(term.op, dtype, term.attrs, tuple(self._at(arg, place) for arg in term.args))
        if term.op == "Constant":
            return _constant(term.attrs[0])
        if not (rule := getattr(self, f"_{term.op}", None)):
            raise Undecided(f"{term.op} is not modelled")
        index = self._coordinates(place, self._shape(term))
        rank = term.type.rank
        found = rule(term, list(index[:rank]), *term.args, *term.attrs)
        if isinstance(found, Tree):
            return found
        source, own = found
        return self._at(source, Place((*own, *index[rank:]), self._shape(source)))

    # Each of these gives a tree, or an operand and an index into it.

    def _BroadcastInDim(self, _: Term, index: list[Any], x: Term, axes: Any, shape: Any) -> Any:
        sizes = zip(axes, x.type.shape, strict=True)
        return x, [index[axis] if size == shape[axis] else 0 for axis, size in sizes]

    def _Transpose(self, _: Term, index: list[Any], x: Term, order: Any) -> Any:
        return x, [index[order.index(axis)] for axis in range(len(order))]

    def _Slice(self, _: Term, index: list[Any], x: Term, starts: Any, limits: Any, strides: Any) -> Any:
        return x, [start + at * step for start, at, step in zip(starts, index, strides, strict=True)]

    def _Reverse(self, _: Term, index: list[Any], x: Term, axes: Any) -> Any:
        return x, [x.type.shape[axis] - 1 - at if axis in axes else at for axis, at in enumerate(index)]

    def _Concatenate(self, _: Term, index: list[Any], x: Term, y: Term, axis: int) -> Any:
        self._outside_a_fold()
        seam = x.type.shape[axis]
        return (x, index) if index[axis] < seam else (y, _moved(index, axis, -seam))

    def _Pad(self, _: Term, index: list[Any], x: Term, fill: Term, low: Any, high: Any, interior: Any) -> Any:
        self._outside_a_fold()
        own = []
        for at, before, gap, size in zip(index, low, interior, x.type.shape, strict=True):
            if at < before or at - before > (size - 1) * (gap + 1) or (at - before) % (gap + 1) != 0:
                return fill, []
            own.append((at - before) // (gap + 1))
        return x, own

    def _DynamicSlice(self, _: Term, index: list[Any], x: Term, start: Term, axis: int, size: Any) -> Any:
        return x, _moved(index, axis, self._start(start, x.type.shape[axis] - size))

    def _DynamicUpdateSlice(self, _: Term, index: list[Any], x: Term, update: Term, start: Term, axis: int) -> Any:
        size = update.type.shape[axis]
        first = self._start(start, x.type.shape[axis] - size)
        return (update, _moved(index, axis, -first)) if first <= index[axis] < first + size else (x, index)

    def _Iota(self, _: Term, index: list[Any], dtype: str, shape: Any, axis: int) -> Any:
        if is_inexact(dtype):
            return Tree("Convert", dtype, (dtype,), (Tree(INTEGER, "s64", (index[axis],)),))
        return Tree(INTEGER, dtype, (index[axis],))

    def _Reduce(self, term: Term, index: list[Any], x: Term, combiner: str, axes: Any) -> Any:
        """Two reductions are equal if their terms are, once their variables are paired in the order of use."""
        self._outside_a_fold()
        kept, shape = iter(index), x.type.shape
        running = {axis: self._path.integer(0, shape[axis] - 1) for axis in axes if shape[axis] != 1}
        inner = [running.get(axis, 0) if axis in axes else next(kept) for axis in range(len(shape))]
        self._is_in_fold = bool(running)
        body = self._at(x, Place(tuple(inner), shape))
        self._is_in_fold = False
        names = {min(polynomials.variables(own.polynomial)): axis for axis, own in running.items()}
        used = [names[name] for name in dict.fromkeys(self._variables_in(body)) if name in names]
        copies = 1 if combiner in _IDEMPOTENT else math.prod(shape[axis] for axis in running if axis not in used)
        if not used and copies == 1:
            return body
        self._folds += 1
        if self._folds > 1:
            raise Undecided("it has two reductions on one side")
        self._reduced = self._reduced or [running[axis] for axis in used]
        for axis, shared in zip(used, self._reduced, strict=False):
            self._path.assume_zero(running[axis] - shared)
        return Tree(FOLD, term.type.dtype, (combiner, copies, *(shape[axis] for axis in used)), (body,))

    def _variables_in(self, tree: Tree) -> list[int]:
        own = tree.attrs[1].at if tree.op == READ and tree.attrs[1] else tree.attrs if tree.op == INTEGER else ()
        names = [name for at in own for name in sorted(polynomials.variables(self._path.resolved(at)))]
        return names + [name for arg in tree.args for name in self._variables_in(arg)]

    def _outside_a_fold(self) -> None:
        if self._is_in_fold:
            raise Undecided("it reduces more than a view of its operands")

    def _start(self, start: Term, last: Any) -> Any:
        self._outside_a_fold()
        shape = self._shape(start)
        tree = self.frozen(self._numbered(self._at(start, Place((0,) * len(shape), shape))))
        if tree.op == KNOWN:
            value: Any = Literal(start.type, tree.attrs[0]).first
        elif isinstance(start, Matched) and start.definition and start.definition.op == "Constant":
            value = start.definition.attrs[0].data
        else:
            value = self._starts[tree] if tree in self._starts else self._starts.setdefault(tree, self._path.integer())
        return max(0, min(value, last))

    @property
    def starts(self) -> dict[int, Any]:
        """The value of each READ that is the start of a dynamic slice."""
        return {tree.attrs[0]: value for tree, value in self._starts.items() if tree.op == READ}

    def _groups(self, place: Place, shape: Sequence[Any]) -> list[tuple[Place, list[int]]]:
        """The runs of axes of `place` and of `shape` that hold as many elements as each other."""
        old, new = ([axis for axis, size in enumerate(own) if size != 1] for own in (place.shape, shape))
        groups, done = [], (0, 0)
        for a, b in itertools.product(range(1, len(old) + 1), range(1, len(new) + 1)):
            if a > done[0] and b > done[1] and (a == len(old)) == (b == len(new)):
                before, after = math.prod(place.shape[at] for at in old[:a]), math.prod(shape[at] for at in new[:b])
                if a == len(old) or self._path.implies_zero(before - after):
                    part = Place(*(tuple(own[at] for at in old[done[0] : a]) for own in place))
                    groups.append((part, new[done[1] : b]))
                    done = a, b
        return groups

    def _is_like(self, a: Sequence[Any], b: Sequence[Any]) -> bool:
        return a is b or [*map(self._path.key, a)] == [*map(self._path.key, b)]

    def _coordinates(self, place: Place, shape: tuple[Any, ...]) -> Sequence[Any]:
        if self._is_like(place.shape, shape):
            return place.at
        index: list[Any] = [0] * len(shape)
        for part, axes in self._groups(place, shape):
            for axis, at in zip(axes, self._split(part.offset, tuple(shape[axis] for axis in axes)), strict=True):
                index[axis] = at
        return index

    def _split(self, offset: Any, shape: tuple[Any, ...]) -> list[Any]:
        if len(shape) == 1:
            return [offset]
        self._outside_a_fold()
        for known, index in self._splits:
            if self._is_like(known, (offset, *shape)):
                return index
        index = [self._path.integer(0, size - 1) for size in shape]
        self._path.assume_zero(Place(tuple(index), shape).offset - offset)
        self._splits.append(((offset, *shape), index))
        return index

    def _numbered(self, tree: Tree) -> Tree:
        if tree.op == READ:
            source, place = tree.attrs
            same = (at for at, (own, other) in enumerate(self.unknowns) if own is source and self._is_at(place, other))
            number = next(same, len(self.unknowns))
            self.unknowns += [(source, place)] * (number == len(self.unknowns))
            return tree._replace(attrs=(number, *(source.bounds if isinstance(source, Float) else ())))
        return tree._replace(args=tuple(map(self._numbered, tree.args)))

    def _is_at(self, a: Place | None, b: Place | None) -> bool:
        if a is None or b is None:
            return True
        if self._is_like(a.shape, b.shape):
            return bool(a.at == b.at)
        groups = self._groups(a, b.shape)
        others = (Place(*(tuple(own[axis] for axis in axes) for own in b)) for _, axes in groups)
        return all(part.offset == other.offset for (part, _), other in zip(groups, others, strict=True))

    def frozen(self, tree: Tree) -> Tree:
        """With its integers as the path now has them, so that it can be compared and remembered."""
        if tree.op in (INTEGER, FOLD):
            tree = tree._replace(attrs=tuple(a if isinstance(a, str) else self._path.key(a) for a in tree.attrs))
        return tree._replace(args=tuple(map(self.frozen, tree.args)))


def _moved(index: list[Any], axis: int, step: Any) -> list[Any]:
    return [at + step if own == axis else at for own, at in enumerate(index)]


def _constant(literal: Literal) -> Tree:
    dtype, value = literal.type.dtype, settled(literal.data)
    if isinstance(value, Integer):
        return Tree(INTEGER, dtype, (value,))
    if isinstance(value, Element):
        return Tree(READ, dtype, (value, None))
    known = literal if isinstance(value, bytes) else Literal.splat(value, literal.type)
    if not known.is_splat:
        raise Undecided("it makes a constant that is no splat")
    return Tree(KNOWN, dtype, (known.data,))
