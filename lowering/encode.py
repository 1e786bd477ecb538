"""One modelled node as StableHLO ops, at the current insertion point and location."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import chlo, func, stablehlo

from egraph_xla.ir import einsum
from egraph_xla.ir.dtypes import DTYPES, is_float
from egraph_xla.ir.graph import Node
from egraph_xla.ir.types import Literal, Number, Shape, TensorType
from egraph_xla.mlir.attributes import mlir_name, tensor_type
from egraph_xla.ops.indexing import indexed_label
from egraph_xla.ops.reduction import identity

Value = Any
Encoder = Callable[..., Value]  # takes the result type, the operands, then the attributes
_ENCODERS: dict[str, Encoder] = {}

# Ops whose attributes are integer arrays, followed by any that the result type already states.
_ARRAY_ATTRIBUTES = {
    "BroadcastInDim": ("broadcast_dimensions",),
    "Transpose": ("permutation",),
    "Reverse": ("dimensions",),
    "Slice": ("start_indices", "limit_indices", "strides"),
}


def encode(node: Node, operands: Sequence[Value]) -> Value:
    if node.op in _ENCODERS:
        return _ENCODERS[node.op](node.type, *operands, *node.attrs)
    arrays = dict(zip(_ARRAY_ATTRIBUTES.get(node.op, ()), node.attrs, strict=False))
    return _create(node.op, node.type, operands, **arrays).result


def mlir_type(type: TensorType) -> Any:
    return ir.Type.parse(f"tensor<{''.join(f'{size}x' for size in type.shape)}{DTYPES[type.dtype].mlir}>")


def concatenate(type: TensorType, parts: Sequence[Value], axis: int) -> Value:
    return _create("Concatenate", type, parts, dimension=axis).result


def fusion_barrier(type: TensorType, x: Value, module: Any) -> Value:
    """A call to an identity function that XLA may not inline. It copies nothing.

    `optimization_barrier` would not do: older versions of XLA remove it before they fuse.
    """
    name = f"materialize_{type.dtype}_{'x'.join(map(str, type.shape))}"
    if name not in ir.SymbolTable(module):
        at_end = ir.InsertionPoint(module.regions[0].blocks[0])
        block = func.FuncOp(name, ([x.type], [x.type]), visibility="private", ip=at_end).add_entry_block()
        func.ReturnOp(list(block.arguments), ip=ir.InsertionPoint(block))
    call = func.CallOp([x.type], name, [x])
    call.attributes["mhlo.frontend_attributes"] = ir.DictAttr.get({"inlineable": ir.StringAttr.get("false")})
    return call.result


def _attribute(value: Any) -> Any:
    if isinstance(value, bool):
        return ir.BoolAttr.get(value)
    if isinstance(value, int):
        return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), value)
    return ir.DenseI64ArrayAttr.get(list(value)) if isinstance(value, tuple) else value


def _create(name: str, type: TensorType, operands: Sequence[Value], regions: int = 0, **attributes: Any) -> Any:
    converted = {key: _attribute(value) for key, value in attributes.items()}
    return ir.Operation.create(mlir_name(name), [mlir_type(type)], list(operands), converted, regions=regions)


def _encodes(name: str) -> Callable[[Encoder], Encoder]:
    return lambda encoder: _ENCODERS.setdefault(name, encoder)


def scalar(value: Number, dtype: str) -> Value:
    type = TensorType(dtype, ())
    return _constant(type, Literal.splat(value, type))


def _fill_region(region: Any, dtypes: Sequence[str], body: Callable[..., Value]) -> None:
    block = region.blocks.append(*(mlir_type(TensorType(dtype, ())) for dtype in dtypes))
    with ir.InsertionPoint(block):
        stablehlo.ReturnOp([body(*block.arguments)])


def _fill_combiner(region: Any, combiner: str, dtype: str) -> None:
    _fill_region(region, [dtype] * 2, lambda *pair: _create(combiner, TensorType(dtype, ()), pair).result)


def _padding(low: Shape, high: Shape) -> Any:
    return ir.DenseElementsAttr.get(np.ascontiguousarray(np.array([low, high], np.int64).T))


def _precision(precision: str) -> Any:
    return ir.ArrayAttr.get([stablehlo.PrecisionAttr.get(precision)] * 2)


@_encodes("Constant")
def _constant(type: TensorType, literal: Literal) -> Value:
    stored = type.with_shape(()) if literal.is_splat else type
    if type.dtype == "pred":
        elements = str(Literal(stored, literal.data).array.tolist()).lower()
    else:
        elements = f'"0x{literal.data.hex()}"'
    # Parsed as a whole op because the bindings cannot hold a complex attribute.
    op = ir.Operation.parse(f"%0 = stablehlo.constant dense<{elements}> : {mlir_type(stored)}").operation
    op.location = ir.Location.current
    ir.InsertionPoint.current.insert(op)
    return op.result if stored == type else _create("BroadcastInDim", type, [op.result], broadcast_dimensions=()).result


@_encodes("Iota")
def _iota(type: TensorType, dtype: str, shape: Shape, axis: int) -> Value:
    return _create("Iota", type, [], iota_dimension=axis).result


@_encodes("Pad")
def _pad(type: TensorType, x: Value, fill: Value, low: Shape, high: Shape, interior: Shape) -> Value:
    """A crop becomes a slice, or XLA would merge it into the padding of a window that follows (openxla/xla 48715)."""
    before, after = ([max(0, amount) for amount in amounts] for amounts in (low, high))
    padded = stablehlo.pad(x, fill, before, after, list(interior))
    if min((*low, *high), default=0) >= 0:
        return padded
    starts = [max(0, -amount) for amount in low]
    limits = [start + size for start, size in zip(starts, type.shape, strict=True)]
    return stablehlo.slice(padded, starts, limits, [1] * type.rank)


@_encodes("Compare")
def _compare(type: TensorType, x: Value, y: Value, direction: str, **extra: Any) -> Value:
    comparison = stablehlo.ComparisonDirectionAttr.get(direction)
    return _create("Compare", type, [x, y], comparison_direction=comparison, **extra).result


@_encodes("Reduce")
def _reduce(type: TensorType, x: Value, combiner: str, axes: Shape) -> Value:
    op = _create("Reduce", type, [x, scalar(identity(combiner, type.dtype), type.dtype)], 1, dimensions=axes)
    _fill_combiner(op.regions[0], combiner, type.dtype)
    return op.result


@_encodes("ReduceWindow")
def _reduce_window(type: TensorType, x: Value, combiner: str, sizes: Shape, strides: Shape, *pads: Shape) -> Value:
    operands = [x, scalar(identity(combiner, type.dtype), type.dtype)]
    window = {"window_dimensions": sizes, "window_strides": strides, "padding": _padding(*pads)}
    op = _create("ReduceWindow", type, operands, 1, **window)
    _fill_combiner(op.regions[0], combiner, type.dtype)
    return op.result


@_encodes("SelectAndScatter")
def _select_and_scatter(type: TensorType, x: Value, source: Value, keep: str, sizes: Shape, strides: Shape) -> Value:
    operands = [x, source, scalar(0, type.dtype)]
    op = _create("SelectAndScatter", type, operands, 2, window_dimensions=sizes, window_strides=strides)
    _fill_region(op.regions[0], [type.dtype] * 2, lambda a, b: _compare(TensorType("pred", ()), a, b, keep))
    _fill_combiner(op.regions[1], "Add", type.dtype)
    return op.result


@_encodes("DotGeneral")
def _dot_general(type: TensorType, x: Value, y: Value, spec: str, precision: str) -> Value:
    plan = einsum.plan_dot(spec)
    numbers = stablehlo.DotDimensionNumbers.get(
        *(
            einsum.positions(labels, side)
            for labels in (plan.batch, plan.contracted)
            for side in (plan.left, plan.right)
        )
    )
    produced = type.with_shape(type.shape[axis] for axis in einsum.positions(plan.produced, plan.result))
    operands = [y, x] if plan.swap else [x, y]
    op = _create(
        "DotGeneral", produced, operands, dot_dimension_numbers=numbers, precision_config=_precision(precision)
    )
    if plan.produced == plan.result:
        return op.result
    return _create("Transpose", type, [op.result], permutation=einsum.positions(plan.result, plan.produced)).result


@_encodes("Convolution")
def _convolution(
    type: TensorType, x: Value, w: Value, layout: str, window: tuple[Shape, ...], groups: Shape, precision: str
) -> Value:
    strides, low, high, spread, gaps = window
    numbers = "#stablehlo.conv<[{}]x[{}]->[{}]>".format(*map(", ".join, einsum.parse(layout)))
    return _create(
        "Convolution",
        type,
        [x, w],
        dimension_numbers=ir.Attribute.parse(numbers),
        window_strides=strides,
        padding=_padding(low, high),
        lhs_dilation=spread,
        rhs_dilation=gaps,
        feature_group_count=groups[0],
        batch_group_count=groups[1],
        precision_config=_precision(precision),
    ).result


def _starts(start: Value, axis: int, rank: int) -> list[Value]:
    zero = scalar(0, tensor_type(start.type).dtype)
    return [start if at == axis else zero for at in range(rank)]


@_encodes("DynamicSlice")
def _dynamic_slice(type: TensorType, x: Value, start: Value, axis: int, size: int) -> Value:
    return _create("DynamicSlice", type, [x, *_starts(start, axis, type.rank)], slice_sizes=type.shape).result


@_encodes("DynamicUpdateSlice")
def _dynamic_update_slice(type: TensorType, x: Value, update: Value, start: Value, axis: int) -> Value:
    return _create("DynamicUpdateSlice", type, [x, update, *_starts(start, axis, type.rank)]).result


def _index_numbers(spec: str) -> tuple[Any, ...]:
    """The dimension numbers of a gather or a scatter, which list the same things in the same order."""
    operand, indices, result = einsum.parse(spec)
    indexed, batch = [operand.index(indexed_label(spec))], einsum.among(operand, indices)
    offsets = sorted(einsum.positions(einsum.without(result, indices), result))
    return offsets, indexed, einsum.positions(batch, operand), einsum.positions(batch, indices), indexed, len(indices)


def _natural_order(spec: str) -> einsum.Labels:
    """The result's labels with those of each operand in that operand's order, as StableHLO needs them."""
    operand, indices, result = einsum.parse(spec)
    batch, offsets = iter(indices), iter(einsum.without(einsum.among(operand, result), indices))
    return tuple(next(batch if label in indices else offsets) for label in result)


def _reordered(value: Value, have: einsum.Labels, want: einsum.Labels) -> Value:
    return value if have == want else stablehlo.transpose(value, einsum.positions(want, have))


def _with_index_vector(indices: Value) -> Value:
    type = tensor_type(indices.type)
    return _create("Reshape", type.with_shape((*type.shape, 1)), [indices]).result


@_encodes("Gather")
def _gather(type: TensorType, x: Value, indices: Value, spec: str) -> Value:
    (operand, index_labels, result), natural = einsum.parse(spec), _natural_order(spec)
    sizes = dict(zip(result, type.shape, strict=True))
    op = _create(
        "Gather",
        type.with_shape(sizes[label] for label in natural),
        [x, _with_index_vector(indices)],
        dimension_numbers=stablehlo.GatherDimensionNumbers.get(*_index_numbers(spec)),
        slice_sizes=tuple(min(1, sizes[at]) if at in index_labels else sizes.get(at, 1) for at in operand),
    )
    return _reordered(op.result, natural, result)


@_encodes("GatherPoints")
def _gather_points(type: TensorType, x: Value, points: Value) -> Value:
    axes = list(range(x.type.rank))
    numbers = stablehlo.GatherDimensionNumbers.get([], axes, [], [], axes, type.rank)
    return _create("Gather", type, [x, points], dimension_numbers=numbers, slice_sizes=(1,) * len(axes)).result


@_encodes("ScatterAdd")
def _scatter_add(type: TensorType, x: Value, indices: Value, updates: Value, spec: str) -> Value:
    operands = [x, _with_index_vector(indices), _reordered(updates, einsum.parse(spec)[2], _natural_order(spec))]
    numbers = stablehlo.ScatterDimensionNumbers.get(*_index_numbers(spec))
    op = _create("Scatter", type, operands, 1, scatter_dimension_numbers=numbers)
    _fill_combiner(op.regions[0], "Add", type.dtype)
    return op.result


def _sorted(operands: Sequence[Value], axis: int) -> Value:
    dtypes, verdict = [tensor_type(operand.type).dtype for operand in operands], TensorType("pred", ())

    def key(x: Value) -> Value:
        zero = scalar(0, dtypes[0])
        unsigned = stablehlo.select(_compare(verdict, x, zero, "EQ"), zero, x)
        return stablehlo.select(_compare(verdict, x, x, "NE"), scalar(math.nan, dtypes[0]), unsigned)

    def before(a: Value, b: Value, *_: Value) -> Value:
        if not is_float(dtypes[0]):
            return _compare(verdict, a, b, "LT")
        return _compare(verdict, key(a), key(b), "LT", compare_type=stablehlo.ComparisonTypeAttr.get("TOTALORDER"))

    op = stablehlo.SortOp([operand.type for operand in operands], operands, dimension=axis, is_stable=True)
    _fill_region(op.regions[0], [dtype for dtype in dtypes for _ in range(2)], before)
    return op.results[-1]


_ENCODERS["Sort"] = lambda type, x, axis: _sorted([x], axis)
_ENCODERS["ArgSort"] = lambda type, x, axis: _sorted([x, _iota(type, *type, axis)], axis)
_ENCODERS["ArgTopK"] = lambda type, x, k: chlo.TopKOp(x, k).results[1]
