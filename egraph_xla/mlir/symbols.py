"""Functions and meshes, carried from one module to another."""

import re
from typing import Any

from jaxlib.mlir import ir

from egraph_xla.mlir.attributes import dict_of

_SYMBOL = re.compile(r'@("[^"]*"|[\w$.]+)')


def copy_symbols(function: Any, source: Any, module: Any, keep_public: bool = False) -> None:
    """Copies into `module` the functions and meshes of `source` that `function` refers to."""
    present = ir.SymbolTable(module.operation)
    unvisited = {
        op.attributes["sym_name"].value: op
        for op in (view.operation for view in source.body)
        if "sym_name" in op.attributes and op.attributes["sym_name"].value not in present
    }
    public = [name for name, op in unvisited.items() if "private" not in str(dict_of(op).get("sym_visibility"))]
    pending = [function]
    while pending:
        text = pending.pop().get_asm(large_elements_limit=0, use_local_scope=True, assume_verified=True)
        for name in [*(public if keep_public else ()), *(name.strip('"') for name in _SYMBOL.findall(text))]:
            if name in unvisited:
                op = unvisited.pop(name)
                at = ir.InsertionPoint(module.body) if op.name == "func.func" else ir.InsertionPoint(function)
                pending.append(op.clone(at).operation)
