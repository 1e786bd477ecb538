"""What `jax.numpy` emits for everyday calls arrives as modelled ops."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import egraph_xla
from tests.support import assert_close, lower, normal, ops, optimize, run

CALLS = {
    "matmul": lambda x, i: x @ x.T,
    "einsum": lambda x, i: jnp.einsum("ab,cb,cd->ad", x, x, x),
    "wide dot": lambda x, i: jnp.dot(x.astype(jnp.bfloat16), x.T.astype(jnp.bfloat16), preferred_element_type="f4"),
    "int8 dot": lambda x, i: jnp.dot(i.astype(jnp.int8), i.astype(jnp.int8), preferred_element_type="i4"),
    "convolve": lambda x, i: jnp.convolve(x[0], x[1, :3]),
    "softmax": lambda x, i: jax.nn.softmax(x),
    "logsumexp": lambda x, i: jax.nn.logsumexp(x, 0),
    "var": lambda x, i: x.var(1),
    "norm": lambda x, i: jnp.linalg.norm(x, axis=1),
    "cumsum": lambda x, i: jnp.cumsum(x, 1),
    "clip": lambda x, i: jnp.clip(x, -1, 1),
    "where": lambda x, i: jnp.where(x > 0, x, 0),
    "erf": lambda x, i: jax.scipy.special.erf(x),
    "tanh gelu": lambda x, i: jax.nn.gelu(x),
    "real and imag": lambda x, i: (z := lax.complex(x, x + 1) ** 2).real * z.imag,
    "conj": lambda x, i: jnp.conj(x + 1j),
    "angle": lambda x, i: jnp.angle(x + 1j),
    "fft": lambda x, i: jnp.fft.fft(x),
    "ifft2": lambda x, i: jnp.fft.ifft2(x),
    "rfft and back": lambda x, i: jnp.fft.irfft(jnp.fft.rfft(x) * 2),
    "argmax": lambda x, i: x.argmax(1),
    "argmin": lambda x, i: x.argmin(),
    "argmax of a mask": lambda x, i: (x > 0).argmax(0),
    "top_k": lambda x, i: lax.top_k(x, 3),
    "sort": lambda x, i: jnp.sort(x),
    "unstable sort": lambda x, i: jnp.sort(x, 0, stable=False),
    "argsort": lambda x, i: jnp.argsort(x),
    "descending argsort": lambda x, i: jnp.argsort(i, descending=True),
    "sort_key_val": lambda x, i: lax.sort_key_val(i, x[:, 0]),
    "sort of five": lambda x, i: lax.sort((x, x + 1, -x, x > 0, x * x)),
    "median": lambda x, i: jnp.median(x, 1),
    "take": lambda x, i: x[i],
    "mapped row": lambda x, i: jax.vmap(lambda at: x[at])(i),
    "mapped column": lambda x, i: jax.vmap(lambda at: x[:, at])(i),
    "mapped element": lambda x, i: jax.vmap(lambda row, at: row[at])(x, i),
    "take_along_axis": lambda x, i: jnp.take_along_axis(x, i[:, None], 1),
    "segment_sum": lambda x, i: jax.ops.segment_sum(x, i, 4),
    "one_hot": lambda x, i: jax.nn.one_hot(i, 4),
    "pad and roll": lambda x, i: jnp.roll(jnp.pad(x, 1), 2, 1),
    "stack and tile": lambda x, i: jnp.tile(jnp.stack([x, -x]), 2),
    "tril": lambda x, i: jnp.tril(x),
}


@pytest.mark.parametrize("x64", [False, True])
def test_none_is_opaque_and_each_keeps_its_value(x64):
    args = (
        normal(6, 8, dtype=np.float64 if x64 else np.float32),
        np.array([3, 0, 1, 1, 2, 0], np.int64 if x64 else np.int32),
    )
    opaque = {}
    with jax.enable_x64(x64):
        for name, call in CALLS.items():
            source = lower(call, *args)
            result = optimize(source, strict=True)
            opaque |= {name: result.report.opaque_ops} if result.report.opaque_ops else {}
            assert_close(run(result.stablehlo, *args), run(source.as_text(), *args))
    assert opaque == {}


def test_they_arrive_from_hlo_too():
    source = lower(lambda x: (lax.erf(x), lax.top_k(x, 2), x.argmax(1), jnp.fft.rfft(x).real), normal(4, 6))
    result = optimize(source.as_text("hlo"), strict=True)
    assert result.report.opaque_ops == {}
    assert all(f" {op}(" in result.hlo for op in ("erf", "topk", "fft"))


def test_what_is_opaque_is_named():
    explanation = egraph_xla.explain(lambda x: lax.reduce_precision(x, 5, 4), normal(4))
    assert "No rule sees into: 1 stablehlo.reduce_precision." in str(explanation)


@pytest.mark.parametrize("part", [lambda x: jnp.argsort(x)[:, :3], lambda x: jnp.sort(x, stable=False)[:, -3:]])
def test_one_end_of_any_sort_is_a_top_k_under_x64(part):
    x = normal(6, 500)
    with jax.enable_x64():
        text = optimize(lower(part, x), strict=True).stablehlo
        assert_close(run(text, x), part(x))
    assert "sort" not in ops(text)
