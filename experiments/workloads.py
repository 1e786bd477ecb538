"""Whole programs to measure. Each function returns a program and its arguments, as a JAX user would write them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Workload = tuple[Callable[..., Any], tuple[Any, ...]]
PLATFORMS = {"cpu": "cpu", "gpu": "cuda"}
WORKLOADS: dict[str, Callable[[], Workload]] = {}
_random = np.random.default_rng(0)


def workload(build: Callable[[], Workload]) -> Callable[[], Workload]:
    WORKLOADS[build.__name__] = build
    return build


def lowered(name: str, target: str = "cpu") -> tuple[Any, list[np.ndarray]]:
    """A workload as `egraph_xla.bench` takes it: the program, and its arguments in order."""
    global _random
    _random = np.random.default_rng(0)
    function, arguments = WORKLOADS[name]()
    program = jax.jit(function, keep_unused=True).trace(*arguments).lower(lowering_platforms=(PLATFORMS[target],))
    return program, [np.asarray(leaf) for leaf in jax.tree.leaves(arguments)]


def normal(*shape: int, scale: float = 1.0) -> np.ndarray:
    return np.asarray(scale * _random.standard_normal(shape), np.float32)


def weight(*shape: int, fan_in: int = 0) -> np.ndarray:
    return normal(*shape, scale=(fan_in or int(np.prod(shape[:-1]))) ** -0.5)


def labels(classes: int, *shape: int) -> np.ndarray:
    return _random.integers(0, classes, shape, np.int32)


def cross_entropy(logits: Any, targets: Any) -> Any:
    return -(jax.nn.log_softmax(logits) * jax.nn.one_hot(targets, logits.shape[-1])).sum(-1).mean()


def normalized(x: Any) -> Any:
    return (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)


def convolve(x: Any, w: Any, stride: int = 1, groups: int = 1, channels_first: bool = False) -> Any:
    layout = ("NCHW", "OIHW", "NCHW") if channels_first else ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(
        x, w, (stride, stride), "SAME", dimension_numbers=layout, feature_group_count=groups
    )


def transformer_weights(layers: int, width: int) -> list[dict[str, Any]]:
    shapes = dict.fromkeys("qkvo", (width, width)) | {"up": (width, 4 * width), "down": (4 * width, width)}
    return [{name: weight(*shape) for name, shape in shapes.items()} for _ in range(layers)]


def transformer(layers: list[dict[str, Any]], x: Any, heads: int = 4) -> Any:
    for p in layers:
        q, k, v = ((normalized(x) @ p[name]).reshape(*x.shape[:2], heads, -1) for name in "qkv")
        attention = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5)
        x = x + jnp.einsum("bhqk,bkhd->bqhd", attention, v).reshape(x.shape) @ p["o"]
        x = x + jax.nn.gelu(normalized(x) @ p["up"]) @ p["down"]
    return normalized(x)


@workload
def inverted_residual_net() -> Workload:
    """Inference in the style of MobileNetV2."""

    def run(stem: Any, blocks: Any, head: Any, x: Any) -> Any:
        x = jax.nn.relu6(convolve(x, stem, 2))
        for number, (expand, depthwise, project) in enumerate(blocks):
            y = jax.nn.relu6(convolve(x, expand))
            y = convolve(jax.nn.relu6(convolve(y, depthwise, 2 - number % 2, y.shape[-1])), project)
            x = x + y if number % 2 else y
        return x.mean((1, 2)) @ head

    widths = [(16, 24), (24, 24), (24, 48), (48, 48), (48, 96), (96, 96)]
    blocks = [(weight(1, 1, a, 4 * a), weight(3, 3, 1, 4 * a), weight(1, 1, 4 * a, b)) for a, b in widths]
    return run, (weight(3, 3, 3, 16), blocks, weight(96, 10), normal(2, 128, 128, 3))


@workload
def language_model_train() -> Workload:
    def loss(p: Any, tokens: Any, targets: Any) -> Any:
        return cross_entropy(transformer(p["layers"], p["embed"][tokens]) @ p["embed"].T, targets)

    parameters = {"layers": transformer_weights(3, 128), "embed": normal(3000, 128, scale=0.1)}
    return jax.value_and_grad(loss), (parameters, labels(3000, 4, 64), labels(3000, 4, 64))


@workload
def physics_informed_train() -> Workload:
    """The gradient of a loss that holds a Laplacian."""

    def field(ws: Any, x: Any) -> Any:
        for w in ws[:-1]:
            x = jnp.tanh(x @ w)
        return (x @ ws[-1])[0]

    def loss(ws: Any, points: Any) -> Any:
        laplacian = jax.vmap(lambda x: jnp.trace(jax.hessian(partial(field, ws))(x)))(points)
        return ((laplacian - jnp.sin(points).prod(1)) ** 2).mean()

    return jax.value_and_grad(loss), ([weight(2, 48), weight(48, 48), weight(48, 1)], normal(2048, 2))


@workload
def mixture_likelihood() -> Workload:
    def log_likelihood(p: Any, x: Any) -> Any:
        z = (x[:, None] - p["mean"]) / jnp.exp(p["log_scale"])
        return jax.nn.logsumexp((-0.5 * z**2 - p["log_scale"]).sum(-1) + jax.nn.log_softmax(p["weight"]), 1).sum()

    return jax.value_and_grad(log_likelihood), (
        {"mean": normal(10, 5), "log_scale": normal(10, 5, scale=0.1), "weight": normal(10)},
        normal(30000, 5),
    )


@workload
def channel_first_train() -> Workload:
    """A training step of separable convolutions and pooling, in PyTorch's layout."""

    def loss(p: Any, x: Any, targets: Any) -> Any:
        x = jax.nn.relu(convolve(x, p["stem"], channels_first=True))
        for depthwise, pointwise in p["blocks"]:
            x = convolve(x, depthwise, groups=x.shape[1], channels_first=True)
            x = jax.nn.relu(convolve(x, pointwise, channels_first=True))
            x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID")
        return cross_entropy(x.mean((2, 3)) @ p["head"], targets)

    blocks = [(weight(n, 1, 3, 3, fan_in=9), weight(2 * n, n, 1, 1, fan_in=n)) for n in (16, 32)]
    parameters = {"stem": weight(16, 3, 3, 3, fan_in=27), "blocks": blocks, "head": weight(64, 10)}
    return jax.value_and_grad(loss), (parameters, normal(8, 3, 32, 32), labels(10, 8))


@workload
def per_example_gradients() -> Workload:
    """Gradients clipped for each example and then summed, as in private training."""

    def loss(ws: Any, x: Any, target: Any) -> Any:
        return cross_entropy(jax.nn.relu(jax.nn.relu(x @ ws[0]) @ ws[1]) @ ws[2], target)

    def step(ws: Any, xs: Any, targets: Any) -> Any:
        gradients = jax.vmap(jax.grad(loss), (None, 0, 0))(ws, xs, targets)
        norms = jnp.sqrt(sum((g**2).sum((1, 2)) for g in gradients))
        return [(g * jnp.minimum(1, 1 / norms)[:, None, None]).sum(0) for g in gradients]

    return step, ([weight(256, 128), weight(128, 128), weight(128, 10)], normal(96, 256), labels(10, 96))


@workload
def graph_network_train() -> Workload:
    def loss(p: Any, nodes: Any, positions: Any, senders: Any, receivers: Any, graphs: Any) -> Any:
        distances = jnp.sqrt(((positions[senders] - positions[receivers]) ** 2).sum(-1, keepdims=True) + 1e-3)
        for message, update in p:
            messages = jax.nn.silu(jnp.concatenate([nodes[senders], nodes[receivers], distances], 1) @ message)
            nodes = nodes + jnp.tanh(jax.ops.segment_sum(messages, receivers, len(nodes)) @ update)
        return ((jax.nn.one_hot(graphs, 64).T @ nodes) ** 2).mean()

    layers = [(weight(97, 48), weight(48, 48)) for _ in range(3)]
    return jax.value_and_grad(loss), (
        layers,
        normal(2000, 48),
        normal(2000, 3),
        labels(2000, 12000),
        labels(2000, 12000),
        labels(64, 2000),
    )


@workload
def corner_detector() -> Workload:
    """Harris corners: Sobel filters, a Gaussian blur and a local maximum."""

    def filtered(image: Any, kernel: Any) -> Any:
        return jax.scipy.signal.convolve2d(image, kernel, "same")

    def detect(colour: Any) -> Any:
        gray = colour @ jnp.array([0.299, 0.587, 0.114])
        sobel, bell = (
            jnp.outer(jnp.array([1.0, 2, 1]), jnp.array([1.0, 0, -1])),
            jnp.exp(-0.5 * (jnp.arange(5.0) - 2) ** 2),
        )
        dx, dy = filtered(gray, sobel), filtered(gray, sobel.T)
        xx, yy, xy = (filtered(product, jnp.outer(bell, bell)) for product in (dx * dx, dy * dy, dx * dy))
        response = xx * yy - xy**2 - 0.05 * (xx + yy) ** 2
        return response, lax.reduce_window(response, -jnp.inf, lax.max, (7, 7), (1, 1), "SAME")

    return detect, (normal(384, 384, 3),)


@workload
def n_body_ode() -> Workload:
    """Ten Runge-Kutta steps of gravitating bodies."""

    def rates(masses: Any, state: Any) -> Any:
        offsets = state[0][None] - state[0][:, None]
        pull = masses * ((offsets**2).sum(-1) + 0.1) ** -1.5
        return jnp.stack([state[1], (pull[:, :, None] * offsets).sum(1)])

    def integrate(masses: Any, state: Any, dt: float = 0.01) -> Any:
        def step(state: Any, _: None) -> Any:
            slopes = [rates(masses, state)]
            for fraction in (0.5, 0.5, 1.0):
                slopes.append(rates(masses, state + fraction * dt * slopes[-1]))
            return state + dt / 6 * (slopes[0] + 2 * slopes[1] + 2 * slopes[2] + slopes[3]), None

        return lax.scan(step, state, length=10)[0]

    return integrate, (abs(normal(200, scale=0.1)), normal(2, 200, 3))


@workload
def kalman_filters() -> Workload:
    """A batch of Kalman filters, each a scan over small matrices."""

    def run(a: Any, h: Any, observations: Any) -> Any:
        def step(belief: Any, y: Any) -> Any:
            mean, covariance = a @ belief[0], a @ belief[1] @ a.T + 0.1 * jnp.eye(6)
            gain = covariance @ h.T @ jnp.linalg.inv(h @ covariance @ h.T + jnp.eye(2))
            mean = mean + gain @ (y - h @ mean)
            return (mean, (jnp.eye(6) - gain @ h) @ covariance), mean

        return lax.scan(step, (jnp.zeros(6), jnp.eye(6)), observations)[1]

    return jax.vmap(run, (None, None, 0)), (0.7 * weight(6, 6), weight(2, 6), normal(256, 60, 2))
