"""A slice of `python -m experiments.function_errors`, and what else programs rely on in a function."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from egraph_xla.lowering.runtime import device_for, to_device
from experiments.function_errors import ALLOWED, CHUNK, FUNCTIONS, compiled, errors, samples, worst_error
from tests.support import jit, used_rules


@pytest.mark.parametrize(("name", "dtype"), [(name, dtype) for name, own in FUNCTIONS.items() for dtype in own.dtypes])
def test_a_vector_function_is_within_four_ulp_and_keeps_its_properties(name, dtype):
    function = FUNCTIONS[name]
    if not (forms := compiled(function, dtype)):
        pytest.skip("this version of JAX writes the function out itself")
    error, where = worst_error(function, dtype, forms[1], samples(function, dtype, 2))
    assert error <= ALLOWED, where
    assert_keeps_its_properties(name, dtype, forms[1])


@np.errstate(all="ignore")
def test_each_kind_of_error_counts():
    found, truth = np.float32([1 + 2**-20, np.nan, 1, 0, np.inf, 0]), np.array([1, 1, np.nan, -0.0, 1e38, 1e-40])
    assert list(errors(found, truth)) == [8, np.inf, np.inf, np.inf, np.inf, 0]


def exact_points(name, dtype):
    """Arguments, and the results that the function must give to the bit."""
    random, pi, digits = np.random.default_rng(0), np.pi, np.finfo(dtype).nmant + 1
    if name == "pow":
        any_x, whole = 2 ** random.uniform(-120, 120, 200_000), random.integers(1, 1 << digits // 2, 200_000)
        powers = [(x, n, x**n) for x in range(-99, 99) for n in range(54) if abs(x) ** n < 2**digits and x]
        cases = [
            (any_x, 1, any_x),
            (whole, 2, whole**2),
            (whole**2, 0.5, whole),
            (2, range(-99, 99), 2.0 ** np.arange(-99, 99)),
        ]
        return np.concatenate([np.transpose(powers), *(np.broadcast_arrays(*case) for case in cases)], 1)
    return np.transpose(
        {
            "sin": [(0, 0), (1e-20, 1e-20), (pi / 2, 1), (-pi / 2, -1), (5 * pi / 2, 1)],
            "cos": [(0, 1), (1e-9, 1), (pi, -1), (-pi, -1), (2 * pi, 1)],
            "log": [(1, 0), (np.e, 1), *((2.0**n, np.log(2.0**n)) for n in range(-99, 99))],
            "log1p": [(0, 0), (1e-20, 1e-20), (1, np.log(2))],
            "atan2": [(0, 3, 0), (3, 3, pi / 4), (3, 0, pi / 2), (3, -3, 3 * pi / 4), (0, -3, pi), (-3, 0, -pi / 2)],
            "arccos": [(1, 0), (0, pi / 2), (-1, pi)],
            "arcsin": [(0, 0), (1, pi / 2), (-1, -pi / 2)],
            "erf_inv": [(0, 0), (1, np.inf), (-1, -np.inf)],
        }[name]
    )


RANGES = {"sin": 1, "cos": 1, "atan2": np.pi, "arccos": np.pi, "arcsin": np.pi / 2}
PARITIES = {"sin": -1, "cos": 1, "atan2": -1, "arcsin": -1, "erf_inv": -1}  # in the first argument


@np.errstate(all="ignore")
def assert_keeps_its_properties(name, dtype, ours):
    def at(*arguments):
        return ours.results(to_device([np.resize(own, CHUNK).astype(dtype) for own in arguments], device_for("cpu")))[0]

    *arguments, expected = exact_points(name, dtype)
    np.testing.assert_array_equal(at(*arguments)[: len(expected)], expected.astype(dtype))
    first, *others = FUNCTIONS[name].hard(np.random.default_rng(0), dtype)
    found = at(first, *others)
    assert not (abs(found) > np.array(RANGES.get(name, np.inf), dtype)).any()
    if name in PARITIES:
        np.testing.assert_array_equal(at(-first, *others), PARITIES[name] * found)


SAME_ARGUMENTS = {
    "vector-arctangent": lambda x: jnp.arctan2(x, x + 1),
    "vector-cosine": jnp.cos,
    "vector-sine": jnp.sin,
    "vector-power": lambda x: x ** (x + 0.3),
    "whole-power": lambda x: x**5.0,
    "half-power": lambda x: x**1.5,
    "complex-exponential": lambda x: jnp.exp(lax.complex(x, x)),
}


@pytest.fixture
def dear_functions(tmp_path):
    """Options under which every vector form pays."""
    (tmp_path / "costs.json").write_text('{"format": 1, "nanoseconds": {"library_call": 1e3, "sine": 1e3}}')
    return {"strict": True, "costs": tmp_path / "costs.json"}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("rule", SAME_ARGUMENTS)
def test_equal_arguments_give_equal_results_in_every_place(rule, dtype, dear_functions):
    def everywhere(many, few):
        in_a_loop, folded = lax.map(function, few), function(jnp.asarray(constant))
        in_a_branch = lax.cond(few[0] > 0, function, lambda x: 0 * function(x), few)
        return function(many)[: len(few)], function(few), in_a_loop, in_a_branch, folded, function(many)

    function, constant = SAME_ARGUMENTS[rule], np.random.default_rng(0).uniform(0.1, 3, 100).astype(dtype)
    many = np.resize(constant, 1 << 16)
    with jax.enable_x64():
        ours = jit(everywhere, **dear_functions)
        first, *others, _ = ours(many, constant)
    assert rule in used_rules(*ours.reports)
    for other in others:
        np.testing.assert_array_equal(other, first)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("rule", SAME_ARGUMENTS)
def test_equal_results_cancel_in_a_sum_that_follows(rule, dtype, dear_functions):
    function, x = SAME_ARGUMENTS[rule], np.random.default_rng(0).uniform(0.1, 3, 4096).astype(dtype)
    with jax.enable_x64():
        ours = jit(lambda xs, ys: jax.tree.map(lambda x, y: function(x) - function(y), xs, ys), **dear_functions)
        many, few = ours([x, x[:99]], [x, x[:99]])
    assert rule in used_rules(*ours.reports)
    assert not many.any() and not few.any()


def test_an_exponent_that_folds_to_a_constant_takes_its_form():
    x = np.random.default_rng(0).uniform(0.1, 3, 1 << 16).astype("f4")
    ours = jit(lambda x, few: (x**5.0, few ** (jnp.ones(99) * 2 + 3)), disable="fold-*", strict=True)
    many, few = ours(x, x[:99])
    assert "whole-power" in used_rules(*ours.reports)
    np.testing.assert_array_equal(few, many[:99])


def test_a_constant_exponent_has_no_form_of_its_own_beside_one_that_varies():
    x = np.random.default_rng(0).uniform(0.1, 3, 1 << 16).astype("f4")
    np.testing.assert_array_equal(*jit(lambda x, n: (x**5.0, x**n), strict=True)(x, np.float32(5)))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_negative_power_of_ten_is_the_nearest_number(dtype):
    with jax.enable_x64():
        ours = jit(lambda x: (x**-2.0, x**-3.0, (x * x) ** -0.5, (x * x) ** -1.5), strict=True)
        assert [own[0] for own in ours(np.full(4096, 10, dtype))] == list(np.array([1e-2, 1e-3, 0.1, 1e-3], dtype))
    assert {"whole-power", "half-power"} <= used_rules(*ours.reports)
