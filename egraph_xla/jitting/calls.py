"""A function with its arguments, as the program that JAX alone would compile for it."""

import inspect
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import jax
import numpy as np

from egraph_xla.jitting.marked import name_of
from egraph_xla.jitting.marks import without_mark
from egraph_xla.jitting.wrapper import jax_jit, making_of
from egraph_xla.mlir import xla
from egraph_xla.mlir.program import Program
from egraph_xla.readers.arguments import arguments_among
from egraph_xla.readers.program import load


class Call(NamedTuple):
    args: tuple[Any, ...]
    keywords: dict[str, Any]
    options: dict[str, Any]

    @staticmethod
    def of(function: Any, args: tuple[Any, ...], keywords: dict[str, Any], names: Container[str]) -> "Call":
        """A keyword among `names` is an option, unless the function has such a parameter or it holds an array."""
        try:
            parameters: Container[str] = inspect.signature(function).parameters
        except ValueError:
            parameters = ()

        def is_option(name: str) -> bool:
            is_array = isinstance(keywords[name], jax.Array | np.ndarray)
            return name in names and name not in parameters and not is_array

        options = {"target": "gpu" if jax.default_backend() == "gpu" else "cpu"}
        if made := making_of(getattr(function, "__func__", function)):
            options |= {name: value for name, value in made.options.items() if name != "when"}
        options |= {name: value for name, value in keywords.items() if is_option(name)}
        return Call(args, {name: value for name, value in keywords.items() if not is_option(name)}, options)

    def program(self, function: Callable[..., Any]) -> Program:
        """It carries the call's arrays as its own arguments."""
        args, jitted = self.args, getattr(function, "__func__", function)
        if not hasattr(jitted, "trace") or not hasattr(jitted, "eval_shape"):
            jitted = jax_jit(function)
        elif jitted is not function:
            args = (function.__self__, *args)  # type: ignore[attr-defined]
        platform = "cuda" if self.options["target"] == "gpu" else "cpu"
        lowered = xla.lower_for_inspection(jitted.trace(*args, **self.keywords), platform)
        program = load(lowered)
        program.name = without_mark(name_of(function))
        program.arguments = arguments_among((xla.constants_of(lowered), args, self.keywords), program)
        return program
