"""Training steps written with the real libraries."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest

import egraph_xla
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


def test_an_nnx_loop_matches_step_for_step():
    # NNX uses private parts of JAX, so it can lag behind the newest.
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    def step(model, optimizer, x, y):
        loss, gradients = nnx.value_and_grad(lambda m: ((m(x) - y) ** 2).mean())(model)
        optimizer.update(model, gradients)
        return loss

    def train(wrap):
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(
            nnx.Conv(32, 32, (3, 3), feature_group_count=32, use_bias=False, rngs=rngs),
            nnx.BatchNorm(32, rngs=rngs),
            nnx.Dropout(0.2, rngs=rngs),
            lambda x: jnp.tanh(x).mean((1, 2)),
            nnx.Linear(32, 4, rngs=rngs),
        )
        optimizer, function = nnx.Optimizer(model, OPTIMIZER, wrt=nnx.Param), wrap(step)
        losses = []
        for _ in range(4):
            loss, model, optimizer = function(model, optimizer, x, y)
            losses.append(loss)
        return losses, nnx.state(model, nnx.Any(nnx.Param, nnx.BatchStat))

    def in_place(step):
        jitted = nnx.jit(step)
        return lambda model, optimizer, *data: (jitted(model, optimizer, *data), model, optimizer)

    x, y = normal(4, 16, 16, 32), normal(4, 4)
    expected = train(in_place)
    fast = jit(lambda model, optimizer, *data: (step(model, optimizer, *data), model, optimizer), strict=True)
    assert_close(train(lambda _: fast), expected, 1e-3)
    with egraph_xla.install(tune=False, strict=True) as active:
        assert_close(train(in_place), expected, 1e-3)
    assert "convolution-by-taps" in used_rules(*fast.reports) & used_rules(*active.reports)
