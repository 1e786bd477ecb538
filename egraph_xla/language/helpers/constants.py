"""Constants"""

import math
from typing import Any

import numpy as np

from egraph_xla.ir.dtypes import DTYPES, float_info, is_float, is_integer
from egraph_xla.ir.types import Literal, Number, Shape, TensorType
from egraph_xla.language.helpers.registry import helper
from egraph_xla.language.terms import Reject, Term, Unknown, make, splat
from egraph_xla.ops import OPS, Trait, evaluate, reduction
from egraph_xla.ops.values import widened

LARGEST_FOLDED = 1 << 14


@helper()
def full(value: Number, dtype: str, shape: Shape) -> Term:
    """A splat."""
    return splat(value, TensorType(dtype, shape))


@helper()
def like(value: Number, x: Term) -> Term:
    """A splat with the type and shape of `x`."""
    return splat(value, x.type)


@helper()
def array(dtype: str, items: tuple[Any, ...]) -> Term:
    """A constant from nested lists."""
    with np.errstate(all="ignore"):
        return make("Constant", Literal.of(np.array(items).astype(DTYPES[dtype].numpy)))


@helper()
def identity(combiner: str, x: Term) -> Number:
    """The value that `combiner` leaves every element of `x`'s type unchanged by."""
    if combiner not in reduction.COMBINERS or (DTYPES[x.type.dtype].kind == "complex" and combiner != "Add"):
        raise Reject
    return reduction.identity(combiner, x.type.dtype)


@helper()
def fold(term: Term) -> Term:
    """One op on constants, computed. Splats stay splats, and large or approximate results are refused."""
    literals = [arg.attrs[0] for arg in term.args]
    op = OPS[term.op]
    if Trait.APPROXIMATE in op.traits or term.type.parts or any(map(_has_subnormals, literals)):
        raise Reject
    # A device keeps the payload of a NaN here, and NumPy may not.
    if Trait.KEEPS_PAYLOAD in op.traits and any(np.isnan(widened(literal.elements)).any() for literal in literals):
        raise Reject
    if literals and all(literal.is_splat for literal in literals) and (op.elementwise or Trait.VIEW in op.traits):
        elements = [Literal(literal.type.with_shape(()), literal.data).array for literal in literals]
        value = Literal(
            term.type, (evaluate(op.name, elements, term.attrs) if op.elementwise else elements[0]).tobytes()
        )
    elif max(x.type.size for x in (term, *term.args)) <= LARGEST_FOLDED:
        value = Literal.of(evaluate(op.name, [literal.array for literal in literals], term.attrs))
    else:
        raise Reject
    if _has_subnormals(value):
        raise Reject
    return make("Constant", value)


def _has_subnormals(literal: Literal) -> bool:
    """Devices differ on whether these are zero, so folding leaves them to the device."""
    if not is_float(literal.type.dtype):
        return False
    magnitudes = abs(widened(literal.elements))
    return bool(((magnitudes > 0) & (magnitudes < float(float_info(literal.type.dtype).smallest_normal))).any())


@helper()
def counts_along(literal: Literal, axis: int) -> bool:
    """Whether an integer constant is 0, 1, 2, ... along `axis`, whatever the other indices."""
    if literal.is_splat or not is_integer(literal.type.dtype) or literal.first:
        return False
    return bool((np.moveaxis(widened(literal.array), axis, -1) == np.arange(literal.type.shape[axis])).all())


@helper()
def is_identity_matrix(literal: Literal) -> bool:
    """Whether a constant is a square matrix with ones on its diagonal and +0 elsewhere."""
    shape = literal.type.shape
    if literal.is_splat or len(shape) != 2 or shape[0] != shape[1]:
        return False
    return literal.data == np.eye(shape[0]).astype(DTYPES[literal.type.dtype].numpy).tobytes()


@helper()
def is_zeros(x: Term) -> bool:
    """Whether `x` is a splat of 0."""
    return x.made.op == "Constant" and x.made.attrs[0].is_splat and x.made.attrs[0].first == 0


@helper()
def is_finite_number(value: Number) -> bool:
    """Whether a number is real and neither infinite nor NaN."""
    return not isinstance(value, complex) and -math.inf < value < math.inf


@helper()
def is_positive_or_plus_zero(value: Number) -> bool:
    """Whether a real number is +0 or greater."""
    return not isinstance(value, complex) and value >= 0 and repr(value) != "-0.0"


@helper()
def exact_log2(value: Number) -> int:
    """`n` where `value` is 2 to the power `n`."""
    if isinstance(value, Unknown):
        return value.exact_log2()
    if isinstance(value, complex) or not value > 0 or math.frexp(value)[0] != 0.5 or value != float(value):
        raise Reject
    return math.frexp(value)[1] - 1
