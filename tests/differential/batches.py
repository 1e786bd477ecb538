"""Many random programs side by side in one module, with the values that they should give."""

import contextlib
import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jax import lax
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from egraph_xla.checking import oracle, values
from egraph_xla.checking.cases import graph_of
from egraph_xla.checking.programs import random_case
from egraph_xla.ir.dtypes import DTYPES, is_inexact
from egraph_xla.mlir import xla
from egraph_xla.system.pools import Pool
from egraph_xla.system.worker import WorkerFailure
from tests.differential import tracing
from tests.support import module_of

RUNNERS = Pool("tests.support")  # XLA and the interpreter abort on some programs
LARGEST_TRACED = 12_000  # elements in all, since the reference interpreter is slow
NARROW_SUM = re.compile(
    r"%(\w+) = stablehlo.reduce\((\S+) init: (\S+)\) applies stablehlo.add across (.*?) : "
    r"\(tensor<([\dx]*)(b?f16|f8\w+)>.* -> tensor<([\dx]*)\6>"
)


class Program(NamedTuple):
    text: str
    dtype: str
    expected: list
    finite_inputs: bool
    noisy: Callable  # from a seed to the results with other roundings, or to None if no one result is right


class Batch(NamedTuple):
    module: str
    arguments: list
    programs: list


def draw_inputs(case, draw, styles):
    numbers = np.random.default_rng(draw.getrandbits(32))
    style = draw.choice(styles)
    return values.draw([term.type for term in case.inputs.values()], style, numbers), style in values.MODERATE


def direct(draw, count):
    """Straight-line programs of every op and element type, against NumPy."""
    cases, programs, arguments = [random_case(draw) for _ in range(count)], [], []
    for case in cases:
        arrays, finite = draw_inputs(case, draw, [*values.MODERATE * 3, "special"])
        leaves = dict(zip(case.inputs.values(), arrays, strict=True)).get
        expected = [oracle.value_of(case.root, leaves)]
        programs.append(
            Program(case.text, case.root.type.dtype, expected, finite, partial(noisy, case, leaves, finite))
        )
        arguments += arrays
    return Batch(module_of(graph_of(cases).graph), arguments, programs)


def noisy(case, leaves, finite_inputs, seed):
    parts = [part for part in case.root.new_parts(set()) if is_inexact(part.type.dtype)]
    if finite_inputs and not all(np.isfinite(oracle.value_of(part, leaves).astype(complex)).all() for part in parts):
        return None
    bitcasts = (part.args[0] for part in case.root.new_parts(set()) if part.op == "BitcastConvert")
    if any(x.op and np.isnan(oracle.value_of(x, leaves).astype(complex)).any() for x in bitcasts):
        return None  # a computed NaN may have any bits
    rounding = {part for part in parts if oracle.is_noisy(part, "fast")}
    return [oracle.value_of(case.root, leaves, rounding, np.random.default_rng(seed))]


def traced(draw, count):
    """Loops, branches and gradients as JAX writes them, against the reference interpreter."""
    functions, programs, arguments = [], [], []
    while len(programs) < count:
        case = random_case(draw)
        flow = draw.choice([tracing.straight, tracing.scanned, tracing.looped, tracing.branched])
        gradient = is_inexact(case.root.type.dtype) and flow is not tracing.looped and draw.random() < 0.7
        if case.size > LARGEST_TRACED or not case.root.type.size or (flow is tracing.straight and not gradient):
            continue
        arrays = [np.int32(1), *map(for_interpreter, draw_inputs(case, draw, values.MODERATE)[0])]
        function = jax.jit(partial(whole, case, flow, gradient, None), keep_unused=True)
        try:
            function.lower(*arrays)
        except (TypeError, ValueError, IndexError, NotImplementedError, AttributeError):  # JAX has no such op
            continue
        try:
            expected = interpreted(function, arrays)
        except jax.errors.JaxRuntimeError:  # neither the interpreter nor XLA runs it, as with a top-k of 4-bit integers
            continue
        text = f"{'gradient of ' * gradient}{flow.__name__} {case.text}"
        redo = partial(noisy_traced, case, flow, gradient, arrays)
        programs.append(Program(text, case.root.type.dtype, expected, True, redo))
        functions.append(function)
        arguments.append(arrays)
    together = jax.jit(lambda groups: [f(*own) for f, own in zip(functions, groups, strict=True)], keep_unused=True)
    lowered = together.lower(arguments)
    constants = [np.asarray(constant) for constant in xla.constants_of(lowered)]
    return Batch(lowered.as_text(), [*constants, *jax.tree.leaves(arguments)], programs)


def noisy_traced(case, flow, gradient, arrays, seed):
    function = jax.jit(partial(whole, case, flow, gradient, np.random.default_rng(seed)), keep_unused=True)
    results = interpreted(function, arrays, edit=str if seed else with_wide_sums)
    # The specification multiplies a convolution's padding by a NaN, as our rules do. XLA, the oracle here, may not.
    return None if "Convolution" in case.text and not all(np.isfinite(x).all() for x in results) else results


def with_wide_sums(module):
    """The interpreter adds from left to right, so that a sum of narrow floats stalls, as in other orders it need not."""

    def widen(found):
        name, x, start, axes, shape, dtype, kept = found.groups()
        return f"""%wide{name} = stablehlo.convert {x} : (tensor<{shape}{dtype}>) -> tensor<{shape}f32>
            %start{name} = stablehlo.convert {start} : (tensor<{dtype}>) -> tensor<f32>
            %sum{name} = stablehlo.reduce(%wide{name} init: %start{name}) applies stablehlo.add across {axes}
                : (tensor<{shape}f32>, tensor<f32>) -> tensor<{kept}f32>
            %{name} = stablehlo.convert %sum{name} : (tensor<{kept}f32>) -> tensor<{kept}{dtype}>"""

    return NARROW_SUM.sub(widen, module)


def whole(case, flow, gradient, noise, step, *carried):
    dtypes = [DTYPES[term.type.dtype].numpy for term in case.inputs.values()]
    arguments = [
        (lax.complex(*x) if dtype.kind == "c" else x).astype(dtype) for x, dtype in zip(carried, dtypes, strict=True)
    ]
    function = partial(flow, tracing.as_function(case, noise), step)
    results = tracing.with_gradient(function, *arguments) if gradient else [function(*arguments)]
    return [for_interpreter(result, jax.numpy) for result in results]


def for_interpreter(x, numpy=np):
    """In a type that MLIR's Python bindings can carry."""
    if x.dtype.kind == "c":
        return numpy.stack([x.real, x.imag])
    if x.dtype.kind in "iuf" and x.dtype.isbuiltin == 1:
        return x
    return x.astype(np.float32 if jax.numpy.issubdtype(x.dtype, np.floating) else np.int8)


def interpreted(function, arrays, edit=str):
    """By the reference interpreter, or op by op where that aborts, as it does on most convolutions."""
    module = edit(function.lower(*arrays).as_text())
    if "stablehlo.convolution" not in module:
        with contextlib.suppress(WorkerFailure), RUNNERS.borrow() as worker:
            return worker.call(f"{__name__}:interpret", module, arrays)
    with jax.disable_jit():
        return [np.asarray(result) for result in function(*map(jax.numpy.asarray, arrays))]


def interpret(module, arrays):
    with xla.make_context(), ir.Location.unknown():
        arguments = [ir.DenseElementsAttr.get(np.array(x, order="C"), signless=x.dtype.kind == "i") for x in arrays]
        return [np.array(result) for result in stablehlo.eval_module(ir.Module.parse(module), arguments)]
