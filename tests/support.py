import functools
import re
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import jax
import numpy as np
from jaxlib.mlir import ir

import egraph_xla
from egraph_xla.lowering.emitter import mlir_type
from egraph_xla.lowering.function import write_module
from egraph_xla.lowering.runtime import Executable, to_device
from egraph_xla.mlir import xla

ROOT = Path(__file__).parent.parent
_random = np.random.default_rng(0)


def normal(*shape, dtype=np.float32):
    return np.asarray(_random.standard_normal(shape)).astype(dtype)


def chain(a, b, v):
    return a @ b @ v


CHAIN = (normal(256, 256), normal(256, 256), normal(256))


def lower(function, *args):
    return jax.jit(function, keep_unused=True).trace(*args).lower(lowering_platforms=("cpu",))


def run(module, *args, backend="cpu"):
    device = jax.devices(backend)[0]
    return Executable(module, device).results(to_device([np.asarray(a) for a in args], device))


def ops(text):
    return Counter(re.findall(r"\b(?:stablehlo|chlo)\.([a-z_0-9]+)", text))


def fast_path(text):
    """A module without the branches that run only where a check fails."""
    return re.sub(r'"stablehlo.case"(?:(?!stablehlo.case).)*?}, {\s*stablehlo.return', "", text, flags=re.DOTALL)


def used_rules(*reports):
    return {name for report in reports for change in report.changes for name in change.rules}


def assert_close(actual, expected, tolerance=1e-4):
    actual, expected = jax.tree.leaves(actual), jax.tree.leaves(expected)
    for got, want in zip(map(np.asarray, actual), map(np.asarray, expected), strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        if want.dtype.kind in "biu":
            np.testing.assert_array_equal(got, want)
        else:
            got, want = got.astype(np.complex128), want.astype(np.complex128)
            scale = abs(want[np.isfinite(want)]).max(initial=0)
            np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance * scale)


# No test may depend on which form a timing picks.
optimize = functools.partial(egraph_xla.optimize, tune=False)
jit = functools.partial(egraph_xla.jit, tune=False)


def op_by_op(function, *args):
    with jax.disable_jit(), jax.default_device(jax.devices("cpu")[0]):
        return function(*jax.tree.map(jax.numpy.asarray, args))


def as_written(function, *args):
    """Without XLA's algebra or LLVM's passes. One such compile is several times quicker than one for each op."""
    options = {"xla_disable_hlo_passes": "algsimp", "xla_backend_optimization_level": 0}
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.jit(function, compiler_options=options)(*args)


def optimized(function, *args, tolerance=1e-4, tune=False, **options):
    """The result of optimizing `function`, after checking its values against the function as written."""
    lowered = lower(function, *args)
    result = egraph_xla.optimize(lowered, strict=True, tune=tune, **options)
    assert result.report.warnings == []
    expected = as_written(function, *args)
    assert_close(run(result.stablehlo, *xla.constants_of(lowered), *jax.tree.leaves(args)), expected, tolerance)
    return result


def module_of(graph):
    """A graph without regions or opaque ops as StableHLO text."""
    parameters = [node.type for node in graph.nodes if node.op == "Parameter"]
    with xla.make_context(), ir.Location.unknown():
        arguments = ", ".join(f"%a{at}: {mlir_type(type)}" for at, type in enumerate(parameters))
        template = ir.Module.parse(f"func.func @main({arguments}) {{ return }}")
        main = template.body.operations[0].operation
        signature = [
            [mlir_type(type) for type in types] for types in (parameters, [graph.nodes[r].type for r in graph.results])
        ]
        main.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(*signature))
        return str(write_module(graph, [], main, template, "cpu"))


def command(*args, **options):
    line = [sys.executable, "-m", "egraph_xla", *map(str, args)]
    return subprocess.run(line, capture_output=True, text=True, timeout=300, check=False, **options)


def until(is_done, step=lambda: None):
    deadline = time.monotonic() + 120
    while not is_done():
        assert time.monotonic() < deadline
        step()
        time.sleep(0.02)


def write_rule(folder, text, tier="exact", name="mine.egg"):
    path = folder / "rules" / tier / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path
