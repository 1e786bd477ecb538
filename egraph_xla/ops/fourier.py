"""Fourier transforms."""

import math
from typing import Any

import numpy as np

from egraph_xla.ir.dtypes import complex_of, real_part
from egraph_xla.ir.types import Array, Shape, TensorType
from egraph_xla.ops.record import Op, Trait, define, require
from egraph_xla.ops.services import Choices, Draw, Emitter, Site, Use, Value
from egraph_xla.ops.values import magnitude
from egraph_xla.ops.work import Work, lanes

TRANSFORMS: dict[str, Any] = {"FFT": np.fft.fftn, "IFFT": np.fft.ifftn, "RFFT": np.fft.rfftn, "IRFFT": np.fft.irfftn}


@define
class Fft(Op):
    """The transform FFT, IFFT, RFFT or IRFFT of the last one to three axes, whose full sizes are `lengths`."""

    signature, traits = "x : transform lengths", Trait.ACCUMULATES | Trait.KERNEL | Trait.LIBRARY
    reads, frequency = "fft_type fft_length", 0.2

    def type(self, x: TensorType, transform: str, lengths: Shape) -> TensorType:
        require(
            transform in TRANSFORMS and 0 < len(lengths) <= min(3, x.rank) and min(lengths) > 0, "no such transform"
        )
        require(x.dtype in (("f32", "f64") if transform == "RFFT" else ("c64", "c128")), "wrong element type")
        batch, half = x.shape[: -len(lengths)], (*lengths[:-1], lengths[-1] // 2 + 1)
        require(x.shape == batch + (half if transform == "IRFFT" else lengths), "the lengths do not fit")
        if transform == "RFFT":
            return TensorType(complex_of(x.dtype), batch + half)
        return TensorType(real_part(x.dtype) if transform == "IRFFT" else x.dtype, batch + lengths)

    def value(self, x: Array, transform: str, lengths: Shape) -> Any:
        return TRANSFORMS[transform](x.astype(np.result_type(x, np.float64)), lengths, range(-len(lengths), 0))

    def size_of_terms(self, operands: Any, attrs: tuple[Any, ...]) -> Any:
        return magnitude(operands[0]).sum(tuple(range(-len(attrs[1]), 0)), keepdims=True)

    def work(self, result: TensorType, x: TensorType, transform: str, lengths: Shape) -> Work:
        return {"function": lanes(x) * math.log2(1 + math.prod(lengths)) / 4}

    def read(self, site: Site) -> int:
        return site.add(self.name, site.args, *site.words("fft_type"), site.integers("fft_length"))

    def write(self, out: Emitter, x: Value, transform: str, lengths: Shape) -> Value:
        return out.create("stablehlo.fft", [x], fft_type=f"#stablehlo<fft_type {transform}>", fft_length=lengths)

    def example(self, draw: Draw, x: Any) -> Any:
        transform, lengths = draw.random.choice(list(TRANSFORMS)), x.type.shape[draw.axis(x) :]
        if transform == "IRFFT":  # of a spectrum that a real signal can have
            x = draw.make(self.name, draw.make("Convert", x, "f32"), "RFFT", lengths)
        return draw.make(
            self.name, draw.make("Convert", x, "f32" if transform == "RFFT" else "c64"), transform, lengths
        )

    def operands_for(self, draw: Choices, result: TensorType) -> Use:
        require(real_part(result.dtype) in ("f32", "f64"), "wrong element type")
        count, complex_ = draw.choice(range(1, result.rank + 1)), complex_of(real_part(result.dtype))
        *outer, last = result.shape
        if result.dtype != complex_:
            return [TensorType(complex_, (*outer, last // 2 + 1))], ("IRFFT", result.shape[-count:])
        transform = draw.choice(["FFT", "IFFT", "RFFT"])
        real = TensorType(real_part(complex_), (*outer, 2 * last - draw.integer(1, 2)))
        x = real if transform == "RFFT" else result
        return [x], (transform, x.shape[-count:])
