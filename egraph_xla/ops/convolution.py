"""Convolutions, in any rank and layout."""

import re
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from egraph_xla.ir import einsum
from egraph_xla.ir.types import Array, Shape, TensorType
from egraph_xla.ops.accumulators import HARMLESS_CHAIN, summing_in_lanes
from egraph_xla.ops.dots import PRECISIONS, XLA_BLOCK, precision_config, read_precision, require_operands
from egraph_xla.ops.movement import pad, padded_shape
from egraph_xla.ops.record import Op, Summing, Trait, define, require
from egraph_xla.ops.services import At, Choices, Coder, Draw, Elements, Emitter, Lanes, Site, Use, Value, need
from egraph_xla.ops.values import accumulator
from egraph_xla.ops.windows import padded_array, window_counts
from egraph_xla.ops.work import VECTOR, Work, add, copied, rounded_up


class Window(NamedTuple):
    """One number for each spatial axis in each field."""

    strides: Shape
    low: Shape
    high: Shape
    input_dilation: Shape
    kernel_dilation: Shape


class Groups(NamedTuple):
    features: int
    batch: int


def _cropped(out: Emitter, x: Value, labels: Sequence[str], window: Window) -> tuple[Value, Window]:
    """`x` without what negative padding removes, and the window that is left."""
    shape = out.type_of(x).shape
    starts, limits, lows, highs = [0] * len(shape), list(shape), [], []
    for label, (low, high) in enumerate(zip(window.low, window.high, strict=True)):
        axis = labels.index(str(label))
        starts[axis] = min(max(0, -low), shape[axis])
        limits[axis] = max(starts[axis], shape[axis] + min(0, high))
        zeros = low + shape[axis] + high - (limits[axis] - starts[axis])
        lows.append(min(max(0, low), zeros))
        highs.append(zeros - lows[-1])
    sliced = out.emit("Slice", [x], tuple(starts), tuple(limits), (1,) * len(shape))
    return sliced, window._replace(low=tuple(lows), high=tuple(highs))


class _ByGroups:
    """An array to write to, with one axis for the group and one for the place within it instead of `axis`."""

    def __init__(self, out: Elements, axis: int, groups: int) -> None:
        self._out, self._axis = out, axis
        self.shape = (*out.shape[:axis], groups, out.shape[axis] // groups, *out.shape[axis + 1 :])

    def __setitem__(self, at: At, value: Lanes) -> None:
        axis = self._axis
        self._out[[*at[:axis], at[axis] * self.shape[axis + 1] + at[axis + 1], *at[axis + 2 :]]] = value


@define
class Convolution(Op):
    """`layout` is like "b01f,01io->b01f". `window` and `groups` are lists with named [fields](#fields)."""

    signature, traits = (
        "x w : layout window groups precision",
        Trait.CONTRACTION | Trait.ACCUMULATES | Trait.KERNEL | Trait.LIBRARY,
    )
    records: ClassVar = {"window": Window, "groups": Groups}
    reads = (
        "dimension_numbers window_strides padding lhs_dilation rhs_dilation window_reversal "
        "feature_group_count batch_group_count precision_config"
    )

    def type(
        self, x: TensorType, w: TensorType, layout: str, window: Window, groups: Groups, precision: str
    ) -> TensorType:
        require_operands(x, w, precision)
        strides, low, high, spread, gaps = window
        feature_groups, batch_groups = groups
        spatial = [str(axis) for axis in range(x.rank - 2)]
        x_labels, w_labels, result_labels = einsum.parse(layout)
        require(sorted(x_labels) == sorted(result_labels) == [*spatial, "b", "f"], "bad layout")
        require(sorted(w_labels) == [*spatial, "i", "o"], "bad kernel layout")
        xs, ws = dict(zip(x_labels, x.shape, strict=True)), dict(zip(w_labels, w.shape, strict=True))
        require(min(groups) == 1 and xs["f"] == ws["i"] * feature_groups, "features do not fit the groups")
        require(xs["b"] % batch_groups == 0 and ws["o"] % max(groups) == 0, "sizes do not divide into the groups")
        require(min(gaps, default=1) > 0, "dilations must be positive")
        extent = padded_shape(tuple(xs[s] for s in spatial), low, high, tuple(n - 1 for n in spread))
        require(min(extent, default=0) >= 0, "cropped to less than nothing")
        reach = tuple((ws[s] - 1) * gap + 1 for s, gap in zip(spatial, gaps, strict=True))
        sizes = dict(zip(spatial, window_counts(extent, reach, strides), strict=True))
        sizes.update(b=xs["b"] // batch_groups, f=ws["o"])
        return x.with_shape(sizes[label] for label in result_labels)

    def value(self, x: Array, w: Array, layout: str, window: Window, groups: Groups, precision: str) -> Array:
        strides, low, high, spread, gaps = window
        x_labels, w_labels, result_labels = einsum.parse(layout)
        spatial = [str(axis) for axis in range(x.ndim - 2)]
        x = accumulator(x).transpose(einsum.positions(["b", "f", *spatial], x_labels))
        w = accumulator(w).transpose(einsum.positions(["o", "i", *spatial], w_labels))
        x = pad(x, np.zeros((), x.dtype), (0, 0, *low), (0, 0, *high), (0, 0, *(n - 1 for n in spread)))
        reach = tuple((n - 1) * gap + 1 for n, gap in zip(w.shape[2:], gaps, strict=True))
        counts = window_counts(x.shape[2:], reach, strides)
        parts = []
        for x_part, w_part in zip(
            np.split(x, max(groups), int(Groups(*groups).features > 1)), np.split(w, max(groups)), strict=True
        ):
            total = np.zeros((len(x_part), len(w_part), *counts), x.dtype)
            for tap in np.ndindex(w.shape[2:]):
                starts = np.multiply(tap, gaps).astype(int)
                view = [slice(o, o + n * step, step) for o, n, step in zip(starts, counts, strides, strict=True)]
                total += np.einsum("bi...,oi->bo...", x_part[:, :, *view], w_part[:, :, *tap])
            parts.append(total)
        return np.concatenate(parts, 1).transpose(einsum.positions(result_labels, ["b", "f", *spatial]))

    def compute(
        self, code: Coder, out: Elements, x: Elements, w: Elements, layout: str, window: Window, groups: Groups, _: str
    ) -> None:
        (strides, low, high, spread, gaps), groups = window, Groups(*groups)
        x_labels, w_labels, result_labels = einsum.parse(layout)

        def of_x(amounts: Shape) -> Shape:
            return tuple(amounts[int(label)] if label.isdigit() else 0 for label in x_labels)

        padded = padded_array(code, x, 0, of_x(low), of_x(high), of_x(tuple(n - 1 for n in spread)))
        features = result_labels.index("f")
        results = _ByGroups(out, features, max(groups))
        kept = (*result_labels[:features], "g", *result_labels[features:])
        summed = einsum.without(x_labels, "b")
        terms = tuple(w.shape[w_labels.index("i" if label == "f" else label)] for label in summed)

        def factors(at: At) -> Any:
            place, tap = dict(zip(kept, at, strict=False)), dict(zip(summed, at[len(kept) :], strict=True))
            of_input = {str(n): place[str(n)] * strides[n] + tap[str(n)] * gaps[n] for n in range(len(gaps))}
            of_input["b"] = place["b"] + place["g"] * (groups.batch > 1) * out.shape[result_labels.index("b")]
            of_input["f"] = tap["f"] + place["g"] * (groups.features > 1) * w.shape[w_labels.index("i")]
            of_kernel = tap | {"i": tap["f"], "o": place["g"] * results.shape[features + 1] + place["f"]}
            return padded[[of_input[label] for label in x_labels]], w[[of_kernel[label] for label in w_labels]]

        over = tuple(range(len(kept), len(kept) + len(terms)))
        code.fold(
            results,
            results.shape + terms,
            over,
            factors,
            summing_in_lanes(code, x.dtype, block=XLA_BLOCK),
            is_closed=True,
        )

    def work(
        self, result: TensorType, x: TensorType, w: TensorType, layout: str, window: Window, groups: Groups, _: str
    ) -> Work:
        window, groups = Window(*window), Groups(*groups)
        x_labels, w_labels, result_labels = einsum.parse(layout)
        spatial = tuple(sorted(einsum.without(x_labels, "bf")))
        outputs = max(1, w.shape[w_labels.index("o")])
        per_group, depth = max(1, outputs // max(groups)), w.size // outputs
        inputs = max(1, w.shape[w_labels.index("i")])
        positions = result.size // per_group
        work: Work = {
            "convolution_launch": 1,
            "convolution_multiply_add": positions * depth * rounded_up(per_group, VECTOR),
            "convolution_tap": positions * depth / inputs,
            "convolution_weight": w.size,
            "convolution_result": positions * rounded_up(per_group, VECTOR),
        }
        if len(spatial) != 2 or per_group * max(groups) < 4 or groups.batch > 1 or max(window.input_dilation) > 1:
            # These go to a general kernel that copies each window out first.
            work = {"general_" + kind: amount for kind, amount in work.items() if kind != "convolution_result"}
            # On a CPU it computes every pair of batch groups, and masks.
            work["masked_multiply_add"] = work["general_convolution_multiply_add"] * (groups.batch - 1)
            if len(spatial) > 2:
                work["volume_convolution_element"] = work["general_convolution_tap"] * rounded_up(inputs, 8)
        elif max(groups) > 1:
            work["grouped_convolution_tap"] = work["convolution_tap"]
        add(work, copied(x, x_labels, ("b", *spatial, "f")))
        add(work, copied(w, w_labels, (*spatial, "i", "o")))
        add(work, copied(result, result_labels, ("b", *spatial, "f")))
        return work

    def flops(self, result: TensorType, x: TensorType, w: TensorType, layout: str, *_: Any) -> int:
        return 2 * result.size * w.size // max(1, w.shape[einsum.parse(layout)[1].index("o")])

    def summing(self, *_: Any, is_precise: bool) -> Summing:
        return Summing("convolution", HARMLESS_CHAIN)

    def read(self, site: Site) -> int:
        need(not any(site.integers("window_reversal")) and site.type.rank <= 12)
        printed = re.findall(r"\[([^]]*)]", site.text("dimension_numbers"))
        layout = "{},{}->{}".format(*(labels.replace(", ", "") for labels in printed))
        ones = (1,) * (site.type.rank - 2)
        strides, *dilations = (
            site.integers(name) or ones for name in ("window_strides", "lhs_dilation", "rhs_dilation")
        )
        groups = site.integer("feature_group_count"), site.integer("batch_group_count")
        window = (strides, *site.padding(len(ones)), *dilations)
        return site.add(self.name, site.args, layout, window, groups, read_precision(site))

    def write(
        self, out: Emitter, x: Value, w: Value, layout: str, window: Window, groups: Groups, precision: str
    ) -> Value:
        window, groups = Window(*window), Groups(*groups)
        if min((*window.low, *window.high), default=0) < 0 and max(window.input_dilation) == 1:
            # jax 0.10.2 on a CPU can read the wrong elements for negative padding, some of them outside the array.
            x, window = _cropped(out, x, einsum.parse(layout)[0], window)
        return out.create(
            "stablehlo.convolution",
            [x, w],
            dimension_numbers="#stablehlo.conv<[{}]x[{}]->[{}]>".format(*map(", ".join, einsum.parse(layout))),
            window_strides=window.strides,
            padding=out.padding(window.low, window.high),
            lhs_dilation=window.input_dilation,
            rhs_dilation=window.kernel_dilation,
            feature_group_count=groups.features,
            batch_group_count=groups.batch,
            precision_config=precision_config(precision),
        )

    def example(self, draw: Draw, x: Any) -> Any:
        require(x.type.rank >= 2, "needs a batch and features")
        if x.type.rank == 2:  # a volume, which the other ops hardly ever make
            x = draw.input(x.type.with_shape(draw.size() for _ in range(5)))
        spatial = [str(axis) for axis in range(x.type.rank - 2)]
        own, kernel, result = (draw.shuffled([*spatial, *pair]) for pair in ("bf", "io", "bf"))
        features, batch = (x.type.shape[own.index(label)] for label in "fb")
        groups = draw.random.choice([(1, 1), (features, 1), (1, batch)])
        sizes = {label: draw.random.randint(1, 3) for label in spatial}
        sizes |= {"i": features // max(1, groups[0]), "o": max(groups) * draw.random.randint(1, 2)}
        choices = ((1, 2), (0, 1, -1), (0, 1), (1, 1, 2), (1, 1, 2))
        window = tuple(draw.amounts(len(spatial), *amounts) for amounts in choices)
        w = draw.input(x.type.with_shape(sizes[label] for label in kernel))
        layout = "{},{}->{}".format(*map("".join, (own, kernel, result)))
        return draw.make(self.name, x, w, layout, window, groups, "DEFAULT")

    def operands_for(self, draw: Choices, result: TensorType) -> Use:
        require(result.rank > 2, "needs a spatial axis")
        spatial = [str(axis) for axis in range(result.rank - 2)]
        own, kernel, out = (draw.arrangement([*pair, *spatial], result.rank) for pair in ("bf", "io", "bf"))
        sizes = dict(zip(out, result.shape, strict=True))
        count = draw.choice([n for n in range(1, sizes["f"] + 1) if sizes["f"] % n == 0])
        groups = draw.choice([(1, 1), (count, 1), (1, count)])
        ws = {"i": draw.size(), "o": sizes["f"]} | {label: draw.integer(1) for label in spatial}
        xs, columns = {"b": sizes["b"] * groups[1], "f": ws["i"] * groups[0]}, []
        for label in spatial:
            step, spread, gap = draw.choice([draw.integer(1), ws[label]]), draw.integer(1), draw.integer(1)
            extent = (sizes[label] - 1) * step + (ws[label] - 1) * gap + draw.integer(1, step)
            low, high = draw.integer(None), draw.integer(None)
            xs[label] = max(1, (extent - low - high - 1) // spread + 1)
            columns.append((step, low, extent - low - (xs[label] - 1) * spread - 1, spread, gap))
        layout = "{},{}->{}".format(*map("".join, (own, kernel, out)))
        operands = [result.with_shape(xs[label] for label in own), result.with_shape(ws[label] for label in kernel)]
        return operands, (layout, tuple(zip(*columns, strict=True)), groups, draw.choice(PRECISIONS))
