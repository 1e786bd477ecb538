"""Programs that between them reach every rule that can change a rounding.

A shape names its axes: L is long, as in a sum over all data; M is a matrix's side; P is a prime; a digit is itself.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.numpy.linalg import inv, slogdet, solve

from tests.accuracy import feeds

TINY = float(jnp.finfo(jnp.float32).tiny)
ROUNDER = 1.5 * 2**23  # adding and subtracting this rounds an f32 to a whole number


class Program(NamedTuple):
    function: Callable
    shapes: str
    feeds: tuple


def bins(x, count):
    """Indices that are the same in any precision, most of them 0, so that one bin has a long sum."""
    return (jnp.arange(x.shape[0]) % (4 * count) - 3 * count).clip(0)


def convolve(x, w, groups=1, spread=None):
    axes = "DHW"[5 - x.ndim :]
    numbers = f"N{axes}C", f"{axes}IO", f"N{axes}C"
    return lax.conv_general_dilated(x, w, (1,) * len(axes), [(1, 1)] * len(axes), spread, None, numbers, groups)


def kernel_gradient(x, w, **options):
    """With positive arguments, every term of its sums is positive."""
    return jax.grad(lambda w: (convolve(x, w, **options) ** 2).sum())(w)


def clipped_gradients(a, g):
    each = a[:, :, None] * g[:, None]
    return (each * jnp.minimum(1, lax.rsqrt((each**2).sum((1, 2))))[:, None, None]).sum(0)


def scanned(xs, w, v):
    return lax.scan(lambda total, x: (total + x @ w @ v, x @ w), jnp.zeros(xs.shape[1], xs.dtype), xs)


def dominant(a):
    """Well conditioned, and of the magnitude of `a`."""
    return a + a.shape[-1] * abs(a).max() * jnp.eye(a.shape[-1], dtype=a.dtype)


def log_determinants(a, b):
    a, b = (jnp.tanh(own) + 9 * np.eye(len(own), dtype=own.dtype) for own in (a, b))
    return [slogdet(m)[1] for m in (jnp.kron(a, b), jnp.tril(a))]


def small_systems(a, b):
    factor = jnp.linalg.cholesky(a := dominant(a))
    return solve(a, b), factor, lax.linalg.lu(a)[0], lax.linalg.triangular_solve(factor, b, left_side=True, lower=True)


def guarded(z, axis):
    return 1 / jnp.maximum(z.sum(axis), TINY)


PRODUCTS = {
    "chain": (lambda a, b, v: a @ b @ v, "M,M M,M M"),
    "chain of four": (lambda a, b, c, v: a @ b @ c @ v, "M,M M,M M,M M"),
    "low rank": (lambda u, v, x: u @ v @ x, "M,4 4,M M,M"),
    "two layers": (lambda x, w, v: x @ w @ v, "M,8 8,M M,8"),
    "batched chain": (lambda a, b, v: jnp.einsum("nij,nj->ni", a @ b, v), "3,M,M 3,M,M 3,M"),
    "diagonal in a chain": (lambda a, s, v: a @ jnp.diag(s) @ v, "M,M M M"),
    "diagonal sum": (lambda a, s, b: (jnp.eye(len(s)) * s + jnp.eye(len(s))).T @ a @ b, "M,M M M,4"),
    "trace": (lambda a, b: jnp.trace(a @ b), "M,M M,M"),
    "mean of a product": (lambda x, w: (x @ w).mean(0), "M,M M,M"),
    "scaled columns": (lambda x, s, w: (x * s) @ w, "M,M M M,4"),
    "scaled rows": (lambda x, s, w: (x * s[:, None]) @ w, "M,M M M,4"),
    "constant factor": (lambda x, w: (x * 0.125) @ w, "M,M M,4"),
    "two factors": (lambda x, a, b: x * a[:, None] * b[:, None], "M,M M M"),
    "factor and constant": (lambda x, a: x * a[:, None] * 0.3, "M,M M"),
    "factor and mask": (lambda x, a: x * a[:, None] * (a > 0).astype(x.dtype)[:, None], "M,M M"),
    "two divisors": (lambda x, r: x / r[:, None] / r[:, None], "M,M M"),
    "share of each row": (lambda x, s: (x / s[:, None]).sum(1), "M,M M"),
    "outer product": (lambda a, b, y: (a[:, None] * b) @ y, "M M M,4"),
    "pairs": (lambda a, b, y: (a[:, None] * b * y).sum(1), "M M M,M"),
    "kronecker": (lambda a, b, v: jnp.kron(a, b) @ v.ravel(), "9,8 7,9 8,9"),
    "squared gradients": (lambda a, g: ((a[:, :, None] * g[:, None]) ** 2).sum(0), "M,9 M,8"),
    "clipped gradients": (clipped_gradients, "M,9 M,8"),
    "shared operand": (lambda x, a, b: x @ a + x @ b, "M,M M,8 M,8"),
    "shared weights": (lambda w, x, y: (x @ w, y @ w), "M,M M M"),
    "repeated heads": (lambda k, q: jnp.einsum("hd,thd->ht", q, jnp.repeat(k, 2, 1)), "M,2,9 4,9"),
    "joined operand": (lambda x, y, w: jnp.concatenate([x, y], 1) @ w, "M,4 M,5 9,M"),
    "edges": (lambda x, w: jax.ops.segment_sum(x @ w, bins(x, 4), 4), "M,8 8,9"),
    "lookup": (lambda e, s: (jax.nn.one_hot(bins(s, 9), 9, dtype=e.dtype) * s[:, None]) @ e, "9,M M"),
    "pick": (lambda x: (x * jax.nn.one_hot(bins(x, 9), 9, dtype=x.dtype)).sum(1), "M,9"),
    "one element": (lambda x: (x * jax.nn.one_hot(x.argmax() * 0 + 3, len(x), dtype=x.dtype)).sum(), "M"),
    "constant identity": (lambda x, s: (np.eye(9, dtype=np.float32) * s) @ x, "9,M 9"),
    "identity for each": (lambda x: (jnp.eye(9, dtype=x.dtype) * x).sum(2), "M,9,9"),
    "transposed identities": (lambda x: (jnp.eye(9, dtype=x.dtype) * x[:, :1]).transpose(1, 0, 2).sum(2), "M,9,9"),
    "copies": (lambda x: jnp.broadcast_to(x, (1000, *x.shape)).sum(0), "M"),
    "weighted copies": (lambda s, w: jnp.broadcast_to(s[:, None], (len(s), len(w))) @ w, "M M,4"),
    "sums of pairs": (lambda x, c: (x * c).sum(2).sum(0), "M,M,2 2"),
    "masked sum": (lambda x, y: (x * (x < 1e30) * y).sum(1), "M,M M,M"),
    "scanned chain": (scanned, "5,8,M M,M M"),
}
GUARDS = {
    "columns over their sums": (lambda z, w: (z / jnp.maximum(z.sum(0), TINY)) @ w, "M,M M,4"),
    "columns times a reciprocal": (lambda z, w: (z * guarded(z, 0)) @ w, "M,M M,4"),
    "rows times a reciprocal": (lambda z, w: (z * guarded(z, 1)[:, None]) @ w, "M,M M,4"),
    "two guards": (lambda z: z / (z.sum(1, keepdims=True) + 1e-20) / (z.max(1, keepdims=True) + 1e-20), "M,M"),
    "two reciprocals": (lambda z: z * (1 / (z.sum(1) + 1e-20))[:, None] * (1 / (z.max(1) + 1e-20))[:, None], "M,M"),
    "reciprocal and constant": (lambda z: z * guarded(z, 1)[:, None] * 10, "M,M"),
    "reciprocals on a diagonal": (lambda z, w: z @ jnp.diag(guarded(z, 0)) @ w, "M,M M,4"),
    "reciprocals as a vector": (lambda z, a: a @ z @ guarded(z, 0), "M,M M,M"),
    "reciprocals in an outer product": (lambda z, a: (z[0] * 0)[:, None] * a @ guarded(z, 0), "M,M M"),
    "masked fill": (lambda z, w: (jnp.where(z > 0, z, -3e38) * (z.sum(0) < 0)) @ w, "M,M M,4"),
    "divisors apart": (lambda z: (z / (z + 1e-20))[::2] / (z[1::2] * z[::2] + 1e-20), "8,M"),
}
LONG_SUMS = {
    "columns": (lambda x: x.sum(0), "L,8"),
    "columns of a prime length": (lambda x: x.sum(0), "P,3"),
    "weighted columns": (lambda x, w: (x * w[:, None]).sum(0), "L,8 L"),
    "weighted rows": (lambda x, w: (x * w).sum(1), "8,L L"),
    "weighted batch": (lambda x, w: (x * w[..., None]).sum(1), "2,P,4 2,P"),
    "second moments": (lambda x: (x[:, :, None] * x[:, None]).sum(0), "L,3"),
    "wide second moments": (lambda x, y: (x[:, :, None] * y[:, None]).sum(0), "P,8 P,9"),
    "product by broadcasting": (lambda a, b: (a[:, :, None] * b[None]).sum(1), "64,P P,9"),
    "square product by broadcasting": (lambda a, b: (a[:, :, None] * b[None]).sum(1), "64,M M,M"),
    "sum of sums": (lambda x: x.sum(1).sum(0), "L,3,2"),
    "transposed sum": (lambda x: x.T.sum(1), "L,4"),
    "one column of a product": (lambda x, y: (x.T @ y)[:, 0], "L,8 L,8"),
    "corner of a product": (lambda x, y: (x.T @ y)[:2, :2], "L,8 L,8"),
    "sum of a product": (lambda x, y: (x.T @ y).sum(1), "L,8 L,8"),
    "sum of small products": (lambda x, y: (x @ y).sum(0), "L,3,2 L,2,2"),
    "vector and transpose": (lambda x, w: w @ x.T, "8,L L"),
    "transpose and vector": (lambda x, w: x.T @ w, "L,8 L"),
    "vector and product": (lambda w, x, y: w @ (x @ y), "L L,8 8,8"),
    "product and vector": (lambda x, y, v: x.T @ y @ v, "L,8 L,8 8"),
    "segments": (lambda x: jax.nn.one_hot(bins(x, 9), 9, dtype=x.dtype).T @ x, "L,8"),
    "histogram": (lambda w: (jax.nn.one_hot(bins(w, 9), 9, dtype=w.dtype) * w[:, None]).sum(0), "L"),
    "running sum": (lambda x: jnp.cumsum(x, 0), "P,2"),
    "window sums": (lambda x: lax.reduce_window(x, 0.0, lax.add, (5, 5), (1, 1), "SAME"), "M,M"),
    "first layer's gradient": (kernel_gradient, "4,M,M,1 3,3,1,8"),
    "narrow layer's gradient": (kernel_gradient, "4,M,M,2 3,3,2,3"),
    "depthwise gradient": (lambda x, w: kernel_gradient(x, w, groups=4), "4,M,M,4 3,3,1,4"),
    "dilated gradient": (lambda x, w: kernel_gradient(x, w, spread=(2, 2)), "2,M,M,1 3,3,1,2"),
    "volume": (convolve, "1,9,9,9,8 3,3,3,8,4"),
}
SQUARES = {
    "norms of rows": (lambda x, a: jnp.linalg.norm(x @ a, axis=1), "M,8 8,M"),
    "norm of all": (lambda x, a: jnp.linalg.norm(x @ a), "M,8 8,M"),
    "weighted norms": (lambda x, a, w: jnp.sqrt(((x @ a) * w * (x @ a)).sum(1)), "M,8 8,M M"),
    "halved squares": (lambda x, a: jnp.sqrt((0.5 * (x @ a) * (x @ a)).sum(1)), "M,8 8,M"),
    "gram matrix": (lambda x, a: (x @ a) @ (x @ a).T, "M,8 8,M"),
    "diagonal of a gram matrix": (lambda x, a: jnp.sqrt(jnp.diag(x @ a @ (a.T @ x.T))), "M,8 8,M"),
    "quadratic form": (lambda x, a: jnp.sqrt((x @ a @ a.T * x).sum(1)), "M,8 8,M"),
    "norms of a part": (lambda x, a: jnp.linalg.norm((x @ a)[::2, 1:], axis=1), "M,8 8,M"),
}
# Their results are decisions, which must be right wherever `jax.jit`'s are.
DECISIONS = {
    "share of the largest": (lambda z, _: (z / z.max(1, keepdims=True)).max(1) == 1, "M,M M"),
    "end of a cdf": (lambda z, _: ((c := jnp.cumsum(z + 1, 1)) / c[:, -1:])[:, -1] == 1, "M,M M"),
    "bins": (lambda x, w: jnp.floor(x / w[:, None]).astype(int), "M,M M"),
    "bins of repeated widths": (lambda x, w: jnp.floor(x.ravel() / jnp.repeat(w, x.shape[1])).astype(int), "M,M M"),
    "bins of stacked widths": (lambda x, w: jnp.floor(x / jnp.stack([w, w], 1)).astype(int), "M,2 M"),
    "bins of looked-up widths": (lambda x, w: jnp.floor(x / w[jnp.indices(x.shape)[0]]).astype(int), "M,M M"),
    "rounding by a constant": (lambda x, _: ((x + ROUNDER)[::2] - ROUNDER) % 1 == 0, "M,M M"),
    "rounding to bf16": (lambda x, _: x.astype(jnp.bfloat16)[::2].astype(x.dtype) == x[::2], "M,M M"),
}
TIES = {
    "largest few": (lambda x: jnp.argsort(x)[:, -4:], "8,M"),
    "smallest few": (lambda x: jnp.sort(x)[:, :4], "8,M"),
    "pooling gradient": (
        jax.grad(lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (2, 2), (2, 2), "VALID").sum()),
        "M,M",
    ),
}
FUNCTIONS = {
    **{f"power {n}": (lambda x, n=n: x**n, "P") for n in (-4.0, -3.0, -2.0, 3.0, 5.0, 8.0, -2.5, -1.5, -0.5, 1.5, 3.5)},
    "power of a magnitude": (lambda x: (x * x + 1) ** -1.5, "P"),
    "remainder": (lambda x: lax.rem(x, x.dtype.type(11)), "P"),
    "logarithm of a part": (lambda x: jnp.log(jnp.exp(-x)[::2]), "P"),
    "part of a quotient": (lambda x, y, z: (x / y)[::2] / z[::2], "P P P"),
    "over part of a power": (lambda x, y: x[::2] / (y**0.3)[::2], "P P"),
}
SYSTEMS = {
    "inverse": (lambda a, v: (inv(dominant(a)) @ v, v @ inv(dominant(a))), "M,M M"),
    "solution times a vector": (lambda a, b, v: solve(dominant(a), b) @ v, "M,M M,9 9"),
    "triangle from the right": (lambda a, b, v: v @ lax.linalg.triangular_solve(dominant(a), b), "9,9 M,9 M"),
    "both ways": (lambda a, v: (solve(m := dominant(a), v), solve(m.T, v)), "6,6 6"),
    "increments": (lambda a, b, v: (solve(jnp.tril(a * 0 + 1), b) @ v)[1:], "9,9 9,M M"),
    "triangular system": (lambda a, v: solve(jnp.triu(dominant(a)), v), "M,M M"),
    "diagonal system": (
        lambda d, v: (solve(m := jnp.diag(abs(d)), v), lax.linalg.cholesky(m, symmetrize_input=False)),
        "M M",
    ),
    "kronecker system": (lambda a, b, v: solve(jnp.kron(dominant(a), dominant(b)), v.ravel()), "4,4 5,5 4,5"),
    "determinants": (log_determinants, "4,4 5,5"),
    "small systems": (small_systems, "M,3,3 M,3,2"),
}
PIVOTS = {"both ways, in any units": (lambda a, v: (solve(a, v), solve(a.T, v)), "24,24 24")}
STRUCTURED = {
    "differences": (lambda x: (jnp.eye(len(x), k=1, dtype=x.dtype) + 2 * jnp.eye(len(x), dtype=x.dtype)) @ x, "M,8"),
    "frames": (lambda x: lax.conv_general_dilated_patches(x, (8,), (4,), "SAME"), "2,1,M"),
    "transposed convolution": (lambda x, w: convolve(x, w, spread=(2, 2)), "2,9,9,4 4,4,4,3"),
    "its odd kernel": (lambda x, w: convolve(x, w, spread=(2, 2)), "2,9,9,4 3,3,4,3"),
    "complex product": (
        lambda a, b, c: (z := lax.complex(a, b) @ lax.complex(b, c) + c @ lax.complex(a, b)).real + z.imag,
        "M,M M,M M,M",
    ),
    "complex arithmetic": (lambda a, b: ((z := lax.complex(a, b)) * z + a).real, "P P"),
    "short complex product": (lambda a, b: (lax.complex(a[:9], b[:9]) * lax.complex(b[:9], a[:9])).imag, "P P"),
    "part of a negation": (lambda a, b: (-lax.complex(a, b)).imag, "P P"),
    "phases": (lambda a, b: jnp.exp(lax.complex(a, b)).imag, "P P"),
    "windows": (
        lambda x, v: jax.nn.softmax(jnp.where(abs(np.r_[:256] - np.c_[:256]) < 9, x, -1e30)) @ v,
        "256,256 256,4",
    ),
    "blocks": (lambda a, b, x: jax.scipy.linalg.block_diag(a, b) @ x, "40,40 40,40 80,8"),
    "filter": (lambda x, k: jnp.fft.ifft(jnp.fft.fft(x) * jnp.fft.fft(k)).real, "M,64 64"),
    "low frequencies": (lambda x: jnp.fft.fft(x)[:, :9].real, "M,64"),
    "small spectra": (lambda a: jnp.linalg.eigvalsh(dominant(a)), "M,3,3"),
    "small singular values": (lambda a: jnp.linalg.svd(dominant(a), compute_uv=False), "M,3,3"),
    "gradient of a row": (lambda x, y: x + jax.grad(lambda x: (x[y.argmax()] * y).sum())(x), "M,8 8"),
    "gradient of a block": (lambda x, y: x + jax.grad(lambda x: (x[y.argmax(), y.argmin()] * y).sum())(x), "M,8,8 8"),
    "angles": (lambda x, y: (jnp.sin(x), jnp.cos(x), jnp.arctan2(x, y), jnp.arccos(x / 9), jnp.arcsin(x / 9)), "P P"),
    # A rule that shares nodes with an earlier one can only be forced alone.
    "cosine": (jnp.cos, "P"),
    "arccosine": (lambda x: jnp.arccos(x / 9), "P"),
    "arcsine": (lambda x: jnp.arcsin(x / 9), "P"),
    "normal quantiles": (lambda x: lax.erf_inv(x / 9), "P"),
}

PROGRAMS = {
    name: Program(function, shapes, own_feeds)
    for family, own_feeds in (
        (PRODUCTS, (feeds.signed, feeds.positive, feeds.with_empty_rows, *feeds.HARD)),
        (GUARDS, (feeds.with_empty_rows,)),
        (LONG_SUMS, (feeds.positive, feeds.all_equal)),
        (SQUARES, (feeds.near_a_null_space,)),
        (DECISIONS, (feeds.on_bin_edges,)),
        (SYSTEMS, (feeds.signed, feeds.positive, *feeds.HARD)),
        (STRUCTURED, (feeds.signed, feeds.positive, feeds.with_fill_values_in_the_first)),
        (PIVOTS, (feeds.with_a_row_in_other_units,)),
        (TIES, (feeds.with_ties,)),
        (FUNCTIONS, (feeds.positive, feeds.of_any_exponent)),
    )
    for name, (function, shapes) in family.items()
}
