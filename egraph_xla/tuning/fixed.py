"""The ops on the source lines that `disable` names, at which no change may be made."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import cache
from pathlib import PurePath

from egraph_xla.mlir.locations import Origin, frames_of, location_of
from egraph_xla.options import SOURCE_LINE


def fixed_origins(origins: Sequence[Origin], lines: Sequence[str], input_name: str) -> frozenset[int]:
    """A line covers what it calls, and a file's name alone covers the file."""
    patterns = [(PurePath(found["file"]), found["line"]) for own in lines if (found := SOURCE_LINE.fullmatch(own))]

    @cache
    def is_named(file: str, line: str) -> bool:
        path = PurePath(input_name if file == "-" else file)
        return any(_ends_like(path, own) and int(wanted or line) == int(line) for own, wanted in patterns)

    places = (frames_of(location_of(origin)) for origin in origins if patterns)
    return frozenset(at for at, frames in enumerate(places) if any(is_named(*own) for own in frames))


def _ends_like(path: PurePath, pattern: PurePath) -> bool:
    """Either may lack the other's first folders. A name that looks like a glob also stands for itself."""
    pairs = zip(reversed(path.parts), reversed(pattern.parts), strict=False)
    return all(own == wanted or fnmatchcase(own, wanted) for own, wanted in pairs)
