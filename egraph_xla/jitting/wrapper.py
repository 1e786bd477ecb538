"""`egraph_xla.jit`."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax

from egraph_xla.jitting import hook
from egraph_xla.jitting.marked import mark
from egraph_xla.jitting.optimizer import reusable
from egraph_xla.mlir import xla
from egraph_xla.options import MEMORY_LIMIT, TIME_LIMIT, TUNE_BUDGET
from egraph_xla.search.settings import PathLike

xla.hide_from_tracebacks(__file__)

jax_jit = jax.jit  # a user may assign ours to `jax.jit`


class Making(NamedTuple):
    identity: int  # of the jitted function; decorators copy its attributes to other functions
    options: dict[str, Any]
    jax_options: dict[str, Any]


def jit(
    fun: Callable[..., Any] | None = None,
    /,
    *,
    numerics: str = "standard",
    rules: PathLike | Iterable[PathLike] | None = (),
    disable: str | Iterable[str] = (),
    enable: str | Iterable[str] = (),
    tune: bool | None = None,
    tune_budget: float = TUNE_BUDGET,
    costs: PathLike | None = None,
    time_limit: float = TIME_LIMIT,
    memory_limit: float = MEMORY_LIMIT,
    strict: bool = False,
    lock: PathLike | None = None,
    frozen: bool = False,
    when: str = "first-call",
    **jax_jit_arguments: Any,
) -> Any:
    """`jax.jit`, with the program optimized before XLA compiles it. The options are those of `optimize`.

    With `when="hot"` it starts as under `jax.jit`, and is optimized beside the job once that would pay.
    The result also has `reports`, a list with one Report for each program that it has optimized.
    """
    options = reusable({name: value for name, value in locals().items() if name not in ("fun", "jax_jit_arguments")})
    if fun is None:
        return functools.partial(jit, **options, **jax_jit_arguments)
    if not callable(fun):
        raise TypeError(f"expected a function to jit, not {fun!r}")
    jax_jit_arguments.pop("inline", None)  # an inlined function loses its name
    marked = mark(fun, options)
    jitted: Any = jax_jit(fun if hook.is_switched_off() else marked, **jax_jit_arguments)
    vars(jitted).update(getattr(fun, "__dict__", {}) | vars(jitted))
    functools.update_wrapper(jitted, fun, updated=())
    jitted.reports = [] if hook.is_switched_off() else marked.audience.subscribe()
    jitted._egraph_xla = Making(id(jitted), options, jax_jit_arguments)
    return jitted


def making_of(function: Any) -> Making | None:
    """What it was given, if it came from `jit`."""
    made: Making | None = getattr(function, "_egraph_xla", None)
    return made if made and made.identity == id(function) else None
