"""Arrays that a function closes over. Newer versions of JAX pass them as arguments, out of the rules' sight."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir
from jaxlib.mlir import ir

from egraph_xla.ir.types import LARGEST_LITERAL, MOST_KNOWN_ELEMENTS, UNMODELLED, TensorType
from egraph_xla.mlir.attributes import dict_of, has_structure, tensor_type
from egraph_xla.mlir.program import Program


def embed_constants(program: Program, constants: Sequence[Any]) -> None:
    """Writes in those that rules can analyse, and leaves their arguments unused. Large weights stay arguments."""
    if not constants or program.count("partitions") * program.count("replicas") > 1:
        return
    main = program.entry
    block = main.regions[0].blocks[0]
    described = zip(block.arguments, dict_of(main)["arg_attrs"], strict=True)
    arguments = [argument for argument, attributes in described if "jax.const" in attributes]
    with ir.InsertionPoint.at_block_begin(block), main.location:
        for argument, value in zip(arguments, constants, strict=True):
            if _is_telling(value, tensor_type(argument.type)):
                argument.replace_all_uses_with(mlir.ir_constant(np.asarray(value)))


def _is_telling(value: Any, type: TensorType) -> bool:
    if type == UNMODELLED or jax.numpy.issubdtype(value.dtype, jax.dtypes.prng_key):
        return False
    is_mask = type.dtype == "pred" and type.size <= MOST_KNOWN_ELEMENTS  # one comes with each array of NumPy indices
    return is_mask or type.size <= LARGEST_LITERAL or has_structure(type, lambda: np.asarray(value))
