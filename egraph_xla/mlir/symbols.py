"""Functions and meshes, carried from one module to another."""

import itertools
import re
from collections.abc import Container
from typing import Any

from jax.extend.mlir import ir

from egraph_xla.mlir.attributes import dict_of, unescaped

_SYMBOL = re.compile(r'@("[^"]*"|[\w$.]+)')


def symbols_of(module: Any) -> dict[str, Any]:
    ops = (view.operation for view in module.body)
    return {op.attributes["sym_name"].value: op for op in ops if "sym_name" in op.attributes}


def unused_name(name: str, taken: Container[str]) -> str:
    candidates = itertools.chain([name], (f"{name}_{number}" for number in itertools.count()))
    return next(candidate for candidate in candidates if candidate not in taken)


def copy_symbols(function: Any, source: Any, module: Any, keep_public: bool = False) -> None:
    """Copies into `module` the functions and meshes of `source` that `function` refers to."""
    present = symbols_of(module)
    unvisited = {name: op for name, op in symbols_of(source).items() if name not in present}
    public = [name for name, op in unvisited.items() if "private" not in str(dict_of(op).get("sym_visibility"))]
    pending = [function]
    while pending:
        text = pending.pop().get_asm(large_elements_limit=0, use_local_scope=True, assume_verified=True)
        for name in [*(public if keep_public else ()), *(unescaped(name.strip('"')) for name in _SYMBOL.findall(text))]:
            if name in unvisited:
                op = unvisited.pop(name)
                at = ir.InsertionPoint(module.body) if op.name == "func.func" else ir.InsertionPoint(function)
                pending.append(op.clone(at).operation)
