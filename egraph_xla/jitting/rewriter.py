"""Swaps a function in a module that JAX is still building for its optimized form."""

import threading
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxlib.mlir import ir

from egraph_xla.errors import OptimizationError
from egraph_xla.ir.types import Array, type_of
from egraph_xla.jitting.sharing import optimize_once
from egraph_xla.mlir.attributes import dict_of
from egraph_xla.mlir.program import Program
from egraph_xla.mlir.symbols import copy_symbols
from egraph_xla.options import TARGETS
from egraph_xla.readers.arguments import argument_types
from egraph_xla.report import Report
from egraph_xla.search.settings import make_settings

_TARGET_OF_PLATFORM = {"cpu": "cpu", "cuda": "gpu", "rocm": "gpu", "gpu": "gpu"}


class FunctionRewriter:
    def __init__(self, name: str, options: dict[str, Any], strict: bool) -> None:
        self._name, self._strict = name, strict
        self._settings = {target: make_settings(target=target, **options) for target in TARGETS}
        self._warned: set[str] = set()
        self.reports: list[Report] = []
        self.caller = threading.local()

    def __repr__(self) -> str:
        return self._name

    def skip(self, context: Any, reason: str) -> None:
        target = _TARGET_OF_PLATFORM.get(context.platforms[0], context.platforms[0])
        self.reports.append(Report(self._name, self._settings["cpu"].numerics, target, reason, reason))

    def rewrite(self, function: Any, context: Any, operands: Sequence[Any]) -> Any:
        try:
            if context.platforms[0] not in _TARGET_OF_PLATFORM:
                raise OptimizationError(f"there is no cost model for {context.platforms[0]}")
            settings = self._settings[_TARGET_OF_PLATFORM[context.platforms[0]]]
            program = self._on_its_own(function, context, operands)
            module, report = optimize_once(program, settings, self._real_arguments(program), self._strict)
            function = _adopt(module, function, context) if not report.fallback else function
            self.reports.append(report)
        except Exception as error:
            if self._strict:
                raise
            self.skip(context, f"{type(error).__name__}: {error}"[:1000])
            report = self.reports[-1]
        for message in [f"it runs unoptimized: {report.fallback}"] if report.fallback else report.warnings:
            if message not in self._warned:
                self._warned.add(message)
                warnings.warn(f"egraph_xla: {self._name}: {message}", RuntimeWarning, stacklevel=2)
        return function

    def _on_its_own(self, function: Any, context: Any, operands: Sequence[Any]) -> Program:
        """The function as the `main` of a new module, with what it calls and what is known of its shardings."""
        module = ir.Module.create()
        main = function.clone(ir.InsertionPoint(module.body)).operation
        main.attributes["sym_name"] = ir.StringAttr.get("main")
        del main.attributes["sym_visibility"]
        copy_symbols(main, context.module, module)
        program = Program(self._name, module, has_all_shardings=False)
        axes = context.axis_context
        is_local = hasattr(axes, "mesh") and set(axes.manual_axes) >= set(axes.mesh.axis_names)
        for name, count in dict_of(context.module.operation).items():
            if name in ("mhlo.num_partitions", "mhlo.num_replicas") and not is_local:
                module.operation.attributes[name] = count
        if program.count("partitions") > 1:
            program.has_all_shardings = _copy_shardings(main, operands)
            copy_symbols(main, context.module, module)
        return program

    def _real_arguments(self, program: Program) -> list[Array] | None:
        """The caller's arrays, if they are plainly the program's arguments."""
        leaves = jax.tree.leaves(getattr(self.caller, "arguments", None))
        if not leaves or any(isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct) for leaf in leaves):
            return None
        arrays = iter([array for array in map(_as_array, leaves) if array is not None])
        found = [next((array for array in arrays if type_of(array) == type), None) for type in argument_types(program)]
        return None if any(array is None for array in found) else [array for array in found if array is not None]


def _as_array(leaf: Any) -> Array | None:
    if isinstance(leaf, jax.Array) and jax.numpy.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        leaf = jax.random.key_data(leaf)
    if not isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float | complex):
        return None
    if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:
        return None
    array = np.array(leaf)  # a copy, since a view would keep a donated buffer from being reused
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)


def _copy_shardings(function: Any, operands: Sequence[Any]) -> bool:
    """Possible only if the operands are arguments of the outermost function, which states their shardings."""
    if not operands or not all(isinstance(operand, ir.BlockArgument) for operand in operands):
        return False
    outer = dict_of(operands[0].owner.owner.operation)
    if str(outer.get("sym_name")) != '"main"' or "arg_attrs" not in outer:
        return False

    def shardings(attributes: Any) -> Any:
        return ir.DictAttr.get({entry.name: entry.attr for entry in attributes if "sharding" in entry.name})

    function.attributes["arg_attrs"] = ir.ArrayAttr.get([shardings(outer["arg_attrs"][x.arg_number]) for x in operands])
    if "sharding" in str(outer.get("res_attrs")):
        if outer["function_type"].value.results != function.attributes["function_type"].value.results:
            return False
        function.attributes["res_attrs"] = ir.ArrayAttr.get([shardings(result) for result in outer["res_attrs"]])
    return True


def _adopt(module: Any, old: Any, context: Any) -> Any:
    """Moves `module`'s main into the user's module, with the symbols that only it has, and removes `old`."""
    main = ir.SymbolTable(module.operation)["main"].operation
    name = old.attributes["sym_name"]
    for attribute in {"arg_attrs", "res_attrs"} & set(main.attributes):
        del main.attributes[attribute]
    main.attributes["sym_name"], main.attributes["sym_visibility"] = name, ir.StringAttr.get("private")
    for view in list(module.body):
        if view.operation == main or view.attributes["sym_name"].value not in context.symbol_table:
            view.move_before(old)
            if view.operation != main:
                context.symbol_table.insert(view)
    context.symbol_table.erase(old)
    context.symbol_table.insert(main)
    return main
