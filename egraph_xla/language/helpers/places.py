"""Only some elements of a value, computed from only those of its operands"""

import math
from collections.abc import Sequence

import numpy as np

from egraph_xla.ir import einsum
from egraph_xla.ir.dtypes import DTYPES
from egraph_xla.ir.types import MOST_KNOWN_ELEMENTS, Array, Shape
from egraph_xla.language.helpers.builders import (
    Labels,
    arrange,
    elementwise,
    flatten,
    index,
    reduce_,
    reshape,
    without_units,
)
from egraph_xla.language.helpers.contractions import contract
from egraph_xla.language.helpers.known import constant, exactly, is_exactly_known
from egraph_xla.language.helpers.registry import helper
from egraph_xla.language.terms import Reject, Term, make
from egraph_xla.ops import OPS, evaluate
from egraph_xla.ops.values import clamped

# An index for each axis of a value. They have one rank, and broadcast to the shape of what is wanted.
Places = tuple[Array, ...]
_SCATTERS = ("ScatterAdd", "Scatter", "ScatterBlocks")
_MOST_OPS, _DEEPEST, _LARGEST_FOLDED = 600, 120, 1 << 12


def along(axis: int, count: int, rank: int) -> Array:
    return np.arange(count).reshape([count if own == axis else 1 for own in range(rank)])


def spread(x: Term, shape: Shape) -> Term:
    """`x` has the same rank."""
    return arrange(x, labels := tuple(range(len(shape))), labels, shape)


class Picker:
    """Its terms have the rank of the places, and a size of 1 along each axis on which those do not depend."""

    def __init__(self, growth: int = 1) -> None:
        """An op is followed back while it computes less than `growth` times what it did."""
        self._growth = growth
        self._done: dict[tuple[object, ...], Term] = {}
        self.has_saved = False  # whether some op was followed back

    def pick(self, x: Term, places: Sequence[Array], rank: int, depth: int = 0) -> Term:
        places = tuple(map(_without_repeats, places))
        if (key := (x, rank, *((own.shape, own.tobytes()) for own in places))) not in self._done:
            shape = np.broadcast_shapes((1,) * rank, *(own.shape for own in places))
            goes_on = depth < _DEEPEST and len(self._done) < _MOST_OPS
            found = self._from_operands(x, places, shape, depth + 1) if goes_on else None
            self._done[key] = found or _gathered(x, places, shape)
        return self._done[key]

    def _from_operands(self, x: Term, places: Places, shape: Shape, depth: int) -> Term | None:
        made, rank = x.made, len(shape)
        if made.op == "Constant" and made.attrs[0].is_splat:
            return make("Constant", made.attrs[0]._replace(type=x.type.with_shape((1,) * rank)))
        if made.op == "Iota":
            return constant(places[made.attrs[2]].astype(DTYPES[x.type.dtype].numpy))
        if (inner := _through_a_view(made, places, rank)) is not None:
            return self.pick(made.args[0], inner, rank, depth)
        if max(x.type.size, math.prod(shape)) <= _LARGEST_FOLDED and places and is_exactly_known(x):
            return constant(exactly(x)[places])
        if math.prod(shape) >= self._growth * x.type.size or not made.op or not all(arg.type.size for arg in made.args):
            return None
        found: Term | None
        if OPS[made.op].elementwise:
            operands = [self.pick(arg, places, rank, depth) for arg in made.args]
            found = elementwise((made.op, *made.attrs), *_alike(operands))
        elif made.op == "DotGeneral":
            *sides, result = einsum.parse(made.attrs[0])
            x, y = self._with_summed_axes(made.args, sides, dict(zip(result, places, strict=True)), rank, depth)
            found = _contracted(x, y, rank, made.attrs[1])
        elif made.op in _SCATTERS and "Add" in (*made.attrs, made.op[-3:]) and is_exactly_known(made.args[1]):
            found = self._scattered(made, places, rank, depth)
        elif made.op == "Reduce":
            own = tuple(range(made.args[0].type.rank))
            given = dict(zip(einsum.without(own, made.attrs[1]), places, strict=True))
            (whole,) = self._with_summed_axes(made.args, [own], given, rank, depth)
            found = reduce_(whole, made.attrs[0], tuple(range(rank, whole.type.rank)))
        else:
            return None
        self.has_saved |= bool(found)
        return found

    def _scattered(self, scatter: Term, places: Places, rank: int, depth: int) -> Term | None:
        """None if two updates meet at a wanted place."""
        x, indices, updates = scatter.args

        def added(values: Array) -> Array:
            operands = np.zeros(x.type.shape, np.int32), exactly(indices), values.reshape(updates.type.shape)
            return np.asarray(evaluate(scatter.op, operands, scatter.attrs)[places])

        if x.type.size > MOST_KNOWN_ELEMENTS or (hits := added(np.ones(updates.type.size, np.int32))).max() > 1:
            return None
        sources = np.unravel_index(added(np.arange(updates.type.size, dtype=np.int32)), updates.type.shape)
        is_hit = constant(_without_repeats(hits).astype(bool))
        is_hit, old, new = _alike([is_hit, self.pick(x, places, rank, depth), self.pick(updates, sources, rank, depth)])
        return elementwise("Select", is_hit, elementwise("Add", old, new), old)

    def _with_summed_axes(
        self, operands: Sequence[Term], sides: Sequence[Labels], given: dict[object, Array], rank: int, depth: int
    ) -> list[Term]:
        """Each operand, whole along the axes that are not `given`, which come last."""
        sizes = {
            label: n for x, own in zip(operands, sides, strict=True) for label, n in zip(own, x.type.shape, strict=True)
        }
        summed = [label for label in sizes if label not in given]
        places = {label: own.reshape(own.shape + (1,) * len(summed)) for label, own in given.items()}
        places |= {label: along(at, sizes[label], rank + len(summed)) for at, label in enumerate(summed, rank)}
        found = []
        for x, own in zip(operands, sides, strict=True):
            part = self.pick(x, [places[label] for label in own], rank + len(summed), depth)
            found.append(spread(part, (*part.type.shape[:rank], *(sizes[label] for label in summed))))
        return found


def _alike(terms: Sequence[Term]) -> list[Term]:
    return [spread(own, np.broadcast_shapes(*(other.type.shape for other in terms))) for own in terms]


def _contracted(x: Term, y: Term, rank: int, precision: str) -> Term:
    shape = np.broadcast_shapes(x.type.shape[:rank], y.type.shape[:rank])
    sides = [without_units(own, tuple(range(own.type.rank))) for own in (x, y)]
    kept = tuple(axis for axis in range(rank) if shape[axis] != 1)
    return reshape(contract(*sides[0], *sides[1], kept, precision), shape)


def _without_repeats(place: Array) -> Array:
    for axis in range(place.ndim):
        if place.shape[axis] > 1 and (place == (first := place.take([0], axis))).all():
            place = first
    return np.asarray(place, np.int64)


def _through_a_view(made: Term, places: Places, rank: int) -> Places | None:
    """Where the same elements lie in its operand."""
    shape, zero = made.args[0].type.shape if made.args else (), np.zeros((1,) * rank, int)
    if made.op == "Transpose":
        return tuple(places[made.attrs[0].index(axis)] for axis in range(len(shape)))
    if made.op == "BroadcastInDim":
        return tuple(places[axis] if size > 1 else zero for axis, size in zip(made.attrs[0], shape, strict=True))
    if made.op == "Slice":
        return tuple(start + own * step for own, start, _, step in zip(places, *made.attrs, strict=True))
    if made.op == "Reverse":
        return tuple(shape[axis] - 1 - own if axis in made.attrs[0] else own for axis, own in enumerate(places))
    if made.op == "Gather" and is_exactly_known(made.args[1]):
        own, of_indices, result = einsum.parse(made.attrs[0])
        given = dict(zip(result, places, strict=True))
        read = zero + clamped(exactly(made.args[1])[tuple(given[label] for label in of_indices)], max(shape) - 1)
        return tuple(given.get(label, np.minimum(read, size - 1)) for label, size in zip(own, shape, strict=True))
    if made.op == "Reshape":
        return _reshaped(places, made.type.shape, shape, zero)
    return None


def _reshaped(places: Places, shape: Shape, inner: Shape, zero: Array) -> Places:
    """Group by group of the axes that merge or split, so that an index has no more elements than it must."""
    found, flat, size, pending = list[Array](), zero, 1, list(zip(places, shape, strict=True))
    group: list[int] = []
    for own in inner:
        group.append(own)
        while size < math.prod(group):
            place, length = pending.pop(0)
            flat, size = flat * length + place, size * length
        if size == math.prod(group):
            found += np.unravel_index(flat, group)
            flat, size, group = zero, 1, []
    return tuple(found)


def _gathered(x: Term, places: Places, shape: Shape) -> Term:
    """An axis that is read whole and in order is only split."""
    longer = [tuple(axis for axis, size in enumerate(own.shape) if size > 1) for own in places]

    def is_whole(axis: int) -> bool:
        is_alone = all(set(longer[axis]).isdisjoint(other) for at, other in enumerate(longer) if at != axis)
        return is_alone and np.array_equal(places[axis].ravel(), np.arange(x.type.shape[axis]))

    own, result = tuple(range(x.type.rank)), tuple(range(len(shape)))
    indexed = tuple(axis for axis in own if not is_whole(axis))
    order, found = list(longer), x
    if all(places[axis].size == 1 for axis in indexed):
        found = index(x, indexed, tuple(places[axis].item() for axis in indexed))
    else:
        flat = np.asarray(np.ravel_multi_index([places[at] for at in indexed], [x.type.shape[at] for at in indexed]))
        groups = [indexed if axis == indexed[0] else (axis,) for axis in own if axis not in indexed[1:]]
        spec = einsum.spec_of(groups, [-1], [-1 if group is indexed else group for group in groups])
        found = make("Gather", flatten(x, own, *groups), constant(flat.ravel().astype(np.int32)), spec)
        spanned = tuple(axis for axis, size in enumerate(flat.shape) if size > 1)
        order = [spanned if group is indexed else longer[group[0]] for group in groups]
    labels = tuple(axis for group in order for axis in group)
    return arrange(reshape(found, tuple(shape[axis] for axis in labels)), labels, result, shape)


def _saving(x: Term, places: Sequence[Array], shape: Shape, growth: int = 1) -> Term:
    found = (picker := Picker(growth)).pick(x, places, len(shape))
    if not picker.has_saved or x.type.size >> 31:
        raise Reject
    return spread(found, shape)


@helper()
def computed_at(x: Term, indices: Term, spec: str, growth: int) -> Term:
    """A `Gather` at known indices. No answer unless an op that gives `x` then does under `growth` times its work."""
    own, of_indices, result = einsum.parse(spec)
    sizes = dict(zip(own + of_indices, x.type.shape + indices.type.shape, strict=True))
    order = einsum.positions(einsum.among(result, of_indices), of_indices)
    read = exactly(indices).transpose(order).reshape([sizes[at] if at in of_indices else 1 for at in result])
    places = [
        along(result.index(at), sizes[at], len(result)) if at in result else clamped(read, sizes[at] - 1) for at in own
    ]
    return _saving(x, places, tuple(sizes[at] for at in result), growth)


@helper()
def computed_row(x: Term, axis: int, at: int) -> Term:
    """`index` of one axis, taken as far back as it can be."""
    shape = x.type.shape[:axis] + x.type.shape[axis + 1 :]
    places = [along(own, size, len(shape)) for own, size in enumerate(shape)]
    places.insert(axis, np.full((1,) * len(shape), at))
    return spread(Picker().pick(x, places, len(shape)), shape)


@helper()
def computed_at_points(x: Term, points: Term) -> Term:
    """The same for `GatherPoints`."""
    places = [clamped(exactly(points)[..., axis], size - 1) for axis, size in enumerate(x.type.shape)]
    return _saving(x, places, points.type.shape[:-1])
