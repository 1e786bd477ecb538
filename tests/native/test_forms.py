"""Each op's native form against its NumPy value, with every buffer beside a guard page."""

from random import Random

import mpmath
import numpy as np
import pytest

from egraph_xla.checking import oracle, values
from egraph_xla.checking.cases import graph_of
from egraph_xla.checking.programs import RandomTerms
from egraph_xla.ir.dtypes import float_info, is_inexact
from egraph_xla.ops import OPS, Trait
from egraph_xla.ops.kernels import Forms, has_native_form
from tests.native.forcing import PROCESSORS, Guarded, in_tiny_parts

DTYPES = ("pred", "s8", "u8", "s16", "u32", "s64", "u64", "f16", "bf16", "f64", "f64", "c64", "c128")
LEFT_TO_XLA = ("Fft", "Eigenvalues", "SingularValues", "SortByKeys")
NOT_DRAWN = ("ClosedOver", "Checked", "Guarded", "Kernel", "Part", "TridiagonalSolve")
NATIVE = [op for name, op in OPS.items() if name not in LEFT_TO_XLA + NOT_DRAWN and Trait.CONTROL not in op.traits]


class OddSizes(RandomTerms):
    def size(self):
        return self.random.choice([1, 2, 3, 3, 4, 5, 7, 8, 13, 17, 38] + [0] * self.one_in(4))


def is_native(case):
    parts = case.root.new_parts(set())
    bitcast = (own for part in parts if part.op == "BitcastConvert" for own in part.new_parts(set()))
    if any(map(has_a_choice, bitcast)):
        return False
    return all(has_native_form(part, [arg.type for arg in part.args]) for part in parts if part.op)


def cases_of(draw, choose_ops, count, name=None):
    found = []
    for _ in range(400 * count):
        try:
            case = OddSizes(draw, DTYPES).build(choose_ops(), long_axes=True)
        except ValueError:  # an example that needs an element
            continue
        if case.size < 30_000 and is_native(case) and name in (None, *(own.op for own in case.root.new_parts(set()))):
            found.append(case)
        if len(found) == count:
            return found
    raise AssertionError(f"too few programs with {name}")


def faults(cases, seed, styles):
    random, graph = np.random.default_rng(seed), graph_of(cases).graph
    forms = Forms(tuple((name, dtype) for name in OPS for dtype in ("f32", "f64")), True) if seed % 2 else Forms()
    kernel, found = Guarded(graph, PROCESSORS[seed % len(PROCESSORS)], forms), []
    for number, style in enumerate(styles):
        inputs = {term: values.draw([term.type], style, random)[0] for case in cases for term in case.inputs.values()}
        for case, result in zip(cases, kernel(list(inputs.values()), number % 2), strict=True):
            if not agrees(result, case, inputs.get):
                found.append(f"{style}: {case.text}")
    return found


def has_a_choice(term):
    is_complex = any(own.type.dtype.startswith("c") for own in (term, *term.args))
    is_rounded = term.op and (oracle.is_noisy(term, "exact") or term.op == "SelectRarely" or is_complex)
    return is_rounded and is_inexact(term.type.dtype)


def agrees(actual, case, leaves):
    """To the bit, or as closely as other roundings of the ops that have a choice would."""
    expected, parts = oracle.value_of(case.root, leaves), case.root.new_parts(set())
    if oracle.identical(actual, expected).all():
        return True
    rounding = set(filter(has_a_choice, parts))
    if not rounding:
        return False
    with np.errstate(all="ignore"):
        others = [oracle.value_of(case.root, leaves, rounding, np.random.default_rng(seed)) for seed in range(8)]
        actual, expected, *others = (own.astype(np.complex128) for own in (actual, expected, *others))
        spread = np.max([np.where(own == expected, 0, abs(own - expected)) for own in others], 0)
        is_open = np.any([np.isfinite(own) != np.isfinite(expected) for own in others], 0) | ~np.isfinite(
            spread
        ) & np.isfinite(expected)
        spread = np.maximum(np.nan_to_num(spread), np.median(np.nan_to_num(spread)))  # a few draws can all round alike
        if is_inexact(case.root.type.dtype):
            info = float_info(case.root.type.dtype)
            spread += (float(info.eps) * abs(expected) + float(info.smallest_subnormal)) / 2
        is_close = abs(actual - expected) <= 16 * spread
        return bool((is_close | is_open | (actual == expected) | np.isnan(actual) & np.isnan(expected)).all())


def test_the_value_of_lgamma_keeps_its_digits_near_its_zeros():
    x = np.array([zero + step for zero in (1, 2) for size in (0, 1e-15, 1e-6, 0.24, 0.26) for step in (size, -size)])
    with mpmath.workdps(50):
        np.testing.assert_allclose(OPS["Lgamma"].value(x), [float(mpmath.loggamma(own)) for own in x], 4e-15)


@pytest.mark.parametrize("op", NATIVE, ids=lambda op: op.name)
def test_a_native_form_gives_the_value_of_its_record(op):
    seed = list(OPS).index(op.name)
    cases = cases_of(Random(seed), lambda: [op], 10, op.name)
    assert faults(cases, seed, ("normal", "ties", "special", "edges")) == []


def fused_faults(seed, count):
    draw = Random(seed)
    cases = cases_of(draw, lambda: draw.choices(NATIVE, [op.frequency for op in NATIVE], k=draw.randint(3, 9)), count)
    return faults(cases, seed, values.MODERATE)


@pytest.mark.parametrize("seed", range(6))
def test_forms_that_are_fused_give_those_values_too(seed):
    assert fused_faults(seed, 15) == []


@pytest.mark.parametrize("seed", range(6, 9))
def test_so_do_forms_that_run_in_parts(seed):
    with in_tiny_parts():
        assert fused_faults(seed, 15) == []
