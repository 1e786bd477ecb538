"""Answers requests of three shapes with a sentence encoder of six layers, which has made-up weights."""

import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_WORDS, _WIDTH, _HEADS = 30_000, 384, 12


@jax.jit
def encode(table: Any, layers: Any, words: Any) -> Any:
    x, is_word = jax.nn.standardize(table[words] + table[: words.shape[1]]), words > 0
    for *to_heads, from_heads, up, down in layers:
        q, k, v = ((x @ own.T).reshape(*words.shape, _HEADS, -1) for own in to_heads)
        attended = jax.nn.dot_product_attention(q, k, v, mask=is_word[:, None, None])
        x = jax.nn.standardize(x + attended.reshape(x.shape) @ from_heads.T)
        x = jax.nn.standardize(x + jax.nn.gelu(x @ up.T, approximate=False) @ down.T)
    return jnp.mean(x, 1, where=is_word[..., None])


def main() -> None:
    generator = np.random.default_rng(0)

    def matrix(rows: int, columns: int) -> Any:
        return jnp.asarray(generator.standard_normal((rows, columns), "f4") / columns**0.5)

    shapes = [(_WIDTH, _WIDTH)] * 4 + [(4 * _WIDTH, _WIDTH), (_WIDTH, 4 * _WIDTH)]
    table, layers = matrix(_WORDS, _WIDTH), [[matrix(*own) for own in shapes] for _ in range(6)]
    for shape in ((1, 16), (4, 32), (8, 64)):
        for _ in range(20 * int(os.environ.get("LONGER", 1))):
            answer = np.asarray(encode(table, layers, generator.integers(1, _WORDS, shape, "i4")))
        print(answer[0, :3])


if __name__ == "__main__":
    main()
