"""What the programs are built from: their registry, random inputs, and a training step."""

import zlib
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

Tree = Any  # a pytree, or an object of the program's library
Built = tuple[Callable[..., Tree], tuple[Tree, ...]]  # a function and its arguments
Builder = Callable[[], Built]


class Program(NamedTuple):
    build: Builder
    x64: bool


SETS: defaultdict[str, dict[str, Program]] = defaultdict(dict)
_generator, _target = np.random.default_rng(0), "cpu"


def program(x64: bool = False) -> Callable[[Builder], Builder]:
    """Registers a program in the set that is named after its module."""

    def register(build: Builder) -> Builder:
        SETS[build.__module__.rpartition(".")[2]][build.__name__] = Program(build, x64)
        return build

    return register


def prepare(name: str, target: str) -> None:
    """Seeds the inputs, and chooses the sizes."""
    global _generator, _target
    _generator, _target = np.random.default_rng(zlib.crc32(name.encode())), target


def sized(cpu: int, gpu: int) -> int:
    return gpu if _target == "gpu" else cpu


def floats(values: Any) -> jax.Array:
    return jnp.asarray(values, float)


def normal(*shape: int, scale: float = 1.0, mean: float = 0.0) -> jax.Array:
    return floats(mean + scale * _generator.standard_normal(shape))


def uniform(low: float, high: float, *shape: int) -> jax.Array:
    return floats(_generator.uniform(low, high, shape))


def integers(high: int, *shape: int) -> jax.Array:
    return jnp.asarray(_generator.integers(0, high, shape), int)


def raw_key(seed: int = 0) -> jax.Array:
    return jax.random.PRNGKey(seed)


def adam_step(loss: Callable[..., jax.Array], params: Tree, rate: float = 1e-3) -> tuple[Callable[..., Tree], Tree]:
    """A training step, and a state in mid-run: from zero, Adam returns the gradient's sign, which no two runs share."""
    import optax

    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate))
    moments = jax.tree.map(lambda p: jnp.full_like(p, 1e-5), params)

    def step(params: Tree, state: Tree, *batch: Tree) -> Tree:
        value, grads = jax.value_and_grad(loss)(params, *batch)
        updates, state = optimizer.update(grads, state, params)
        return value, optax.apply_updates(params, updates), state

    return step, optax.tree_utils.tree_set(optimizer.init(params), count=jnp.int32(500), nu=moments)
