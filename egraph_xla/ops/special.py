"""The rarer elementwise ops. No built-in rule is about them, but a loop that holds one can still become a kernel."""

import math
from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np

from egraph_xla.ir.dtypes import DTYPES, integer_range, is_float
from egraph_xla.ir.types import Array, TensorType
from egraph_xla.ops.elementwise import COMPARISONS, FLOAT, INTEGER, Compare, Function
from egraph_xla.ops.libraries import CALL_ATTRIBUTES, write_call
from egraph_xla.ops.record import OPS, Trait, define, require
from egraph_xla.ops.services import Coder, Emitter, Lanes, Site, Value, need
from egraph_xla.ops.values import widened

_HIGHEST = "#stablehlo.result_accuracy<mode = #stablehlo.result_accuracy_mode<HIGHEST>>"


class Rare(Function):
    is_internal = True

    def __init__(
        self, signature: str, kinds: tuple[str, ...], value: Callable[..., Any], native: Any, **how: Any
    ) -> None:
        super().__init__(signature, kinds, value, native, frequency=0, **how)

    def type(self, first: TensorType, *others: TensorType) -> TensorType:
        require(
            DTYPES[first.dtype].bits >= (32 if DTYPES[first.dtype].kind == "float" else 8), "the type is too narrow"
        )
        return super().type(first, *others)


class _Variant(Rare):
    """Another spelling of the function `of`, with the same native form."""

    def __init__(self, name: str, of: Function, value: Callable[..., Any], **how: Any) -> None:
        super().__init__(f"{name} x", FLOAT, value, "", traits=Trait.APPROXIMATE, **how)
        self._of = of

    def functions(self, dtype: str) -> tuple[str, ...]:
        return (self._of.name,)

    def native(self, code: Coder, *operands: Lanes) -> Lanes:
        return self._of.native(code, *operands)


class AtHighest(_Variant):
    """With the highest accuracy, as newer versions of JAX ask for in `jax.scipy`. XLA's is no higher on a CPU."""

    reads = "result_accuracy"

    def __init__(self, of: Any) -> None:
        super().__init__(f"{of.name}AtHighest", of, of.value, mlir=of.mlir_names[0], in_f64=of.kind_in_f64)

    def read(self, site: Site) -> int:
        need(site.text("result_accuracy") == _HIGHEST)
        return site.add(self.name, site.args)

    def write(self, out: Emitter, x: Value) -> Value:
        return out.create(self.mlir, [x], result_accuracy=_HIGHEST)


class InJaxlib(_Variant):
    """As newer versions of JAX lower the function `of` for a CPU."""

    reads = CALL_ATTRIBUTES

    def __init__(self, of: Rare, value: Callable[..., Any]) -> None:
        super().__init__(f"{of.name}Call", of, value, work="library_call", mlir="stablehlo.custom_call")
        self._target = f"cpu_{of.name.lower()}_ffi"

    def read(self, site: Site) -> int:
        need(site.pure_routine() == self._target)
        return site.add(self.name, site.args)

    def write(self, out: Emitter, x: Value) -> Value:
        return write_call(out, self._target, [x], [out.type], "", 0)[0]


def _from_scipy(name: str) -> Callable[[Array], Any]:
    return lambda x: getattr(import_module("scipy.special"), name)(x.astype(np.float64))


def _unsigned(x: Array) -> Array:
    return x.view(f"u{x.itemsize}")


def _leading_zeros(x: Array) -> Any:
    return sum((_unsigned(x) >> shift == 0).astype(int) for shift in range(8 * x.itemsize))


def _fused(x: Array, y: Array, z: Array) -> Any:
    """The products of halves are exact, so what cancels does so exactly."""
    xs, ys = (((high := own.astype(np.float32).astype(np.longdouble)), own - high) for own in (x, y))
    total = sum((a * b for a in xs for b in ys), z.astype(np.longdouble))
    return np.where(np.isfinite(total) & (x * y != 0), total, x.astype(np.longdouble) * y + z)


def _next_after(x: Lanes, y: Lanes) -> Lanes:
    bits, target = (own.bitcast(f"s{x.bits}") for own in (x, y))
    low, high = integer_range(bits.dtype)
    size, other = bits & high, target & high  # a subnormal number may compare as zero
    grows = ((bits ^ target) >= 0) & (other > size)
    moved = size.equals(0).select(target & low | 1, bits + grows.select(bits.like(1), -1))
    found = (bits.equals(target) | (size | other).equals(0)).select(target, moved).bitcast(x.dtype)
    return (x.is_nan() | y.is_nan()).select(math.nan, found)


def _digamma(x: Array) -> Any:
    """SciPy's own reflection loses digits near the poles."""
    wide = x.astype(np.float64)
    found, turn = _from_scipy("digamma")(np.where(x < 0, 1 - wide, wide)), wide - np.rint(wide)
    return np.where(x > 0, found, np.where(turn == 0, np.nan, found - np.pi / np.tan(np.pi * turn)))


def _in_c(signature: str, value: Callable[..., Any], name: str, dialect: str = "chlo") -> Rare:
    mlir = f"{dialect}.{signature.split()[0].lower()}"
    return Rare(signature, FLOAT, value, name, traits=Trait.APPROXIMATE, work="library_call", mlir=mlir)


def _log_gamma(x: Array) -> Any:
    """SciPy's loses digits near the zeros at 1 and 2, so Taylor's series is taken there."""
    wide, powers = x.astype(np.float64), np.arange(2, 32)
    zero = np.where(wide < 1.5, 1, 2)
    step = np.where(is_near := abs(wide - zero) < 0.25, wide - zero, 0)
    series = np.polynomial.polynomial.polyval(-step, [0, np.euler_gamma, *_from_scipy("zeta")(powers) / powers])
    near = series + np.log1p(step) * (zero == 2)
    return np.where(np.isinf(x), np.inf, np.where(is_near, near, _from_scipy("gammaln")(x)))


for _record in (
    Rare("Popcnt x", INTEGER, lambda x: np.bitwise_count(_unsigned(x)), lambda x: x.intrinsic("ctpop")),
    Rare("CountLeadingZeros x", INTEGER, _leading_zeros, lambda x: x.intrinsic("ctlz", flag=True)),
    Rare("NextAfter x y", FLOAT, np.nextafter, _next_after, mlir="chlo.next_after", weight=8),
    Rare("Fma x y z", FLOAT, _fused, lambda x, y, z: x.intrinsic("fma", y, z)),
    _in_c("Log2 x", np.log2, "log2", "stablehlo"),
    _in_c("Exp2 x", np.exp2, "exp2", "stablehlo"),
    _in_c("Sinh x", np.sinh, "sinh"),
    _in_c("Cosh x", np.cosh, "cosh"),
    _in_c("Atan x", np.arctan, "atan"),
    _in_c("Asinh x", np.arcsinh, "asinh"),
    _in_c("Acosh x", np.arccosh, "acosh"),
    _in_c("Atanh x", np.arctanh, "atanh"),
    _in_c("Erfc x", np.vectorize(math.erfc, [float]), "erfc"),
    _lgamma := _in_c("Lgamma x", _log_gamma, "lgamma"),
    _psi := _in_c("Digamma x", _digamma, ""),
    InJaxlib(_lgamma, _log_gamma),
    InJaxlib(_psi, _digamma),
    *(AtHighest(OPS[name]) for name in ("Exponential", "ExponentialMinusOne", "Log", "LogPlusOne", "Tanh")),
):
    define(_record)


def in_total_order(x: Lanes) -> Lanes:
    """Integers that are ordered as these floats are in IEEE total order."""
    bits = x.bitcast(f"s{x.bits}")
    return (bits < 0).select(bits ^ integer_range(bits.dtype)[1], bits)


@define
class CompareTotally(Compare):
    """`Compare` of floats in IEEE total order."""

    mlir, frequency, is_internal = "stablehlo.compare", 0, True

    def type(self, x: TensorType, y: TensorType, direction: str) -> TensorType:
        require(is_float(x.dtype), "needs floats")
        return super().type(x, y, direction)

    def value(self, x: Array, y: Array, direction: str) -> Any:
        bits = (own.view(f"i{own.itemsize}") for own in map(widened, (x, y)))
        return COMPARISONS[direction](*(np.where(own < 0, own ^ np.iinfo(own.dtype).max, own) for own in bits))

    def element(self, code: Coder, at: Any, x: Any, y: Any, direction: str) -> Lanes:
        return in_total_order(x[at]).compare(direction, in_total_order(y[at]))

    def read(self, site: Site) -> int:
        need(site.words("compare_type") == ("TOTALORDER",))
        return site.add(self.name, site.args, *site.words("comparison_direction"))

    def write(self, out: Emitter, x: Value, y: Value, direction: str) -> Value:
        attribute, order = f"#stablehlo<comparison_direction {direction}>", "#stablehlo<comparison_type TOTALORDER>"
        return out.create(self.mlir, [x, y], comparison_direction=attribute, compare_type=order)
