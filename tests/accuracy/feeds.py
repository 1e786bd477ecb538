"""Arguments of the kinds that users have. Each feed takes their shapes and a generator."""

import numpy as np

from egraph_xla.checking import values
from egraph_xla.ir.types import TensorType

# Planck's constant, the electron's mass and charge, G, the speed of light, Avogadro's number and the sun's mass,
# then the reciprocals of a galaxy's radius and of its square, and a number density.
SI = (6.6e-34, 9.1e-31, 1.6e-19, 6.7e-11, 3e8, 6e23, 2e30, 4e-21, 1e-22, 2.5e19, 1.0)


def signed(shapes, random):
    return [random.standard_normal(shape, np.float32) for shape in shapes]


def positive(shapes, random):
    return [random.random(shape, np.float32) + np.float32(0.01) for shape in shapes]


def all_equal(shapes, random):
    """Every rounding of a chain of additions then errs the same way."""
    return [np.full(shape, 0.1, np.float32) for shape in shapes]


def physical(shapes, random):
    return [array * np.float32(random.choice(SI)) for array in positive(shapes, random)]


def with_empty_rows(shapes, random):
    """The first argument gets empty rows and columns, and the others are large enough to overflow a reciprocal."""
    first, *others = positive(shapes, random)
    for axis, size in enumerate(first.shape):
        first[(slice(None),) * axis + (random.choice(size, min(6, size // 3), replace=False),)] = 0
    return [first, *(10 * other for other in others)]


def with_ties(shapes, random):
    return [np.round(2 * array) for array in signed(shapes, random)]


def on_bin_edges(shapes, random):
    """Whole multiples of a width that each row has of its own, and the widths."""
    widths = positive(shapes[1:], random)[0]
    return [random.integers(0, 200, shapes[0]).astype(np.float32) * widths[:, None], widths]


def near_a_null_space(shapes, random):
    """`X` and an `A` of too low a rank, such that `X @ A` nearly vanishes."""
    (rows, depth), (_, columns) = shapes[:2]
    a = (random.normal(size=(depth, depth - 1)) @ random.normal(size=(depth - 1, columns))).astype(np.float32)
    null = np.linalg.svd(a.astype(float), full_matrices=False)[0][:, -1]
    x = random.normal(size=(rows, 1)) * null + 1e-4 * random.normal(size=(rows, depth))
    return [x.astype(np.float32), a, *positive(shapes[2:], random)]


def _in_roles(style, shapes, random):
    return values.draw([TensorType("f32", shape) for shape in shapes], style, random)


def with_offsets(shapes, random):
    """Readings of a clock, and contrasts that take their differences."""
    return _in_roles("cancelling", shapes, random)


def with_fill_values(shapes, random):
    """Huge values and infinities, beside traces and the zeros that mask them."""
    return _in_roles("filled", shapes, random)


def with_fill_values_in_the_first(shapes, random):
    """An infinite kernel is left out: the specification has it meet the padding and give NaN, and XLA does not."""
    return [*with_fill_values(shapes[:1], random), *positive(shapes[1:], random)]


def with_a_row_in_other_units(shapes, random):
    return _in_roles("uneven", shapes, random)


# Each draw gives every argument another magnitude or role.
HARD = (physical, with_offsets, with_fill_values, with_a_row_in_other_units)
DRAWS = dict.fromkeys((*HARD, with_fill_values_in_the_first), 1) | {with_offsets: 5}  # it takes two roles to cancel


def of_any_exponent(shapes, random):
    return [(2.0 ** random.uniform(-126, 127, shape)).astype(np.float32) for shape in shapes]
