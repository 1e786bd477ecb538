"""An e-graph optimizer for XLA programs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from egraph_xla.errors import Error, InputError, LockError, OptimizationError, RuleError

if TYPE_CHECKING:
    from egraph_xla.api import Result, optimize
    from egraph_xla.benchmarks.bench import bench
    from egraph_xla.checking.check import rule_checks
    from egraph_xla.explaining.explanation import explain
    from egraph_xla.jitting.bisecting import bisect
    from egraph_xla.jitting.installing import install
    from egraph_xla.jitting.wrapper import jit
    from egraph_xla.report import Report

__version__ = "0.1.0"
__all__ = [
    "Error",
    "InputError",
    "LockError",
    "OptimizationError",
    "Report",
    "Result",
    "RuleError",
    "bench",
    "bisect",
    "explain",
    "install",
    "jit",
    "optimize",
    "rule_checks",
]

# Imported on first use, so that the worker process never loads jax.
_HOMES = {
    "Report": "report",
    "Result": "api",
    "bench": "benchmarks.bench",
    "bisect": "jitting.bisecting",
    "rule_checks": "checking.check",
    "explain": "explaining.explanation",
    "install": "jitting.installing",
    "jit": "jitting.wrapper",
    "optimize": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
