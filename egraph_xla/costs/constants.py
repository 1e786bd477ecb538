"""The price in nanoseconds of each kind of work, for a target or from a user's file."""

import json
import math
from functools import cache
from importlib import metadata, resources
from pathlib import Path

from egraph_xla.errors import InputError
from egraph_xla.system.interrupts import interruptible
from egraph_xla.system.limits import MAX_COSTS_BYTES, read_file

FORMAT = 1


@cache
def built_in_constants(target: str) -> dict[str, float]:
    constants = dict(json.loads(resources.files(__package__).joinpath(f"{target}.json").read_bytes())["nanoseconds"])
    if target == "cpu" and not metadata.version("jaxlib").startswith("0.10."):  # later versions have them in vectors
        constants |= {"sine": 2 * constants["function"], "wide_logarithm": 2 * constants["function"]}
    return constants


def read_constants(target: str, path: Path | None = None) -> dict[str, float]:
    """A user's file overrides the kinds of work that it names, so it stays valid when kinds are added."""
    return built_in_constants(target) | _read(path) if path else built_in_constants(target)


@interruptible
def _read(path: Path) -> dict[str, float]:
    try:
        stored = json.loads(read_file(path, MAX_COSTS_BYTES))
        if stored["format"] > FORMAT:
            raise ValueError(f"format {stored['format']} is newer than this version reads")
        own = {kind: float(value) for kind, value in stored["nanoseconds"].items()}
        if not all(0 <= value < math.inf for value in own.values()):
            raise ValueError("a constant is negative or not finite")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{path}: not a file of cost constants: {error}") from None
    return own
