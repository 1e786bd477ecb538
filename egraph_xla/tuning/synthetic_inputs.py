"""Arguments to time a program on, where the user gave none."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from egraph_xla.ir.dtypes import DTYPES, integer_range, is_inexact, is_integer
from egraph_xla.ir.graph import CAPTURE, PARAMETER, ROOT, Graph, behind
from egraph_xla.ir.types import Array, Literal, TensorType
from egraph_xla.ops import Trait, ops_with

SMALL_INTEGERS = 8
_ALIGNMENT = 64  # bytes
_KEEPING_VALUES = ops_with(Trait.PICKS) | {CAPTURE, "Convert"}


class Hints(NamedTuple):
    solves: bool = False  # so square matrices are made regular
    index_limits: tuple[tuple[int, int], ...] = ()  # an argument's position, and the length of the axis that it indexes
    known: tuple[tuple[int, Literal], ...] = ()  # the arguments that the optimized program takes for granted


def index_limits(graph: Graph) -> tuple[tuple[int, int], ...]:
    """JAX adds an axis's length to a negative index, which gives that length away.

    Indices that all fall on a few rows make gathers look cheap, and can make an iteration diverge.
    """
    nodes, limits = graph.nodes, dict[int, int]()
    for node in nodes:
        if node.op == "Select" and is_integer(node.type.dtype):
            test, wrapped = (nodes[arg] for arg in node.args[:2])
            if (test.op, wrapped.op) == ("Compare", "Add") and test.args[0] == wrapped.args[0] == node.args[2]:
                source, length = (nodes[behind(nodes, arg, _KEEPING_VALUES)] for arg in wrapped.args)
                is_an_array = source.op == PARAMETER and source.attrs[0] == ROOT and source.type.size > 1
                if is_an_array and length.op == "Constant" and (limit := int(length.attrs[0].first.real)) > 0:
                    limits[source.attrs[1]] = min(limit, limits.get(source.attrs[1], limit))
    return tuple(limits.items())


def _aligned(type: TensorType) -> Array:
    """Room for f32 of its shape, which XLA can use on a CPU without a copy."""
    raw = np.empty(4 * type.size + _ALIGNMENT, np.uint8)
    return np.ndarray(type.shape, np.float32, raw, -raw.ctypes.data % _ALIGNMENT)


def made_up_arguments(
    types: Sequence[TensorType],
    hints: Hints = Hints(),  # noqa: B008
    place: Callable[[Array], Any] = np.array,
) -> Iterator[list[Any]]:
    """Guesses at valid arguments, from the most varied to the tamest. Each goes through `place` once it is drawn."""
    random_state, limits, known = np.random.default_rng(0), dict(hints.index_limits), dict(hints.known)

    def draw(position: int, type: TensorType, positive_up_to_rank: int) -> Array:
        if not is_inexact(type.dtype):
            limit = min(limits.get(position, SMALL_INTEGERS), integer_range(type.dtype)[1] + 1)
            values: Any = random_state.integers(0, limit, type.shape)
        elif type.rank <= positive_up_to_rank:
            values = random_state.uniform(0.5, 1.0, type.shape) / (math.prod(type.shape[:-1]) if type.rank > 1 else 1)
        else:
            values = random_state.standard_normal(dtype=np.float32, out=_aligned(type))
            values /= math.sqrt(min(1024, max(1, math.prod(type.shape[:-1]))))
        if hints.solves and is_inexact(type.dtype) and type.rank > 1 and type.shape[-1] == type.shape[-2]:
            values = values + 4 * np.eye(type.shape[-1])
        return np.asarray(values).astype(DTYPES[type.dtype].numpy, copy=False)

    for rank in (-1, 1, 64):
        yield [place(known[at].array if at in known else draw(at, type, rank)) for at, type in enumerate(types)]
