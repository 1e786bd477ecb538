"""The work that an op gives XLA, counted by kind. A target's constants turn the counts into time."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from egraph_xla.ir import einsum
from egraph_xla.ir.dtypes import DTYPES
from egraph_xla.ir.types import Shape, TensorType
from egraph_xla.ops import OPS
from egraph_xla.ops.contraction import as_matrices, label_sizes

Work = dict[str, float]

VECTOR = 16  # a last axis shorter than this keeps a loop from being vectorised
_FIRST_BYTES = 1 << 17  # these cost more, while threads wake
_SHORTEST_RUN = 4  # of elements that stay together; a transpose that keeps fewer is as slow as one that keeps none
_SMALLEST_LIBRARY_REDUCE = 1024  # elements; a smaller reduction is a plain loop
_BUFFER = 256  # what a constant's own buffer costs, in elements read
_DIVISIONS = ("Divide", "Sqrt", "Rsqrt")
_LIBRARY_CALLS = ("Power", "Remainder", "Sine", "Cosine", "Tan", "Atan2", "Cbrt")
_NEVER_REPEATED = (*_DIVISIONS, *_LIBRARY_CALLS, "Gather", "GatherPoints")
_STRIDING = ("BroadcastInDim", "Transpose", "Slice", "Pad", "Reverse", "Concatenate", "DynamicSlice")
_KERNELS = frozenset(
    {"DotGeneral", "Convolution", "Reduce", "ReduceWindow", "SelectAndScatter", "ScatterAdd"}
    | {"Sort", "ArgSort", "ArgTopK", "DynamicUpdateSlice", "Materialize"}
)
IN_PLACE = ("DynamicUpdateSlice", "Materialize")
_FUSE_THEIR_OPERANDS = ("Reduce", "DynamicUpdateSlice")


def is_kernel(op: str) -> bool:
    """Whether the op runs on its own and stores its result. The others fuse into their users."""
    return op in _KERNELS


def needs_stored_operands(op: str) -> bool:
    return op in _KERNELS and op not in _FUSE_THEIR_OPERANDS


def is_strided(op: str, operands: Sequence[TensorType], strided: Sequence[bool]) -> bool:
    """Whether a fusion that ends here keeps its nested loops, and is not one flat loop."""
    if op in _STRIDING:
        return operands[0].size > 1
    return op in OPS and (OPS[op].elementwise or op == "Reshape") and any(strided)


def is_recomputed(op: str) -> bool:
    """Whether XLA repeats the op in each fusion that uses it, rather than store it."""
    return op in OPS and not (op in _KERNELS or op in _NEVER_REPEATED or OPS[op].rounds)


def branching(op: str, result: TensorType) -> Work:
    """What an op adds to a fusion that it is not the end of. Choosing a source for each element stops vectorising."""
    return {"branching": result.size} if op in ("Concatenate", "Pad") else {}


def store(result: TensorType) -> Work:
    """Running a kernel and writing its result, which something later reads."""
    return {"launch": 1, "first_bytes": min(result.nbytes, _FIRST_BYTES), "memory_bytes": result.nbytes}


def work_of(op: str, operands: Sequence[TensorType], attrs: tuple[Any, ...], result: TensorType, strided: bool) -> Work:
    """`strided` says whether any operand is."""
    if OPS[op].elementwise:
        return _elementwise(op, operands[-1], strided)
    counts: Work = _COUNTERS[op](result, *operands, *attrs)
    return counts | {"reduced_strided": operands[0].size} if op == "Reduce" and strided else counts


def flops(op: str, operands: Sequence[TensorType], attrs: tuple[Any, ...], result: TensorType) -> int:
    if op == "DotGeneral":
        return 2 * math.prod(label_sizes(attrs[0], operands[0].shape, operands[1].shape).values())
    if op == "Convolution":
        return 2 * result.size * operands[1].size // max(1, operands[1].shape[einsum.parse(attrs[0])[1].index("o")])
    if op == "ReduceWindow":
        return result.size * int(math.prod(attrs[1]))
    return operands[0].size if op == "Reduce" else result.size if op in OPS and OPS[op].elementwise else 0


def _loop_kind(x: TensorType) -> str:
    """How a nested loop over `x` runs: "" in vectors, "narrow_" in vectors across a few short rows, or "scalar_"."""
    block = math.prod(itertools.takewhile(lambda size: size < VECTOR, reversed(x.shape)))
    return "" if block == 1 or x.size < VECTOR else "narrow_" if block <= VECTOR // 2 else "scalar_"


def _indexed(x: TensorType) -> Work:
    return {f"{_loop_kind(x)}indexed": x.size}


def _lanes(x: TensorType) -> float:
    """Elements, in units of 32 bits or more."""
    return x.size * max(1, DTYPES[x.dtype].bits // 32)


def _elementwise(op: str, x: TensorType, strided: bool) -> Work:
    if op in _LIBRARY_CALLS or (op == "Divide" and DTYPES[x.dtype].kind != "float"):
        return {"library_call": x.size}
    kind = "division" if op in _DIVISIONS else "function" if OPS[op].rounds else "arithmetic"
    kind = "selection" if op in ("Select", "Compare") or x.dtype == "pred" else kind
    return {(_loop_kind(x) if strided else "") + kind: _lanes(x) * (1.5 if op == "Select" else 1)}


def _broadcast(result: TensorType, x: TensorType, *_: Any) -> Work:
    return {} if result.size == x.size else _indexed(result) if x.size > 1 else {"indexed": result.size}


def _moved(x: TensorType, order: Sequence[int]) -> Work:
    kept = [axis for axis in order if x.shape[axis] != 1]
    if kept == sorted(kept):
        return {}
    unmoved = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(kept[::-1], sorted(kept)[::-1], strict=True))
    run = math.prod(x.shape[axis] for axis, _ in unmoved)
    return _indexed(x) if run >= _SHORTEST_RUN else {"transposed": x.size}


def _slice(result: TensorType, x: TensorType, starts: Shape, limits: Shape, strides: Shape) -> Work:
    last = max((axis for axis, size in enumerate(x.shape) if size != 1), default=None)
    if last is not None and (strides[last] > 1 or result.shape[last] == 1):
        return {"strided": result.size}
    return _indexed(result)


def _concatenate(result: TensorType, x: TensorType, y: TensorType, axis: int) -> Work:
    if math.prod(result.shape[axis + 1 :]) >= VECTOR or math.prod(result.shape[:axis]) == 1:
        return {"joined": result.size}
    return {"interleaved": result.size}


def _pad(result: TensorType, x: TensorType, fill: TensorType, low: Shape, high: Shape, interior: Shape) -> Work:
    return {"spread" if any(interior) else "padded_last_axis" if any(low[-1:] + high[-1:]) else "padded": result.size}


def _gather(result: TensorType, x: TensorType, indices: TensorType, spec: str = "") -> Work:
    operand, index_labels, labels = einsum.parse(spec or "a,->")
    rows = operand[-1:] == labels[-1:] and operand[-1] not in index_labels
    work: Work = {"indexed": result.size, "looked_up": indices.size if rows else result.size}
    return work | {"transposed": result.size} if labels[-1:] and labels[-1] in operand[:-1] else work


def _reduce(result: TensorType, x: TensorType, combiner: str, axes: Shape) -> Work:
    reduced = [axis for axis in axes if x.shape[axis] != 1]
    if not reduced:
        return {}
    inner = math.prod(x.shape[max(reduced) + 1 :])
    work: Work = {"reduce_launch": int(x.size >= _SMALLEST_LIBRARY_REDUCE), "reduced": _lanes(x)}
    if inner == 1:
        work["reduced_row"] = x.size / max(1, x.shape[max(reduced)])
    elif inner < VECTOR:
        work["reduced_short_row"] = x.size / max(1, inner)
    elif inner > 1 << 13:
        work["reduced_very_wide" if inner > 1 << 15 else "reduced_wide"] = x.size
    if inner > 1 and 1 in x.shape[min(reduced) :]:
        work["reduced_across_unit_axis"] = x.size
    return work


def _reduce_window(
    result: TensorType, x: TensorType, combiner: str, sizes: Shape, strides: Shape, *padding: Shape
) -> Work:
    widest = max(sizes, default=1)
    if widest > 32 and widest == math.prod(sizes) and widest - 1 in padding[0] + padding[1] and result == x:
        return {"scanned": x.size}  # XLA splits a cumulative reduction into blocks
    tiled = sizes == strides and sizes[-1:] == (1,) and not any(map(any, padding))
    return {"reduced" if tiled else "window_tap": result.size * math.prod(sizes)}


def _matrix_product(batch: int, rows: int, depth: int, columns: int, dtype: str) -> Work:
    width = DTYPES[dtype].bits / 32
    operands = batch * depth * (rows + columns) * width
    if min(rows, columns) == 1:
        kind = "vector_product" if batch == 1 else "batched_vector_product"
        return {kind: operands, "product_batch": batch, "product_row": batch * max(rows, columns)}
    # Kernels work on whole tiles, and a last row or column of tiles costs as much as a full one.
    tiled = batch * _rounded_up(rows, 4) * depth * _rounded_up(columns, VECTOR)
    kind = "multiply_add" if DTYPES[dtype].kind in ("float", "complex") else "integer_multiply_add"
    return {
        "product_launch": 1,
        kind: tiled * (max(1, width) if DTYPES[dtype].kind != "complex" else 2 * width),
        "product_operand": operands,
        "product_result": batch * rows * _rounded_up(columns, VECTOR),
        "product_batch": batch,
        "product_short_row": batch * rows * (columns < VECTOR),
    }


def _rounded_up(size: int, tile: int) -> int:
    return -(-size // tile) * tile


def add(total: Work, more: Work) -> None:
    for kind, amount in more.items():
        total[kind] = total.get(kind, 0) + amount


def _copy(x: TensorType, have: Sequence[str], want: Sequence[str]) -> Work:
    """The kernel that XLA adds to bring a value into the layout that a library needs."""
    moved = _moved(x, einsum.positions(want, have))
    return moved | store(x) if moved else {}


def _dot(result: TensorType, x: TensorType, y: TensorType, spec: str, precision: str) -> Work:
    plan, sizes = einsum.plan_dot(spec), label_sizes(spec, x.shape, y.shape)
    left_free, right_free = einsum.without(plan.left, plan.right), einsum.without(plan.right, plan.left)
    batch, rows, depth, columns, _ = as_matrices(spec, x.shape, y.shape)
    work = _matrix_product(batch, rows, depth, columns, x.dtype)
    if precision != "DEFAULT" and "multiply_add" in work:
        work["precise_multiply_add"] = work["multiply_add"]
    # XLA takes plain matrices either way round, and copies anything else into the usual order.
    if plan.batch or max(len(plan.left), len(plan.right)) > 2:
        left, right = (y, x) if plan.swap else (x, y)
        add(work, _copy(left, plan.left, plan.batch + left_free + plan.contracted))
        if plan.batch and min(rows, columns) > 1 and plan.left == plan.batch + plan.contracted + left_free:
            work["transposed_product_batch"] = batch  # a CPU runs these one by one
        if plan.right != plan.batch + right_free + plan.contracted or len(right_free) > 1 or len(plan.contracted) > 1:
            add(work, _copy(right, plan.right, plan.batch + plan.contracted + right_free))
    produced = result.with_shape(sizes[label] for label in plan.produced)
    add(work, _copy(produced, plan.produced, plan.result))
    return work


def _convolution(
    result: TensorType, x: TensorType, w: TensorType, layout: str, window: Any, groups: Shape, precision: str
) -> Work:
    x_labels, w_labels, result_labels = einsum.parse(layout)
    spatial = tuple(sorted(einsum.without(x_labels, "bf")))
    outputs = max(1, w.shape[w_labels.index("o")])
    per_group, depth = max(1, outputs // max(groups)), w.size // outputs
    inputs = max(1, w.shape[w_labels.index("i")])
    positions = result.size // per_group
    work: Work = {
        "convolution_launch": 1,
        "convolution_multiply_add": positions * depth * _rounded_up(per_group, VECTOR),
        "convolution_tap": positions * depth / inputs,
        "convolution_weight": w.size,
        "convolution_result": positions * _rounded_up(per_group, VECTOR),
    }
    if len(spatial) != 2 or per_group * max(groups) < 4 or groups[1] > 1 or max(window[3]) > 1:
        # These go to a general kernel that copies each window out first.
        work = {"general_" + kind: amount for kind, amount in work.items() if kind != "convolution_result"}
        # On a CPU it computes every pair of batch groups, and masks.
        work["masked_multiply_add"] = work["general_convolution_multiply_add"] * (groups[1] - 1)
        if len(spatial) > 2:
            work["volume_convolution_element"] = work["general_convolution_tap"] * _rounded_up(inputs, 8)
    elif max(groups) > 1:
        work["grouped_convolution_tap"] = work["convolution_tap"]
    add(work, _copy(x, x_labels, ("b", *spatial, "f")))
    add(work, _copy(w, w_labels, (*spatial, "i", "o")))
    add(work, _copy(result, result_labels, ("b", *spatial, "f")))
    return work


def _sort(result: TensorType, x: TensorType, axis: int) -> Work:
    return {"sort_step": x.size * math.log2(max(2, x.shape[axis]))}


def _top_k(result: TensorType, x: TensorType, k: int) -> Work:
    if x.dtype != "f32":
        return _sort(result, x, -1)
    return {
        "top_k_element": x.size,
        "top_k_step": result.size * math.log2(2 + k) * math.log2(2 * x.shape[-1] / max(1, k) + 1),
    }


def _each_element(kind: str) -> Callable[..., Work]:
    def count(result: TensorType, *_: Any) -> Work:
        return {kind: result.size}

    return count


_COUNTERS: dict[str, Any] = {
    "Constant": lambda result, literal: {} if literal.is_splat else {"indexed": 2 * result.size + _BUFFER},
    "Iota": _each_element("indexed"),
    "Reshape": lambda *_: {},
    "Materialize": lambda *_: {},
    "BitcastConvert": _each_element("indexed"),
    "BroadcastInDim": _broadcast,
    "Transpose": lambda result, x, order: _moved(x, order),
    "Slice": _slice,
    "Reverse": _each_element("strided"),
    "Concatenate": _concatenate,
    "Pad": _pad,
    "DynamicSlice": _each_element("indexed"),
    "DynamicUpdateSlice": lambda result, x, update, *_: store(update),
    "Gather": _gather,
    "GatherPoints": _gather,
    "ScatterAdd": lambda result, x, indices, updates, spec: {"scattered": updates.size, "scattered_row": indices.size},
    "Reduce": _reduce,
    "ReduceWindow": _reduce_window,
    "SelectAndScatter": lambda result, x, source, keep, sizes, strides: {
        "pooling_gradient_tap": source.size * math.prod(sizes)
    },
    "DotGeneral": _dot,
    "Convolution": _convolution,
    "Sort": _sort,
    "ArgSort": _sort,
    "ArgTopK": _top_k,
}
