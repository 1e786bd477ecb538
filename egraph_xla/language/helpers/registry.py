"""The table of helpers."""

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

HELPERS: dict[str, Callable[..., Any]] = {}


def helper(name: str = "") -> Callable[[Function], Function]:
    """Offers a function to rules, by default under its own name with hyphens."""

    def register(function: Function) -> Function:
        HELPERS[name or function.__name__.rstrip("_").replace("_", "-")] = function
        return function

    return register
