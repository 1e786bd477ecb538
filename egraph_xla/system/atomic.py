"""Writes that leave either the old file or the whole new one."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A stream whose content takes the place of `path` if the block ends well."""
    if path.exists() and not path.is_file():  # a pipe or a device has nothing to keep, and must not be replaced
        with path.open("wb") as device:
            yield device
        return
    path = path.resolve()
    # The draft keeps the suffix, by which the cache finds what a killed writer left.
    draft = path.with_name(f".{path.name[:50]}.{secrets.token_hex(4)}{path.suffix[:10]}.tmp")
    try:
        with draft.open("xb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
