"""The user's function under a marked name."""

import functools
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

import jax

from egraph_xla.jitting import hook
from egraph_xla.jitting.marks import Audience, marked_name
from egraph_xla.jitting.optimizer import Optimizer
from egraph_xla.mlir import xla

xla.hide_from_tracebacks(__file__)

# JAX keys its caches by the identity of what it traces, so a function that is wrapped again gets the same stand-in.
_stand_ins = weakref.WeakValueDictionary[tuple[int, str], "Marked"]()
_PINS = "_egraph_xla_stand_ins"
_PINNABLE = (types.FunctionType, functools.partial, type(jax.numpy.sin))
_lock = threading.Lock()


class Marked:
    __slots__ = ("__name__", "__weakref__", "__wrapped__", "_options", "audience")

    def __init__(self, function: Callable[..., Any], options: dict[str, Any], optimizer: Optimizer) -> None:
        self.__wrapped__, self._options, self.audience = function, options, Audience()
        self.__name__ = marked_name(name_of(function), optimizer, self.audience)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return mark, (self.__wrapped__, self._options)


class _Pins(list[Marked]):
    """Keeps a function's stand-ins alive for as long as the function. A pickle of the function leaves them behind."""

    def __reduce__(self) -> tuple[Any, ...]:
        return list, ()


def name_of(function: Any) -> str:
    while isinstance(function, functools.partial) and not hasattr(function, "__name__"):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))


def _twin(function: Any) -> Any:
    """An equal function, for a stand-in to hold. A cycle would keep the arrays in a closure until a collection."""
    twin: Any
    if type(function) is functools.partial:
        twin = functools.partial(function.func, *function.args, **function.keywords)
    elif isinstance(function, types.FunctionType) and function.__closure__:
        code, names = function.__code__, function.__globals__
        twin = types.FunctionType(code, names, function.__name__, function.__defaults__, function.__closure__)
        twin.__kwdefaults__ = function.__kwdefaults__
    else:
        return function
    vars(twin).update({name: value for name, value in vars(function).items() if name != _PINS})
    return twin


def mark(function: Callable[..., Any], options: dict[str, Any]) -> Marked:
    optimizer = Optimizer.of(**options)
    key = id(function), optimizer.digest
    hook.attach()
    with _lock:
        if marked := _stand_ins.get(key):
            return marked
        _stand_ins[key] = marked = Marked(_twin(function), options, optimizer)
        # Other callables may be frozen, or pytrees of their attributes.
        if type(function) in _PINNABLE:
            vars(function)[_PINS] = _Pins([*vars(function).get(_PINS, ()), marked])
            weakref.finalize(function, _stand_ins.pop, key, None)
        return marked
