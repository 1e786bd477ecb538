"""The arguments that a user supplies for running a program."""

import os
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import jax
import numpy as np

from egraph_xla.errors import InputError
from egraph_xla.ir.dtypes import DTYPES
from egraph_xla.ir.types import UNMODELLED, Array, Shape, TensorType, type_of
from egraph_xla.mlir.attributes import dict_of, tensor_type
from egraph_xla.mlir.program import Program
from egraph_xla.mlir.signature import DONATION
from egraph_xla.system.interrupts import interruptible
from egraph_xla.system.limits import MAX_ARGUMENT_BYTES, TooLarge

LARGEST_COPIED = 2 << 30  # bytes of a call's arguments that go to a timing; past that, it makes its own


def argument_types(program: Program) -> list[TensorType]:
    return [tensor_type(argument.type) for argument in program.entry.regions[0].blocks[0].arguments]


def argument_bytes(program: Program) -> int:
    return sum(own.nbytes for own in argument_types(program) if own != UNMODELLED)


def check_arguments(program: Program, inputs: str | os.PathLike[str] | Sequence[Any] | None) -> list[Array] | None:
    """`inputs` as arrays that fit the program. Without any, a snapshot's own are used."""
    if isinstance(inputs, str | os.PathLike):
        return _read_npz(Path(inputs), program)
    if inputs is not None:
        name, arrays = "inputs", [np.asarray(value) for value in inputs]
    elif program.arguments is not None:
        name, arrays = f"{program.name}'s own arguments", program.arguments
    else:
        return None
    dtypes = _fitting_dtypes(name, [(array.shape, array.dtype) for array in arrays], program)
    return [array.view(dtype) for array, dtype in zip(arrays, dtypes, strict=True)]


def _fitting_dtypes(name: str, given: Sequence[tuple[Shape, np.dtype[Any]]], program: Program) -> list[np.dtype[Any]]:
    """Those of the program's arguments. Raises InputError if arrays of the `given` kinds do not fit them."""
    types = argument_types(program)
    if len(given) != len(types):
        raise InputError(f"{name}: {len(given)} arrays, but {program.name} takes {len(types)} arguments")
    for position, ((shape, dtype), type) in enumerate(zip(given, types, strict=True)):
        wanted = DTYPES[type.dtype].numpy if type.dtype in DTYPES else None
        is_raw = dtype.kind == "V" and dtype.isbuiltin != 2  # as NumPy stores bf16 and its kin
        if (
            wanted is None
            or shape != type.shape
            or not (dtype.itemsize == wanted.itemsize if is_raw else dtype == wanted)
        ):
            raise InputError(f"{name}: argument {position} is {dtype}{list(shape)}, but {program.name} takes {type}")
    return [DTYPES[type.dtype].numpy for type in types]


@interruptible
def _read_npz(path: Path, program: Program) -> list[Array]:
    """The headers are checked first, so that the wrong file is refused before it fills the memory."""
    try:
        if path.stat().st_size > MAX_ARGUMENT_BYTES:
            raise TooLarge(MAX_ARGUMENT_BYTES)
        if path.is_char_device():  # it may never end
            raise zipfile.BadZipFile
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
            if sum(member.file_size for member in members) > MAX_ARGUMENT_BYTES:
                raise TooLarge(MAX_ARGUMENT_BYTES)
            dtypes = _fitting_dtypes(str(path), [_header(archive.open(member)) for member in members], program)
            arrays = (np.lib.format.read_array(archive.open(member)) for member in members)
            return [array.view(dtype) for array, dtype in zip(arrays, dtypes, strict=True)]
    except InputError:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        reason = getattr(error, "strerror", None) or "not a file written by numpy.savez(file, *arguments)"
        raise InputError(f"{path}: {reason}") from None


def _header(stream: IO[bytes]) -> tuple[Shape, np.dtype[Any]]:
    npy = np.lib.format
    read = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read(stream)
    return shape, dtype


def arguments_among(tree: Any, program: Program) -> list[Array] | None:
    """The arrays of a call, if they are plainly the program's arguments. JAX leaves out static and unused ones."""
    leaves = jax.tree.leaves(tree)
    if not leaves or any(isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct) for leaf in leaves):
        return None
    is_donating = bool(DONATION.search(str(dict_of(program.entry).get("arg_attrs"))))
    with jax.transfer_guard("allow"):
        arrays = iter([array for leaf in leaves if (array := _as_array(leaf, is_donating)) is not None])
    found = [next((array for array in arrays if type_of(array) == type), None) for type in argument_types(program)]
    return None if any(array is None for array in found) else [array for array in found if array is not None]


def _as_array(leaf: Any, may_be_donated: bool) -> Array | None:
    if isinstance(leaf, jax.Array) and jax.numpy.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        leaf = jax.random.key_data(leaf)
    if not isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float | complex):
        return None
    if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:
        return None
    array = np.array(leaf, copy=may_be_donated or None)  # a view would keep a donated buffer from being reused
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
