"""Contractions and gathers, by axis labels"""

from collections.abc import Hashable

from egraph_xla.ir import einsum
from egraph_xla.language.helpers.builders import (
    Labels,
    arrange,
    convert,
    flatten,
    reduce_,
    reshape,
    widen,
    without_units,
)
from egraph_xla.language.helpers.registry import helper
from egraph_xla.language.terms import Term, make
from egraph_xla.ops.contraction import PRECISIONS


@helper()
def labels(spec: str) -> tuple[Labels, Labels, Labels]:
    """The labels of a spec's two operands and of its result."""
    return einsum.parse(spec)


@helper()
def spec(left: Labels, right: Labels, result: Labels) -> str:
    """The spec with these labels, which may be any values."""
    return einsum.spec_of(left, right, result)


@helper()
def labels_under(spec: str, result: Labels) -> tuple[Labels, Labels]:
    """The labels of a spec's operands when its result has the labels `result`. The others are made fresh."""
    left, right, own = einsum.parse(spec)
    names: dict[Hashable, Hashable] = dict(zip(own, result, strict=True))
    return tuple([names.get(x, (x,)) for x in left]), tuple([names.get(x, (x,)) for x in right])


@helper()
def finer(precision: str, other: str) -> str:
    """The higher of two precisions."""
    return max(precision, other, key=PRECISIONS.index)


def _sizes(*operands: tuple[Term, Labels]) -> dict[Hashable, int]:
    return {label: size for x, labels in operands for label, size in zip(labels, x.type.shape, strict=True)}


def _sum_unless_in(x: Term, labels: Labels, needed: Labels) -> tuple[Term, Labels]:
    x, labels = without_units(x, labels)
    lone = einsum.without(labels, needed)
    if not lone:
        return x, labels
    summed = reduce_(widen(x), "Add", einsum.positions(lone, labels))
    return convert(summed, x.type.dtype), einsum.among(labels, needed)


@helper()
def contract(x: Term, x_labels: Labels, y: Term, y_labels: Labels, result: Labels, precision: str) -> Term:
    """Any einsum of two terms: sums over the labels of one alone, then a dot or, if none is shared, a product."""
    sizes = _sizes((x, x_labels), (y, y_labels))
    x, x_labels = _sum_unless_in(x, x_labels, y_labels + result)
    y, y_labels = _sum_unless_in(y, y_labels, x_labels + result)
    kept = tuple([label for label in result if sizes[label] != 1])
    if einsum.without(x_labels, kept):
        product = make("DotGeneral", x, y, einsum.spec_of(x_labels, y_labels, kept), precision)
    else:
        shape = tuple([sizes[label] for label in kept])
        product = make("Multiply", arrange(x, x_labels, kept, shape), arrange(y, y_labels, kept, shape))
    return reshape(product, tuple([sizes[label] for label in result]))


@helper()
def contract_as_matrices(x: Term, x_labels: Labels, y: Term, y_labels: Labels, result: Labels, precision: str) -> Term:
    """`contract`, with the operands flattened to matrices if they share no axis of the result."""
    sizes = _sizes((x, x_labels), (y, y_labels))
    (x, x_labels), (y, y_labels) = without_units(x, x_labels), without_units(y, y_labels)
    summed = einsum.without(x_labels, result)
    rows, columns = einsum.among(x_labels, result), einsum.among(y_labels, result)
    kept, shape = rows + columns, tuple([sizes[label] for label in result])
    if not (summed and rows and columns and einsum.among(x_labels, y_labels) == summed):
        return reshape(contract(x, x_labels, y, y_labels, einsum.among(result, kept), precision), shape)
    x_groups, y_groups = (
        (free, summed) if own[-1] in summed else (summed, free) for own, free in ((x_labels, rows), (y_labels, columns))
    )
    matrices = flatten(x, x_labels, *x_groups), x_groups, flatten(y, y_labels, *y_groups), y_groups
    product = contract(*matrices, (rows, columns), precision)
    return arrange(reshape(product, tuple([sizes[label] for label in kept])), kept, result, shape)


@helper()
def contract_last_first(
    x: Term, x_labels: Labels, y: Term, y_labels: Labels, z: Term, z_labels: Labels, result: Labels, precision: str
) -> Term:
    """The einsum of three terms as x (y z)."""
    needed = x_labels + result
    # One layout for each pair, however it is reached, so that a chain has one class for each sub-chain.
    (y, y_labels), (z, z_labels) = sorted(
        [(y, y_labels), (z, z_labels)],
        key=lambda side: (not einsum.without(side[1][-1:], needed), -side[0].type.rank, side[0].id),
    )
    order = einsum.among(y_labels, z_labels) + einsum.without(y_labels, z_labels) + einsum.without(z_labels, y_labels)
    if not einsum.without(einsum.among(y_labels, z_labels), needed):
        order = y_labels if set(order) == set(y_labels) else z_labels if set(order) == set(z_labels) else order
    middle = einsum.among(order, needed)
    return contract(x, x_labels, contract(y, y_labels, z, z_labels, middle, precision), middle, result, precision)


@helper()
def gather(x: Term, x_labels: Labels, indices: Term, index_labels: Labels, result: Labels) -> Term:
    """`Gather`. If `x` lacks the indexed label, pass only its own labels as `result` and get it reordered."""
    sizes = _sizes((x, x_labels), (indices, index_labels))
    shape = tuple([sizes[label] for label in result])
    if not einsum.without(x_labels, result):
        return arrange(x, x_labels, result, shape)
    return make("Gather", x, indices, einsum.spec_of(x_labels, index_labels, result))
