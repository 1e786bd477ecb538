"""Training steps written with the real libraries."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest

from tests.support import assert_close, jit, normal, used_rules

OPTIMIZER = optax.sgd(0.05, momentum=0.9)


def assert_trains_alike(predict, parameters, x):
    def step(parameters, state, x, y):
        loss, gradients = jax.value_and_grad(
            lambda p: optax.softmax_cross_entropy_with_integer_labels(predict(p, x), y).mean()
        )(parameters)
        updates, state = OPTIMIZER.update(gradients, state)
        return optax.apply_updates(parameters, updates), state, loss

    fast, outcomes = jit(step, strict=True), []
    for function in (fast, jax.jit(step)):
        state = (parameters, OPTIMIZER.init(parameters), None)
        for _ in range(3):
            state = function(*state[:2], x, jnp.arange(len(x)) % 4)
        outcomes.append((state[0], state[2]))
    assert_close(*outcomes, 1e-3)
    assert "convolution-by-taps" in used_rules(*fast.reports)


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def test_flax():
    model = nn.Sequential([nn.Conv(32, (3, 3), feature_group_count=32), nn.gelu, lambda x: x.mean((1, 2)), nn.Dense(4)])
    x = normal(4, 16, 16, 32)
    assert_trains_alike(model.apply, model.init(jax.random.key(0), x), x)


def test_equinox():
    keys = jax.random.split(jax.random.key(0))
    layers = [
        eqx.nn.Conv2d(16, 16, 3, groups=16, key=keys[0]),
        eqx.nn.Lambda(lambda x: jnp.tanh(x).mean((1, 2))),
        eqx.nn.Linear(16, 4, key=keys[1]),
    ]
    parameters, rest = eqx.partition(eqx.nn.Sequential(layers), eqx.is_array)
    assert_trains_alike(lambda p, x: jax.vmap(eqx.combine(p, rest))(x), parameters, normal(4, 16, 24, 24))
