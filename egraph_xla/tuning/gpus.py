"""Gets at the caller's GPU from a child that sees no other."""

import os

import jax

from egraph_xla.errors import Error

_VARIABLE_OF_FLAG = {
    "jax_cuda_visible_devices": "CUDA_VISIBLE_DEVICES",
    "jax_rocm_visible_devices": "HIP_VISIBLE_DEVICES",
}
# How a child fails if the card admits one process only, or if the caller's pool leaves too little of its memory.
_SIGNS_OF_NO_ROOM = ("finds no GPU", "RESOURCE_EXHAUSTED", "OUT_OF_MEMORY", "out of memory")


def child_environment() -> dict[str, str]:
    """`jax.distributed` gives a rank its GPU by a flag, which counts among the devices that the variable lists."""
    environment = {"JAX_PLATFORMS": "", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    for flag, variable in _VARIABLE_OF_FLAG.items():
        chosen = jax.config.values.get(flag, "all")
        first = 0 if chosen == "all" else min(map(int, chosen.split(",")))
        listed = os.environ[variable].split(",") if variable in os.environ else range(first + 1)
        environment[variable] = "".join(map(str, listed[first : first + 1]))
    return environment


def shows_no_room(failure: Error) -> bool:
    return any(sign in str(failure) for sign in _SIGNS_OF_NO_ROOM)
