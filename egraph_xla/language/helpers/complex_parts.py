"""Complex numbers"""

from functools import lru_cache

import numpy as np

from egraph_xla.ir.dtypes import DTYPES, real_part
from egraph_xla.ir.types import Literal, TensorType
from egraph_xla.language.helpers.builders import convert
from egraph_xla.language.helpers.registry import helper
from egraph_xla.language.terms import Term, make, splat
from egraph_xla.ops import OPS, Trait, ops_with

# Each part of the result is the same op on that part of the complex operands.
_LINEAR = ops_with(Trait.PICKS) | {"Negate", "Select", "Concatenate", "Pad", "Reduce"}
_DEEPEST = 100  # for Python's stack

_Part = Term | bool


@helper()
def complex_parts(z: Term) -> tuple[_Part, ...]:
    """The real and the imaginary part, from before the ops that treat both alike. One that is all zeros is false."""
    return _parts(z, _DEEPEST)


@lru_cache(maxsize=1024)
def _parts(z: Term, depth: int) -> tuple[_Part, ...]:
    made, type = z.made, _real_type(z)
    if made.op == "Complex":
        return tuple(not _is_zero(part) and part for part in made.args)
    if made.op == "Constant":
        elements = made.attrs[0].elements
        literals = (Literal(type, Literal.of(np.array(own)).data) for own in (elements.real, elements.imag))
        return tuple(bool(own.elements.any()) and make("Constant", own) for own in literals)
    if made.op == "Convert" and depth:
        (x,) = made.args
        parts = _parts(x, depth - 1) if _is_complex(x) else (x, False)
        return tuple(isinstance(own, Term) and convert(own, type.dtype) for own in parts)
    if made.op in _LINEAR and "Multiply" not in made.attrs and depth:
        return tuple(_on_part(made, which, depth - 1) for which in range(2))
    return make("Real", z), make("Imag", z)


def _on_part(made: Term, which: int, depth: int) -> _Part:
    parts = {arg: _parts(arg, depth)[which] for arg in made.args if _is_complex(arg)}
    if not any(parts.values()):
        return False
    args = [parts[arg] or splat(0, _real_type(arg)) if arg in parts else arg for arg in made.args]
    return make(made.op, *OPS[made.op].grouped(args), *made.attrs)


def _is_complex(x: Term) -> bool:
    return DTYPES[x.type.dtype].kind == "complex"


def _is_zero(x: Term) -> bool:
    return x.made.op == "Constant" and not x.made.attrs[0].elements.any()


def _real_type(z: Term) -> TensorType:
    return TensorType(real_part(z.type.dtype), z.type.shape)
