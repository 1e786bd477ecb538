"""Writes that leave either the old file or the whole new one."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def replacing(path: Path, is_private: bool = False) -> Iterator[BinaryIO]:
    """A stream whose content takes the place of `path` if the block ends well.

    The file keeps its mode, and a link its target. A private one is new, and for its owner alone.
    """
    if not is_private and path.exists() and not path.is_file():  # a pipe or a device must not be replaced
        with path.open("wb") as device:
            yield device
        return
    path = path if is_private else path.resolve()
    draft = path.with_name(f".{path.name[:50]}.{os.urandom(4).hex()}.tmp")
    mode = 0o600 if is_private or path.exists() else 0o666
    try:
        with open(draft, "xb", opener=partial(os.open, mode=mode)) as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        if not is_private and path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
