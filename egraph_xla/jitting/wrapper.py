"""`egraph_xla.jit`."""

import functools
import os
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax

from egraph_xla.jitting.rewriter import FunctionRewriter
from egraph_xla.lowering import primitive
from egraph_xla.mlir import xla
from egraph_xla.options import MEMORY_LIMIT, TIME_LIMIT, TUNE_BUDGET
from egraph_xla.search.settings import PathLike

xla.hide_from_tracebacks(__file__)


def _is_switched_off() -> bool:
    return os.environ.get("EGRAPH_XLA_DISABLE", "").lower() not in ("", "0", "false", "no")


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
    **jax_jit_arguments: Any,
) -> Any:
    """`jax.jit`, with the program optimized before XLA compiles it. The options are those of `optimize`.

    The result also has `reports`, a list with one Report for each program that it has optimized.
    """
    options = {name: value for name, value in locals().items() if name not in ("fun", "strict", "jax_jit_arguments")}
    # An iterator would be used up by its first reader.
    options |= {name: tuple(value) for name, value in options.items() if isinstance(value, Iterator)}
    if fun is None:
        return functools.partial(jit, strict=strict, **options, **jax_jit_arguments)
    if not callable(fun):
        raise TypeError(f"expected a function to jit, not {fun!r}")
    rewriter = FunctionRewriter(getattr(fun, "__name__", type(fun).__name__), options, strict)

    @functools.wraps(fun, updated=())
    def staged(*args: Any, **kwargs: Any) -> Any:
        if jax.config.jax_disable_jit or _is_switched_off():
            return fun(*args, **kwargs)
        leaves = jax.tree.leaves((args, kwargs))
        return primitive.call(rewriter, lambda: fun(*args, **kwargs), order=leaves)

    jitted: Any = jax.jit(staged, **jax_jit_arguments)
    jitted.reports = rewriter.reports
    jitted._egraph_xla = (functools.partial(jax.jit, fun, **jax_jit_arguments), options)  # for `explain`
    return _Tuned(jitted, rewriter) if tune else jitted


class _Tuned:
    """Shows the tuner the caller's arguments, which tracing hides."""

    def __init__(self, jitted: Any, rewriter: FunctionRewriter) -> None:
        functools.update_wrapper(self, jitted, updated=())
        self._jitted, self._rewriter = jitted, rewriter

    def __getattr__(self, name: str) -> Any:
        return getattr(self._jitted, name)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._with_arguments(self._jitted, args, kwargs)

    def lower(self, *args: Any, **kwargs: Any) -> Any:
        return self._with_arguments(self._jitted.lower, args, kwargs)

    def _with_arguments(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._rewriter.caller.arguments = (args, kwargs)
        try:
            return function(*args, **kwargs)
        finally:
            self._rewriter.caller.arguments = None
