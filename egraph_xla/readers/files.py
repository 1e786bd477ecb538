"""From a path or standard input to bytes. A program can be gigabytes, so nothing here keeps a second copy."""

import gzip
import io
import re
import sys
import zlib
from collections import deque
from json import detect_encoding
from pathlib import Path

from egraph_xla.errors import InputError
from egraph_xla.system.limits import MAX_INPUT_BYTES, TooLarge, chunks, read_file, read_stream
from egraph_xla.system.text import decode

STANDARD_INPUT = Path("-")
_CONTROL_CHARACTER = re.compile(rb"[\x00-\x08\x0e-\x1a]")


def read_program(path: Path) -> bytes:
    try:
        is_piped = path == STANDARD_INPUT
        return read_stream(sys.stdin.buffer, MAX_INPUT_BYTES) if is_piped else read_file(path, MAX_INPUT_BYTES)
    except OSError as error:
        raise InputError(f"{name_of(path)}: {error.strerror}") from None


def name_of(path: Path) -> str:
    return "<stdin>" if path == STANDARD_INPUT else str(path)


def unpack(data: bytes, name: str) -> bytes:
    """Undoes gzip, and turns text into plain UTF-8."""
    if data.startswith(b"\x1f\x8b"):
        try:
            # Measured first, so that refusing a bomb costs no memory.
            deque(chunks(gzip.GzipFile(fileobj=io.BytesIO(data)), MAX_INPUT_BYTES), maxlen=0)
            data = read_stream(gzip.GzipFile(fileobj=io.BytesIO(data)), MAX_INPUT_BYTES)
        except TooLarge as error:
            raise InputError(f"{name}: {error.strerror}") from None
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
