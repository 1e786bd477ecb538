"""Fits the couplings of a network of oscillators by gradient descent through an adaptive solve, in f64."""

import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    import diffrax
    import equinox as eqx
    import optax

    generator, size = np.random.default_rng(0), 24
    frequencies, first_phases = generator.normal(size=size), generator.uniform(0, 2 * np.pi, (16, size))
    term = diffrax.ODETerm(lambda _, x, couplings: frequencies + (couplings * jnp.sin(x - x[:, None])).sum(1))
    control = {
        "saveat": diffrax.SaveAt(ts=np.linspace(0, 4, 20)),
        "stepsize_controller": diffrax.PIDController(rtol=1e-7, atol=1e-9),
        "max_steps": 512,
    }

    @eqx.filter_jit
    def paths(couplings: Any) -> Any:
        solve = jax.vmap(lambda x: diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 4, 0.05, x, couplings, **control).ys)
        return solve(first_phases)

    optimizer = optax.adam(1e-2)

    @eqx.filter_jit
    def step(couplings: Any, state: Any, seen: Any) -> Any:
        value, gradient = jax.value_and_grad(lambda own: optax.squared_error(paths(own), seen).mean())(couplings)
        update, state = optimizer.update(gradient, state)
        return value, couplings + update, state

    seen = paths(jnp.asarray(generator.uniform(0, 4 / size, (size, size))))
    couplings = jnp.asarray(np.full((size, size), 2 / size))
    state, losses = optimizer.init(couplings), []
    for _ in range(40 * int(os.environ.get("LONGER", 1))):
        value, couplings, state = step(couplings, state, seen)
        losses.append(float(value))
    print(losses[-1])


if __name__ == "__main__":
    main()
