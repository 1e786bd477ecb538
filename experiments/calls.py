"""One program's call against `jax.jit`'s, as a user's process sees them. The first is a cold one in a new process."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func
from jax.interpreters import mlir  # noqa: TID251

import egraph_xla
from egraph_xla.ir.dtypes import DTYPES
from egraph_xla.mlir import attributes, xla
from egraph_xla.tuning.accuracy import relative_error
from egraph_xla.tuning.timing import ratio
from experiments import peer
from experiments.common import Record, seconds_a_call
from experiments.programs.structure import CASES

Function = Callable[..., Any]

TOLERANCE = 1e-3  # of each result's relative L2 error
_ROUNDS, _TURN_SECONDS = 15, 0.03

CONTENDERS: dict[str, Callable[[str], Function]] = {
    "default": lambda text: egraph_xla.jit(as_function(text), strict=True),
    "tune=False": lambda text: egraph_xla.jit(as_function(text), strict=True, tune=False),
    "optimize": lambda text: jax.jit(as_function(egraph_xla.optimize(text, strict=True).stablehlo)),
    peer.NAME: lambda text: jax.jit(as_function(peer.optimized(text))),
}


def as_function(text: str) -> Function:
    """One that JAX lowers to a call of this StableHLO."""

    def lower(context: Any, *operands: Any) -> Any:
        home = context.module_context
        name = mlir.merge_mlir_modules(home.module, "program", ir.Module.parse(text), dst_symtab=home.symbol_table)
        return func.CallOp(home.symbol_table[name].type.results, name, list(operands)).results

    with xla.make_context():
        module = ir.Module.parse(text)
        types = map(attributes.tensor_type, ir.SymbolTable(module.operation)["main"].type.results)
        results = [jax.core.ShapedArray(own.shape, DTYPES[own.dtype].numpy) for own in types]
    xla.bind_lapack()
    primitive = Primitive("program")
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda *_: results)
    mlir.register_lowering(primitive, lower)
    return lambda *arguments: primitive.bind(*arguments)


def of_a_file(path: str, contender: str) -> Record:
    """Its arguments are in the `.npz` file beside it."""
    jax.config.update("jax_enable_x64", True)
    text, stored = Path(path).read_text(), np.load(Path(path).with_suffix(".npz"))
    return _compared(jax.jit(as_function(text)), CONTENDERS[contender](text), list(stored.values()))


def of_a_case(name: str) -> Record:
    function, arguments = CASES[name]()
    return _compared(jax.jit(function), egraph_xla.jit(function, strict=True), arguments)


def _compared(plain: Function, other: Function, arrays: Sequence[Any]) -> Record:
    arguments = jax.block_until_ready(jax.device_put(arrays))
    calls = [partial(own, *arguments) for own in (plain, other)]
    results, first_calls = [], []
    for call in calls:
        started = time.perf_counter()
        results.append([np.asarray(own) for own in jax.tree.leaves(call())])
        first_calls.append(time.perf_counter() - started)
    counts = [max(1, int(_TURN_SECONDS / seconds_a_call(call))) for call in calls]
    before, after = zip(*(map(seconds_a_call, calls, counts) for _ in range(_ROUNDS)), strict=True)
    error, reports = relative_error(*results), getattr(other, "reports", ())
    return {
        "status": "ok" if error <= TOLERANCE else "differs",
        "speedup": ratio(before, after).median,
        "seconds": [median(before), median(after)],
        "first_calls": first_calls,
        "rules": sorted({rule for report in reports for change in report.changes for rule in change.rules}),
    }
