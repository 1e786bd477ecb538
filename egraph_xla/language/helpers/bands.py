"""Values that a known mask fills everywhere but in a band, or in blocks"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from egraph_xla.ir import einsum
from egraph_xla.ir.types import Array, Shape
from egraph_xla.language.analysis import Analysis
from egraph_xla.language.helpers.builders import Labels, elementwise, reshape, transpose
from egraph_xla.language.helpers.known import compact, is_known, known
from egraph_xla.language.helpers.places import Picker, along, spread
from egraph_xla.language.helpers.registry import helper
from egraph_xla.language.terms import Reject, Term, make, splat
from egraph_xla.ops import OPS

_VIEWS = ("BroadcastInDim", "Transpose", "Reshape")
_COST_OF_A_BLOCK = 24  # in rows: a product of fewer rows is slower for each


class _Filled(NamedTuple):
    """All have the value's rank, and a size of 1 along an axis on which they do not depend."""

    inside: Array | None  # where it may be other than `fill`
    fill: Term | None  # None for the value itself
    zeros: tuple[Term, ...] = ()  # what must be 0 for that to hold


class Band(NamedTuple):
    axis: int  # of the rows
    rows: int  # in a block
    starts: tuple[int, ...]  # the first column of each block
    width: int


def _has_its_operands_axes(made: Term) -> bool:
    if made.op == "Reshape":
        return [n for n in made.type.shape if n != 1] == [n for n in made.args[0].type.shape if n != 1]
    return bool(made.op) and (made.op in _VIEWS or OPS[made.op].elementwise)


def _is_a_mask(made: Term) -> bool:
    return made.type.dtype == "pred" and made.op not in _VIEWS and made.type.rank > 1 and is_known(made)


def _reads(made: Term) -> tuple[Term, ...]:
    return made.args if _has_its_operands_axes(made) and not _is_a_mask(made) else ()


def _filling(made: Term, *operands: _Filled) -> _Filled:
    ones = made.type.with_shape((1,) * made.type.rank)
    if _number(made) is not None:
        return _Filled(None, _splat_like(made, ones.shape))
    if _is_a_mask(made) and known(made).is_exact:
        (mask,) = compact([known(made).array])
        usual = bool(mask.mean() > 0.5)
        return _Filled(mask != usual, splat(int(usual), ones))
    if not operands:
        return _Filled(None, None)
    fills = [own.fill or arg for own, arg in zip(operands, made.args, strict=True)]
    return _viewed(made, operands[0], fills[0]) if made.op in _VIEWS else _combined(made, operands, fills)


_filled = Analysis(_reads, _filling)


def _viewed(made: Term, operand: _Filled, fill: Term) -> _Filled:
    if operand.fill is None and made.op != "BroadcastInDim":
        return operand
    before, after = made.args[0].type.shape, made.type.shape
    if made.op == "Reshape":
        old, new = ([axis for axis, size in enumerate(own) if size != 1] for own in (before, after))
        sources = dict(zip(new, old, strict=True))
    elif made.op == "Transpose":
        sources = dict(enumerate(made.attrs[0]))
    else:
        sources = {axis: own for own, axis in enumerate(made.attrs[0])}
    order = tuple(sources[axis] for axis in sorted(sources))
    order += einsum.without(tuple(range(len(before))), order)

    def shape_from(own: Shape) -> Shape:
        return tuple(own[sources[axis]] if axis in sources else 1 for axis in range(len(after)))

    inside = (
        None if operand.inside is None else operand.inside.transpose(order).reshape(shape_from(operand.inside.shape))
    )
    shape = shape_from(fill.type.shape)
    fill = reshape(transpose(fill, order), shape) if _number(fill) is None else _splat_like(fill, shape)
    return _Filled(inside, fill, operand.zeros)


def _splat_like(constant: Term, shape: Shape) -> Term:
    return make("Constant", constant.attrs[0]._replace(type=constant.type.with_shape(shape)))


def _number(fill: Term) -> object:
    return fill.attrs[0].first if fill.op == "Constant" and fill.attrs[0].is_splat else None


def _combined(made: Term, operands: tuple[_Filled, ...], fills: list[Term]) -> _Filled:
    masked = [at for at, own in enumerate(operands) if own.inside is not None]
    shape = np.broadcast_shapes(*(own.type.shape for own in fills))
    if not masked and shape == made.type.shape:
        return _Filled(None, None)
    if made.op == "Select" and 0 in masked and _number(fills[0]) is not None:
        chosen = 1 if _number(fills[0]) else 2
        return _joined([operands[0], operands[chosen]], fills[chosen])
    deciding = {"And": 0, "Multiply": 0, "Or": 1 if made.type.dtype == "pred" else math.nan}.get(made.op, math.nan)
    if decider := next((operands[at] for at in masked if _number(fills[at]) == deciding), None):
        return decider
    thin = [at for at in masked if fills[at].type.size < made.type.size]
    if made.op == "Multiply" and thin and shape == made.type.shape:
        zero = splat(0, made.type.with_shape((1,) * made.type.rank))
        return _Filled(operands[thin[0]].inside, zero, (*operands[thin[0]].zeros, fills[thin[0]]))
    if made.op in ("Add", "Subtract", "Negate", "Convert") and all(_number(own) == 0 for own in fills):
        return _joined(operands, splat(0, made.type.with_shape(shape)))
    return _joined(operands, elementwise((made.op, *made.attrs), *(spread(own, shape) for own in fills)))


def _joined(operands: Sequence[_Filled], fill: Term) -> _Filled:
    masks = [own.inside for own in operands if own.inside is not None]
    inside = np.logical_or.reduce(np.broadcast_arrays(*masks)) if len(masks) > 1 else next(iter(masks), None)
    return _Filled(inside, fill, tuple(dict.fromkeys(zero for own in operands for zero in own.zeros)))


@helper()
def band(x: Term, columns: int) -> tuple[int, Band]:
    """The axis of the rows, and for each block of them the window of `columns` outside which `x` is its `fill-of`."""
    inside, fill, _ = _filled(x)
    if inside is None or fill is None or fill.type.size == x.type.size or inside.shape[columns] == 1:
        raise Reject
    options = []
    for axis in (own for own in range(x.type.rank) if own != columns and inside.shape[own] > 1):
        count, length = inside.shape[axis], inside.shape[columns]
        matrix = np.asarray(np.moveaxis(inside, (axis, columns), (0, 1)).reshape(count, length, -1).any(-1))
        is_used = matrix.any(1)
        firsts, ends = np.where(is_used, matrix.argmax(1), length), is_used * (length - matrix[:, ::-1].argmax(1))
        for rows in (own for own in range(1, count) if count % own == 0):
            starts = firsts.reshape(-1, rows).min(1)
            width = max(1, int((ends.reshape(-1, rows).max(1) - starts).max()))
            found = Band(axis, rows, tuple(np.minimum(starts, length - width).tolist()), width)
            options += [(width * (1 + _COST_OF_A_BLOCK / rows), found)] * (width < length)
    if not options:
        raise Reject
    return (best := min(options)[1]).axis, best


@helper()
def band_width(band: Band) -> int:
    """How many columns each window has."""
    return band.width


@helper()
def fill_of(x: Term) -> tuple[Term, tuple[Term, ...]]:
    """What `x` is outside its band, with a size of 1 where that does not vary; and what must be 0 for that."""
    _, fill, zeros = _filled(x)
    if fill is None:
        raise Reject
    return fill, zeros


@helper()
def in_band(x: Term, labels: Labels, rows: object, columns: object, band: Band) -> tuple[Term, Labels]:
    """`x` within the windows, and its labels. `rows` and `columns` are labels, and "block" is a new one."""
    at = labels.index(rows if rows in labels else columns)
    own, blocks = (*labels[:at], "block", *labels[at:]), len(band.starts)
    sizes = dict(zip(labels, x.type.shape, strict=True)) | {"block": blocks, rows: band.rows, columns: band.width}
    places = {label: along(axis, sizes[label], len(own)) for axis, label in enumerate(own)}
    places[columns] = places[columns] + np.array(band.starts)[places["block"]]
    if rows in labels:
        places[rows] = places[rows] + band.rows * places["block"]
    found = Picker().pick(x, [places[label] for label in labels], len(own))
    return spread(found, tuple(sizes[label] for label in own)), own
