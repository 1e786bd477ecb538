"""A running error analysis: regrouped sums and products, with the check that they have lost no digits.

Beside each value goes the *size* of the terms whose roundings it carries. A sum's size is that sum taken again over
the sizes of its terms, with random signs. A result that is far smaller than its size has lost digits.

Floats of up to 32 bits are carried in f64, so all but the worst cancellations stay below their last place.
"""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from egraph_xla.ir import einsum
from egraph_xla.ir.dtypes import DTYPES, float_info, is_inexact, real_part
from egraph_xla.ir.types import Shape
from egraph_xla.language.helpers.builders import arrange, broadcast, combine, convert, reduce_, reorder, reshape, widen
from egraph_xla.language.helpers.known import as_constant
from egraph_xla.language.terms import Term, make
from egraph_xla.ops import OPS, Trait, ops_with

_MOVING = ops_with(Trait.PICKS) | {"Concatenate", "Pad", "Select", "Negate"}
_SOLVES = ("LuSolve", "TriangularSolve")
_SCATTERS = ("ScatterAdd", "Scatter")
_ROUNDING = ("Add", "Subtract", "Multiply", "Divide", "Reduce", *_SCATTERS, "DotGeneral", *_SOLVES)
# f64 has 29 bits more than f32. By chance, one ordinary result in this many is that much smaller than its size.
_SPARE_IN_F64 = 2.0**28
# f64 has nothing wider. A whole result may lose this factor, and a part of it what chance gives once in so many calls.
_SAME_ORDER, _CALLS = 16, 256
_ALMOST_ZERO = 2.0**12  # times the smallest normal f64: an error that results near underflow have anyway
_MOST_WRITTEN_OUT = 4096  # weights; more would swell the module


class _Carried(NamedTuple):
    value: Term
    size: Term  # with either sign


def can_follow(term: Term) -> bool:
    """Whether the analysis knows how this op passes errors on."""
    if not any(is_inexact(own.type.dtype) for own in (term, *term.args)):
        return True
    if term.op == "Convert":
        source, target = (DTYPES[own.type.dtype].kind for own in (term.args[0], term))
        return source == target or not is_inexact(term.args[0].type.dtype)
    if term.op in ("Reduce", "Scatter"):
        return "Add" in term.attrs
    return not term.args or term.op in _MOVING or term.op in _ROUNDING


def is_carried_wider(dtype: str) -> bool:
    return real_part(dtype) != "f64"


def with_error_check(root: Term, given: Collection[Term] = (), written: Term | None = None) -> tuple[Term, Term | None]:
    """The value of `root`, and the pred that holds if it is accurate; or None if nothing after `given` rounds.

    `written` is the last op of the form that it replaces.
    """
    carried: dict[Term, _Carried] = {}
    for part in root.new_parts(set(given)):
        if is_inexact(part.type.dtype) and (part.op in _ROUNDING or not carried.keys().isdisjoint(part.args)):
            carried[part] = _Step(part, carried).result()
    if root not in carried:
        return root, None
    value = convert(carried[root].value, root.type.dtype)
    samples = [widen(value)]
    if written and not is_carried_wider(root.type.dtype):
        samples += _last_terms(root, given, written)
    largest = combine("Maximum", tuple(make("Abs", own) for own in samples))
    return value, _is_accurate(largest, make("Abs", carried[root].size), len(samples))


def _last_terms(root: Term, given: Collection[Term], written: Term) -> list[Term]:
    """The size of the terms of the written form's last sum, if `root` can give it: that form errs as much.

    It tells a result that is small by chance from one whose terms the written form had cancelled before.
    """
    parts = root.new_parts(set(given))
    operands = [arg for part in parts for arg in part.args]
    for at, x in enumerate(written.args if written.op == "DotGeneral" else ()):
        if operands.count(x) == 1 and x not in parts:
            copies = {x: _weighted(x, _summed_axes(written, at), len(parts))}
            for part in parts:
                copies[part] = Term(part.type, part.op, tuple(copies.get(arg, arg) for arg in part.args), part.attrs)
            return [copies[root]]
    return []


def _summed_axes(dot: Term, at: int) -> Shape:
    *labels, result = einsum.parse(dot.attrs[0])
    return einsum.positions(einsum.without(labels[at], result), labels[at])


def _wide(x: Term) -> Term:
    return convert(x, "c128" if DTYPES[x.type.dtype].kind == "complex" else "f64")


def _magnitude(x: Term) -> Term:
    return convert(make("Abs", x), x.type.dtype)


def _floor(dtype: str) -> float:
    """The size that stands for what underflow may have taken from a value."""
    info = float_info(dtype)
    return float(info.smallest_normal) / (1.0 if is_carried_wider(dtype) else float(info.eps))


class _Step:
    """One op, on the values and on the sizes."""

    def __init__(self, term: Term, carried: dict[Term, _Carried]) -> None:
        self._term, self._carried = term, carried
        self._dtype = widen(term).type.dtype  # of sizes
        self._values, self._sizes = [*term.args], [*term.args]
        for at, arg in enumerate(term.args):
            if is_inexact(arg.type.dtype):
                self._values[at], self._sizes[at] = carried.get(arg) or (_wide(arg), widen(arg))

    def result(self) -> _Carried:
        op, sizes = self._term.op, self._sizes
        if op == "Convert":
            return _Carried(self._values[0], convert(sizes[0], self._dtype))
        value = self._dot() if op == "DotGeneral" else self._on(self._values)
        if op in _MOVING:
            return _Carried(value, self._on(sizes))
        if op in ("Add", "Subtract"):
            return _Carried(value, make("Add", *map(_magnitude, sizes)))
        if op == "Multiply":
            return _Carried(value, make(op, self._factor(0), self._factor(1)))
        if op == "Divide":
            divisor = convert(self._values[1], self._dtype)
            return _Carried(value, make("Multiply", make(op, self._factor(0), divisor), make(op, sizes[1], divisor)))
        return _Carried(value, make("Add", _magnitude(self._probe()), _magnitude(convert(value, self._dtype))))

    def _on(self, operands: Sequence[Term]) -> Term:
        return make(self._term.op, *OPS[self._term.op].grouped(operands), *self._term.attrs)

    def _factor(self, at: int) -> Term:
        """The size of an operand that a product may bring back from underflow."""
        size = self._sizes[at]
        return make("Add", _magnitude(size), _floor(self._dtype)) if self._term.args[at] in self._carried else size

    def _dot(self) -> Term:
        """XLA stores the converted operands of a dot. Those of a sum it converts as it reads them."""
        *labels, result = einsum.parse(self._term.attrs[0])
        for at in (0, 1) if is_carried_wider(self._dtype) else ():
            own, x = labels[at], self._values[at]
            if not einsum.without(labels[1 - at], own):
                terms = make("Multiply", x, arrange(self._values[1 - at], labels[1 - at], own, x.type.shape))
                sums = reduce_(terms, "Add", einsum.positions(einsum.without(own, result), own))
                return reorder(sums, einsum.among(own, result), result)
        return self._on(self._values)

    def _probe(self) -> Term:
        """The op on the sizes, with random weights on the terms of each sum."""
        term, sizes = self._term, [*self._sizes]
        if term.op == "Reduce":
            at, axes = 0, tuple(sorted(term.attrs[1]))
        elif term.op in _SCATTERS:
            _, indices, updates = einsum.parse(term.attrs[0])
            at, axes = 2, einsum.positions(einsum.among(updates, indices), updates)
        elif term.op == "DotGeneral":
            sizes, at = [self._factor(0), self._factor(1)], int(sizes[1].type.size < sizes[0].type.size)
            axes = _summed_axes(term, at)
        else:
            at, is_from_left = len(sizes) - 1, term.op == "LuSolve" or term.attrs[2]
            sizes[at], axes = self._factor(at), (term.type.rank - 1 - is_from_left,)
        sizes[at] = _weighted(sizes[at], axes, len(self._carried))
        return self._on(sizes)


def _weighted(x: Term, axes: Shape, seed: int) -> Term:
    weights = convert(_noise(tuple(x.type.shape[axis] for axis in axes), seed), x.type.dtype)
    return make("Multiply", x, broadcast(weights, axes, x.type.shape))


def _noise(shape: Shape, seed: int) -> Term:
    """Fixed numbers of either sign, from 1 to 2 in size, so that no term goes unseen."""
    bits = make("Add", make("Iota", "u32", (math.prod(shape),), 0), (seed + 1) * 0x3C6EF372 % 2**32)
    for _ in range(2):
        bits = make("Multiply", bits, 0x9E3779B1)
        bits = make("Xor", bits, make("ShiftRightLogical", bits, 15))
    numbers = make("BitcastConvert", make("Or", make("And", bits, 0x807FFFFF), 0x3F800000), "f32")
    return reshape(
        as_constant(numbers) if numbers.type.size <= _MOST_WRITTEN_OUT else make("Materialize", numbers), shape
    )


def _is_accurate(value: Term, size: Term, samples: int) -> Term:
    """Each element of `value` is the largest of so many `samples`."""
    dtype, axes = size.type.dtype, tuple(range(size.type.rank))

    def holds(value: Term, size: Term, limit: float, slack: float) -> Term:
        is_near = make("Compare", make("Multiply", size, 1 / limit), make("Add", value, slack), "LE")
        return reduce_(make("And", is_near, make("IsFinite", size)), "And", tuple(range(size.type.rank)))

    if is_carried_wider(dtype):
        return holds(value, size, _SPARE_IN_F64, _floor(dtype))
    # The whole, each element, and each row, column and so on.
    others = [einsum.without(axes, [axis]) for axis in axes]
    checks = []
    for over in dict.fromkeys([axes, (), *others]):
        values, sizes = (reduce_(own, "Maximum", over) for own in (value, size))
        parts = values.type.size
        limit = _SAME_ORDER * (parts * _CALLS / _SAME_ORDER) ** (parts / (samples * size.type.size) * (parts > 1))
        checks.append(holds(values, sizes, limit, _floor(dtype) * _ALMOST_ZERO / limit))
    return combine("And", tuple(checks))
