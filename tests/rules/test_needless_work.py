"""Work that structure makes needless, each kind with a trap: the neighbour on which its rewrite would be false."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, vmap

from egraph_xla.testing import assert_optimized
from experiments.programs.structure import CASES
from tests.support import lower, normal, optimize, run, used_rules

RANDOM = np.random.default_rng(0)
PLACES = np.arange(384)
WINDOW = abs(PLACES[:, None] - PLACES) <= 8


@pytest.mark.parametrize(
    ("name", "rule"),
    [
        ("jacobian_blocks_in_reverse", "compute-only-what-is-gathered"),
        ("block_diagonal_product", "product-by-blocks"),
        ("attention_within_documents", "product-within-band"),
        ("window_attention_gradient", "product-within-band"),
        ("embedding_in_a_scan_gradient", "add-to-the-rows"),
        ("grid_walk_gradient", "add-to-the-block"),
        ("chebyshev_series", "write-out-short-loop"),
        ("mapped_cond", "branch-lane-by-lane"),
        ("principal_curvatures", "eigenvalues-by-rotations"),
        ("spectral_derivative", "filter-by-real-transforms"),
    ],
)
def test_the_cheap_form_is_found(name, rule):
    function, args = CASES[name]()
    assert_optimized(function, *args, fired=rule)


def test_the_blocks_of_a_jacobian_keep_what_flows_between_items():
    def blocks(x, w):
        return jnp.einsum("iaib->iab", jax.jacfwd(lambda x: jnp.tanh((x - x.mean(0)) @ w) @ w.T)(x))

    assert_optimized(blocks, normal(40, 3), normal(3, 16), fired="compute-only-what-is-gathered")


@pytest.mark.parametrize(
    ("mask", "fill", "scale"),
    [
        (WINDOW, -3.0, 1),  # what is masked still counts
        (WINDOW, -1e9, 1e10),  # and here, where the scores go lower
        (WINDOW & (PLACES[:, None] != 100), -1e30, 1),  # a row that is all masked attends to everything
        (WINDOW | (PLACES == 0), -1e30, 1),  # one column that all rows see
        (WINDOW, -np.inf, 1),
    ],
)
def test_attention_keeps_what_lies_outside_its_window(mask, fill, scale):
    def attend(q, k, v):
        return jax.nn.softmax(jnp.where(mask, q @ k.T, fill)) @ v

    q, k = abs(normal(384, 16)) * scale, -abs(normal(384, 16))
    assert_optimized(attend, q, k, normal(384, 16), tolerance=1e-5)


def test_blocks_keep_a_frame_that_is_not_zeros():
    def product(a, b, x):
        return jnp.block([[jnp.pad(a, (0, 30), constant_values=2), jnp.zeros((70, 90))], [jnp.zeros((90, 70)), b]]) @ x

    assert_optimized(
        product, normal(40, 40), normal(90, 90), normal(160, 30), fired="product-by-blocks", tolerance=1e-5
    )


@pytest.mark.parametrize("spoilt", [0, np.inf])
def test_rows_may_be_in_any_groups_or_in_none(spoilt):
    def product(chosen, x, w):
        return jnp.tensordot(jnp.where(chosen[..., None], x, 0), w, ([0, 2], [0, 1]))

    chosen, w = RANDOM.random((4, 203)) < 0.02, normal(4, 64, 64)
    w[2, 3, 4] = spoilt
    options = {"enable": "row_groups", "disable": "dots", "fired": "product-by-row-groups", "tolerance": 1e-5}
    assert_optimized(product, chosen, normal(203, 64), w, **options)


def test_a_row_of_a_gradient_is_added_where_it_was_read():
    def loss(table, rows):
        return lax.scan(lambda h, at: (jnp.sin(h + lax.dynamic_slice_in_dim(table, at, 2)), None), table[:2], rows)[0]

    rows = np.int32([-3, 0, 499, 700, 5, 5, 6] * 5)
    gradient = jax.grad(lambda *args: loss(*args).sum())
    assert_optimized(gradient, normal(500, 64), rows, fired="add-to-the-rows", tolerance=1e-5)


def test_a_branch_that_no_lane_takes_spoils_none():
    def one(which, x, w):
        return lax.switch(which, [lambda: jnp.log(-abs(x @ w)), lambda: jnp.tanh(x @ w.T), lambda: (x + 1) @ w])

    which = np.int32([1, 2, 9, 1, 2, 1, 7, 2])
    args = which, normal(8, 64, 192), normal(192, 192) / 14
    assert_optimized(vmap(one, (0, 0, None)), *args, fired="branch-lane-by-lane", tolerance=1e-5)


def rotated(values):
    turns = np.linalg.qr(RANDOM.standard_normal((*values.shape, values.shape[-1])))[0]
    return (turns * values[:, None]) @ turns.swapaxes(1, 2)


@pytest.mark.parametrize("size", [2, 3])
def test_eigenvalues_keep_their_digits_when_close_graded_or_not_finite(size):
    result = optimize(lower(jnp.linalg.eigvalsh, normal(4000, size, size)))
    assert "eigenvalues-by-rotations" in used_rules(result.report)
    grades = np.logspace(-7, 7, size)
    close = rotated(1 + 1e-5 * RANDOM.standard_normal((4000, size)))
    graded = grades[:, None] * rotated(RANDOM.uniform(1, 2, (4000, size))) * grades
    for matrices in (close, graded, close * 1e30, close * 1e-30, np.zeros_like(close)):
        matrices = np.float32((matrices + matrices.swapaxes(1, 2)) / 2)
        truth = np.linalg.eigvalsh(matrices.astype(float)[:, ::-1, ::-1])
        ours, theirs = (
            abs(own - truth).max(0) for own in (*run(result.stablehlo, matrices), jnp.linalg.eigvalsh(matrices))
        )
        assert (ours <= 10 * theirs).all()
    spoilt = np.float32(close)
    spoilt[7, -1, 0] = np.nan
    np.testing.assert_array_equal(*run(result.stablehlo, spoilt), jax.jit(jnp.linalg.eigvalsh)(spoilt))


@pytest.mark.parametrize("sides", [(2, 2), (3, 3), (2, 4)])
def test_singular_values_keep_their_digits_when_close_graded_deficient_or_not_finite(sides):
    result = optimize(lower(jnp.linalg.svdvals, plain := normal(4000, *sides)))
    assert "singular-values-by-rotations" in used_rules(result.report)
    close, grades = np.eye(*sides) + 1e-5 * plain, np.logspace(0, -1, sides[0])[:, None]
    extremes = plain * 1e30, plain * 1e-30, plain * grades**6, np.eye(*sides) * plain * grades**25
    for matrices in map(np.float32, (plain, close, *extremes, plain[:, :1] * grades, 0 * plain)):
        truth = np.linalg.svd(matrices.astype(float), compute_uv=False)
        ours, theirs = (
            abs(own - truth).max(0) for own in (*run(result.stablehlo, matrices), jnp.linalg.svdvals(matrices))
        )
        assert (ours <= 10 * theirs).all()
    spoilt = plain.copy()
    spoilt[7, -1, 0] = np.nan
    np.testing.assert_array_equal(*run(result.stablehlo, spoilt), jnp.linalg.svdvals(spoilt))


@pytest.mark.parametrize("function, routine", [(jnp.linalg.eigh, "syevd"), (jnp.linalg.svd, "gesdd")])
def test_a_spectrum_beside_its_vectors_takes_one_call(function, routine):
    assert optimize(lower(function, normal(4000, 3, 3))).stablehlo.count(routine) == 1


def test_several_keys_keep_their_ties_signs_and_nan():
    small = RANDOM.integers(-128, 128, (4, 3000)).astype("i1") // 64
    floats = RANDOM.choice(np.float32([0, -0.0, np.nan, -np.nan, 1, -np.inf]), 3000)
    options = {"enable": "sort-key-by-key", "fired": "sort-key-by-key", "tolerance": 0}
    assert_optimized(lambda small, floats: jnp.lexsort([*small, floats]), small, floats, **options)


def test_a_sparse_product_skips_the_places_that_its_rows_lack():
    rows, columns = np.repeat(np.arange(3000), RANDOM.integers(0, 6, 3000)), np.arange(20_000) % 2999 + 1
    weights, x = normal(len(rows)), normal(3000)
    x[columns[0]] = np.inf

    def product(weights, x):
        return jax.ops.segment_sum(weights * x[columns[: len(rows)]], rows, 3000)

    assert_optimized(product, weights, x, tolerance=1e-5)


@pytest.mark.parametrize("length", [4096, 4095])
def test_a_filter_need_not_be_that_of_a_real_kernel(length):
    def filtered(x, gains):
        return jnp.fft.ifft(jnp.fft.fft(x) * gains).real

    gains = normal(length) + 1j * normal(length)
    assert_optimized(filtered, normal(16, length), gains, fired="filter-by-real-transforms", tolerance=1e-5)
    report = assert_optimized(filtered, normal(16, length) * gains, gains, tolerance=1e-5)
    assert "filter-by-real-transforms" not in used_rules(report)


def test_a_trimmed_sum_drops_nan_as_the_largest():
    x = RANDOM.choice(np.float32([0, -0.0, np.nan, -np.nan, 1, 2, 3, -5, -np.inf]), (3000, 9))
    options = {"enable": "sum-ranks-by-network", "disable": "ranks", "fired": "sum-ranks-by-network"}
    assert_optimized(lambda x: jnp.sort(x)[:, 1:6].sum(1), x, tolerance=0, **options)


def test_being_among_the_largest_keeps_ties_and_nan():
    def among(x, at):
        values, positions = lax.top_k(x, 5)
        return (x[:, :1] >= values).any(1), (at[:, None] == positions).any(1)

    x = RANDOM.choice(np.float32([0, -0.0, np.nan, -np.nan, 1, -1]), (600, 300), p=[0.5, 0.2, 0.005, 0.1, 0.005, 0.19])
    at = RANDOM.integers(-2, 9, 600, np.int32)
    assert_optimized(lambda *args: among(*args)[0], x, at, fired="count-above-a-value")
    assert_optimized(lambda *args: among(*args)[1], x, at)


def test_rows_that_are_summed_one_by_one_drop_what_is_out_of_range():
    first, second, target = np.random.default_rng(1).integers(-1, 7, (3, 40))

    def product(x, y):
        return jax.ops.segment_sum(x[first] * y[second], target, 6)

    assert_optimized(product, normal(7, 200_000), normal(7, 200_000), fired="scatter-row-by-row", tolerance=1e-5)


@pytest.mark.parametrize("flag", [False, True])
def test_two_branches_may_each_take_the_spectrum_and_the_vectors_of_one_constant(flag):
    a = np.float32([[2, 1], [1, 3]])

    def function(x, flag):
        def whole():
            values, vectors = jnp.linalg.eigh(a, symmetrize_input=False)
            return (vectors * values) @ vectors.T

        return lax.cond(flag, lambda: x + whole(), lambda: x * whole())

    fast = optimize(lower(function, x := normal(2, 2), flag), strict=True).stablehlo
    np.testing.assert_allclose(run(fast, x, np.bool_(flag))[0], x + a if flag else x * a, atol=1e-5)
