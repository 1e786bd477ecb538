"""Floats of 16 bits. A register holds their bits, and they are converted by hand, since not every processor can."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from egraph_xla.lowering.native.lanes import Lanes

TYPES = ("f16", "bf16")


def widened(x: Lanes) -> Lanes:
    if x.known is not None:  # a constant stays one, and so serves any function
        return x.constant(x.builder, x.known, "f32")
    bits = x.cast("zext", "u32")
    if x.dtype == "bf16":
        return (bits << 16).bitcast("f32")
    size = bits & 0x7FFF
    normal = ((size << 13) + (size >= 0x7C00).select(size.like(0xE0 << 23), 0x70 << 23)).bitcast("f32")
    unsigned = (size < 0x400).select(size.cast("sitofp", "f32") * 2.0**-24, normal)
    found: Lanes = (unsigned.bitcast("u32") | (bits & 0x8000) << 16).bitcast("f32")
    return found


def _rounded_to_odd(x: Lanes) -> Lanes:
    """An f64 as an f32 that can be rounded again without harm."""
    bits, dropped = x.bitcast("u64"), (1 << 29) - 1
    found: Lanes = ((bits | (bits & dropped) + dropped) & ~dropped).bitcast("f64").convert("f32")
    return found


def rounded(x: Lanes, dtype: str) -> Lanes:
    x = _rounded_to_odd(x.convert("f64")) if x.bits > 16 and x.dtype != "f32" else x.convert("f32")
    bits = x.bitcast("u32")
    if dtype == "bf16":
        found = x.is_nan().select(bits >> 16 | 0x40, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
    else:
        size = bits & 0x7FFFFFFF
        normal = ((size + 0xFFF + (size >> 13 & 1) - (0x70 << 23)) >> 13).minimum(0x7C00)
        subnormal = (abs(x) + 0.5).bitcast("u32") - 0x3F000000
        found = x.is_nan().select(0x7E00, (abs(x) < 2.0**-14).select(subnormal, normal)) | bits >> 16 & 0x8000
    half: Lanes = found.cast("trunc", dtype)
    return half
