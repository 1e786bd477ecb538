"""A copy of a module that XLA can read. Other front ends, such as Reactant.jl, leave things of their own in it."""

import re
from typing import Any

from jax.extend.mlir import ir

from egraph_xla.mlir.attributes import dict_of

_XLA_DIALECTS = "builtin|func|stablehlo|vhlo|chlo|mhlo|sdy|mpmd|quant"
_XLA_OP = re.compile(rf"(?:{_XLA_DIALECTS})\.")
_FOREIGN_VALUE = re.compile(rf"[#!](?!(?:{_XLA_DIALECTS})\b)\w+[.<]")
_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')


def empty_like(source: Any) -> Any:
    module = ir.Module.create(source.operation.location)
    for name, attribute in dict_of(source.operation).items():
        module.operation.attributes[name] = attribute
    return module


def copy_for_xla(source: Any) -> Any:
    """It shares the data of its constants with `source`."""
    with source.context:
        module = empty_like(source)
        for view in source.body:
            if _XLA_OP.match(view.operation.name):
                view.operation.clone(ir.InsertionPoint(module.body))
        module.operation.walk(_drop_foreign_attributes)
    return module


def _drop_foreign_attributes(op: Any) -> Any:
    for name in list(op.attributes):
        if name in ("arg_attrs", "res_attrs"):
            kept = [{own.name: own.attr for own in each if not _is_foreign(own.attr)} for each in op.attributes[name]]
            op.attributes[name] = ir.ArrayAttr.get(list(map(ir.DictAttr.get, kept)))
        elif "." in name and _is_foreign(op.attributes[name]):
            del op.attributes[name]
    return ir.WalkResult.ADVANCE


def _is_foreign(attribute: Any) -> bool:
    return bool(_FOREIGN_VALUE.search(_STRING.sub("", str(attribute))))
