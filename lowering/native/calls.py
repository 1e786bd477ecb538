"""Kernels in a module.

A module holds each as a function of plain StableHLO, named after its code. Only on the way into XLA's compiler does a
function that this process knows become a call of that code. So a module that leaves the process runs anywhere.
"""

import re
import zlib
from collections.abc import Iterable
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo

from egraph_xla.ir.types import TensorType
from egraph_xla.lowering.native import machine
from egraph_xla.lowering.native.abi import Aliases
from egraph_xla.mlir.copies import empty_like
from egraph_xla.mlir.symbols import symbols_of
from egraph_xla.system import cache

if TYPE_CHECKING:  # a run that only loads kernels is spared the op records
    from egraph_xla.ir.graph import Graph
    from egraph_xla.ops.kernels import Forms

_PREFIX = "egraph_xla_kernel_"
_NAME = re.compile(rf"{_PREFIX}[0-9a-f]+")
_ALIAS = "#stablehlo.output_operand_alias<output_tuple_indices = [{}], operand_index = {}, operand_tuple_indices = []>"
# XLA runs a program in the caller's thread if it counts fewer operations, with each loop's once and none for a kernel.
_AWAITED_FLOPS = 1000
_LONG_FLOPS = 1e6  # fewer are done about as soon as another thread could have woken up


class Kernel(NamedTuple):
    name: str
    ir: bytes  # compressed
    scratch_bytes: int
    aliases: Aliases
    is_long: bool  # so that the caller should not have to wait for it


_known: dict[str, Kernel] = {}


@lru_cache(maxsize=64)
def name_for(operands: tuple[TensorType, ...], body: "Graph", forms: "Forms", spare: Aliases) -> str:
    """Writes its code, which this process knows from then on."""
    from egraph_xla.lowering.native.kernel import write_kernel

    text, scratch_bytes, aliases = write_kernel(body, forms, machine.processor(), spare)
    name = _PREFIX + cache.digest(text, operands, [body.nodes[own].type for own in body.results], aliases)[:32]
    remember([Kernel(name, zlib.compress(text.encode(), 1), scratch_bytes, aliases, _is_long(body))])
    return name


def _is_long(body: "Graph") -> bool:
    from egraph_xla.costs.model import node_flops

    flops, weights = node_flops(body), body.scope_weights()
    once = sum(own / weights[scope] for own, scope in zip(flops, body.node_scopes(), strict=True))
    return once >= _AWAITED_FLOPS and (sum(flops) >= _LONG_FLOPS or any(own.depends_on_data for own in body.scopes))


def remember(kernels: Iterable[Kernel]) -> None:
    _known.update({kernel.name: kernel for kernel in kernels})


def kernels_in(module: Any) -> tuple[Kernel, ...]:
    """Those that this process knows. The module may be text."""
    names = _NAME.findall(module) if isinstance(module, str) else symbols_of(module) if _known else ()
    return tuple(_known[name] for name in dict.fromkeys(names) if name in _known)


def load(kernels: Iterable[Kernel]) -> None:
    """Raises RuntimeError if XLA cannot be given one."""
    for kernel in kernels:
        machine.register(kernel.name, zlib.decompress(kernel.ir).decode())


def with_calls(module: Any) -> Any:
    """A copy whose kernels must be loaded before it is compiled, or `module` itself if it has none."""
    if not (kernels := {kernel.name: kernel for kernel in kernels_in(module)}):
        return module
    with module.context:
        copy = empty_like(module)
        for op in (view.operation for view in module.body):
            with ir.InsertionPoint(copy.body), op.location:
                if "sym_name" in op.attributes and (kernel := kernels.get(op.attributes["sym_name"].value)):
                    _write_call(kernel, op.attributes["function_type"].value)
                else:
                    op.clone()
    return copy


def _write_call(kernel: Kernel, type: Any) -> None:
    def layouts(types: Iterable[Any]) -> Any:
        orders = (list(range(own.rank))[::-1] for own in types)
        return ir.Attribute.parse(
            f"[{', '.join(f'dense<{own or str()}> : tensor<{len(own)}xindex>' for own in orders)}]"
        )

    results = [*type.results, ir.Type.parse(f"tensor<{max(1, kernel.scratch_bytes)}xui8>")]
    block = func.FuncOp(kernel.name, type, visibility="private").add_entry_block()
    with ir.InsertionPoint(block):
        operands = [*block.arguments, *([_ballast()] if kernel.is_long else [])]
        attributes = {
            "call_target_name": ir.StringAttr.get(kernel.name),
            "api_version": ir.IntegerAttr.get(ir.IntegerType.get_signless(32), 4),
            "backend_config": ir.DictAttr.get({}),
            "operand_layouts": layouts(own.type for own in operands),
            "result_layouts": layouts(results),
            "output_operand_aliases": ir.Attribute.parse(
                f"[{', '.join(_ALIAS.format(*own) for own in kernel.aliases)}]"
            ),
        }
        func.ReturnOp(list(ir.Operation.create("stablehlo.custom_call", results, operands, attributes).results)[:-1])


def _ballast() -> Any:
    """Work that takes no time, but that XLA counts. A call then returns before its results are ready, as it did."""
    (zeros,) = stablehlo.OptimizationBarrierOp(
        [stablehlo.constant(ir.DenseElementsAttr.get(np.zeros(2 * _AWAITED_FLOPS, np.int8)))]
    ).results
    return stablehlo.add(zeros, zeros)
