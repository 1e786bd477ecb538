"""Values in registers: one element, or a vector of them. Their operators follow StableHLO, with no fast-math flag."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from egraph_xla.ir.dtypes import DTYPES, integer_range, is_float
from egraph_xla.ir.types import Array
from egraph_xla.lowering.native import halves
from egraph_xla.lowering.native.builder import Builder, Register
from egraph_xla.lowering.native.pairs import Pair

_LLVM_TYPES = {"pred": "i1", "f32": "float", "f64": "double"}
_PREDICATES = {"EQ": "eq", "NE": "ne", "LT": "lt", "LE": "le", "GT": "gt", "GE": "ge"}


def llvm_type(dtype: str, width: int = 1) -> str:
    element = _LLVM_TYPES.get(dtype) or f"i{DTYPES[dtype].bits}"
    return element if width == 1 else f"<{width} x {element}>"


def _literals(elements: Array, dtype: str) -> list[str]:
    if dtype == "pred":
        return ["true" if own else "false" for own in elements]
    bits = elements.view(f"i{elements.itemsize}").tolist()
    if dtype not in _LLVM_TYPES:
        return list(map(str, bits))
    pairs = zip(elements.tolist(), bits, strict=True)
    nan = f"bitcast (i{DTYPES[dtype].bits} {{}} to {llvm_type(dtype)})"  # which keeps its payload
    return [f"0x{struct.pack('>d', own).hex()}" if own == own else nan.format(raw) for own, raw in pairs]


class Lanes:
    """A value of one lane stands for as many equal ones as its use needs."""

    __slots__ = ("builder", "depends", "dtype", "known", "text", "width")

    def __init__(
        self, builder: Builder, register: Register, dtype: str, width: int, known: Array | None = None
    ) -> None:
        self.builder, (self.text, self.depends), self.dtype, self.width = builder, register, dtype, width
        self.known = known  # its elements, if it is a constant

    @staticmethod
    def constant(builder: Builder, elements: Any, dtype: str) -> "Lanes":
        with np.errstate(all="ignore"):
            known = np.ascontiguousarray(np.asarray(elements).astype(DTYPES[dtype].numpy).reshape(-1))
        texts, element = _literals(known, dtype), llvm_type(dtype)
        text = texts[0] if len(texts) == 1 else f"<{', '.join(f'{element} {own}' for own in texts)}>"
        return Lanes(builder, Register(text, 0), dtype, len(texts), known)

    def __eq__(self, other: object) -> bool:
        """Whether both are the same register. `equals` compares elements."""
        return isinstance(other, Lanes) and (self.text, self.dtype) == (other.text, other.dtype)

    def __hash__(self) -> int:
        return hash(self.text)

    @property
    def typed(self) -> str:
        return f"{llvm_type(self.dtype, self.width)} {self.text}"

    @property
    def kind(self) -> str:
        return DTYPES[self.dtype].kind

    @property
    def bits(self) -> int:
        return DTYPES[self.dtype].bits

    def like(self, value: Any) -> "Lanes":
        """A number as a constant of this type."""
        if isinstance(value, Lanes):
            return value
        return self.builder.remembered(
            (self.dtype, repr(value)), lambda: self.constant(self.builder, value, self.dtype)
        )

    def made(self, text: str, dtype: str, width: int, *others: "Lanes") -> "Lanes":
        """The result of an instruction on this value and the `others`."""
        depends = self.depends
        for other in others:
            depends |= other.depends
        return Lanes(self.builder, self.builder.pure(text, depends), dtype, width)

    def spread(self, width: int) -> "Lanes":
        return self if self.width == width else self.shuffled([0] * width)

    def shuffled(self, lanes: Sequence[int], other: "Lanes | None" = None) -> "Lanes":
        """The lanes of `other` are numbered after its own."""
        if other is None and self.known is not None:
            return self.constant(self.builder, self.known[list(lanes)], self.dtype)
        if list(lanes) == list(range(self.width)):
            return self
        if len(lanes) == 1:
            return self.made(f"extractelement {self.typed}, i32 {lanes[0]}", self.dtype, 1)
        type, source = f"<{self.width} x {llvm_type(self.dtype)}>", self
        if self.width == 1:
            source = self.made(f"insertelement {type} poison, {self.typed}, i32 0", self.dtype, 1)
        mask = f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        text = f"shufflevector {type} {source.text}, {type} {other.text if other else 'poison'}, {mask}"
        return source.made(text, self.dtype, len(lanes), other or source)

    def _alike(self, *others: Any) -> list["Lanes"]:
        values = [self, *map(self.like, others)]
        width = max([own.width for own in values])
        return [own.spread(width) for own in values]

    def _binary(self, instruction: str, other: Any, dtype: str = "") -> "Lanes":
        x, y = self._alike(other)
        return x.made(f"{instruction} {x.typed}, {y.text}", dtype or x.dtype, x.width, y)

    def _by_kind(self, of_floats: str, of_integers: str, of_preds: str = "") -> str:
        return of_floats if self.kind == "float" else of_preds if self.kind == "pred" else of_integers

    def __add__(self, other: Any) -> "Lanes":
        return self._binary(self._by_kind("fadd", "add", "or"), other)

    def __sub__(self, other: Any) -> "Lanes":
        return self._binary(self._by_kind("fsub", "sub"), other)

    def __rsub__(self, other: Any) -> "Lanes":
        return self.like(other) - self

    def __mul__(self, other: Any) -> "Lanes":
        return self._binary(self._by_kind("fmul", "mul", "and"), other)

    def __neg__(self) -> "Lanes":
        return self.made(f"fneg {self.typed}", self.dtype, self.width) if self.kind == "float" else 0 - self

    def __truediv__(self, other: Any) -> "Lanes":
        return self._binary("fdiv", other) if self.kind == "float" else self._divided("div", self.like(other), -1)

    def __rtruediv__(self, other: Any) -> "Lanes":
        return self.like(other) / self

    def __mod__(self, other: Any) -> "Lanes":
        return self._divided("rem", self.like(other), self)

    def _divided(self, instruction: str, by: "Lanes", by_zero: Any) -> "Lanes":
        """The processor traps on a divisor of 0, and where the quotient overflows."""
        traps = by.equals(0)
        if self.kind == "signed":
            traps |= by.equals(-1) & self.equals(integer_range(self.dtype)[0])
        divisor = traps.select(1, by)
        if self.bits <= 32 and by.known is None and max(self.width, by.width) > 1:  # only floats divide in vectors
            quotient = (self.convert("f64") / divisor.convert("f64")).cast(f"fpto{self.kind[0]}i", self.dtype)
            found = quotient if instruction == "div" else self - quotient * divisor
        else:
            found = self._binary(self.kind[0] + instruction, divisor)
        result: Lanes = by.equals(0).select(by_zero, found)
        return result

    def __and__(self, other: Any) -> "Lanes":
        if self.text == "true":
            return self.like(other)
        return self._binary("and", other)

    def __or__(self, other: Any) -> "Lanes":
        return self._binary("or", other)

    def __xor__(self, other: Any) -> "Lanes":
        return self._binary("xor", other)

    def __invert__(self) -> "Lanes":
        return self ^ -1

    def __lshift__(self, amount: Any) -> "Lanes":
        return self._shifted("shl", self.like(amount))

    def __rshift__(self, amount: Any) -> "Lanes":
        """Zeros come in, whatever the sign."""
        return self._shifted("lshr", self.like(amount))

    def _shifted(self, instruction: str, amount: "Lanes") -> "Lanes":
        found: Lanes = (amount.bitcast(f"u{self.bits}") < self.bits).select(self._binary(instruction, amount), 0)
        return found

    def shift_arithmetic(self, amount: Any) -> "Lanes":
        return self._binary("ashr", self.like(amount).bitcast(f"u{self.bits}").minimum(self.bits - 1))

    def compare(self, direction: str, other: Any) -> "Lanes":
        predicate = _PREDICATES[direction]
        if self.kind == "float":
            return self._binary(f"fcmp {'u' if direction == 'NE' else 'o'}{predicate}", other, "pred")
        sign = "" if direction in ("EQ", "NE") else "s" if self.kind == "signed" else "u"
        return self._binary(f"icmp {sign}{predicate}", other, "pred")

    def equals(self, other: Any) -> "Lanes":
        return self.compare("EQ", other)

    def __lt__(self, other: Any) -> "Lanes":
        return self.compare("LT", other)

    def __le__(self, other: Any) -> "Lanes":
        return self.compare("LE", other)

    def __gt__(self, other: Any) -> "Lanes":
        return self.compare("GT", other)

    def __ge__(self, other: Any) -> "Lanes":
        return self.compare("GE", other)

    def is_nan(self) -> "Lanes":
        return self.compare("NE", self)

    def select(self, x: Any, y: Any) -> Any:
        """`x` where this pred holds, else `y`. One of them may be a number."""
        if self.known is not None and self.known.all() == self.known.any():
            chosen, other = (x, y) if self.known[0] else (y, x)
            return other.like(chosen) if np.isscalar(chosen) else chosen
        if not isinstance(typed := y if np.isscalar(x) else x, Lanes):
            return typed.zipped(self.select, x, y)
        x, y = typed.like(x), typed.like(y)
        x, y = (own.spread(max(self.width, x.width, y.width)) for own in (x, y))
        return self.made(f"select {self.typed}, {x.typed}, {y.typed}", x.dtype, x.width, x, y)

    def any(self) -> "Lanes":
        if self.width == 1:
            return self
        whole = self.made(f"bitcast {self.typed} to i{self.width}", "pred", 1)
        return whole.made(f"icmp ne i{self.width} {whole.text}, 0", "pred", 1)

    def intrinsic(self, name: str, *others: Any, flag: bool = False) -> "Lanes":
        """One of LLVM's. With `flag`, it is told that no argument gives poison."""
        first, *rest = operands = self._alike(*others)
        type, element = llvm_type(self.dtype, first.width), f"{'f' if self.kind == 'float' else 'i'}{self.bits}"
        callee = f"@llvm.{name}.{f'v{first.width}' * (first.width > 1)}{element}"
        self.builder.globals[f"declare {type} {callee}({', '.join([type] * len(operands) + ['i1'] * flag)})"] = None
        arguments = ", ".join([own.typed for own in operands] + ["i1 false"] * flag)
        return first.made(f"call {type} {callee}({arguments})", self.dtype, first.width, *rest)

    def library(self, name: str, *others: Any) -> "Lanes":
        """A function of C's library, called for each lane."""
        operands, type = self._alike(*others), llvm_type(self.dtype)
        callee = f"@{name}{'f' * (self.dtype == 'f32')}"
        signature = f"{type} {callee}({', '.join([type] * len(operands))})"
        self.builder.globals[f"declare {signature} nounwind willreturn memory(none)"] = None

        def call(lane: int) -> tuple[Lanes, int]:
            first, *rest = own = [operand.shuffled([lane]) for operand in operands]
            return first.made(f"call {type} {callee}({', '.join(x.typed for x in own)})", self.dtype, 1, *rest), 0

        return packed(list(map(call, range(operands[0].width))))

    def multiply_add(self, y: Any, z: Any) -> "Lanes":
        """With one rounding where the processor can do that, and else with two."""
        return self.intrinsic("fmuladd", y, z) if self.kind == "float" else self * y + z

    def __abs__(self) -> "Lanes":
        return self.intrinsic("fabs") if self.kind == "float" else self.intrinsic("abs", flag=True)

    def maximum(self, other: Any) -> "Lanes":
        return self._extremum("max", "GT", self.like(other))

    def minimum(self, other: Any) -> "Lanes":
        return self._extremum("min", "LT", self.like(other))

    def _extremum(self, name: str, direction: str, other: "Lanes") -> "Lanes":
        """The two quick selects differ only for a NaN, which an `or` keeps, and for zeros of both signs."""
        if self.kind != "float":
            return self.intrinsic(f"{'s' if self.kind == 'signed' else 'u'}{name}", other)
        if self.known is not None or other.known is not None:
            return self.intrinsic(f"{name}imum", other)
        x, y = self._alike(other)
        first, second = (a.compare(direction, b).select(a, b).bitcast(f"u{x.bits}") for a, b in ((x, y), (y, x)))
        either: Lanes = first | second
        return (either if name == "min" else either ^ (first ^ second) & 1 << x.bits - 1).bitcast(x.dtype)

    def cast(self, instruction: str, dtype: str) -> "Lanes":
        return self.made(f"{instruction} {self.typed} to {llvm_type(dtype, self.width)}", dtype, self.width)

    def bitcast(self, dtype: str) -> "Lanes":
        """To a type of the same width."""
        if self.known is not None:
            return self.constant(self.builder, self.known.view(DTYPES[dtype].numpy), dtype)
        if llvm_type(dtype) == llvm_type(self.dtype):
            return Lanes(self.builder, Register(self.text, self.depends), dtype, self.width)
        return self.cast("bitcast", dtype)

    def convert(self, dtype: str) -> Any:
        """As `Convert` does."""
        source, target = DTYPES[self.dtype], DTYPES[dtype]
        if source == target:
            return self
        if target.kind == "complex":
            real = self.convert(f"f{target.bits // 2}")
            return Pair(real, real.like(0))
        if self.dtype in halves.TYPES:
            return halves.widened(self).convert(dtype)
        if dtype in halves.TYPES:
            return halves.rounded(self, dtype)
        if dtype == "pred":
            return self.compare("NE", 0)
        if is_float(self.dtype):
            return (
                self.cast("fpext" if dtype == "f64" else "fptrunc", dtype) if is_float(dtype) else _whole(self, dtype)
            )
        sign = "s" if source.kind == "signed" else "u"
        if is_float(dtype):
            return self.cast(f"{sign}itofp", dtype)
        if source.bits == target.bits:
            return self.bitcast(dtype)
        return self.cast("trunc" if source.bits > target.bits else "sext" if sign == "s" else "zext", dtype)

    def widened(self) -> "Lanes":
        return self.convert("f32") if self.dtype in halves.TYPES else self

    @property
    def parts(self) -> tuple["Lanes", ...]:
        return (self,)

    @property
    def real(self) -> "Lanes":
        return self

    @property
    def imag(self) -> "Lanes":
        return self.like(0)

    def with_imaginary(self, other: "Lanes") -> "Pair":
        return Pair(self, other)


Value = Lanes | Pair


def of_parts(parts: Sequence[Lanes]) -> Value:
    return Pair(*parts) if len(parts) == 2 else parts[0]


def packed(picks: Sequence[tuple[Lanes, int]]) -> Lanes:
    """A vector from one lane each of other values."""
    picks = [(source, lane * (source.width > 1)) for source, lane in picks]
    first, *others = sources = list({source.text: source for source, _ in picks}.values())
    lanes, width = [lane for _, lane in picks], len(picks)
    if not others:
        return first.shuffled(lanes if len(set(lanes)) > 1 else lanes[:1])
    if all(source.known is not None for source in sources):
        return Lanes.constant(first.builder, [source.known[lane] for source, lane in picks], first.dtype)  # type: ignore[index]
    if len(others) == 1 and first.width == others[0].width > 1:
        return first.shuffled([lane + first.width * (source.text != first.text) for source, lane in picks], others[0])
    whole = Lanes(first.builder, Register("poison", 0), first.dtype, width)
    for source in sources:
        places = [at for at, (own, _) in enumerate(picks) if own.text == source.text]
        if source.width == 1:
            for at in places:
                whole = whole.made(f"insertelement {whole.typed}, {source.typed}, i32 {at}", whole.dtype, width, source)
        else:
            moved = source.shuffled([lanes[at] if at in places else min(at, source.width - 1) for at in range(width)])
            whole = whole.shuffled([at + width * (at in places) for at in range(width)], moved)
    return whole


def _whole(x: Lanes, dtype: str) -> Lanes:
    """It saturates, and NaN gives 0."""
    low, high = integer_range(dtype)
    inside = x.cast("fptosi" if low else "fptoui", dtype)
    found: Lanes = (x >= float(high + 1)).select(high, (x <= float(low)).select(low, x.is_nan().select(0, inside)))
    return found
