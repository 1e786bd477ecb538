"""Programs whose structure makes most of their work needless, two of each kind, with their arguments."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, vmap

Case = tuple[Callable[..., Any], tuple[Any, ...]]
CASES: dict[str, Callable[[], Case]] = {}
_random = np.random.default_rng(0)


def case(build: Callable[[], Case]) -> Callable[[], Case]:
    CASES[build.__name__] = build
    return build


def normal(*shapes: tuple[int, ...]) -> tuple[Any, ...]:
    return tuple(_random.standard_normal(shape, np.float32) for shape in shapes)


def _network(x: Any, a: Any, b: Any) -> Any:
    return jax.nn.softplus(x @ a) @ b


@case
def jacobian_blocks_in_reverse() -> Case:
    items = np.arange(128)
    return lambda *args: jax.jacrev(_network)(*args)[items, :, items], normal((128, 5), (5, 48), (48, 2))


@case
def mapped_divergence() -> Case:
    def divergence(x: Any, a: Any, b: Any) -> Any:
        return jnp.trace(jax.jacfwd(_network)(x, a, b))

    return vmap(divergence, (0, None, None)), normal((256, 64), (64, 128), (128, 64))


@case
def block_diagonal_product() -> Case:
    return lambda x, *blocks: jax.scipy.linalg.block_diag(*blocks) @ x, normal((720, 200), *[(90, 90)] * 8)


@case
def mapped_saddle_point_product() -> Case:
    def product(a: Any, b: Any, x: Any) -> Any:
        return x @ jnp.block([[a, b.T], [b, jnp.zeros((300, 300))]])

    return vmap(product), normal((8, 60, 60), (8, 300, 60), (8, 100, 360))


def _experts(x: Any, w: Any, sizes: Any) -> Any:
    return jax.nn.gelu(lax.ragged_dot(x, w, sizes))


@case
def ragged_experts() -> Case:
    return _experts, (*normal((1000, 128), (8, 128, 256)), _random.multinomial(1000, [1 / 8] * 8).astype("i4"))


@case
def ragged_experts_gradient() -> Case:
    sizes = _random.multinomial(768, [1 / 6] * 6).astype("i4")
    return jax.grad(lambda *args: _experts(*args).sum(), (0, 1)), (*normal((768, 96), (6, 96, 192)), sizes)


def _attention(mask: Any, q: Any, k: Any, v: Any) -> Any:
    return jax.nn.softmax(jnp.where(mask, jnp.einsum("hqd,hkd->hqk", q, k) / 8, -jnp.inf)) @ v


@case
def attention_within_documents() -> Case:
    def attend(q: Any, k: Any, v: Any) -> Any:
        document = jnp.arange(768) // 96
        return _attention(document[:, None] == document, q, k, v)

    return attend, normal(*[(4, 768, 48)] * 3)


@case
def window_attention_gradient() -> Case:
    def loss(q: Any, k: Any, v: Any) -> Any:
        return jnp.sum(_attention(abs(jnp.arange(1024)[:, None] - jnp.arange(1024)) <= 24, q, k, v) ** 2)

    return jax.grad(loss, (0, 1, 2)), normal(*[(2, 1024, 32)] * 3)


@case
def embedding_in_a_scan_gradient() -> Case:
    def loss(table: Any, tokens: Any) -> Any:
        return lax.scan(lambda h, token: (jnp.tanh(h + table[token]), None), table[0], tokens)[0].sum()

    return jax.grad(loss), (*normal((2000, 64)), _random.integers(2000, size=300, dtype=np.int32))


@case
def grid_walk_gradient() -> Case:
    def loss(grid: Any, path: Any) -> Any:
        return lax.scan(lambda h, at: (jnp.sin(h + grid[at[0], at[1]]), None), grid[0, 0], path)[0].sum()

    return jax.grad(loss), (*normal((64, 64, 16)), _random.integers(64, size=(400, 2), dtype=np.int32))


@case
def chebyshev_series() -> Case:
    def clenshaw(c: Any, x: Any) -> Any:
        (b, before), _ = lax.scan(lambda b, c: ((2 * x * b[0] - b[1] + c, b[0]), None), (0 * x, 0 * x), c)
        return b - x * before

    return clenshaw, (*normal((16,)), np.tanh(*normal((700, 1500))))


@case
def mapped_newton_steps() -> Case:
    def cube_root(a: Any) -> Any:
        return lax.fori_loop(0, 10, lambda _, x: (2 * x + a / (x * x)) / 3, 1.0)

    return vmap(cube_root), (_random.uniform(0.5, 8, 1_000_000).astype("f4"),)


def _expert(x: Any, w: Any) -> Any:
    return jax.nn.gelu(x @ w) @ w.T


@case
def mapped_cond() -> Case:
    def refine(is_hard: Any, x: Any, w: Any) -> Any:
        return lax.cond(is_hard, lambda: _expert(_expert(x, w), w), lambda: x)

    x, w = normal((32, 50, 96), (96, 192))
    return vmap(refine, (0, 0, None)), (_random.random(32) < 0.2, x, w / 10)


@case
def mapped_switch_gradient() -> Case:
    def loss(w: Any, which: Any, x: Any) -> Any:
        experts = [lambda x, k=k: _expert(x, w[k]) for k in range(4)]
        return jnp.sum(vmap(lambda which, x: lax.switch(which, experts, x))(which, x) ** 2)

    w, x = normal((4, 96, 128), (16, 64, 96))
    return jax.grad(loss), (w / 10, _random.integers(4, size=16, dtype=np.int32), x)


def _recurrence(decay: Any, x: Any) -> Any:
    return lax.associative_scan(lambda p, q: (p[0] * q[0], q[0] * p[1] + q[1]), (decay, x))[1]


@case
def gated_recurrence() -> Case:
    return lambda gate, x: _recurrence(jax.nn.sigmoid(gate), x), normal(*[(1000, 512)] * 2)


@case
def mapped_recurrence() -> Case:
    return vmap(lambda gate, x: _recurrence(jax.nn.sigmoid(gate), x)), normal(*[(8, 512, 128)] * 2)


@case
def principal_curvatures() -> Case:
    return jnp.linalg.eigvalsh, normal((160, 160, 2, 2))


@case
def mapped_covariance_spectra() -> Case:
    return vmap(lambda points: jnp.linalg.eigvalsh(points.T @ points)), normal((4000, 12, 4))


@case
def lexsort_of_cells() -> Case:
    return jnp.lexsort, (_random.integers(-40, 40, (3, 60_000), np.int16),)


@case
def mapped_sort_by_class_and_score() -> Case:
    classes = _random.integers(20, size=(8, 6000), dtype=np.int32)
    return vmap(lambda *arrays: lax.sort(arrays, num_keys=2)), (classes, *normal((8, 6000), (8, 6000)))


def _neighbour_sums(weights: Any, x: Any) -> Any:
    generator = np.random.default_rng(1)
    rows = np.repeat(np.arange(10_000), generator.integers(3, 9, 10_000))[:50_000]
    terms = weights[:, None] * x[generator.integers(10_000, size=50_000)]
    return jax.ops.segment_sum(terms, rows, 10_000, indices_are_sorted=True)


@case
def sparse_product() -> Case:
    return _neighbour_sums, normal((50_000,), (10_000, 16))


@case
def sparse_product_gradient() -> Case:
    return jax.grad(lambda *args: jnp.sum(_neighbour_sums(*args) ** 2), 1), normal((50_000,), (10_000, 16))


def _derivative(u: Any) -> Any:
    return jnp.fft.ifft(2j * jnp.pi * jnp.fft.fftfreq(u.shape[-1]) * jnp.fft.fft(u)).real


@case
def spectral_derivative() -> Case:
    return _derivative, normal((200, 4096))


@case
def spectral_derivative_gradient() -> Case:
    return jax.grad(lambda u: jnp.sum(_derivative(u) ** 4)), normal((100, 4096))


def _laplacian(u: Any) -> Any:
    return sum(jnp.roll(u, step, axis) for step in (1, -1) for axis in (0, 1)) - 4 * u


@case
def periodic_diffusion() -> Case:
    return lambda u: lax.fori_loop(0, 20, lambda _, u: u + 0.1 * _laplacian(u), u), normal((384, 384))


@case
def total_variation_gradient() -> Case:
    return jax.grad(lambda u: sum(jnp.sqrt(jnp.diff(u, axis=a) ** 2 + 1e-3).sum() for a in (0, 1))), normal((900, 900))
