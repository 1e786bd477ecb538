"""Elementary functions in registers. Each has one form for any number of lanes, so equal arguments give equal results.

Those that XLA has in vectors are written here. The others come from the built-in rules, or from C.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from egraph_xla.ir.dtypes import float_info
from egraph_xla.ir.graph import PARAMETER, ROOT, Graph, Node
from egraph_xla.ir.types import Literal, TensorType
from egraph_xla.language import library
from egraph_xla.lowering.native.lanes import Lanes
from egraph_xla.ops import OPS
from egraph_xla.ops.kernels import Forms
from egraph_xla.search.rewriting import rewrite

# In two pieces. The first has so few bits that its products with exponents are exact.
_LOG_OF_TWO = {"f32": (0.693145751953125, 1.4286068203094173e-06), "f64": (0.6931471803691238, 1.9082149292705877e-10)}
_EXPONENTIAL_DEGREE, _LOGARITHM_TERMS = {"f32": 7, "f64": 13}, {"f32": 4, "f64": 10}  # of Taylor's series
_MODERATE = 40  # beyond it, the larger of exp(x) and 1 hides the other in an f64
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)  # the even numbers
_DIGAMMA_ROOT = 1.4616321449683622, 9.549995429965697e-17  # in two pieces
_DIGAMMA_SHIFT = 10  # from there on, those give all the digits of an f64


def apply(code: Any, op: str, operands: Sequence[Lanes], forms: Forms) -> Lanes:
    if op in _WRITTEN_HERE:
        return _WRITTEN_HERE[op](*operands)
    if op == "Remainder":
        return _remainder(code, *operands)
    dtype, last, graph = operands[0].dtype, operands[-1].known, None
    if op == "Power" and forms.has_fixed_powers and last is not None and last.size == 1:
        graph = _by_the_rules("scalar.egg", op, dtype, Literal.of(last[0]))
    if not graph and ((op, dtype) in forms.in_vectors or not OPS[op].in_c):
        graph = _by_the_rules("functions.egg", op, dtype)
    return _evaluated(code, graph, operands) if graph else operands[0].library(OPS[op].in_c, *operands[1:])


@cache
def _by_the_rules(file: str, op: str, dtype: str, last: Literal | None = None) -> Graph | None:
    """What the rules of one file make of the op alone. Its `last` operand may be a constant."""
    type, count = TensorType(dtype, ()), len(OPS[op].operands)
    operands = [Node(PARAMETER, (), (ROOT, at), type) for at in range(count)]
    operands[-1:] = [Node("Constant", (), (last,), type)] if last else operands[-1:]
    nodes = (*operands, Node(op, tuple(range(count)), (), type))
    graph = rewrite(Graph(nodes, (count,)), library.built_in_rules("standard", file), heeds_worth=False)
    return graph if graph.nodes != nodes else None


def _evaluated(code: Any, graph: Graph, operands: Sequence[Lanes]) -> Lanes:
    """Those forms are as accurate with their products and sums fused."""
    nodes, values = graph.nodes, list[Lanes]()
    uses = Counter(arg for node in nodes for arg in node.args)
    for node in nodes:
        products = [arg for arg in node.args if nodes[arg].op == "Multiply" and uses[arg] == 1]
        if node.op == PARAMETER:
            values.append(operands[node.attrs[1]])
        elif node.op == "Add" and products:
            x, y = (values[arg] for arg in nodes[products[0]].args)
            values.append(x.multiply_add(y, values[node.args[node.args[0] == products[0]]]))
        else:
            arrays = [code.computed(nodes[arg].type, lambda _, own=values[arg]: own) for arg in node.args]
            values.append(OPS[node.op].element(code, (), *arrays, *node.attrs))
    return values[graph.results[0]]


def _polynomial(x: Lanes, coefficients: Sequence[float]) -> Lanes:
    """By Estrin's scheme, whose steps do not wait for each other."""
    terms = [x.like(own) for own in coefficients]
    while len(terms) > 1:
        pairs = zip(terms[::2], terms[1::2], strict=False)
        terms, x = [high.multiply_add(x, low) for low, high in pairs] + terms[len(terms) // 2 * 2 :], x * x
    return terms[0]


def _layout(x: Lanes) -> tuple[str, int, int]:
    """The type of its bits, the number of them after the point, and the bias of its exponent."""
    return f"u{x.bits}", int(float_info(x.dtype).nmant), int(float_info(x.dtype).maxexp) - 1


def _growth(x: Lanes, offset: int) -> tuple[Lanes, Lanes]:
    """exp(x) is one more than the first, times a power of two. The second ends in its exponent plus `offset`."""
    (whole, mantissa, _), (high, low) = _layout(x), _LOG_OF_TWO[x.dtype]
    rounder = 1.5 * 2.0**mantissa + offset
    rounded = x.multiply_add(1 / math.log(2), rounder)
    octaves = rounded - rounder
    rest = octaves.multiply_add(-low, octaves.multiply_add(-high, x))
    series = [1 / math.factorial(power) for power in range(2, _EXPONENTIAL_DEGREE[x.dtype] + 1)]
    return (rest * rest).multiply_add(_polynomial(rest, series), rest), rounded.bitcast(whole)


def _exponential(x: Lanes) -> Lanes:
    """The power of two comes in two factors, so that neither overflows."""
    _, mantissa, bias = _layout(x)
    limit = math.log(2) * (bias + mantissa + 4)
    x = (x > limit).select(limit, x)
    growth, exponent = _growth((x < -limit).select(-limit, x), 2 * bias)
    first, second = ((own << mantissa).bitcast(x.dtype) for own in (exponent >> 1, exponent - (exponent >> 1)))
    return growth.multiply_add(first, first) * second


def _moderate_exponential_minus_one(x: Lanes) -> Lanes:
    """For |x| up to `_MODERATE`."""
    _, mantissa, bias = _layout(x)
    growth, exponent = _growth(x, bias)
    power = (exponent << mantissa).bitcast(x.dtype)
    return growth.multiply_add(power, power - 1)


def _exponential_minus_one(x: Lanes) -> Any:
    moderate = _moderate_exponential_minus_one((x < -_MODERATE).select(-_MODERATE, x))
    return x.equals(0).select(x, (x > _MODERATE).select(_exponential(x), moderate))


def _tanh(x: Lanes) -> Lanes:
    doubled = abs(x) * 2
    grown = _moderate_exponential_minus_one((doubled > _MODERATE).select(_MODERATE, doubled))
    return (grown / (grown + 2)).intrinsic("copysign", x)


def _logarithm(x: Lanes, extra: Lanes | float = -0.0) -> Any:
    """The small `extra` is added before the last rounding."""
    (whole, mantissa, bias), (high, low) = _layout(x), _LOG_OF_TWO[x.dtype]
    is_subnormal = x < float(float_info(x.dtype).tiny)
    root_half, one, large = (x.like(own).bitcast(whole) for own in (math.sqrt(0.5), 1, 2.0**mantissa))
    moved = is_subnormal.select(x * 2.0**mantissa, x).bitcast(whole) + (one - root_half)
    excess = ((moved & (1 << mantissa) - 1) + root_half).bitcast(x.dtype) - 1
    offset = is_subnormal.select(x.like(2.0**mantissa + bias + mantissa), 2.0**mantissa + bias)
    exponent = (moved >> mantissa | large).bitcast(x.dtype) - offset
    ratio = excess / (excess + 2)
    series = _polynomial(ratio * ratio, [-2 / (2 * term + 3) for term in range(_LOGARITHM_TERMS[x.dtype])])
    bend = ratio * (ratio * ratio).multiply_add(series, excess)
    found = exponent.multiply_add(high, excess - (bend - exponent.multiply_add(low, extra)))
    return (x > 0).select(x.equals(np.inf).select(x, found), x.equals(0).select(x.like(-np.inf), np.nan))


def _logarithm_plus_one(x: Lanes) -> Any:
    total = x + 1
    return total.equals(1).select(x, _logarithm(total, (x - (total - 1)) / total))


def _remainder(code: Any, x: Lanes, y: Lanes) -> Lanes:
    """Of two f32 it is exact in f64, unless the quotient is huge."""
    if x.dtype != "f32":
        return x.library("fmod", y) if x.kind == "float" else x % y
    quotient = (x.convert("f64") / y.convert("f64")).intrinsic("trunc")
    rest = (x.convert("f64") - quotient * y.convert("f64")).convert("f32").intrinsic("copysign", x)
    is_rare = ~((abs(quotient) < 2.0**28) & (abs(y) > 2.0**-100))  # or the result could be subnormal
    found = code.variable((abs(x) < abs(y)).select(x, rest), rest.width)
    code.when(is_rare.any(), lambda: found.set(x.library("fmod", y)))
    result: Lanes = found.get()
    return result


def _digamma(x: Lanes) -> Any:
    """As its difference from the value at its positive root, so that no terms cancel there."""

    wide, (root, root_low) = x.convert("f64"), _DIGAMMA_ROOT
    positive = (wide < 0).select(1 - wide, wide)
    distance, far, far_root = positive - root - root_low, positive + _DIGAMMA_SHIFT, root + _DIGAMMA_SHIFT
    series = [0.0, *(-b / (2 * n) for n, b in enumerate(_BERNOULLI, 1))]
    found = _polynomial(1 / (far * far), series) - np.polyval(series[::-1], far_root**-2)
    found += distance / far / (2 * far_root) + _logarithm_plus_one(distance / far_root)
    for step in reversed(range(_DIGAMMA_SHIFT)):
        found += distance / (positive + step) / (root + step)
    turn = wide - wide.intrinsic("rint")
    found = (wide < 0).select(found - math.pi / (turn * math.pi).library("tan"), found)
    return wide.equals(np.inf).select(wide, ((wide <= 0) & turn.equals(0)).select(np.nan, found)).convert(x.dtype)


_WRITTEN_HERE: dict[str, Callable[..., Lanes]] = {
    "Exponential": _exponential,
    "ExponentialMinusOne": _exponential_minus_one,
    "Logistic": lambda x: 1 / (_exponential(-x) + 1),
    "Tanh": _tanh,
    "Log": _logarithm,
    "LogPlusOne": _logarithm_plus_one,
    "Digamma": _digamma,
}
