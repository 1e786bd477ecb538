"""Small programs of random sizes that between them do every kind of work the cost model counts."""

import math
from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Kernel = tuple[Callable[..., Any], list[Any]]


def floats(*shape: int) -> Any:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def integers(*shape: int) -> Any:
    return jax.ShapeDtypeStruct(shape, jnp.int32)


class Kernels:
    """Each method that starts with `draw_` yields one family, with about `size` elements in its largest array."""

    def __init__(self, seed: int, size: int) -> None:
        self._random, self._size = np.random.default_rng(seed), size

    def __iter__(self) -> Iterator[tuple[str, Kernel]]:
        for name in sorted(name for name in dir(self) if name.startswith("draw_")):
            yield from ((f"{name[5:]} {number}", kernel) for number, kernel in enumerate(getattr(self, name)()))

    def _pick(self, *choices: int) -> int:
        return int(self._random.choice(choices))

    def _rows(self, *rest: int) -> int:
        return max(2, int(self._size * 2 ** self._random.uniform(-3, 0.5)) // math.prod(rest))

    def _long_and_short(self) -> Iterator[tuple[int, int]]:
        for columns in (self._pick(96, 256, 1000), self._pick(2, 3, 5), self._pick(6, 7, 12)):
            yield self._rows(columns), columns

    def draw_elementwise(self) -> Iterator[Kernel]:
        def chain(step: Callable[[Any, Any], Any], count: int, x: Any, y: Any) -> Any:
            return reduce(lambda z, k: step(z, y + k), range(count), x)

        steps: list[Callable[[Any, Any], Any]] = [
            lambda z, y: z * y + z,
            lambda z, y: jnp.where(z > y, y, z * 0.5),
            lambda z, y: z / (y + 9),
            lambda z, y: jnp.tanh(z) * jnp.exp(-y),
        ]
        for step in steps:
            for rows, columns in self._long_and_short():
                yield partial(chain, step, self._pick(1, 3, 6)), [floats(rows, columns), floats(columns)]
        yield lambda x: jnp.sin(x) + jnp.abs(x) ** 0.3, [floats(self._rows())]
        yield lambda x: x + 1, [floats(64)]
        yield lambda x: x + 1, [floats(self._size // 16)]
        yield lambda x: x + 1, [floats(self._size * 2)]
        yield lambda x: [x * k for k in range(2, 42)], [floats(32, 32)]

    def draw_movement(self) -> Iterator[Kernel]:
        for rows, columns in self._long_and_short():
            x = floats(rows, columns)
            yield lambda x: x.T + 1, [x]
            yield lambda x: jnp.concatenate([x, x[:, :2] + 1], 1) * 2, [x]
            yield lambda x: jnp.pad(x, 1)[1:, 2:] + jnp.pad(x, 1)[:-1, :-2], [x]
            yield lambda x: x[:, ::2] * x[:, ::-2], [x]
        yield lambda x: jnp.concatenate([x * 2, x + 1]) * 3, [floats(self._rows(256), 256)]
        yield lambda x: jnp.pad(x, ((1, 1), (1, 1), (0, 0))), [floats(self._rows(32, 64), 32, 64)]
        yield lambda x: jnp.pad(x, 1), [floats(self._rows(512), 512)]
        yield lambda x: x.transpose(1, 0, 2) + 1, [floats(self._rows(32, 64), 32, 64)]
        yield lambda x: lax.pad(x, 0.0, [(0, 0, 1), (0, 0, 1), (0, 0, 0)]) + 1, [floats(self._rows(128, 64), 32, 64)]
        yield lambda x, i: x[i], [floats(4000, 128), integers(self._rows(128))]
        yield lambda x, i: x[i], [floats(4000), integers(self._rows())]
        for width in (2, 64):
            rows = self._rows(width, 2)
            yield lambda x, i: _segment_sum(x, i), [floats(rows, width), integers(rows)]

    def draw_reduction(self) -> Iterator[Kernel]:
        for rows, columns in self._long_and_short():
            yield lambda x: x.sum(1), [floats(rows, columns)]
            yield lambda x: x.sum(0), [floats(rows, columns)]
            yield lambda x: x.sum(0), [floats(columns, rows)]
            yield lambda x, y: (x * y).sum(1), [floats(rows, columns), floats(columns)]
            yield lambda x: jax.nn.softmax(x), [floats(rows, columns)]
            yield lambda x, y: ((x[:, None] - y) ** 2).sum(2), [floats(rows // 100 + 2, columns), floats(100, columns)]
        yield lambda x: x.max(0), [floats(self._rows(16000), 16000)]
        yield lambda x, y: (x * y).sum(1), [floats(self._rows(3, 512), 3, 1, 64)] * 2
        yield lambda x: reduce(lambda z, _: z / z.sum(1, keepdims=True), range(20), x), [floats(64, 128)]

    def draw_product(self) -> Iterator[Kernel]:
        side = math.isqrt(self._size)
        for rows in (1, 1, 2, 5, 16, 128, side // 2):
            depth, columns = (self._pick(side // 4, side // 2, side) for _ in range(2))
            yield jnp.matmul, [floats(rows, depth), floats(depth, columns)]
        yield partial(jnp.matmul, precision="highest"), [floats(side // 2, side), floats(side, side // 2)]
        yield jnp.matmul, [integers(side // 8, side // 4), integers(side // 4, side // 4)]
        yield lambda x, w: reduce(lambda z, _: jnp.tanh(z @ w), range(20), x), [floats(8, 64), floats(64, 64)]
        for depth, columns in ((3, 3), (4, 64), (64, 3), (8, 12)):
            yield jnp.matmul, [floats(self._rows(max(depth, columns)), depth), floats(depth, columns)]
        for rows, depth, columns in ((3, 3, 3), (16, 5, 5), (1, 64, 256), (4, 64, 512), (64, 32, 64)):
            batch = self._rows(max(rows, depth), max(depth, columns))
            yield jnp.matmul, [floats(batch, rows, depth), floats(batch, depth, columns)]
        for rows, depth, columns in ((6, 6, 6), (2, 4, 7), (16, 3, 5)):
            x = floats(self._rows(rows, columns, 8), rows, depth)
            yield lambda x, y: (x @ y).mT + 1, [x, floats(x.shape[0], depth, columns)]
            yield lambda x, y: (x @ y) * 2, [x, floats(depth, columns)]
        yield partial(jnp.einsum, "abc,abd->cd"), [floats(4, side // 16, side // 4), floats(4, side // 16, side)]
        yield partial(jnp.einsum, "tkd,kgd->kgt"), [floats(self._rows(4, 64), 4, 64), floats(4, 4, 64)]

    def draw_convolution(self) -> Iterator[Kernel]:
        def convolve(layout: str, groups: int, x: Any, w: Any) -> Any:
            numbers = (layout, layout[1:-1] + "IO" if layout[-1] == "C" else "OI" + layout[2:], layout)
            return lax.conv_general_dilated(x, w, (1,) * (x.ndim - 2), "SAME", None, None, numbers, groups)

        def weight_gradient(groups: int, x: Any, w: Any) -> Any:
            return jax.grad(lambda w: (convolve("NHWC", groups, x, w) ** 2).sum())(w)

        for inputs, outputs, width, groups in (
            (64, 64, 3, 1), (32, 128, 1, 1), (256, 256, 3, 1), (1, 32, 3, 1), (3, 32, 3, 1), (1, 1, 5, 1),
            (48, 48, 3, 48), (96, 96, 5, 96), (64, 64, 3, 4),
        ):  # fmt: skip
            side = self._pick(14, 28)
            batch = self._rows(side, side, max(inputs, outputs, 8), 3)
            x, w = floats(batch, side, side, inputs), floats(width, width, inputs // groups, outputs)
            yield partial(convolve, "NHWC", groups), [x, w]
            if inputs in (1, 48, 64):
                yield partial(weight_gradient, groups), [x, w]
        yield partial(convolve, "NCHW", 32), [floats(self._rows(32, 4096), 32, 32, 32), floats(32, 1, 3, 3)]
        yield partial(convolve, "NHC", 1), [floats(self._rows(512, 128), 512, 32), floats(5, 32, 32)]
        for inputs in (1, 32):
            volume = floats(self._rows(16, 16, 16, 32), 16, 16, 16, inputs)
            yield partial(convolve, "NDHWC", 1), [volume, floats(3, 3, 3, inputs, 16)]
        yield partial(convolve, "NCH", 1), [floats(self._rows(2048), 1, 512), floats(1, 1, 9)]
        yield partial(convolve, "NHC", 32), [floats(self._rows(512, 128), 512, 32), floats(4, 1, 32)]

    def draw_stencil(self) -> Iterator[Kernel]:
        for mode in ("wrap", "constant", "edge"):
            for axes in ((0,), (0, 0, 0), (0, 1, 0, 1)):
                yield partial(reduce, partial(_limited_slopes, mode), axes), [floats(self._rows(1024), 256)]

    def draw_window(self) -> Iterator[Kernel]:
        def pool(window: tuple[int, ...], strides: tuple[int, ...], x: Any) -> Any:
            return lax.reduce_window(x, -jnp.inf, lax.max, window, strides, "SAME")

        for window, strides in (((1, 2, 2, 1),) * 2, ((1, 3, 3, 1), (1, 2, 2, 1)), ((1, 1, 2, 2),) * 2):
            x = floats(self._rows(32, 32, 64), 32, 32, 32)
            yield partial(pool, window, strides), [x]
            yield jax.grad(lambda x, w=window, s=strides: (pool(w, s, x) ** 2).sum()), [x]
        yield partial(pool, (1, 11), (1, 1)), [floats(self._rows(1024), 512)]
        yield partial(jnp.cumsum, axis=0), [floats(self._rows(256), 128)]
        yield partial(jnp.cumsum, axis=1), [floats(self._rows(2048), 1024)]

    def draw_loop(self) -> Iterator[Kernel]:
        def normalised(steps: int, _: Any, x: Any) -> Any:
            return reduce(lambda z, _: z / z.sum(0) / z.sum(1, keepdims=True), range(steps), x)

        for steps in (2, 4, 8):
            yield partial(lax.fori_loop, 0, 100, partial(normalised, steps)), [floats(32, 24)]

    def draw_sort(self) -> Iterator[Kernel]:
        for count in (2, 100):
            yield lambda x, k=count: jnp.sort(x)[:, :k], [floats(self._rows(2048, 8), 2048)]


def _segment_sum(x: Any, segments: Any) -> Any:
    return jax.nn.one_hot(segments, 64).T @ x


def _limited_slopes(mode: str, x: Any, axis: int) -> Any:
    padded = jnp.pad(x * 0.5, [(int(at == axis),) * 2 for at in range(2)], mode)
    before, here, after = (lax.slice_in_dim(padded, start, start + x.shape[axis], axis=axis) for start in range(3))
    left, right = here - before, after - here
    return jnp.where(left * right > 0, 2 * left * right / (left + right), 0) + here
