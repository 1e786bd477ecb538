"""Rough prices on a CPU, with which transforms choose what to store and which axis to put last."""

from egraph_xla.ir.types import TensorType
from egraph_xla.ops import OPS, Trait

LONG_REDUCTION_NANOSECONDS = 1.0  # for each element, once the reduced axis is no longer the last

_LOST_ON_SHORT_ROWS = {"Reduce": 1.5, "Concatenate": 1.5, "Pad": 1.5}


def cheap_ops_to_store(type: TensorType) -> int:
    """In the time of one cheap op on one element: a kernel's launch, and a write to the cache or to memory."""
    return 3000 + type.size * (15 if type.nbytes <= 1 << 20 else 80)


def cheap_ops_to_fuse(op: str) -> int:
    """For each element. Joining takes a branch."""
    return 6 if op in ("Concatenate", "Pad") else not (op in OPS and OPS[op].traits & (Trait.VIEW | Trait.GENERATOR))


def instructions(op: str) -> int:
    """Of an elementwise op, once LLVM has inlined it."""
    return 100 if op == "ErfInv" else 20 if Trait.APPROXIMATE in OPS[op].traits else 1


def nanoseconds_lost_on_short_rows(op: str) -> float:
    """For each element."""
    return _LOST_ON_SHORT_ROWS.get(op, 0.5 if Trait.STRIDING in OPS[op].traits else 0.1)


def nanoseconds_lost_on_small_products(multiplications: int, matrices: int) -> float:
    return 0.7 * multiplications + 15.0 * matrices


def nanoseconds_to_transpose(type: TensorType) -> float:
    """A launch in a loop, and one for each element."""
    return 150.0 + type.size
