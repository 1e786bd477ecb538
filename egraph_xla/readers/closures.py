"""Arrays that a function closes over. Newer versions of JAX pass them as arguments, out of the rules' sight."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from egraph_xla.ir.dtypes import DTYPES
from egraph_xla.ir.types import LARGEST_LITERAL, MOST_KNOWN_ELEMENTS, UNMODELLED, Literal, TensorType
from egraph_xla.mlir.attributes import dict_of, has_structure, tensor_type
from egraph_xla.mlir.program import Program


def closed_over(program: Program, constants: Sequence[Any]) -> dict[int, Literal]:
    """Those that rules can analyse, by the position of their arguments. Large weights are left out."""
    if not constants or program.devices > 1:
        return {}
    main = program.entry
    described = zip(main.regions[0].blocks[0].arguments, dict_of(main)["arg_attrs"], strict=True)
    types = {at: tensor_type(own.type) for at, (own, attributes) in enumerate(described) if "jax.const" in attributes}
    return {
        at: Literal.of(np.asarray(value, DTYPES[type.dtype].numpy))
        for (at, type), value in zip(types.items(), constants, strict=True)
        if _is_telling(value, type)
    }


def _is_telling(value: Any, type: TensorType) -> bool:
    if type == UNMODELLED or not type.size or jax.numpy.issubdtype(value.dtype, jax.dtypes.prng_key):
        return False
    is_mask = type.dtype == "pred" and type.size <= MOST_KNOWN_ELEMENTS  # one comes with each array of NumPy indices
    return is_mask or type.size <= LARGEST_LITERAL or has_structure(type, lambda: np.asarray(value))
