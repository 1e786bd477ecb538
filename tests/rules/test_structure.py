"""Cheap operations that hide in general ones: known indices, sparse constants, small integers, dilated inputs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from egraph_xla.mlir import xla
from egraph_xla.testing import assert_optimized
from tests.support import lower, op_by_op, optimized, run

RANDOM = np.random.default_rng(0)
NHWC = "NHWC", "HWIO", "NHWC"
WINDOWS = np.arange(5000)[:, None] + np.arange(16)
DIFFERENCES = np.float32(np.eye(400, k=1) - np.eye(400))  # too large to be read, were it not sparse


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def integers(low, high, shape, dtype="i4"):
    return RANDOM.integers(low, high, shape).astype(dtype)


def gradients(convolve):
    return jax.grad(lambda x, w: (convolve(x, w) ** 2).sum(), (0, 1))


def strided(stride, padding):
    return gradients(lambda x, w: lax.conv_general_dilated(x, w, (stride, stride), padding, dimension_numbers=NHWC))


def sliding(x):
    return jax.vmap(lambda at: lax.dynamic_slice(x, (at,), (100,)).max())(jnp.arange(5000))


CASES = {
    "written windows": (lambda x: x[WINDOWS].mean(1), [normal(5015)], "reduce-of-windows"),
    "repeats": (lambda x: x[:, np.arange(300).repeat(4)[::-1]], [normal(200, 300)], "affine-gather"),
    "mapped slices": (sliding, [normal(5099)], "window-by-doubling"),
    "every other": (lambda x, y: x.at[:, ::2].set(y), [normal(200, 400), normal(200, 200)], "scatter-as-pad"),
    "triangles": (
        lambda v: jnp.ones((200, 30, 30)).at[:, *np.tril_indices(30)].multiply(v),
        [normal(200, 465)],
        "scatter-as-gather",
    ),
    "segments with some out of range": (
        lambda x: jax.ops.segment_max(x, jnp.arange(50_000) // 50 - 2, 900),
        [normal(50_000)],
        "scatter-as-gather",
    ),
    "two bins": (
        lambda x, i: jax.ops.segment_sum(x, i, 2),
        [normal(400_003), integers(-1, 4, 400_003)],
        "scatter-as-masked-sums",
    ),
    "gather of a gather": (
        lambda x, i, j: x[i][j],
        [normal(900, 64), integers(-900, 2000, 5000), integers(0, 6000, 50)],
        "gather-of-gather",
    ),
    "differences": (lambda x: DIFFERENCES @ x, [normal(400, 300)], "dot-with-bands"),
    "resizing": (lambda x: jax.image.resize(x, (400, 300), "linear"), [normal(250, 300)], "dot-with-nonzeros"),
    "frames": (
        lambda x: lax.conv_general_dilated_patches(x, (128,), (64,), "SAME"),
        [normal(8, 1, 4096)],
        "convolution-with-nonzeros",
    ),
    "a table": (jnp.isin, [integers(0, 65536, 4000, "u2"), integers(0, 65536, 900, "u2")], "membership-by-lookup"),
    "a search": (
        lambda x, members: jnp.isin(x / 0.5, members, invert=True),
        [np.resize(np.float32([np.nan, -0.0, 1, 2.5]), 4000), np.float32([np.nan, 0, *range(3, 2000)])],
        "membership-by-lookup",
    ),
    "bytes that wrap": (
        jnp.dot,
        [integers(-128, 128, (2, 128, 128), "i1")[at] for at in (0, 1)],
        "integer-dot-in-bytes",
    ),
    "unsigned bytes": (
        lambda a, b: a.astype("i4") @ b.astype("i4"),
        [integers(250, 256, shape, "u1") for shape in ((128, 2000), (2000, 128))],
        "integer-dot-in-floats",
    ),
    "complex product": (jnp.dot, [normal(400, 400) * np.complex64(1 + 2j)] * 2, "complex-dot-by-parts"),
    "patches": (strided(8, "VALID"), [normal(4, 64, 64, 3), normal(8, 8, 3, 32)], "phases-as-features"),
    "strides": (
        lambda x, w: lax.conv_transpose(x, w, (3, 3), "SAME"),
        [normal(4, 15, 16, 64), normal(4, 5, 64, 64)],
        "convolution-by-phases",
    ),
    "long filter": (jnp.convolve, [normal(20_000), normal(301)], "long-filter-as-product"),
}
RIVALS = {"dot-with-bands": "dot-with-nonzeros"}
FAST = {
    "winograd": (
        lambda x, w: lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=NHWC),
        [normal(2, 27, 30, 256), normal(3, 3, 256, 256)],
        "convolution-by-winograd",
    ),
    "fft": (
        lambda x, w: jax.scipy.signal.convolve(x, w, "same"),
        [normal(50, 61), normal(33, 40)],
        "convolution-by-fft",
    ),
}


@pytest.mark.parametrize("name", CASES | FAST)
def test_the_cheap_form_is_found(name):
    function, args, rule = (CASES | FAST)[name]
    options = {"numerics": "fast" if name in FAST else "standard", "disable": RIVALS.get(rule, ())}
    assert_optimized(function, *args, fired=rule, expected=op_by_op(function, *args), tolerance=1e-4, **options)


STARTS = integers(-3, 12, (6, 2))
GENERAL = {
    "set with repeats": lambda x, i: x.at[i[:, 0]].set(x[:6] + 1),
    "minimum at points": lambda x, i: x.at[i[:, 0], i[:, 1]].min(x[0, :6]),
    "sorted sum": lambda x, i: x.at[jnp.sort(abs(i[:, 0]))].add(x[:6], indices_are_sorted=True),
    "windows": lambda x, i: jax.vmap(lambda at: lax.dynamic_slice(x, at, (2, 3)))(i),
    "their gradient": jax.grad(lambda x, i: jax.vmap(lambda at: lax.dynamic_slice(x, at, (2, 3)))(i).sum()),
    "a block": lambda x, i: lax.dynamic_update_slice(x, lax.dynamic_slice(x, i[0], (2, 3)), i[1]),
}


@pytest.mark.parametrize("are_known", [False, True])
@pytest.mark.parametrize("name", GENERAL)
def test_any_gather_or_scatter_is_modelled_and_keeps_its_meaning(name, are_known):
    function, x = GENERAL[name], normal(8, 9)
    result = optimized(lambda x: function(x, jnp.asarray(STARTS)), x) if are_known else optimized(function, x, STARTS)
    assert result.report.opaque_ops == {}


@pytest.mark.parametrize("are_known", [False, True])
def test_a_zero_stays_zero_under_scattered_factors_that_would_overflow(are_known):
    places = np.arange(8192, dtype=np.int32) % 2

    def scaled(x, at, factors):
        return x.at[places if are_known else at].multiply(factors)

    args = np.zeros(2, "f4"), places, np.full(8192, 1e10, "f4")
    constants = xla.constants_of(lower(scaled, *args))
    assert run(optimized(scaled, *args).stablehlo, *constants, *args)[0].tolist() == [0, 0]
