"""StableHLO's gather and scatter in full: windows, from starts on several axes."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from egraph_xla.ir import einsum
from egraph_xla.ir.dtypes import is_integer
from egraph_xla.ir.types import Array, Shape, TensorType
from egraph_xla.ops.batching import Attrs, Splitting
from egraph_xla.ops.gathers import Gather
from egraph_xla.ops.movement import broadcast
from egraph_xla.ops.record import Op, define, require, require_axes
from egraph_xla.ops.reduction import COMBINERS
from egraph_xla.ops.scatters import (
    SET,
    ScatterAdd,
    in_turn,
    read_scatter,
    require_scatter,
    scatter_block,
    scattered,
    scattering_effort,
    write_scatter,
)
from egraph_xla.ops.services import At, Choices, Coder, Draw, Elements, Emitter, Lanes, Site, Use, Value
from egraph_xla.ops.values import clamped
from egraph_xla.ops.work import Work


class Blocks(NamedTuple):
    """How blocks of an operand lie in an array of them. The last axis of the starts has one for each `indexed` axis."""

    window: Shape  # the axes of the array that run within a block; the others are those of the starts
    collapsed: Shape  # the axes of the operand on which a block has size 1, and that the array lacks
    batching: Shape  # likewise, but each runs along with an axis of the starts,
    starts_batching: Shape  # which is this
    indexed: Shape

    def kept(self, rank: int) -> Shape:
        """The axes of the operand that `window` stands for."""
        return einsum.without(range(rank), self.collapsed + self.batching)

    def of_starts(self, rank: int) -> Shape:
        """The axes of the array that are those of the starts."""
        return einsum.without(range(rank), self.window)

    def place(self, rank: int, outer: At, inner: At) -> list[Any]:
        """In the operand, before the starts are added, given the places on the axes of the starts and of the window."""
        known = dict(zip(self.kept(rank), inner, strict=True))
        known |= {axis: outer[other] for axis, other in zip(self.batching, self.starts_batching, strict=True)}
        return [known.get(axis, 0) for axis in range(rank)]

    def sizes(self, rank: int, array: Shape) -> Shape:
        """Of a block, on each axis of the operand."""
        within = dict(zip(self.kept(rank), self.window, strict=True))
        return tuple(array[within[axis]] if axis in within else 1 for axis in range(rank))


class _OfBlocks(Splitting):
    """Along a batch of the starts, or an axis that each block spans."""

    def axes(self, result: Shape, operands: Sequence[Shape], attrs: Attrs, axis: int) -> tuple[int | None, ...] | None:
        blocks, (x, _, *updates) = Blocks(*attrs[0]), operands
        array = updates[0] if updates else result
        spanned = [(own, None, at) for own, at in zip(blocks.kept(len(x)), blocks.window, strict=True)]
        spanned = [own for own in spanned if own[0] not in blocks.indexed and x[own[0]] == array[own[2]]]
        outer = blocks.of_starts(len(array))
        batches = [(own, at, outer[at]) for own, at in zip(blocks.batching, blocks.starts_batching, strict=True)]
        found = next((own for own in (*spanned, *batches) if own[0 if updates else 2] == axis), None)
        return found and found[: len(operands)]


class _OfGatheredBlocks(_OfBlocks):
    def fitted(self, operands: Sequence[Shape], attrs: Attrs) -> Attrs:
        return attrs[0], tuple(map(min, attrs[1], operands[0]))


def _array_type(x: TensorType, starts: TensorType, blocks: Blocks, sizes: Shape) -> TensorType:
    require(is_integer(starts.dtype) and starts.shape[-1] == len(blocks.indexed), "one integer for each indexed axis")
    rank = len(blocks.window) + starts.rank - 1
    for axes in (blocks.collapsed, blocks.indexed):
        require_axes(axes + blocks.batching, x.rank)
    require_axes(blocks.window, rank)
    require_axes(blocks.starts_batching, starts.rank - 1)
    require(all(list(axes) == sorted(axes) for axes in blocks[:3]), "axes are out of order")
    pairs = zip(blocks.batching, blocks.starts_batching, strict=True)
    require(all(x.shape[axis] == starts.shape[other] for axis, other in pairs), "batch sizes differ")
    require(all(0 < size <= whole for size, whole in zip(sizes, x.shape, strict=True)), "a block does not fit")
    require(all(sizes[axis] == 1 for axis in blocks.collapsed + blocks.batching), "a collapsed axis is longer than 1")
    within = dict(zip(blocks.window, blocks.kept(x.rank), strict=True))
    outer = iter(starts.shape)
    return x.with_shape(sizes[within[axis]] if axis in within else next(outer) for axis in range(rank))


def _places(x: Shape, starts: Array, blocks: Blocks, array: Shape) -> tuple[list[Array], Array]:
    """Where each element of the array lies in the operand once the starts are clamped, and whether none had to be."""
    outer, sizes = blocks.of_starts(len(array)), blocks.sizes(len(x), array)
    counted = dict(zip(blocks.kept(len(x)), blocks.window, strict=True))
    counted |= {axis: outer[other] for axis, other in zip(blocks.batching, blocks.starts_batching, strict=True)}
    places = [
        broadcast(np.arange(array[counted[axis]]), (counted[axis],), array) if axis in counted else np.zeros(array, int)
        for axis in range(len(x))
    ]
    fits = np.ones(starts.shape[:-1], bool)
    for at, axis in enumerate(blocks.indexed):
        start = clamped(starts[..., at], x[axis] - sizes[axis])
        fits &= start == starts[..., at].astype(np.float64)
        places[axis] = places[axis] + broadcast(start, outer, array)
    return places, broadcast(fits, outer, array)


def _read_starts(site: Site, numbers: list[Any], vector_axis: int) -> tuple[int, Blocks]:
    starts, shape = site.args[1], site.type_of(site.args[1]).shape
    if vector_axis == len(shape):
        starts = site.add("Reshape", [starts], (*shape, 1))
    elif vector_axis < len(shape) - 1:
        starts = site.add("Transpose", [starts], (*einsum.without(range(len(shape)), [vector_axis]), vector_axis))
    blocks = Blocks(*map(tuple, numbers))
    return starts, blocks._replace(starts_batching=tuple(a - (a > vector_axis) for a in blocks.starts_batching))


def _numbers(out: Emitter, starts: Value, blocks: Blocks) -> list[Any]:
    return [*map(list, blocks), out.type_of(starts).rank - 1]


def _drawn_blocks(draw: Choices, x: TensorType) -> tuple[TensorType, Blocks, Shape]:
    """The starts, the arrangement and the sizes of any blocks of `x`."""
    batching = tuple(axis for axis in range(x.rank - 1) if draw.choice([False, False, False, True]))
    free = einsum.without(range(x.rank), batching)
    indexed = draw.arrangement(free, draw.choice(range(1, len(free) + 1)))
    sizes = tuple(1 if a in batching else draw.choice([n, 1, draw.integer(1, n)]) for a, n in enumerate(x.shape))
    collapsed = tuple(axis for axis in free if sizes[axis] == 1 and draw.choice([True, False]))
    outer = len(batching) + draw.choice([1, 0, 2])
    paired = draw.arrangement(range(outer), len(batching))
    shape = [x.shape[batching[paired.index(axis)]] if axis in paired else draw.size() for axis in range(outer)]
    within = len(free) - len(collapsed)
    window = tuple(sorted(draw.arrangement(range(outer + within), within)))
    starts = TensorType(draw.index_dtype(), (*shape, len(indexed)))
    return starts, Blocks(window, collapsed, batching, paired, indexed), sizes


def _example_blocks(draw: Draw, x: TensorType) -> tuple[Any, Blocks, Shape]:
    """Windows of two elements on some axes, and so none that a simpler op would read."""
    indexed = draw.shuffled(draw.axes(x.rank, 1))
    require(indexed and x.shape[indexed[0]] > 2, "needs a longer axis")
    sizes = tuple(2 if a == indexed[0] else 1 if a in indexed else n for a, n in enumerate(x.shape))
    collapsed = tuple(sorted(indexed[1:]))
    window = tuple(range(1, 1 + x.rank - len(collapsed)))
    starts = draw.operand(TensorType("s32", (draw.size(), len(indexed))))
    return starts, Blocks(window, collapsed, (), (), indexed), sizes


@define
class GatherBlocks(Op):
    """Any other gather: blocks of `sizes`, each from its clamped `starts`. `blocks` are the dimension numbers."""

    signature, traits, frequency = "x starts : blocks sizes", Gather.traits, 0.2
    mlir, reads, splitting = "stablehlo.gather", Gather.reads, _OfGatheredBlocks()

    def type(self, x: TensorType, starts: TensorType, blocks: Any, sizes: Shape) -> TensorType:
        return _array_type(x, starts, Blocks(*blocks), sizes)

    def value(self, x: Array, starts: Array, blocks: Any, sizes: Shape) -> Any:
        array = self.type(TensorType("", x.shape), TensorType("s32", starts.shape), blocks, sizes).shape
        return x[tuple(_places(x.shape, starts, Blocks(*blocks), array)[0])]

    def element(self, code: Coder, at: At, x: Elements, starts: Elements, blocks: Any, sizes: Shape) -> Lanes:
        own = Blocks(*blocks)
        outer = [at[axis] for axis in own.of_starts(len(at))]
        place = own.place(len(x.shape), outer, [at[axis] for axis in own.window])
        for number, axis in enumerate(own.indexed):
            place[axis] += code.position(starts[(*outer, number)], x.shape[axis] - sizes[axis])
        return x[place]

    def work(self, result: TensorType, x: TensorType, starts: TensorType, blocks: Any, sizes: Shape) -> Work:
        is_of_rows = blocks[0][-1:] == (result.rank - 1,) and sizes[-1] == x.shape[-1]
        return {"indexed": result.size, "looked_up": result.size / (sizes[-1] if is_of_rows else 1)}

    def read(self, site: Site) -> int:
        n = site.numbers("GatherDimensionNumbers", "dimension_numbers")
        numbers = [n.offset_dims, n.collapsed_slice_dims, n.operand_batching_dims, n.start_indices_batching_dims]
        starts, blocks = _read_starts(site, [*numbers, n.start_index_map], n.index_vector_dim)
        return site.add(self.name, [site.args[0], starts], tuple(blocks), site.integers("slice_sizes"))

    def write(self, out: Emitter, x: Value, starts: Value, blocks: Any, sizes: Shape) -> Value:
        numbers = out.numbers("GatherDimensionNumbers", *_numbers(out, starts, blocks))
        return out.create(self.mlir, [x, starts], dimension_numbers=numbers, slice_sizes=sizes)

    def example(self, draw: Draw, x: Any) -> Any:
        starts, blocks, sizes = _example_blocks(draw, x.type)
        return draw.make(self.name, x, starts, tuple(blocks), sizes)

    def operands_for(self, draw: Choices, result: TensorType) -> Use:
        window = tuple(sorted(draw.arrangement(range(result.rank))))
        outer = [result.shape[axis] for axis in einsum.without(range(result.rank), window)]
        paired = draw.arrangement(range(len(outer)))
        roles = ["window"] * len(window) + ["batch"] * len(paired) + ["collapsed"] * draw.choice([1, 0, 2])
        roles = list(draw.arrangement(roles, len(roles)))
        kept, batching, collapsed = (
            tuple(axis for axis, role in enumerate(roles) if role == own) for own in ("window", "batch", "collapsed")
        )
        blocks = Blocks(window, collapsed, batching, paired, draw.arrangement(kept + collapsed))
        sizes = blocks.sizes(len(roles), result.shape)
        shape = [
            outer[paired[batching.index(axis)]] if axis in batching else size + draw.integer(0)
            for axis, size in enumerate(sizes)
        ]
        starts = TensorType(draw.index_dtype(), (*outer, len(blocks.indexed)))
        return [result.with_shape(shape), starts], (tuple(blocks), sizes)


@define
class ScatterBlocks(Op):
    """Any other `Scatter`: it updates where `GatherBlocks` reads, and drops a block that does not fit whole."""

    signature, traits, frequency = "x starts updates : blocks combiner sorted unique", ScatterAdd.traits, 0.2
    mlir, reads, overwrites = ScatterAdd.mlir, ScatterAdd.reads, True
    effort, splitting = staticmethod(scattering_effort), _OfBlocks()

    def type(self, x: TensorType, starts: TensorType, updates: TensorType, blocks: Any, *how: Any) -> TensorType:
        sizes = Blocks(*blocks).sizes(x.rank, updates.shape)
        require(x.rank and updates == _array_type(x, starts, Blocks(*blocks), sizes), "the updates do not fit")
        require_scatter(x, *how)
        return x

    def value(self, x: Array, starts: Array, updates: Array, blocks: Any, combiner: str, *_: bool) -> Array:
        places, fits = _places(x.shape, starts, Blocks(*blocks), updates.shape)
        order = (*Blocks(*blocks).of_starts(updates.ndim), *blocks[0])  # block after block
        *places, updates = (own.transpose(order)[fits.transpose(order)] for own in (*places, updates))
        return scattered(x, places, updates, combiner)

    def compute(self, code: Coder, out: Elements, x: Elements, starts: Elements, updates: Elements, *how: Any) -> None:
        own, rank = Blocks(*how[0]), len(updates.shape)
        sizes, axes = own.sizes(len(x.shape), updates.shape), own.of_starts(rank) + own.window

        def locate(outer: At, inner: At) -> tuple[At, Lanes]:
            return own.place(len(x.shape), outer, inner), updates[
                [(*outer, *inner)[axes.index(a)] for a in range(rank)]
            ]

        for outer in in_turn(code, starts.shape[:-1]):
            first = {a: (starts[(*outer, number)], x.shape[a] - sizes[a]) for number, a in enumerate(own.indexed)}
            scatter_block(code, out, first, [updates.shape[a] for a in own.window], partial(locate, outer), how[1])

    def work(self, result: TensorType, x: TensorType, starts: TensorType, updates: TensorType, *rest: Any) -> Work:
        blocks = Blocks(*rest[0])
        is_moved = einsum.without(range(min(blocks.indexed, default=0)), blocks.batching)  # as for `Scatter`
        moved = x.size + updates.size if is_moved else 0
        return {"scattered": updates.size, "scattered_row": starts.size, "transposed": moved}

    def read(self, site: Site) -> int:
        how, n = read_scatter(site), site.numbers("ScatterDimensionNumbers", "scatter_dimension_numbers")
        numbers = [n.update_window_dims, n.inserted_window_dims, n.input_batching_dims, n.scatter_indices_batching_dims]
        starts, blocks = _read_starts(site, [*numbers, n.scattered_dims_to_operand_dims], n.index_vector_dim)
        return site.add(self.name, [site.args[0], starts, site.args[2]], tuple(blocks), *how)

    def write(self, out: Emitter, x: Value, starts: Value, updates: Value, blocks: Any, *how: Any) -> Value:
        return write_scatter(out, [x, starts, updates], _numbers(out, starts, blocks), *how)

    def example(self, draw: Draw, x: Any) -> Any:
        starts, blocks, sizes = _example_blocks(draw, x.type)
        updates = draw.operand(_array_type(x.type, starts.type, blocks, sizes))
        combiner = draw.random.choice([SET, "Add", "Maximum"])
        return draw.make(self.name, x, starts, updates, tuple(blocks), combiner, False, False)

    def operands_for(self, draw: Choices, result: TensorType) -> Use:
        require(result.rank, "needs an axis")
        starts, blocks, sizes = _drawn_blocks(draw, result)
        how = draw.choice([SET, *COMBINERS]), *(draw.choice([False, True]) for _ in range(2))
        return [result, starts, _array_type(result, starts, blocks, sizes)], (tuple(blocks), *how)
