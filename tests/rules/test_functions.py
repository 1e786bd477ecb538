"""A slice of `python -m experiments.function_errors`."""

import numpy as np
import pytest

from experiments.function_errors import ALLOWED, FUNCTIONS, compiled, errors, samples, worst_error


@pytest.mark.parametrize(("name", "dtype"), [(name, dtype) for name, own in FUNCTIONS.items() for dtype in own.dtypes])
def test_a_vector_function_is_within_four_ulp(name, dtype):
    function = FUNCTIONS[name]
    if not (forms := compiled(function, dtype)):
        pytest.skip("this version of JAX writes the function out itself")
    error, where = worst_error(function, dtype, forms[1], samples(function, dtype, 2))
    assert error <= ALLOWED, where


@np.errstate(all="ignore")
def test_each_kind_of_error_counts():
    found, truth = np.float32([1 + 2**-20, np.nan, 1, 0, np.inf, 0]), np.array([1, 1, np.nan, -0.0, 1e38, 1e-40])
    assert list(errors(found, truth)) == [8, np.inf, np.inf, np.inf, np.inf, 0]
