"""One StableHLO op as modelled nodes. An op that does not fit the model raises Unmodelled."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from jaxlib.mlir.dialects import stablehlo

from egraph_xla.ir import einsum
from egraph_xla.ir.dtypes import is_float, is_inexact
from egraph_xla.ir.types import TensorType
from egraph_xla.mlir import attributes
from egraph_xla.ops import OPS
from egraph_xla.readers.site import Site, Unmodelled, combiner, combiner_from_identity, need, region_formula

# Larger constants stay in MLIR, where they are never copied or hashed.
_LARGEST_LITERAL = 1 << 16


Decoder = Callable[[Site], int]
# For each op, its decoder and the attributes that the decoder accounts for.
DECODERS: dict[str, tuple[Decoder, frozenset[str]]] = {}


def decodes(name: str, known_attributes: str = "") -> Callable[[Decoder], Decoder]:
    def register(decoder: Decoder) -> Decoder:
        DECODERS[name if "." in name else f"stablehlo.{name}"] = decoder, frozenset(known_attributes.split())
        return decoder

    return register


def _decode_directly(
    name: str, arrays: str = "", result: Callable[[TensorType], tuple[Any, ...]] = lambda _: ()
) -> None:
    decodes(attributes.mlir_name(name), arrays)(
        lambda site: site.add(name, site.args, *map(site.integers, arrays.split()), *result(site.type))
    )


for _op in OPS.values():
    if _op.elementwise and not _op.attributes:
        _decode_directly(_op.name)
_decode_directly("Convert", result=lambda type: (type.dtype,))
_decode_directly("BitcastConvert", result=lambda type: (type.dtype,))
_decode_directly("Reshape", result=lambda type: (type.shape,))
_decode_directly("BroadcastInDim", "broadcast_dimensions", lambda type: (type.shape,))
_decode_directly("Transpose", "permutation")
_decode_directly("Reverse", "dimensions")
_decode_directly("Slice", "start_indices limit_indices strides")
_decode_directly("Pad", "edge_padding_low edge_padding_high interior_padding")


@decodes("constant", "value")
def _constant(site: Site) -> int:
    need(attributes.is_dense_constant(site.op))
    need(site.type.size and (site.type.size <= _LARGEST_LITERAL or attributes.is_splat_constant(site.op, site.type)))
    return site.add("Constant", (), attributes.literal(site.op, site.type))


@decodes("iota", "iota_dimension")
def _iota(site: Site) -> int:
    return site.add("Iota", (), *site.type, site.integer("iota_dimension"))


@decodes("chlo.square")
def _square(site: Site) -> int:
    need(is_float(site.type.dtype))
    return site.add("Multiply", [*site.args] * 2)


@decodes("select")
def _select(site: Site) -> int:
    return site.add("Select", [site.spread(site.args[0]), *site.args[1:]])


@decodes("clamp")
def _clamp(site: Site) -> int:
    low, x, high = map(site.spread, site.args)
    return site.add("Minimum", [site.add("Maximum", [x, low]), high])


@decodes("compare", "comparison_direction compare_type")
def _compare(site: Site) -> int:
    dtype = site.type_of(site.args[0]).dtype
    if "compare_type" in site.op.attributes:
        usual = "FLOAT" if is_inexact(dtype) else "SIGNED" if dtype.startswith("s") else "UNSIGNED"
        need(attributes.enum_value(site.op.attributes["compare_type"]) in (usual, "NOTYPE"))
    return site.add("Compare", site.args, attributes.enum_value(site.op.attributes["comparison_direction"]))


@decodes("concatenate", "dimension")
def _concatenate(site: Site) -> int:
    def nest(parts: Sequence[int]) -> int:
        half = len(parts) // 2
        return site.add("Concatenate", [nest(parts[:half]), nest(parts[half:])], axis) if half else parts[0]

    axis = site.integer("dimension")
    return nest(site.args)


def _partial_axis(whole: TensorType, part: TensorType) -> int:
    axes = [axis for axis, (n, m) in enumerate(zip(whole.shape, part.shape, strict=True)) if n != m]
    need(len(axes) == 1)
    return axes[0]


@decodes("dynamic_slice", "slice_sizes")
def _dynamic_slice(site: Site) -> int:
    x, *starts = site.args
    axis = _partial_axis(site.type_of(x), site.type)
    return site.add("DynamicSlice", [x, starts[axis]], axis, site.type.shape[axis])


@decodes("dynamic_update_slice")
def _dynamic_update_slice(site: Site) -> int:
    x, update, *starts = site.args
    axis = _partial_axis(site.type, site.type_of(update))
    return site.add("DynamicUpdateSlice", [x, update, starts[axis]], axis)


def _precision(site: Site) -> str:
    listed = site.op.attributes.get("precision_config", ())
    precisions = set(map(attributes.enum_value, listed)) or {"DEFAULT"}
    need(len(precisions) == 1)
    return precisions.pop()


@decodes("dot", "precision_config")
def _dot(site: Site) -> int:
    left, right = ("ab"[2 - site.type_of(site.args[0]).rank :], "bc"[: site.type_of(site.args[1]).rank])
    return site.add("DotGeneral", site.args, einsum.spec_of(left, right, left[:-1] + right[1:]), _precision(site))


@decodes("dot_general", "dot_dimension_numbers precision_config")
def _dot_general(site: Site) -> int:
    numbers = stablehlo.DotDimensionNumbers(site.op.attributes["dot_dimension_numbers"])
    left = list(range(site.type_of(site.args[0]).rank))
    right = [len(left) + axis for axis in range(site.type_of(site.args[1]).rank)]
    for mine, theirs in zip(
        numbers.lhs_batching_dimensions + numbers.lhs_contracting_dimensions,
        numbers.rhs_batching_dimensions + numbers.rhs_contracting_dimensions,
        strict=True,
    ):
        right[theirs] = mine
    result = (*numbers.lhs_batching_dimensions, *einsum.without(left, right), *einsum.without(right, left))
    return site.add("DotGeneral", site.args, einsum.spec_of(left, right, result), _precision(site))


@decodes(
    "convolution",
    "dimension_numbers window_strides padding lhs_dilation rhs_dilation window_reversal "
    "feature_group_count batch_group_count precision_config",
)
def _convolution(site: Site) -> int:
    need(not any(site.integers("window_reversal")) and site.type.rank <= 12)
    printed = re.findall(r"\[([^]]*)]", str(site.op.attributes["dimension_numbers"]))
    layout = "{},{}->{}".format(*(labels.replace(", ", "") for labels in printed))
    ones = (1,) * (site.type.rank - 2)
    window = (
        site.integers("window_strides") or ones,
        *attributes.padding(site.op, len(ones)),
        site.integers("lhs_dilation") or ones,
        site.integers("rhs_dilation") or ones,
    )
    groups = site.integer("feature_group_count"), site.integer("batch_group_count")
    return site.add("Convolution", site.args, layout, window, groups, _precision(site))


@decodes("reduce", "dimensions")
def _reduce(site: Site) -> int:
    need(len(site.args) == 2)
    axes = tuple(sorted(site.integers("dimensions")))
    return site.add("Reduce", site.args[:1], combiner_from_identity(site, 0, site.args[1]), axes)


@decodes("reduce_window", "window_dimensions window_strides padding base_dilations window_dilations")
def _reduce_window(site: Site) -> int:
    need(len(site.args) == 2 and {*site.integers("base_dilations"), *site.integers("window_dilations")} <= {1})
    window = site.integers("window_dimensions"), site.integers("window_strides", (1,) * site.type.rank)
    name = combiner_from_identity(site, 0, site.args[1])
    return site.add("ReduceWindow", site.args[:1], name, *window, *attributes.padding(site.op, site.type.rank))


@decodes("select_and_scatter", "window_dimensions window_strides padding")
def _select_and_scatter(site: Site) -> int:
    keep = re.fullmatch(r"compare (..)\(\$0,\$1\)", region_formula(site.op.regions[0]))
    if not keep or any(map(any, attributes.padding(site.op, site.type.rank))):
        raise Unmodelled
    need(combiner_from_identity(site, 1, site.args[2]) == "Add")
    window = (site.integers(name, (1,) * site.type.rank) for name in ("window_dimensions", "window_strides"))
    return site.add("SelectAndScatter", site.args[:2], keep[1], *window)


@decodes("sort", "dimension is_stable")
def _sort(site: Site) -> int:
    """A sort of one operand, or of an operand and its positions when only the positions are used."""
    need({"dimension", "is_stable"} <= set(site.op.attributes) and site.integer("is_stable"))
    x, *others = site.args
    key = "select(compare NE({0},{0}),nan,select(compare EQ({0},0),0,{0}))"
    float_order = f"compare LT TOTALORDER({key.format('$0')},{key.format('$1')})"
    need(
        region_formula(site.op.regions[0]) == (float_order if is_float(site.type_of(x).dtype) else "compare LT($0,$1)")
    )
    axis = site.integer("dimension") % site.type.rank
    if not others:
        return site.add("Sort", [x], axis)
    need(len(others) == 1 and site.node(others[0])[:3] == ("Iota", (), ("s32", site.type.shape, axis)))
    need(not list(site.op.results[0].uses))
    return site.add("ArgSort", [x], axis)


@decodes("gather", "dimension_numbers slice_sizes indices_are_sorted")
def _gather(site: Site) -> int:
    numbers = stablehlo.GatherDimensionNumbers(site.op.attributes["dimension_numbers"])
    x, indices = site.args
    need(numbers.start_index_map == numbers.collapsed_slice_dims)
    if len(numbers.start_index_map) == site.type_of(x).rank > 1:
        need(numbers.index_vector_dim == site.type_of(indices).rank - 1)
        return site.add("GatherPoints", site.args)
    paired = dict(zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True))
    scalars, spec = _by_labels(site, numbers.start_index_map, paired, numbers.offset_dims, numbers.index_vector_dim)
    return site.add("Gather", [x, scalars], spec)


@decodes("scatter", "scatter_dimension_numbers indices_are_sorted unique_indices")
def _scatter(site: Site) -> int:
    """A scatter with a promise about its indices stays as it is, since a GPU makes use of the promise."""
    numbers = stablehlo.ScatterDimensionNumbers(site.op.attributes["scatter_dimension_numbers"])
    need(len(site.args) == 3 and numbers.scattered_dims_to_operand_dims == numbers.inserted_window_dims)
    need(not any(site.integer(name) for name in ("indices_are_sorted", "unique_indices") if name in site.op.attributes))
    need(combiner(site, 0) == "Add")
    paired = dict(zip(numbers.scatter_indices_batching_dims, numbers.input_batching_dims, strict=True))
    scalars, spec = _by_labels(
        site, numbers.inserted_window_dims, paired, numbers.update_window_dims, numbers.index_vector_dim
    )
    return site.add("ScatterAdd", [site.args[0], scalars, site.args[2]], spec)


def _by_labels(
    site: Site, indexed: Sequence[int], paired: dict[int, int], window_axes: Sequence[int], vector_axis: int
) -> tuple[int, str]:
    """The indices of a gather or a scatter as scalars, and its spec. One that takes part of a row gets a wrong type."""
    need(len(indexed) == 1)
    rank, index_shape = site.type_of(site.args[0]).rank, site.type_of(site.args[1]).shape
    index_axes = einsum.without(range(len(index_shape)), [vector_axis])
    index_labels = [paired.get(axis, rank + axis) for axis in index_axes]
    whole, batch = iter(einsum.without(range(rank), [*indexed, *paired.values()])), iter(index_labels)
    rows = [next(whole if axis in window_axes else batch) for axis in range(len(window_axes) + len(index_labels))]
    scalars = site.add("Reshape", [site.args[1]], tuple(index_shape[axis] for axis in index_axes))
    return scalars, einsum.spec_of(range(rank), index_labels, rows)
