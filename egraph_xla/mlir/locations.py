"""Source locations of inlined ops, and the user's own line within them."""

import functools
import re
from operator import itemgetter
from pathlib import PurePath
from typing import Any, NamedTuple

from jax.extend.mlir import ir

from egraph_xla.mlir.attributes import unescaped

_FILE_LINE = re.compile(r'"((?:[^"\\]|\\.)+)":(\d+):\d+')
_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}


class Origin(NamedTuple):
    op: Any
    calls: tuple[Any, ...]  # the inlined calls that lead to it, outermost first


def location_of(origin: Origin) -> Any:
    """The op's location within its callers. Names join with a slash, as XLA's inliner joins them."""
    location = origin.op.location
    for call in reversed(origin.calls):
        caller = call.location
        if isinstance(location, ir.NameLoc) and isinstance(caller, ir.NameLoc):
            stack = _called_from(location.child_loc, caller.child_loc)
            location = ir.Location.name(f"{caller.name_str}/{location.name_str}", stack)
        else:
            location = _called_from(location, caller)
    return location


def _called_from(callee: Any, caller: Any) -> Any:
    if isinstance(callee, ir.UnknownLoc) or isinstance(caller, ir.UnknownLoc):
        return caller if isinstance(callee, ir.UnknownLoc) else callee
    return ir.Location.callsite(callee, [caller])


def frames_of(location: Any) -> list[tuple[str, str]]:
    """The file and the line of each, from the inside out. The file of a program that was parsed from text is "-"."""
    return [(_path(path), line) for path, line in _FILE_LINE.findall(str(location))]


_path = functools.lru_cache(maxsize=1024)(unescaped)


def source_line(location: Any, input_name: str) -> str:
    """Such as "model.py:42": the innermost frame outside installed libraries."""
    frames = [(*_described(path), line) for path, line in frames_of(location)]
    name, _, line = min(frames, key=itemgetter(1), default=("-", False, ""))
    return (PurePath(input_name).name if name == "-" else name) + (line and f":{line}")


@functools.lru_cache(maxsize=1024)
def _described(file: str) -> tuple[str, bool]:
    """A file's name, and whether it belongs to an installed library."""
    path = PurePath(file)
    return path.name, not _LIBRARY_FOLDERS.isdisjoint(path.parts)
