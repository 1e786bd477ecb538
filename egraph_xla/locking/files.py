"""Reads a lock file, and adds to it."""

import json
import re
from collections.abc import Iterable
from dataclasses import astuple
from pathlib import Path
from typing import Any

from egraph_xla.errors import LockError
from egraph_xla.locking.entries import Entry, Subject, of_type
from egraph_xla.system.atomic import replacing
from egraph_xla.system.limits import MAX_LOCK_BYTES, read_file
from egraph_xla.system.text import decode

FORMAT = 1
_CONFLICT = re.compile(r"^(?:<{7}|={7}|>{7})", re.MULTILINE)


def read_lock(path: Path) -> dict[Subject, Entry]:
    """A file that is missing or blank has no entries."""
    try:
        text = decode(read_file(path, MAX_LOCK_BYTES))
        if marker := _CONFLICT.search(text):
            line = text.count("\n", 0, marker.start()) + 1
            raise LockError(f"{path}:{line}: it has a merge conflict marker; keep one side, or the entries of both")
        return _entries_in(json.loads(text)) if text.strip() else {}
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise LockError(f"{path}: {error.strerror}") from None
    except LockError:
        raise
    except KeyError as error:
        raise LockError(f"{path}: not a lock file, or a damaged one: it lacks {error}") from None
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise LockError(f"{path}: not a lock file, or a damaged one: {error}") from None


def _entries_in(data: Any) -> dict[Subject, Entry]:
    if data["format"] > FORMAT:
        raise ValueError(f"format {data['format']} is newer than this version reads")
    return {entry.subject: entry for entry in map(Entry.from_dict, of_type(list, data["entries"]))}


def add_entry(path: Path, entry: Entry, stale: Entry | None) -> Entry:
    """Returns the one that the file holds afterwards. Another process may have been first."""
    from filelock import FileLock  # it is slow to import

    real = path.resolve()
    try:
        real.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(real.with_name(f".{real.name}.busy")):
            entries = read_lock(path)
            if entries.get(entry.subject) in (None, stale):
                entries[entry.subject] = entry
                write_lock(path, entries.values())
    except OSError as error:
        raise LockError(f"{path}: cannot be written: {error.strerror}") from None
    return entries[entry.subject]


def write_lock(path: Path, entries: Iterable[Entry]) -> None:
    blocks = (_block(own.to_dict()) for own in sorted(entries, key=lambda own: astuple(own.subject)))
    text = f'{{\n "format": {FORMAT},\n "entries": [\n' + ",\n".join(blocks) + "\n ]\n}\n"
    with replacing(path) as stream:
        stream.write(text.encode())


def _block(entry: dict[str, Any]) -> str:
    """With a line for each field and each change, so that a diff is short."""

    def shown(value: Any) -> str:
        if isinstance(value, list) and value:
            return "[\n" + ",\n".join(f"    {json.dumps(own)}" for own in value) + "\n   ]"
        return json.dumps(value)

    return "  {\n" + ",\n".join(f'   "{name}": {shown(value)}' for name, value in entry.items()) + "\n  }"
