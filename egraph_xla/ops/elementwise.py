"""Ops that work on each element alone. Where StableHLO leaves a result open, they follow XLA."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from egraph_xla.ir.dtypes import DTYPES, complex_of, integer_range, is_float, is_inexact, is_integer, name_of, real_part
from egraph_xla.ir.types import Array, Literal, TensorType
from egraph_xla.ops.batching import (
    Batching,
)
from egraph_xla.ops.record import OPS, Op, Trait, define, evaluate, require, shorthand
from egraph_xla.ops.services import At, Choices, Coder, Draw, Elements, Emitter, Lanes, Site, Use, Value, need
from egraph_xla.ops.values import widened
from egraph_xla.ops.work import Work, lanes, loop_kind

INTEGER = ("signed", "unsigned")
BITS = ("pred", *INTEGER)
FLOAT = ("float",)
INEXACT = ("float", "complex")
NUMBER = (*INTEGER, *INEXACT)
ORDERED = (*BITS, "float")
ANY = ("pred", *NUMBER)

COMPARISONS = {
    "EQ": np.equal,
    "NE": np.not_equal,
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
}
MIRRORED = {"EQ": "EQ", "NE": "NE", "LT": "GT", "LE": "GE", "GT": "LT", "GE": "LE"}
_ONE_AT_A_TIME = ("library_call", "sine", "wide_logarithm")  # the last two only before jaxlib 0.11
_DEAR_WORK = ("division", "function", *_ONE_AT_A_TIME)


class _EachElement(Op):
    batching = Batching()
    traits = Trait.ELEMENTWISE | Trait.LOCAL
    kind_of_work, kind_in_f64, weight = "arithmetic", "", 1.0

    def work(self, result: TensorType, *rest: Any) -> Work:
        return self._work(rest[len(self.operands) - 1], strided=False)

    def strided_work(self, result: TensorType, *rest: Any) -> Work:
        return self._work(rest[len(self.operands) - 1], strided=True)

    def _work(self, x: TensorType, strided: bool) -> Work:
        kind = "selection" if x.dtype == "pred" else (x.dtype == "f64" and self.kind_in_f64) or self.kind_of_work
        if self.name == "Exponential" and not is_float(x.dtype):
            return {"sine": lanes(x), "function": 2 * lanes(x)}
        if kind == "division" and not is_float(x.dtype):
            return {"library_call": x.size}
        if kind in _ONE_AT_A_TIME:
            return {kind: (x.size if kind == "wide_logarithm" else lanes(x)) * self.weight}
        return {(loop_kind(x) if strided else "") + kind: lanes(x) * self.weight}

    def flops(self, result: TensorType, *_: Any) -> int:
        return result.size


class Function(_EachElement):
    def __init__(
        self,
        signature: str,
        kinds: tuple[str, ...],
        function: Callable[..., Any],
        native: Callable[..., Lanes] | str,
        traits: Trait = Trait.NONE,
        work: str = "",
        result: Callable[[str], str] = str,
        mlir: str = "",
        frequency: float = 0.04,
        in_f64: str = "",
        weight: float = 1.0,
    ) -> None:
        """An op whose operands are of one type, which is of one of these `kinds`. It gives `result` of that type.

        `native` works on lanes, or names an elementary function as C does.
        """
        self._native, self.in_c = native, native if isinstance(native, str) else ""
        name, _, self.signature = signature.partition(" ")
        self.kind_of_work = work or ("function" if Trait.APPROXIMATE in traits else "arithmetic")
        self.kind_in_f64, self.weight = in_f64, weight
        self.traits |= traits | (Trait.DEAR if self.kind_of_work in _DEAR_WORK else Trait.NONE)
        self._kinds, self._function, self._result, self.mlir, self.frequency = kinds, function, result, mlir, frequency
        super().__init__(name)

    def type(self, first: TensorType, *others: TensorType) -> TensorType:
        require(all(other == first for other in others), "operand types differ")
        require(DTYPES[first.dtype].kind in self._kinds, "not defined for this element type")
        return TensorType(self._result(first.dtype), first.shape)

    def value(self, *operands: Array) -> Any:
        return self._function(*map(widened, operands))

    def element(self, code: Coder, at: At, *operands: Elements) -> Lanes:
        return self.on_lanes(code, *(x[at] for x in operands))

    def on_lanes(self, code: Coder, *operands: Lanes) -> Lanes:
        return self.native(code, *(x.widened() for x in operands)).convert(self._result(operands[0].dtype))

    def native(self, code: Coder, *operands: Lanes) -> Lanes:
        return code.function(self.name, *operands) if isinstance(self._native, str) else self._native(*operands)

    def example(self, draw: Draw, x: Any) -> Any:
        if DTYPES[x.type.dtype].kind not in self._kinds:
            x = draw.make("Convert", x, draw.dtype(*self._kinds))
        return draw.make(self.name, *draw.shuffled([x, *(draw.operand(x.type) for _ in self.operands[1:])]))

    def operands_for(self, draw: Choices, result: TensorType) -> Use:
        fitting = [name for name, own in DTYPES.items() if own.kind in self._kinds and self._gives(name, result.dtype)]
        return [TensorType(draw.element_type(fitting), result.shape)] * len(self.operands), ()

    def _gives(self, operand: str, result: str) -> bool:
        return (self._result is not complex_of or operand in ("f32", "f64")) and self._result(operand) == result


class Shift(Function):
    def value(self, *operands: Array) -> Any:
        # With the value at the top of 64 bits, one shift serves every width.
        spare = np.uint64(64 - DTYPES[name_of(operands[0].dtype)].bits)
        top, amount = (widened(operand).astype(np.uint64) << spare for operand in operands)
        return np.asarray(self._function(np.asarray(top), np.minimum(amount >> spare, 64))).astype(np.uint64) >> spare


def _extremum(pick: np.ufunc, zero_sign: np.ufunc) -> Callable[[Array, Array], Any]:
    def evaluate(x: Array, y: Array) -> Any:
        if x.dtype.kind != "f":
            return pick(x, y)
        zero = np.where(zero_sign(np.signbit(x), np.signbit(y)), -0.0, 0.0)
        return np.where((x == 0) & (y == 0), zero, pick(x, y))

    return evaluate


def _multiply(x: Array, y: Array) -> Any:
    if x.dtype.kind != "c":
        return np.multiply(x, y)
    # NumPy fuses these steps for some strides only, which would make a value depend on its layout.
    product = np.empty(x.shape, x.dtype)
    product.real, product.imag = x.real * y.real - x.imag * y.imag, x.real * y.imag + x.imag * y.real
    return product


def _abs(x: Array) -> Any:
    return np.hypot(x.real, x.imag) if x.dtype.kind == "c" else np.abs(x)


def _divide(x: Array, y: Array) -> Any:
    if x.dtype.kind not in "iu":
        return x / y
    divisor = np.where(y == 0, np.ones_like(y), y)
    return np.where(y == 0, ~np.zeros_like(x), (x - np.fmod(x, divisor)) // divisor)


def _remainder(x: Array, y: Array) -> Any:
    return np.where(y == 0, x, np.fmod(x, y)) if x.dtype.kind in "iu" else np.fmod(x, y)


def _round_away(x: Array) -> Any:
    whole = np.trunc(x)
    return np.where(abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _complex(real: Array, imaginary: Array) -> Array:
    joined = np.empty(real.shape, np.result_type(real, np.complex64))
    joined.real, joined.imag = real, imaginary
    return joined


class Exponential(Function):
    def functions(self, dtype: str) -> tuple[str, ...]:
        return (self.name,) if is_float(dtype) else (self.name, "Cosine", "Sine")

    def native(self, code: Coder, *operands: Lanes) -> Lanes:
        (x,) = operands
        size = code.function(self.name, x.real)
        if x.kind != "complex":
            return size
        root = code.function(self.name, x.real * 0.5)  # the size may overflow where a part does not
        is_open = abs(x.real).equals(math.inf) & ~(abs(x.imag) < math.inf)  # any angle then gives the same size
        turns = (code.function(name, is_open.select(0, x.imag)) for name in ("Cosine", "Sine"))
        real, imag = (size.equals(math.inf).select(root * turn * root, size * turn) for turn in turns)
        return real.with_imaginary(x.imag.equals(0).select(x.imag, imag))


def _shift_with_sign(top: Array, amount: Array) -> Any:
    return top.view(np.int64) >> np.minimum(amount, 63).astype(int)


def _sign(x: Lanes) -> Lanes:
    return (x > 0).select(1, (x < 0).select(-1, x))


def _intrinsic(name: str) -> Callable[[Lanes], Lanes]:
    return lambda x: x.intrinsic(name)


def _erf_inv(x: Array) -> Any:
    from scipy import special  # it takes a tenth of a second to import, and the search never needs it

    return special.erfinv(x)


_erf = np.vectorize(math.erf, [float])
_SYMMETRIC, _CHEAP, _PRODUCT, _BITWISE = Trait.SYMMETRIC, Trait.CHEAP, Trait.PRODUCT, Trait.KEEPS_PAYLOAD
_APPROXIMATE, _POWER = Trait.APPROXIMATE, Trait.APPROXIMATE | Trait.POWER

for _record in (
    Function("Add x y", ANY, np.add, operator.add, _SYMMETRIC | _CHEAP, frequency=0.6),
    Function("Multiply x y", ANY, _multiply, operator.mul, _SYMMETRIC | _CHEAP | _PRODUCT, frequency=1.2),
    Function("Maximum x y", ORDERED, _extremum(np.maximum, np.logical_and), lambda x, y: x.maximum(y), _SYMMETRIC),
    Function("Minimum x y", ORDERED, _extremum(np.minimum, np.logical_or), lambda x, y: x.minimum(y), _SYMMETRIC),
    Function("And x y", BITS, np.bitwise_and, operator.and_, _SYMMETRIC | _CHEAP),
    Function("Or x y", BITS, np.bitwise_or, operator.or_, _SYMMETRIC | _CHEAP),
    Function("Xor x y", BITS, np.bitwise_xor, operator.xor, _SYMMETRIC),
    Function("Subtract x y", NUMBER, np.subtract, operator.sub, _CHEAP, frequency=0.6),
    Function("Divide x y", NUMBER, _divide, operator.truediv, work="division"),
    Function("Remainder x y", (*INTEGER, "float"), _remainder, "fmod", work="library_call"),
    Function("Power x y", FLOAT, np.power, "pow", _POWER, "library_call"),
    Function("Atan2 x y", FLOAT, np.arctan2, "atan2", _APPROXIMATE, "library_call"),
    Function("Complex x y", FLOAT, _complex, lambda x, y: x.with_imaginary(y), result=complex_of),
    Shift("ShiftLeft x y", INTEGER, lambda top, n: np.where(n < 64, top << n, 0), operator.lshift),
    Shift("ShiftRightLogical x y", INTEGER, lambda top, n: np.where(n < 64, top >> n, 0), operator.rshift),
    Shift("ShiftRightArithmetic x y", INTEGER, _shift_with_sign, lambda x, y: x.shift_arithmetic(y)),
    Function("Negate x", NUMBER, np.negative, operator.neg, _BITWISE, frequency=0.3),
    Function("Abs x", ("signed", *INEXACT), _abs, abs, _BITWISE, result=real_part, frequency=0.3),
    Function("Not x", BITS, np.invert, operator.invert, _CHEAP),
    Function("Sign x", ("signed", "float"), lambda x: np.where(x == 0, x, np.sign(x)), _sign, _BITWISE),
    Function("Real x", INEXACT, np.real, lambda x: x.real, _BITWISE, result=real_part),
    Function("Imag x", INEXACT, np.imag, lambda x: x.imag, _BITWISE, result=real_part),
    Function("Floor x", FLOAT, np.floor, _intrinsic("floor")),
    Function("Ceil x", FLOAT, np.ceil, _intrinsic("ceil")),
    Function("RoundNearestEven x", FLOAT, np.rint, _intrinsic("rint")),
    Function("RoundNearestAfz x", FLOAT, _round_away, _intrinsic("round")),
    Function("IsFinite x", FLOAT, np.isfinite, lambda x: abs(x) < math.inf, result=lambda _: "pred"),
    Function("Sqrt x", FLOAT, np.sqrt, _intrinsic("sqrt"), _PRODUCT | Trait.POWER, "division"),
    Function("Rsqrt x", FLOAT, lambda x: 1 / np.sqrt(x), lambda x: 1 / x.intrinsic("sqrt"), _POWER, "division"),
    Function("Cbrt x", FLOAT, np.cbrt, "cbrt", _APPROXIMATE, "library_call"),
    Exponential("Exponential x", INEXACT, np.exp, "exp", _POWER),
    Function("ExponentialMinusOne x", FLOAT, np.expm1, "expm1", _APPROXIMATE),
    Function("Log x", FLOAT, np.log, "log", _APPROXIMATE, in_f64="wide_logarithm"),
    Function("LogPlusOne x", FLOAT, np.log1p, "log1p", _APPROXIMATE, in_f64="wide_logarithm"),
    Function("Logistic x", FLOAT, lambda x: 1 / (1 + np.exp(-x)), "", _APPROXIMATE),
    Function("Tanh x", FLOAT, np.tanh, "tanh", _APPROXIMATE),
    Function("Erf x", FLOAT, _erf, "erf", _APPROXIMATE, mlir="chlo.erf mhlo.erf", in_f64="library_call"),
    Function("ErfInv x", FLOAT, _erf_inv, "", _APPROXIMATE, "library_call", mlir="chlo.erf_inv", weight=1.5),
    Function("Sine x", FLOAT, np.sin, "sin", _APPROXIMATE, "sine"),
    Function("Cosine x", FLOAT, np.cos, "cos", _APPROXIMATE, "sine"),
    Function(
        "Asin x", FLOAT, np.arcsin, "asin", _APPROXIMATE, "sine", mlir="chlo.asin mhlo.asin", in_f64="library_call"
    ),
    Function(
        "Acos x", FLOAT, np.arccos, "acos", _APPROXIMATE, "sine", mlir="chlo.acos mhlo.acos", in_f64="library_call"
    ),
    Function("Tan x", FLOAT, np.tan, "tan", _APPROXIMATE, "library_call"),
):
    define(_record)


@define
class Convert(_EachElement):
    """The nearest value of another element type."""

    signature, traits = "x : dtype", _EachElement.traits | _CHEAP | Trait.KEEPS_PAYLOAD

    def type(self, x: TensorType, dtype: str) -> TensorType:
        return TensorType(dtype, x.shape)

    def value(self, x: Array, dtype: str) -> Array:
        source = name_of(x.dtype)
        x = widened(x)
        if x.dtype.kind == "c" and DTYPES[dtype].kind != "complex":
            x, source = x.real, real_part(source)
        if is_float(source) and is_integer(dtype):
            low, high = integer_range(dtype)
            whole = np.trunc(np.nan_to_num(x.astype(np.float64)))
            carrier = np.int64 if low else np.uint64
            inside = np.where((whole <= low) | (whole >= high), 0, whole).astype(carrier)
            x = np.where(whole >= high, carrier(high), np.where(whole <= low, carrier(low), inside))
        return np.asarray(x).astype(DTYPES[dtype].numpy)

    def element(self, code: Coder, at: At, x: Elements, dtype: str) -> Lanes:
        return x[at].convert(dtype)

    def example(self, draw: Draw, x: Any) -> Any:
        converted = draw.make(self.name, x, draw.dtype(*ANY))
        return draw.make(self.name, converted, x.type.dtype) if draw.one_in(2) else converted

    def operands_for(self, draw: Choices, result: TensorType) -> Use:
        return [TensorType(draw.element_type(list(DTYPES)), result.shape)], (result.dtype,)


@define
class Compare(_EachElement):
    """`direction` is EQ, NE, LT, LE, GT or GE."""

    signature, traits = "x y : direction", _EachElement.traits | _SYMMETRIC | _CHEAP
    reads, kind_of_work, frequency = "comparison_direction compare_type", "selection", 0.1

    def type(self, x: TensorType, y: TensorType, direction: str) -> TensorType:
        require(x == y, "operand types differ")
        require(direction in (("EQ", "NE") if DTYPES[x.dtype].kind == "complex" else COMPARISONS), "bad direction")
        return TensorType("pred", x.shape)

    def value(self, x: Array, y: Array, direction: str) -> Any:
        return COMPARISONS[direction](widened(x), widened(y))

    def element(self, code: Coder, at: At, x: Elements, y: Elements, direction: str) -> Lanes:
        return x[at].widened().compare(direction, y[at].widened())

    def mirror(self, attrs: tuple[Any, ...]) -> tuple[Any, ...]:
        return (MIRRORED[attrs[0]],)

    def read(self, site: Site) -> int:
        dtype = site.type_of(site.args[0]).dtype
        usual = "FLOAT" if is_inexact(dtype) else "SIGNED" if dtype.startswith("s") else "UNSIGNED"
        need(set(site.words("compare_type")) <= {usual, "NOTYPE"})
        return site.add(self.name, site.args, *site.words("comparison_direction"))

    def write(self, out: Emitter, x: Value, y: Value, direction: str) -> Value:
        attribute = f"#stablehlo<comparison_direction {direction}>"
        return out.create("stablehlo.compare", [x, y], comparison_direction=attribute)

    def example(self, draw: Draw, x: Any) -> Any:
        return draw.make(self.name, x, draw.operand(x.type), draw.random.choice(list(COMPARISONS)))

    def operands_for(self, draw: Choices, result: TensorType) -> Use:
        require(result.dtype == "pred", "it gives a pred")
        return [TensorType(draw.element_type(list(DTYPES)), result.shape)] * 2, (draw.choice(list(COMPARISONS)),)


@define
class Select(_EachElement):
    """`x` where `condition` holds, else `y`."""

    signature, traits = "condition x y", _EachElement.traits | _CHEAP
    kind_of_work, weight, frequency = "selection", 1.5, 2

    def type(self, condition: TensorType, x: TensorType, y: TensorType) -> TensorType:
        require(x == y and condition == TensorType("pred", x.shape), "operand types differ")
        return x

    def value(self, condition: Array, x: Array, y: Array) -> Array:
        return np.where(condition, x, y)

    def element(self, code: Coder, at: At, condition: Elements, x: Elements, y: Elements) -> Lanes:
        return condition[at].select(x[at], y[at])

    def read(self, site: Site) -> int:
        return site.add(self.name, [site.spread(site.args[0]), *site.args[1:]])

    def example(self, draw: Draw, x: Any) -> Any:
        if x.type.rank and draw.one_in(2):
            return draw.make(self.name, draw.mask(x.type.shape), x, 0)
        return draw.make(self.name, OPS["Compare"].example(draw, x), *draw.shuffled([x, draw.operand(x.type)]))

    def operands_for(self, draw: Choices, result: TensorType) -> Use:
        return [TensorType("pred", result.shape), result, result], ()


@define
class SelectRarely(Op):
    """`(Unary op x)` where `condition` holds, else `y`. It is not computed at all unless that holds somewhere."""

    signature, traits = "condition x y : op", Trait.KERNEL | Trait.FUSES_OPERANDS
    frequency = 0  # only rules make it

    def type(self, condition: TensorType, x: TensorType, y: TensorType, op: str) -> TensorType:
        require(OPS[op].elementwise, "needs an elementwise op")
        return OPS["Select"].type(condition, OPS[op].type(x), y)

    def value(self, condition: Array, x: Array, y: Array, op: str) -> Array:
        return np.where(condition, evaluate(op, [x], ()), y)

    def is_native(self, condition: TensorType, x: TensorType, y: TensorType, op: str) -> bool:
        return x.dtype in ("f32", "f64") and bool(OPS[op].in_c)

    def element(self, code: Coder, at: At, condition: Elements, x: Elements, y: Elements, op: str) -> Lanes:
        holds, operand, name = condition[at], x[at], OPS[op].in_c
        found = code.variable(y[at], max(holds.width, operand.width))
        code.when(holds.any(), lambda: found.set(holds.select(operand.library(name), found.get())))
        return found.get()

    def work(self, result: TensorType, condition: TensorType, x: TensorType, *_: Any) -> Work:
        return {"reduce_launch": 1, "reduced": x.size, "memory_bytes": x.nbytes, "launch": 2}

    def write(self, out: Emitter, condition: Value, x: Value, y: Value, op: str) -> Value:
        # A loop of one trip or none leaves `y` in place, where a branch would copy it.
        is_needed = out.emit("Reduce", [condition], "Or", tuple(range(out.type.rank)))
        return out.loop(
            out.emit("Convert", [is_needed], "s32"),
            [y],
            lambda step, kept: [out.emit("Select", [condition, out.emit(op, [_tied(out, x, step)]), kept])],
        )[0]

    def example(self, draw: Draw, x: Any) -> Any:
        return draw.make(self.name, OPS["Compare"].example(draw, x), x, draw.operand(x.type), "Sine")

    def operands_for(self, draw: Choices, result: TensorType) -> Use:
        return [TensorType("pred", result.shape), result, result], (draw.choice(["Sine", "Negate"]),)


def _tied(out: Emitter, x: Value, step: Value) -> Value:
    """`x`, in a form that XLA cannot move work on out of the loop, since it depends on the step."""
    is_first = out.emit("Compare", [step, out.scalar(0, "s32")], "EQ")
    spread = out.emit("BroadcastInDim", [is_first], (), out.type_of(x).shape)
    return out.emit("Select", [spread, x, out.emit("Constant", [], Literal.splat(0, out.type_of(x)))])


@shorthand("stablehlo.clamp")
def _clamp(site: Site) -> int:
    low, x, high = map(site.spread, site.args)
    return site.add("Minimum", [site.add("Maximum", [x, low]), high])


@shorthand("chlo.square")
def _square(site: Site) -> int:
    need(is_float(site.type.dtype))
    return site.add("Multiply", [*site.args] * 2)
