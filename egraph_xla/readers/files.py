"""From a path or standard input to bytes. A program can be gigabytes, so nothing here keeps a second copy."""

import gzip
import io
import re
import sys
import zlib
from collections import deque
from collections.abc import Iterator
from json import detect_encoding
from pathlib import Path
from typing import Any

from egraph_xla.errors import InputError
from egraph_xla.system.limits import MAX_INPUT_BYTES
from egraph_xla.system.text import decode

STANDARD_INPUT = Path("-")
_CHUNK = 1 << 24
_CONTROL_CHARACTER = re.compile(rb"[\x00-\x08\x0e-\x1a]")


def read_file(path: Path) -> bytes:
    try:
        if path == STANDARD_INPUT:
            return _read_bounded(sys.stdin.buffer, "<stdin>")
        if path.stat().st_size > MAX_INPUT_BYTES:
            raise _too_large(str(path))
        with path.open("rb") as stream:
            return _read_bounded(stream, str(path))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def _too_large(name: str) -> InputError:
    return InputError(f"{name}: larger than the limit of {MAX_INPUT_BYTES / 2**30:g} GiB")


def _chunks(stream: Any, name: str) -> Iterator[bytes]:
    size = 0
    while chunk := stream.read(_CHUNK):
        size += len(chunk)
        if size > MAX_INPUT_BYTES:
            raise _too_large(name)
        yield chunk


def _read_bounded(stream: Any, name: str) -> bytes:
    whole = io.BytesIO()
    whole.writelines(_chunks(stream, name))
    return whole.getvalue()


def unpack(data: bytes, name: str) -> bytes:
    """Undoes gzip, and turns text into plain UTF-8."""
    if data.startswith(b"\x1f\x8b"):
        try:
            # Measured first, so that refusing a bomb costs no memory.
            deque(_chunks(gzip.GzipFile(fileobj=io.BytesIO(data)), name), maxlen=0)
            data = _read_bounded(gzip.GzipFile(fileobj=io.BytesIO(data)), name)
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(f"{name}: damaged gzip data: {error}") from None
    if detect_encoding(data) == "utf-8":  # nothing to do, and a copy could be gigabytes
        return data
    try:
        return decode(data).encode()
    except UnicodeDecodeError:  # one of the binary formats
        return data


def is_text(data: bytes) -> bool:
    return not _CONTROL_CHARACTER.search(data, 0, 4096)


def programs_in(folder: Path) -> list[Path]:
    """The programs of an `--xla_dump_to` folder, each once, in the best form it was dumped in.

    A folder that is no dump gives its .mlir and .hlo files.
    """
    files = sorted(path for path in folder.iterdir() if path.is_file())
    best: dict[str, Path] = {}
    for ending in (
        "after_optimizations.txt",
        "before_optimizations.txt",
        "before_optimizations.hlo.pb",
        ".snapshot.0.pb",
    ):
        for path in files:
            if path.name.startswith("module_") and path.name.removesuffix(".gz").endswith(ending):
                best[path.name.split(".")[0]] = path
    found = sorted(best.values()) or [path for path in files if {".mlir", ".mlirbc", ".hlo"} & set(path.suffixes)]
    if not found:
        raise InputError(f"{folder}: the folder holds no XLA dump and no .mlir or .hlo file")
    return found
