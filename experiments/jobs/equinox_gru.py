"""Trains a GRU with Equinox and Optax to tell which way a noisy spiral turns."""

import os
from typing import Any

import jax
import numpy as np


def main() -> None:
    import equinox as eqx
    import optax

    generator, width = np.random.default_rng(0), 64
    first, second = jax.random.split(jax.random.key(0))
    model = eqx.nn.GRUCell(2, width, key=first), eqx.nn.Linear(width, "scalar", key=second)
    optimizer = optax.adam(3e-3)

    def loss(model: Any, points: Any, turns: Any) -> Any:
        def logit(path: Any) -> Any:
            return model[1](jax.lax.scan(lambda h, x: (model[0](x, h), None), jax.numpy.zeros(width), path)[0])

        return optax.sigmoid_binary_cross_entropy(jax.vmap(logit)(points), turns).mean()

    @eqx.filter_jit
    def step(model: Any, state: Any, points: Any, turns: Any) -> Any:
        value, gradients = eqx.filter_value_and_grad(loss)(model, points, turns)
        updates, state = optimizer.update(gradients, state)
        return value, eqx.apply_updates(model, updates), state

    state, times = optimizer.init(eqx.filter(model, eqx.is_array)), np.linspace(0, 6, 100)
    for _ in range(200 * int(os.environ.get("LONGER", 1))):
        turns = generator.integers(2, size=32)
        angles = generator.uniform(0, 6, (32, 1)) + (2 * turns[:, None] - 1) * times
        points = np.stack([np.cos(angles), np.sin(angles)], -1) / (1 + times[:, None])
        value, model, state = step(model, state, points.astype("f4"), turns.astype("f4"))
    print(float(value))


if __name__ == "__main__":
    main()
