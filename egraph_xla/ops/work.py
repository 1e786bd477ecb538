"""Counts of work that several ops share. A target's constants turn the counts into time."""

import itertools
import math
from collections.abc import Sequence

from egraph_xla.ir import einsum
from egraph_xla.ir.dtypes import DTYPES
from egraph_xla.ir.types import TensorType

Work = dict[str, float]

VECTOR = 16  # a last axis shorter than this keeps a loop from being vectorised
ONE_BY_ONE = 60  # elementwise ops, that take a kernel of ours as long as a step with a branch does
_FIRST_BYTES = 1 << 17  # these cost more, while threads wake
_SHORTEST_RUN = 4  # of elements that stay together; a transpose that keeps fewer is as slow as one that keeps none


def add(total: Work, more: Work) -> None:
    for kind, amount in more.items():
        total[kind] = total.get(kind, 0) + amount


def store(result: TensorType) -> Work:
    """Running a kernel and writing its result, which something later reads."""
    return {"launch": 1, "first_bytes": min(result.nbytes, _FIRST_BYTES), "memory_bytes": result.nbytes}


def loop_kind(x: TensorType) -> str:
    """How a nested loop over `x` runs: "" in vectors, "narrow_" in vectors across a few short rows, or "scalar_"."""
    block = math.prod(itertools.takewhile(lambda size: size < VECTOR, reversed(x.shape)))
    return "" if block == 1 or x.size < VECTOR else "narrow_" if block <= VECTOR // 2 else "scalar_"


def indexed(x: TensorType) -> Work:
    return {f"{loop_kind(x)}indexed": x.size}


def lanes(x: TensorType) -> float:
    """Elements, in units of 32 bits or more."""
    return x.size * max(1, DTYPES[x.dtype].bits // 32)


def moved(x: TensorType, order: Sequence[int]) -> Work:
    kept = [axis for axis in order if x.shape[axis] != 1]
    if kept == sorted(kept):
        return {}
    unmoved = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(kept[::-1], sorted(kept)[::-1], strict=True))
    run = math.prod(x.shape[axis] for axis, _ in unmoved)
    return indexed(x) if run >= _SHORTEST_RUN else {"transposed": x.size}


def copied(x: TensorType, have: Sequence[str], want: Sequence[str]) -> Work:
    """The kernel that XLA adds to bring a value into the layout that a library needs."""
    moving = moved(x, einsum.positions(want, have))
    return moving | store(x) if moving else {}


def rounded_up(size: int, tile: int) -> int:
    return -(-size // tile) * tile
