"""Inputs that are hard on rules."""

from collections.abc import Sequence

import numpy as np

from egraph_xla.ir.dtypes import DTYPES, float_info, integer_range, is_inexact, name_of
from egraph_xla.ir.types import Array, TensorType

MODERATE = ("normal", "ties")
STYLES = (*MODERATE, "edges", "large", "offset", "opposed", "special", "extreme", "physical", "singular")


def draw(
    types: Sequence[TensorType], style: str, random: np.random.Generator, numbers: Sequence[float] = ()
) -> list[Array]:
    """`numbers` are where a rule is likely to change its behaviour."""
    with np.errstate(all="ignore"):
        if style == "edges":
            return [_at_edges(type, numbers, random) for type in types]
        arrays = [_draw(type, style, random).astype(DTYPES[type.dtype].numpy) for type in types]
        # Sums that cancel are where regrouping and distributing go wrong.
        for at in range(1, len(arrays)) if style == "opposed" else ():
            if types[at] == types[at - 1] and is_inexact(types[at].dtype) and random.random() < 0.6:
                arrays[at] = near(arrays[at - 1], -1, random)
    return arrays


def _at_edges(type: TensorType, numbers: Sequence[float], random: np.random.Generator) -> Array:
    """The numbers, their negations, multiples and neighbours, and halves."""
    numpy, centres = DTYPES[type.dtype].numpy, [*numbers, *numbers, *type.shape, 0, 1]
    picked = [centres[at] for at in random.integers(len(centres), size=min(type.size, 256))]
    factors, steps = random.choice([1, 1, 1, 1, -1, 2, 3, 7], len(picked)), random.integers(-1, 2, len(picked))
    if not is_inexact(type.dtype):
        low, high = integer_range(type.dtype)
        moved = (int(n) * int(factor) + int(step) for n, factor, step in zip(picked, factors, steps, strict=True))
        return np.resize(
            np.array([min(high, max(low, n)) for n in moved], np.int64 if low else np.uint64), type.shape
        ).astype(numpy)
    flat = np.array(picked, float) * factors * (1 + steps * float(float_info(type.dtype).eps))
    halves = random.integers(-4, 5, len(picked)) + 0.5
    return np.resize(np.where(random.random(len(picked)) < 0.25, halves, flat), type.shape).astype(numpy)


def near(array: Array, sign: int, random: np.random.Generator) -> Array:
    """Within about a thousandth of `sign` times `array`."""
    moved = sign * array.astype(np.complex128) * (1 + 1e-3 * random.standard_normal(array.shape))
    return np.asarray(moved if array.dtype.kind == "c" else moved.real).astype(array.dtype)


def without_extremes(array: Array) -> Array:
    if not is_inexact(name_of(array.dtype)):
        return array
    size = abs(array.astype(np.float64))
    return np.where((size > 1e4) | ((size < 1e-4) & (size > 0)), np.ones_like(array), array)


def _draw(type: TensorType, style: str, random: np.random.Generator) -> Array:
    if DTYPES[type.dtype].kind == "complex":
        values = np.empty(type.shape, np.complex128)
        values.real, values.imag = (_floats(type, style, random) for _ in range(2))
        return values
    return np.asarray((_floats if is_inexact(type.dtype) else _integers)(type, style, random))


def _integers(type: TensorType, style: str, random: np.random.Generator) -> Array:
    low, high = integer_range(type.dtype)
    carrier = np.int64 if low else np.uint64
    if style in ("large", "offset"):
        return random.integers(low, high, type.shape, carrier, endpoint=True)
    # Small values are indices, in range and out of it.
    small = random.integers(max(low, -3), min(high, 2 if style == "ties" else 9), type.shape, carrier, endpoint=True)
    if style not in ("special", "extreme"):
        return small
    edges = np.array([low, low + 1, high - 1, high, high // 2 + 1, 0, max(low, -1), min(high, 2**24 + 1)], carrier)
    return np.where(random.random(type.shape) < 0.6, random.choice(edges, type.shape), small)


def _floats(type: TensorType, style: str, random: np.random.Generator) -> Array:
    info, normal = float_info(type.dtype), random.standard_normal(type.shape)
    top = float(info.max)
    if style == "ties":
        return random.choice([-2.0, -1.0, -0.0, 0.0, 1.0, 2.0], type.shape)
    if style in ("large", "offset"):
        return np.clip(100 * normal if style == "large" else 1e4 + normal, -top, top)
    if style == "physical":  # each input in units of its own, and perhaps with empty rows
        rows = random.random((*type.shape[:-1], 1)[: type.rank]) > random.choice([0, 0, 0.4])
        reach = min(25, 0.65 * np.log10(top))
        return np.asarray((abs(normal) + 0.1) * rows * 10 ** random.uniform(-reach, reach))
    if style == "singular":  # nearly of rank 1, and perhaps with sums that nearly vanish along one axis
        level = random.uniform(1, 2) * (1 + 1e-4 * normal)
        if type.rank and random.random() < 0.5:
            axis = random.integers(type.rank)
            level = normal - normal.mean(axis, keepdims=True) if type.size else normal
        return np.asarray(level)
    if style == "special":
        specials = random.choice([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0], type.shape)
        return np.where(random.random(type.shape) < random.choice([0.08, 0.6]), specials, normal)
    if style == "extreme":
        exponents = random.uniform(np.log2(float(info.smallest_normal)), np.log2(top), type.shape)
        return np.where(random.random(type.shape) < 0.2, top, 2**exponents) * np.sign(normal)
    return np.clip(normal, -top, top)


def every_combination(types: Sequence[TensorType]) -> list[Array]:
    """Vectors that between them hold every combination of bit patterns."""
    counter, arrays = np.arange(types[0].size), []
    for type in types:
        dtype = DTYPES[type.dtype]
        counter, own = np.divmod(counter, 1 << dtype.bits)
        arrays.append(own.astype(f"u{dtype.numpy.itemsize}").view(dtype.numpy))
    return arrays
