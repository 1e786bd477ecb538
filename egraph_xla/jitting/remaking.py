"""A user's function and its arguments, to be jitted afresh with other options."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from egraph_xla.jitting.wrapper import jax_jit, jit, making_of
from egraph_xla.locking.entries import Entry
from egraph_xla.report import Report


class Remade(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    options: dict[str, Any]  # ours, and those of `jax.jit`

    @staticmethod
    def of(function: Any, args: tuple[Any, ...], options: dict[str, Any]) -> "Remade":
        """A function from `jit` is unwrapped, and brings its options."""
        unbound = getattr(function, "__func__", function)
        if not (made := making_of(unbound)):
            return Remade(function, args, options)
        args = args if unbound is function else (function.__self__, *args)
        return Remade(unbound.__wrapped__, args, made.options | made.jax_options | options)

    def optimized(self, **options: Any) -> tuple[Any, list[Report]]:
        """Its result, and the reports of this call alone."""
        options = self.options | options | {"when": "first-call"}
        fast = jit(functools.partial(self.function), **options)
        return fast(*self._copies()), fast.reports

    def plain(self) -> Any:
        theirs = {name: value for name, value in self.options.items() if name not in jit.__kwdefaults__}  # type: ignore[operator]
        return jax_jit(self.function, **theirs)(*self._copies())

    def _copies(self) -> Any:
        """A call may donate its arguments."""
        return jax.tree.map(lambda own: own.copy() if isinstance(own, jax.Array) else own, self.args)


def decided_for(function: Any) -> dict[Any, tuple[Entry, Report]]:
    """What a function from `jit` runs with, for each of its programs."""
    unbound = getattr(function, "__func__", function)
    reports = [own for own in unbound.reports if own.decisions] if making_of(unbound) else []
    entries = (Entry.from_dict(own.decisions) for own in reports)
    return {entry.subject: (entry, report) for entry, report in zip(entries, reports, strict=True)}
