"""The arguments that a user supplies for running a program."""

import os
import zipfile
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from egraph_xla.errors import InputError
from egraph_xla.ir.dtypes import DTYPES
from egraph_xla.ir.types import Array, TensorType, type_of
from egraph_xla.mlir.attributes import tensor_type
from egraph_xla.mlir.program import Program


def argument_types(program: Program) -> list[TensorType]:
    return [tensor_type(argument.type) for argument in program.entry.regions[0].blocks[0].arguments]


def check_arguments(program: Program, inputs: str | os.PathLike[str] | Sequence[Any] | None) -> list[Array] | None:
    """`inputs` as arrays that fit the program. Without any, a snapshot's own are used."""
    if isinstance(inputs, str | os.PathLike):
        name, arrays = str(inputs), _read_npz(inputs)
    elif inputs is not None:
        name, arrays = "inputs", [np.asarray(value) for value in inputs]
    elif program.arguments is not None:
        name, arrays = f"{program.name}'s own arguments", list(program.arguments)
    else:
        return None
    types = argument_types(program)
    if len(arrays) != len(types):
        raise InputError(f"{name}: {len(arrays)} arrays, but {program.name} takes {len(types)} arguments")
    for position, (array, type) in enumerate(zip(arrays, types, strict=True)):
        wanted = DTYPES[type.dtype].numpy if type.dtype in DTYPES else None
        is_raw = array.dtype.kind == "V" and array.dtype.isbuiltin != 2  # as NumPy stores bf16 and its kin
        if wanted is not None and is_raw and array.itemsize == wanted.itemsize:
            array = arrays[position] = array.view(wanted)
        if wanted is None or array.dtype != wanted or array.shape != type.shape:
            raise InputError(
                f"{name}: argument {position} is {array.dtype}{list(array.shape)}, but {program.name} takes {type}"
            )
    return arrays


def _read_npz(path: str | os.PathLike[str]) -> list[Array]:
    try:
        with np.load(path) as stored:
            return [stored[key] for key in stored.files]
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        reason = getattr(error, "strerror", None) or "not a file written by numpy.savez(file, *arguments)"
        raise InputError(f"{path}: {reason}") from None


def arguments_among(tree: Any, program: Program) -> list[Array] | None:
    """The arrays of a call, if they are plainly the program's arguments. JAX leaves out static and unused ones."""
    leaves = jax.tree.leaves(tree)
    if not leaves or any(isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct) for leaf in leaves):
        return None
    arrays = iter([array for array in map(_as_array, leaves) if array is not None])
    found = [next((array for array in arrays if type_of(array) == type), None) for type in argument_types(program)]
    return None if any(array is None for array in found) else [array for array in found if array is not None]


def _as_array(leaf: Any) -> Array | None:
    if isinstance(leaf, jax.Array) and jax.numpy.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        leaf = jax.random.key_data(leaf)
    if not isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float | complex):
        return None
    if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:
        return None
    array = np.array(leaf)  # a copy, since a view would keep a donated buffer from being reused
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
