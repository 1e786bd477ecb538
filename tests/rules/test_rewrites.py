"""Whole idioms, as JAX and TensorFlow write them, come out right and in the form expected."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from egraph_xla.lowering.runtime import Executable
from tests.support import CHAIN, chain, lower, normal, ops, optimize, optimized, run, used_rules

A, B, V = CHAIN
INDICES = np.tile(np.array([-1, 600, 5, 599], np.int32), 32)


def flops(result):
    return sum(change.flops_before for change in result.report.changes), sum(
        change.flops_after for change in result.report.changes
    )


@pytest.mark.parametrize(
    ("function", "args"),
    [
        (chain, (A, B, V)),
        (lambda v, a, b: v @ (a @ b @ a), (V, A, B)),
        (
            lambda a, b, v: jnp.einsum("nij,nj->ni", a @ b, v),
            (normal(4, 256, 256), normal(4, 256, 256), normal(4, 256)),
        ),
        (lambda a, b: jnp.trace(a @ b), (A, B)),
        (lambda a, b: jnp.diag(a @ b), (A, B)),
        (lambda a, v: jnp.diag(v) @ a, (A, V)),
        (lambda a, b: (a @ b).mean(0), (A, B)),
        (lambda a, b: (a @ b.T)[-1], (A, B)),
        (lambda a, b, i: (a @ b)[i], (A, B, np.array([3, -1, 500], np.int32))),
        (lambda a, b, v: jnp.kron(a, b) @ v, (normal(40, 32), normal(44, 36), normal(1152))),
        (lambda v, w: jax.jacfwd(lambda v: w @ jnp.tanh(v))(v), (V, A)),
        (lambda i, e: jax.nn.one_hot(i, 600) @ e, (INDICES, normal(600, 64))),
        (lambda i, x: jax.nn.one_hot(i, 600).T @ x, (INDICES, normal(128, 64))),
    ],
)
def test_contractions_need_far_fewer_operations(function, args):
    before, after = flops(optimized(function, *args))
    assert after < before / 10


def test_regrouping_is_left_out_of_the_exact_tier():
    assert optimized(chain, *CHAIN, numerics="exact").report.changes == []


def test_a_regrouped_dot_keeps_its_precision():
    result = optimized(lambda a, b, v: jnp.dot(jnp.dot(a, b, precision="highest"), v, precision="highest"), A, B, V)
    assert "regroup-products" in used_rules(result.report)
    assert "DEFAULT" not in result.stablehlo


def test_a_dot_made_from_multiplies_has_the_highest_precision():
    result = optimized(lambda a, g: ((a[:, :, None] * g[:, None]) ** 2).sum(0), A, B)
    (product,) = (line for line in result.stablehlo.splitlines() if "dot_general" in line and "f64" in line)
    assert "DEFAULT" not in product


@pytest.mark.parametrize("target", ["cpu", "gpu"])
def test_a_product_written_with_broadcasts_is_a_dot(target):
    result = optimized(lambda a, b: (a[:, :, None] * b).sum(1), normal(256, 600), normal(600, 256), target=target)
    assert ops(result.stablehlo) == {"dot_general": 1}


def test_a_product_that_is_needed_anyway_is_reused():
    result = optimized(lambda a, b, v: (a @ b, a @ b @ v), A, B, V)
    assert ops(result.stablehlo)["dot_general"] == 2


def test_dots_that_pay_only_together_are_merged():
    case = lambda w, *xs: [jnp.tanh(x @ w) for x in xs], normal(512, 512), *normal(6, 1, 512)
    assert ops(optimized(*case, enable="merge-dots").stablehlo)["dot_general"] == 1
    assert ops(optimized(*case).stablehlo)["dot_general"] == 6  # its prior is too low to go without a timing


def test_repeated_heads_are_never_formed():
    result = optimized(
        lambda q, k: jnp.einsum("hd,thd->ht", q, jnp.repeat(k, 4, 1)), normal(8, 64), normal(1024, 2, 64)
    )
    assert "1024x8x64" not in result.stablehlo


@pytest.mark.parametrize(
    ("layout", "x", "w", "stride", "dilation"),
    [
        (("NHWC", "HWIO", "NHWC"), (2, 20, 20, 32), (3, 3, 1, 32), 1, 1),
        (("NCHW", "OIHW", "NCHW"), (2, 16, 33, 33), (32, 1, 3, 3), 2, 1),
        (("NHC", "OHI", "CNH"), (4, 200, 32), (32, 4, 1), 1, 2),
        (("NCHWD", "IOHWD", "NCHWD"), (1, 8, 10, 10, 32), (1, 8, 3, 3, 3), 1, 1),
    ],
)
@pytest.mark.parametrize("with_gradient", [False, True])
def test_depthwise_convolutions_become_multiply_adds(layout, x, w, stride, dilation, with_gradient):
    def convolve(x, w):
        count, groups = x.ndim - 2, x.shape[layout[0].index("C")]
        return lax.conv_general_dilated(x, w, (stride,) * count, "SAME", None, (dilation,) * count, layout, groups)

    function = jax.grad(lambda x, w: (convolve(x, w) ** 2).sum(), (0, 1)) if with_gradient else convolve
    result = optimized(function, normal(*x), normal(*w), numerics="exact")
    # Whether the two convolutions of the gradient go too depends on their costs.
    assert ops(result.stablehlo)["convolution"] <= 2 * with_gradient


@pytest.mark.parametrize(("window", "stride"), [(2, 2), (3, 2)])
def test_pooling_gradient_keeps_ties(window, stride):
    def pool(x):
        return lax.reduce_window(x, -jnp.inf, lax.max, (1, window, window, 1), (1, stride, stride, 1), "SAME").sum()

    assert "select_and_scatter" not in ops(
        optimized(jax.grad(pool), np.round(normal(2, 17, 16, 32)), numerics="exact").stablehlo
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jnp.sort(x)[:, :3],
        lambda x: jnp.sort(x)[:, -3:],
        lambda x: jnp.argsort(x)[:, -5:],
        lambda x: jnp.argsort(-x)[:, :5],
        lambda x: jnp.argsort(x.T, 0)[0],
        lambda x: jnp.sort(x)[:, ::-1][:, :4],
    ],
)
def test_one_end_of_a_sort_keeps_ties_and_nan(function):
    x = np.round(normal(6, 500))
    x[1, 7], x[2, 9], x[3], x[4, :498] = np.nan, -np.nan, np.where(x[3] > 0, 0.0, -0.0), np.nan
    assert "sort" not in ops(optimized(function, x, numerics="exact").stablehlo)


def test_a_top_k_for_a_gpu_compares_integers(tmp_path):
    x = np.round(normal(6, 500))
    x[1, 7], x[2, 9], x[3] = np.nan, -np.nan, np.where(x[3] > 0, 0.0, -0.0)
    (tmp_path / "costs.json").write_text('{"format": 1, "nanoseconds": {"sort_step": 100}}')
    result = optimized(lambda x: jnp.argsort(x)[:, -4:], x, target="gpu", costs=tmp_path / "costs.json")
    assert re.search(r"top_k.*: tensor<6x500xi32>", result.stablehlo)


@pytest.mark.parametrize("reduce", [jnp.max, jnp.min])
def test_tensorflow_argmax_is_simpler_and_the_highest_index_wins(reduce):
    def position(x):
        hit = (x == reduce(x, 1, keepdims=True)).astype(jnp.int32)
        return (lax.shift_right_arithmetic(lax.shift_left(hit, 31), 31) & jnp.arange(x.shape[1])).max(1)

    found = ops(optimized(position, np.tile(np.float32([3, 9, 1, 9, 1]), (8, 20)), numerics="exact").stablehlo)
    assert not {"shift_left", "shift_right_arithmetic", "and", "convert"} & set(found)


@pytest.mark.parametrize("classes", [lambda: jnp.arange(40), lambda: np.arange(40, dtype=np.int32)])
def test_tensorflow_one_hot_is_simpler(classes):
    def one_hot(i):
        return lax.select(i[:, None] == classes(), jnp.ones((len(i), 40)), jnp.zeros((len(i), 40)))

    found = ops(optimized(one_hot, np.int32([-1, 0, 39, 40]), numerics="exact").stablehlo)
    assert found["iota"] == 1
    assert not {"select", "constant"} & set(found)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
@pytest.mark.parametrize("numerics", ["exact", "standard", "fast"])
def test_sums_of_16_bit_floats_stay_in_f32(dtype, numerics):
    x = np.ones((3, 5000), dtype)
    result = optimized(lambda x: x.astype(jnp.float32).sum(1).astype(dtype), x, numerics=numerics, tolerance=0)
    assert "tensor<f32>) -> tensor<3xf32>" in result.stablehlo


def test_work_sinks_below_a_broadcast():
    result = optimized(
        lambda v: jnp.exp(jnp.broadcast_to(v, (64, 256)).astype(jnp.float16) * 2)[:9].max(0), V, tolerance=1e-3
    )
    assert "64x256" not in result.stablehlo


def test_a_huge_splat_stays_symbolic():
    text = optimized(lambda x: x + (jnp.full((1 << 20,), 2.0) * 3 + 1)[5:9], normal(4)).stablehlo
    assert "7.0" in text
    assert "1048576" not in text


def test_a_short_last_axis_is_moved_or_split():
    result = optimized(lambda x, y: jnp.exp(x[:, None] - y).sum(-1), normal(200, 3), normal(300, 3))
    assert "exponential %" in result.stablehlo
    assert not [line for line in result.stablehlo.splitlines() if "exponential" in line and "x3xf32" in line]


def test_a_cumulative_sum_in_blocks():
    assert "cumulative-in-blocks" in used_rules(optimized(lambda x: jnp.cumsum(x, 0), normal(300, 64)).report)


@pytest.mark.parametrize("divisor", np.float32([11, 2 * np.pi, 49, 0.3]))
def test_a_remainder_by_a_constant_keeps_every_bit(divisor):
    anything = np.random.default_rng(0).integers(1 << 23, 255 << 23, 50_000, np.uint32).view(np.float32)
    x = np.concatenate([anything, -anything, np.arange(-9000, 9000, dtype=np.float32) * divisor])
    text = optimize(lower(lambda x: lax.rem(x, divisor), x), numerics="exact").stablehlo
    assert "remainder" not in ops(text)
    assert run(text, x)[0].tobytes() == np.fmod(x, divisor).tobytes()


def test_powers_keep_their_special_cases():
    x = np.resize(np.float32([-0.0, 0, -np.inf, np.inf, -2, 3, np.nan]), 4096)
    assert "power" not in ops(optimized(lambda x: (x**1.5, x**-0.5, x**3.0), x).stablehlo)


def test_fast_tier_expands_distances():
    args = normal(128, 64), normal(96, 64)
    distances = lambda x, y: ((x[:, None] - y[None]) ** 2).sum(-1)  # noqa: E731
    assert "expand-distances" in used_rules(optimized(distances, *args, numerics="fast").report)
    optimized(distances, 1e4 + args[0], 1e4 + args[1], tolerance=1e-5)


@pytest.mark.parametrize(
    ("function", "args"),
    [
        (lambda x, y: y - ((x + y) - x), (np.float32([1]), np.float32([2**-30]))),
        (lambda x: x.astype(jnp.bfloat16).astype(jnp.float32) - x, (np.float32([np.pi]),)),
        (lambda a, b: lax.optimization_barrier(a @ b) @ V, (A, B)),
        (lambda a, b, v: a @ b @ v, tuple(x.astype(np.float16) for x in CHAIN)),
    ],
)
def test_what_the_standard_tier_must_leave(function, args):
    assert optimize(lower(function, *args), strict=True).report.changes == []


NODES, WEIGHTS = normal(50, 512), normal(512, 512)
EDGES = np.resize(np.array([3, -1, 49, 7, 7, 80, -99, 0], np.int32), 2000)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w, i: x[i] @ w,
        lambda x, w, i: jnp.concatenate([x[i], x[i[::-1]]], 1) @ jnp.tile(w, (2, 1)),
        lambda x, w, i: jax.ops.segment_sum(jnp.tanh(x[i] + i[:, None]) @ w, i, 50),
        lambda x, w, i: jnp.concatenate(jnp.broadcast_arrays(x[:, None], x[None]), -1) @ jnp.tile(w, (2, 1)),
    ],
)
def test_graph_networks_multiply_nodes_and_not_edges(function):
    before, after = flops(optimized(function, NODES, WEIGHTS, EDGES))
    assert after < before / 10


def test_a_segment_that_gets_nothing_stays_zero_beside_a_nan():
    rows, weights = normal(2000, 512), np.where(np.eye(512, dtype=bool), np.float32(np.nan), WEIGHTS)
    result = optimized(lambda x, w, i: jax.ops.segment_sum(x @ w, i, 50), rows, weights, EDGES)
    assert "scatter-of-dot" in used_rules(result.report)


def test_a_scatter_keeps_a_promise_about_its_indices():
    indices = np.arange(50, dtype=np.int32)
    result = optimized(lambda x, i: x.at[i].add(x, unique_indices=True, indices_are_sorted=True), NODES, indices)
    assert "indices_are_sorted = true" in result.stablehlo
    assert "unique_indices = true" in result.stablehlo


def test_a_gain_is_given_up_if_its_memory_would_be_mapped_afresh_in_each_call(tmp_path):
    def loss(w, x, e, s, r):
        for layer in w:
            e = e + jax.nn.relu(jnp.concatenate([x[s], x[r], e], -1) @ layer[:192]) @ layer[192:]
            x = x + jnp.tanh(jax.ops.segment_sum(e, r, 1000))
        return (x**2).mean()

    edges = np.zeros(8500, np.int32)
    source = lower(jax.grad(loss), normal(2, 256, 64), normal(1000, 64), normal(8500, 64), edges, edges)
    (tmp_path / "free.json").write_text('{"format": 1, "nanoseconds": {"fresh_bytes": 0}}')
    results = [optimize(source, costs=costs, numerics="fast") for costs in (None, tmp_path / "free.json")]
    careful, careless = (Executable(result.stablehlo, jax.devices("cpu")[0]).peak_bytes for result in results)
    assert careful < careless


@pytest.mark.parametrize(
    "pick",
    [
        lambda part, j: jnp.take(part, jnp.full(4, j), 1, mode="clip"),
        lambda part, j: lax.dynamic_slice(part, (j, j), (2, 2)),
        lambda part, j: lax.dynamic_slice_in_dim(part.T.T * 1, j, 1, 1),
    ],
)
def test_an_index_into_a_dynamic_slice_is_clamped_to_that_slice(tmp_path, pick):
    def function(x, i, j):
        return pick(lax.dynamic_slice_in_dim(x, i, 3, 1), j)

    x = normal(3, 9)
    (tmp_path / "costs.json").write_text('{"format": 1, "nanoseconds": {"looked_up": 1000, "launch": 0}}')
    source = lower(function, x, np.int32(0), np.int32(0))
    text = optimize(source, costs=tmp_path / "costs.json", strict=True).stablehlo
    for i, j in ((2, 5), (4, -20), (30, 1), (-30, 1)):
        expected = function(jnp.asarray(x), jnp.int32(i), jnp.int32(j))
        np.testing.assert_array_equal(run(text, x, np.int32(i), np.int32(j))[0], expected)


def convolve(x, w, **window):
    axes = "DHW"[5 - x.ndim :]
    numbers = f"N{axes}C", f"{axes}IO", f"N{axes}C"
    return lax.conv_general_dilated(x, w, (1,) * len(axes), [(2, 1)] * len(axes), dimension_numbers=numbers, **window)


@pytest.mark.parametrize(("inputs", "outputs", "form"), [(4, 16, "input"), (32, 4, "output")])
def test_a_volume_is_convolved_by_planes_on_a_cpu(inputs, outputs, form):
    args = normal(2, 8, 9, 10, inputs), normal(3, 3, 3, inputs, outputs)
    assert f"planes-with-wide-{form}" in used_rules(optimized(convolve, *args, numerics="exact").report)
    on_gpu = optimize(lower(convolve, *args), target="gpu", strict=True)
    assert not any(name.startswith("planes") for name in used_rules(on_gpu.report))


def test_the_kernel_gradient_of_a_transposed_convolution_skips_the_zeros():
    gradient = jax.grad(lambda w, x: jnp.tanh(convolve(x, w, lhs_dilation=(2, 2)) / 8).sum())
    assert "skip-input-dilation" in used_rules(optimized(gradient, normal(4, 4, 16, 8), normal(4, 24, 24, 16)).report)


def test_a_gain_is_given_up_if_many_large_copies_could_be_live_at_once():
    def rules_for(batch):
        shapes = [jax.ShapeDtypeStruct(shape, np.float32) for shape in ((3, 3, 3, 16, 8), (batch, 16, 16, 16, 16))]
        gradient = jax.grad(lambda w, x: jnp.tanh(convolve(x, w)).sum())
        return used_rules(optimize(lower(gradient, *shapes), strict=True).report)

    assert "convolution-by-outputs" in rules_for(2) - rules_for(256)


def test_an_unrolled_sum_does_not_store_its_operand():
    result = optimized(lambda q, x: ((q[:, None] - x) ** 2).sum(-1).min(1), normal(128, 16), normal(512, 16))
    assert "unroll-short-reduce" in used_rules(result.report)
    assert Executable(result.stablehlo, jax.devices("cpu")[0]).peak_bytes < 128 * 512 * 16 * 4 / 2


def test_the_exact_tier_makes_no_product_with_a_mask_in_which_xla_would_lose_a_nan():
    def function(x, at):
        return (x @ (jnp.arange(x.shape[1]) == at).astype(x.dtype))[:1]

    x = A.copy()
    x[0, 3] = np.nan
    assert np.isnan(run(optimized(function, x, np.int32(5), numerics="exact").stablehlo, x, np.int32(5))).all()


def test_a_slice_of_one_row_passes_through_every_layer_that_keeps_rows_apart():
    def first_row(x, up, down):
        for _ in range(4):
            x = x + jnp.tanh(jax.nn.gelu(x @ up) @ down)
        return x[0]

    result = optimized(first_row, normal(256, 64), normal(64, 256) / 8, normal(256, 64) / 16)
    assert "256x256" not in result.stablehlo and result.report.stop_reason == "saturated"
