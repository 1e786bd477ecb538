"""Programs that a plausible rewrite gets wrong, each with its right value."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from egraph_xla.mlir import xla
from tests.accuracy.forcing import forced_forms
from tests.support import jit, lower, normal, ops, optimize, run, used_rules

RANDOM = np.random.default_rng(0)
TINY = np.finfo(np.float32).tiny


def ours(function, *args, **options):
    return jax.tree.map(np.asarray, jit(function, strict=True, **options)(*args))


def relative_error(actual, expected):
    return np.abs(actual - expected).max() / np.abs(expected).max()


@pytest.mark.parametrize(
    "misses",
    [
        lambda z: jnp.isnan(jnp.arccos((d := jnp.diag(z[:, 0])) / jnp.linalg.norm(d, axis=1, keepdims=True))),
        lambda z: (z / z.max(1, keepdims=True)).max(1) != 1,
        lambda z: ((c := jnp.cumsum(z, 1)) / c[:, -1:]).max(1) < 1,
        lambda z: z[:, :2] / jnp.concatenate([z[:, :1]] * 2, 1) * jnp.array([1, 0]) % 1 != 0,
    ],
)
def test_a_value_over_itself_is_one_wherever_it_is_under_jax_jit(misses):
    z = RANDOM.random((512, 512), np.float32) + 0.1
    assert not (ours(misses, z) & ~np.asarray(jax.jit(misses)(z))).any()


def test_only_the_fast_tier_multiplies_by_a_reciprocal():
    source = lower(lambda x, y: x / y[:, None], normal(512, 512), normal(512))
    assert "divide-by-broadcast" not in used_rules(optimize(source).report)
    assert "divide-by-broadcast" in used_rules(optimize(source, numerics="fast").report)


@pytest.mark.parametrize(
    "function",
    [
        lambda z, w: (z / jnp.maximum(z.sum(0), TINY)) @ w,
        lambda z, w: (z * (1 / jnp.maximum(z.sum(0), TINY))) @ w,
        lambda z, w: z @ jnp.diag(1 / jnp.maximum(z.sum(0), TINY)) @ w,
        lambda z, w: z / (z.sum(1, keepdims=True) + 1e-20) / (z.max(1, keepdims=True) + 1e-20),
    ],
)
def test_an_empty_row_behind_a_guard_gives_zeros(function):
    z = RANDOM.random((1024, 512), np.float32)
    z[3] = z[:, 3] = 0
    result = ours(function, z, 10 * normal(512, 4))
    assert np.isfinite(result).all()
    assert not result[3].any()


@pytest.mark.parametrize(
    ("function", "magnitudes", "shapes", "expected"),
    [
        (lambda x, r: x / r[:, None] / r[:, None], (1.3e30, 2.5e20), [(512, 512), (512,)], 2.08e-11),
        (lambda x, r: x * r[:, None] * r[:, None], (1.3e30, 4e-21), [(512, 512), (512,)], 2.08e-11),
        (lambda a, b, v: a @ b @ v, (1e25, 1e-19, 1e-22), [(500, 500), (500, 500), (500,)], 2.5e-11),
        (lambda a, b, v: a @ b @ v, (1e-30, 2e30, 1e24), [(500, 500), (500, 500), (500,)], 5e29),
        (lambda a, b, v: a @ b @ v, (2e30, 4e5, 1e-19), [(400, 400), (400, 400), (400,)], 1.28e22),
        (lambda a, b, v: a @ b @ v, (2e30, 7e-34, 1e-19), [(500, 500), (500, 500), (500,)], 3.5e-17),
        (lambda a, b, c, v: a @ b @ c @ v, (5e-23, 3e23, 1e29, 7e-34), [*[(512, 512)] * 3, (512,)], 140928.6),
        (lambda a, b, v: (a[:, None] * b) @ v, (1e25, 1e-19, 1e-22), [(500,), (500,), (500,)], 5e-14),
        (lambda a, g: ((a[:, :, None] * g[:, None]) ** 2).sum(0), (1e20, 1e-21), [(100, 128)] * 2, 1.0),
    ],
)
def test_si_magnitudes_neither_overflow_nor_underflow(function, magnitudes, shapes, expected):
    arguments = [np.full(shape, size, np.float32) for shape, size in zip(shapes, magnitudes, strict=True)]
    np.testing.assert_allclose(ours(function, *arguments), expected, rtol=1e-4)


def test_a_weighted_sum_of_millions_keeps_its_accuracy_and_is_still_a_dot():
    x, w = RANDOM.random((2_000_000, 8), np.float32), RANDOM.random(2_000_000, np.float32)
    text = optimize(lower(lambda x, w: (x * w[:, None]).sum(0), x, w), enable="exact/layout", strict=True).stablehlo
    assert ops(text)["dot_general"] == 1
    assert relative_error(run(text, x, w)[0], w.astype(float) @ x.astype(float)) < 5e-7


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-7), (np.float64, 2e-15)])
def test_a_long_segment_keeps_its_accuracy_and_is_still_a_scatter(dtype, tolerance):
    x, i = np.full((100_001, 4), 0.1, dtype), np.zeros(100_001, np.int32)
    with jax.enable_x64():
        source = lower(lambda x, i: jax.nn.one_hot(i, 200, dtype=dtype).T @ x, x, i)
    text = optimize(source, strict=True).stablehlo
    assert "scatter" in ops(text)
    assert relative_error(run(text, x, i)[0][0], np.longdouble(x[0, 0]) * len(x)) < tolerance


def test_the_norm_of_a_product_near_a_solution():
    a = (RANDOM.normal(size=(8, 7)) @ RANDOM.normal(size=(7, 2048))).astype(np.float32)
    null = np.linalg.svd(a.astype(float), full_matrices=False)[0][:, -1]
    x = (RANDOM.normal(size=(2048, 1)) * null + 1e-4 * RANDOM.normal(size=(2048, 8))).astype(np.float32)
    with jax.default_matmul_precision("highest"):
        norms = ours(lambda x, a: jnp.linalg.norm(x @ a, axis=1), x, a)
    np.testing.assert_allclose(norms, np.linalg.norm(x.astype(float) @ a.astype(float), axis=1), atol=1e-5)


def test_abs_clears_the_sign_of_a_nan():
    x, y = np.linspace(1, 2, 4096, dtype=np.float32), np.linspace(2, 1, 4096, dtype=np.float32)
    x[3] = y[3] = 0
    largest = ours(lambda x, y: lax.top_k(jnp.abs(jnp.sqrt((x * x) / (y * y))), 2)[1], x, y, numerics="exact")
    assert largest.tolist() == [3, 4095]


def test_the_remainder_of_a_subnormal_is_itself():
    x = np.resize(np.float32([1e-40, -1e-45, -0.0]), 4096)
    text = optimize(lower(lambda x: jnp.fmod(x, 11.0), x), numerics="exact").stablehlo
    assert "remainder" not in ops(text)
    assert run(text, x)[0].tobytes() == x.tobytes()


@pytest.mark.parametrize(
    ("real", "whole", "bits"),
    [(jnp.bfloat16, np.uint16, 0xFFFF), (np.float32, np.uint32, 0x7F800001), (np.float32, np.uint32, 0xFFC00000)],
)
@pytest.mark.parametrize(
    "use",
    [lambda nan, x: nan, lambda nan, x: jnp.concatenate([lax.bitcast_convert_type(x, nan.dtype), nan])[1:][-len(x) :]],
)
def test_a_nan_constant_keeps_its_bits(real, whole, bits, use):
    def function(x):
        mask = jnp.full(x.shape, bits, whole)
        return x ^ mask, lax.bitcast_convert_type(use(lax.bitcast_convert_type(mask, real), x), whole) + x

    x = np.zeros(4096, whole)
    results = run(optimize(lower(function, x), numerics="exact", strict=True).stablehlo, x)
    assert [set(result.tolist()) for result in results] == [{bits}] * 2


def test_a_nan_times_a_chosen_zero_stays_nan_in_the_exact_tier():
    x = np.full(4096, np.nan, np.float32)
    assert np.isnan(ours(lambda x, p: x * jnp.where(p, 1.0, 0.0), x, np.arange(4096) > 9, numerics="exact")).all()


@pytest.mark.parametrize(
    ("function", "value", "expected"),
    [
        (lambda x: (x + 12582912.0)[::8] - 12582912.0, 1.7, 2),
        (lambda x: (1.3e30 / x)[::8] / x[1::8], 2.5e20, 2.08e-11),
        (lambda x: (x * 1e-25)[::8] * 1e-25, 1e30, 1e-20),
    ],
)
def test_xla_does_not_merge_ops_that_only_a_rewrite_made_neighbours(function, value, expected):
    x = np.full(1 << 16, value, np.float32)
    result = optimize(lower(function, x), numerics="exact", strict=True)
    assert "slice-of-binary" in used_rules(result.report)
    np.testing.assert_allclose(run(result.stablehlo, x)[0], expected, rtol=1e-6)


@pytest.mark.parametrize("after", [lambda b: b.sum(-1), lambda b: b * 2, lambda b: b.max((1, 2)), lambda b: b])
@pytest.mark.parametrize(
    "shift", [lambda b: b.at[1:].set(b[:-1]), lambda b: lax.dynamic_update_slice(b, b[:-1] * 1, (1, 0, 0))]
)
def test_an_update_in_place_does_not_read_what_it_wrote(shift, after):
    x = np.arange(256 * 16, dtype=np.float32).reshape(256, 1, 16)
    result = ours(lambda x: after(shift(jnp.abs(x) + 1)), x, numerics="exact")
    np.testing.assert_array_equal(result, after(np.concatenate([x[:1], x[:-1]]) + 1))


def test_a_crop_is_not_merged_into_the_padding_of_a_window():
    def function(x):
        cropped = lax.pad(x, 0, [(0, 0, 1), (-1, 0, 0)])[:, ::-1][:, ::-1]
        return lax.reduce_window(cropped, 0, lax.add, (1, 40), (1, 1), ((0, 0), (39, 0)))

    x = np.arange(1, 61, dtype=np.int32)[None]
    expected = np.convolve(x[0, 1:], np.ones(40, np.int32))[:59]
    np.testing.assert_array_equal(ours(function, x, numerics="exact")[0], expected)


EFFECT = "stablehlo.custom_call @log_it(%a) {has_side_effect = true} : (tensor<f32>) -> ()"
ADD = "%s = stablehlo.add %a, %b : tensor<f32>"


@pytest.mark.parametrize(
    "body",
    [
        f"{EFFECT}\n{ADD}",
        f"%unused = {EFFECT.replace('-> ()', '-> tensor<f32>')}\n{ADD}",
        '%s = stablehlo.add %a, %b {mhlo.frontend_attributes = {log_it = "1"}} : tensor<f32>',
    ],
)
@pytest.mark.parametrize(
    ("op", "attributes", "result"),
    [("reduce", "dimensions = array<i64: 0>", "f32"), ("reduce_window", "window_dimensions = array<i64: 4>", "1xf32")],
)
def test_a_region_that_holds_more_than_its_formula_is_kept(op, attributes, result, body):
    text = f"""func.func @main(%x: tensor<4xf32>) -> tensor<{result}> {{
      %c = stablehlo.constant dense<0.0> : tensor<f32>
      %0 = "stablehlo.{op}"(%x, %c) ({{ ^bb0(%a: tensor<f32>, %b: tensor<f32>):
        {body}
        stablehlo.return %s : tensor<f32> }}) {{{attributes}}} : (tensor<4xf32>, tensor<f32>) -> tensor<{result}>
      return %0 : tensor<{result}> }}"""
    assert optimize(text, numerics="exact", strict=True).hlo.count("log_it") == 1


ORDERED = """HloModule m
ENTRY e { x = f32[4] parameter(0)
  a = (f32[4], f32[4]) custom-call(x), custom_call_target="first", frontend_attributes={mine="1"}
  n = f32[4] negate(x), control-predecessors={a}
  b = f32[4] custom-call(n), custom_call_target="second"
  c = f32[4] custom-call(), custom_call_target="third", control-predecessors={b}
  ROOT r = f32[4] add(c, b) }"""


@pytest.mark.parametrize("as_proto", [False, True])
def test_control_predecessors_still_order_effects_in_hlo_and_are_reported(as_proto):
    result = optimize(xla.hlo_text_to_proto(ORDERED) if as_proto else ORDERED, strict=True)
    for text in (result.hlo, optimize(result.stablehlo).hlo):
        targets = dict(re.findall(r'%(\S+) = .* custom_call_target="(\w+)"', text))
        edges = re.findall(r"%(\S+) = .*control-predecessors=\{%(\S+)}", text)
        assert [(targets[b], targets[a]) for a, b in edges] == [("first", "second"), ("second", "third")]
        assert 'frontend_attributes={mine="1"}' in text
    assert "control-predecessors" in result.report.warnings[0]


def infinite(*shape):
    return np.linspace(1, 2, np.prod(shape), dtype=np.float32).reshape(shape) * -np.inf


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: jnp.broadcast_to((a[0] * infinite(8))[:, None], (8, 8)) @ b,
        lambda a, b: ((a * infinite(8, 8)) @ b).sum(1),
        lambda a, b: (a * infinite(8, 8)) @ b @ a[0],
        lambda a, b: (x := a * infinite(8, 8)) @ b + x @ (a + a),
        lambda a, b: ((a[0] * infinite(8))[:, None] * b[0]).sum(1),
        lambda a, b: ((a[0] * infinite(8))[:, None] * b[0]) @ a,
        lambda a, b: ((a[0] * infinite(8))[:, None] * b[0] * (a[1][:, None] * a[2])).sum(1),
    ],
)
def test_an_infinite_constant_stays_in_its_sum(function):
    a, b = np.ones((8, 8), np.float32), np.float32([[3, -1] * 4] * 8)
    b[1::2] = [-1, 3] * 4
    expected = np.asarray(jax.jit(function)(a, b))
    for form in forced_forms(lower(function, a, b), np.random.default_rng(0), mixtures=4):
        np.testing.assert_array_equal(run(form, a, b)[0], expected)


@pytest.mark.parametrize("spread", [1, 2])
@pytest.mark.parametrize("padding", [(-1, 1), (-2, 2), (-3, 3), (2, -1), (-1, -1), (-9, 9), (9, -9)])
def test_a_convolution_with_negative_padding_crops(padding, spread):
    def convolve(x, w):
        return lax.conv_general_dilated(x, w, (1, 1), [padding] * 2, (spread, spread))

    x, w = normal(4, 3, 5, 5), normal(1, 3, 2, 2)
    cropped = lax.pad(x, np.float32(0), [(0, 0, 0)] * 2 + [(*padding, spread - 1)] * 2)
    expected = lax.conv_general_dilated(cropped, w, (1, 1), "VALID")
    for form in forced_forms(lower(convolve, x, w), np.random.default_rng(0), mixtures=2):
        np.testing.assert_allclose(run(form, x, w)[0], expected, atol=1e-5)


@pytest.mark.parametrize("numerics", ["exact", "standard"])
@pytest.mark.parametrize("view", [lambda w: w, lambda w: w[::-1].reshape(64, 64).T.ravel()[::2] * 1])
@pytest.mark.parametrize("dtype", ["f4", "i4"])
def test_a_closed_over_divisor_divides_as_under_jax_jit(dtype, view, numerics):
    w = RANDOM.uniform(1, 999, 4096).astype(dtype)
    x = view(w).astype("f4")
    function = lambda x: x / view(jnp.asarray(w))  # noqa: E731
    assert not ((ours(function, x, numerics=numerics) != 1) & np.asarray(jax.jit(function)(x) == 1)).any()


@pytest.mark.parametrize("numerics", ["exact", "standard"])
@pytest.mark.parametrize("is_closed_over", [False, True])
@pytest.mark.parametrize("use", [lambda x, mask: (x * mask).sum(1), lambda x, mask: x.ravel() @ mask.ravel()])
def test_a_mask_hides_nan_wherever_it_does_under_jax_jit(use, is_closed_over, numerics):
    ocean = RANDOM.random((180, 360)) < 0.7
    x = np.where(ocean, np.float32(290), np.float32(np.nan))
    function = lambda x, mask: use(x, jnp.asarray(ocean) if is_closed_over else mask)  # noqa: E731
    expected = np.asarray(jax.jit(function)(x, ocean))
    is_right = ~np.isnan(expected)
    np.testing.assert_allclose(ours(function, x, ocean, numerics=numerics)[is_right], expected[is_right], rtol=1e-3)


@pytest.mark.parametrize("is_converted_in_the_loop", [False, True])
def test_a_mask_in_a_loop_keeps_nan_exactly_where_it_does_under_jax_jit(is_converted_in_the_loop):
    def function(mask, x):
        factor = mask if is_converted_in_the_loop else mask.astype(x.dtype)
        return lax.fori_loop(0, 3, lambda _, x: x * factor + 1, x), mask.astype(x.dtype)

    mask, x = np.arange(8) % 2 == 0, np.full(8, np.nan, "f4")
    expected = jax.jit(function)(mask, x)[0]
    np.testing.assert_array_equal(
        run(optimize(lower(function, mask, x), numerics="exact").stablehlo, mask, x)[0], expected
    )
    assert np.isnan(expected).all() != is_converted_in_the_loop


def test_functions_that_differ_only_in_what_they_close_over_do_not_share_a_program():
    x = normal(4, 600)
    for places in (np.arange(600)[::-1].copy(), np.arange(600) // 2):
        np.testing.assert_array_equal(ours(lambda x, places=places: x[:, places], x), x[:, places])


def test_an_infinity_under_the_only_tap_of_a_short_row_stays_infinite():
    matrix = np.eye(32, dtype="f4")[RANDOM.permutation(32)]
    matrix[0, :2], x = 1, np.ones((32, 64), "f4")
    x[matrix[5].argmax()] = np.inf
    source = lower(lambda x: matrix @ x, x)
    forms = forced_forms(source, RANDOM, mixtures=0)
    assert "dot-with-nonzeros" in set().union(*forms.values())
    assert all(np.isinf(run(form, *xla.constants_of(source), x)[0][5]).all() for form in forms)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_a_sum_does_not_move_past_an_infinite_splat(dtype):
    def function(x):
        return jnp.isnan(jnp.einsum("abc,ad->bcd", x, jnp.full((5, 200), -np.inf, dtype)))

    x = np.abs(normal(5, 30, 30)).astype(dtype)
    x[0] *= -1
    assert run(optimize(lower(function, x)).stablehlo, x)[0].all()
