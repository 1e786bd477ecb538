"""Inputs that are hard on rules."""

from collections.abc import Sequence

import numpy as np

from egraph_xla.ir.dtypes import DTYPES, float_info, integer_range, is_inexact, name_of
from egraph_xla.ir.types import Array, TensorType

MODERATE = ("normal", "ties")
OVER_THE_REALS = (*MODERATE, "around")  # what an identity must withstand
SUMMING = ("normal", "saturated")  # what tells on a long axis
# Ordinary data that a regrouping gets wrong. Each input takes a role of its own.
ROLES = {
    "cancelling": ("clock", "clock", "contrast", "contrast", "positive", "ones"),
    "filled": ("fill", "fill", "masked", "masked", "positive", "trace", "infinite"),
    "uneven": ("rows", "rows", "positive"),
}
STYLES = (
    *(*OVER_THE_REALS, "edges", "large", "offset", "opposed", "special", "extreme", "physical", "singular"),
    *("saturated", *ROLES),
)


def draw(
    types: Sequence[TensorType], style: str, random: np.random.Generator, numbers: Sequence[float] = ()
) -> list[Array]:
    """`numbers` are where a rule is likely to change its behaviour."""
    with np.errstate(all="ignore"):
        if style == "edges":
            return [_at_edges(type, numbers, random) for type in types]
        if style == "around":
            return [_around(type, numbers, random) for type in types]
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


def _around(type: TensorType, numbers: Sequence[float], random: np.random.Generator) -> Array:
    """Well to either side of the numbers and of their negations."""
    found = random.choice([*map(float, numbers), 1.0], type.shape) * random.choice([1, 1, -1], type.shape)
    found = found * 2 ** random.uniform(-1.5, 1.5, type.shape)
    low, high = (-np.inf, np.inf) if is_inexact(type.dtype) else integer_range(type.dtype)
    return np.asarray(np.clip(found, max(low, -(2.0**62)), min(high, 2.0**62))).astype(DTYPES[type.dtype].numpy)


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
    if style == "saturated":
        return np.full(type.shape, high if random.random() < 0.5 else 1, carrier)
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
    if style in ROLES:
        return _in_role(random.choice(ROLES[style]), type, random)
    if style == "saturated":
        return np.ones(type.shape)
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


def _in_role(role: str, type: TensorType, random: np.random.Generator) -> Array:
    """What marks a role runs along one axis, at the same places in every input, so that the inputs meet."""
    info, positive = float_info(type.dtype), random.uniform(0.5, 1, type.shape)
    axis = random.integers(max(1, type.rank))
    places = np.indices(type.shape)[axis] if type.rank else np.zeros((), int)
    if role == "clock":  # whole numbers that use every digit, and differ in the last
        return np.asarray(2.0 ** int(info.nmant) + random.integers(0, 4, type.shape))
    if role == "contrast":
        return np.select([places == 0, places == 1], [-1.0, 1.0])
    if role == "fill":  # two of them overflow
        return np.where(places == 0, 0.6 * float(info.max), positive)
    if role == "masked":
        return np.where(places == 0, 0, positive)
    if role == "infinite":
        return np.where(places == 0, np.inf, positive)
    if role == "rows":  # one is in other units, but for a first element that makes a bad pivot
        rows = np.where(places == 0, float(info.eps) ** -1.2, 1) * random.standard_normal(type.shape)
        return np.where(np.arange(type.size).reshape(type.shape) == 0, 9, rows)
    return np.asarray(positive * 1e-12 if role == "trace" else np.ones(type.shape) if role == "ones" else positive)


def every_combination(types: Sequence[TensorType]) -> list[Array]:
    """Vectors that between them hold every combination of bit patterns."""
    counter, arrays = np.arange(types[0].size), []
    for type in types:
        dtype = DTYPES[type.dtype]
        counter, own = np.divmod(counter, 1 << dtype.bits)
        arrays.append(own.astype(f"u{dtype.numpy.itemsize}").view(dtype.numpy))
    return arrays
