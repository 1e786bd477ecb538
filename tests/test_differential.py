"""Random programs through the whole pipeline and XLA, against NumPy. DIFFERENTIAL_BATCHES lengthens the run."""

import os
import random
import re

import numpy as np
import pytest

import egraph_xla
from egraph_xla.checking import oracle, values
from egraph_xla.checking.cases import graph_of
from egraph_xla.checking.programs import random_case
from egraph_xla.ir.dtypes import DTYPES, float_info, is_inexact
from tests.support import module_of, run

BATCH = 20
# XLA's CPU backend aborts on some ops of the 4-bit types, with or without us.
TYPES = [name for name, dtype in DTYPES.items() if dtype.bits != 4]


def in_control_flow(text, kind):
    """The same function, called from a loop that carries its arguments or from a branch chosen at run time."""
    arguments, results = re.search(r"@main\((.*)\) -> \(?(.*?)\)? \{", text).groups()
    names, types = zip(*(argument.split(": ") for argument in arguments.split(", ")), strict=True)
    count, signature = results.count("tensor"), f"({', '.join(types)}) -> ({results})"
    outputs = ", ".join(f"%r#{at}" for at in range(count))

    def call(name, operands):
        return f"%{name}:{count} = func.call @inner({', '.join(operands)}) : {signature}"

    if kind == "case":
        branch = f"{{ {call('b', names)}\n stablehlo.return {outputs.replace('%r', '%b')} : {results} }}"
        body = f'%r:{count} = "stablehlo.case"(%n) ({branch}, {branch}) : (tensor<i32>) -> ({results})'
    else:
        carried = [f"%c{at}" for at in range(count)]
        body = f"""{call("first", names)}
        %r:{count + 2} = stablehlo.while({", ".join(f"{c} = %first#{at}" for at, c in enumerate(carried))}, %x = {names[0]}, %i = %n)
            : {results}, {types[0]}, tensor<i32>
          cond {{ %go = stablehlo.compare LE, %i, %n : (tensor<i32>, tensor<i32>) -> tensor<i1>
                  stablehlo.return %go : tensor<i1> }}
          do {{ {call("b", ["%x", *names[1:]])}
                %same = stablehlo.reverse %x, dims = [] : {types[0]}
                %next = stablehlo.add %i, %n : tensor<i32>
                stablehlo.return {outputs.replace("%r", "%b")}, %same, %next : {results}, {types[0]}, tensor<i32> }}"""
    main = f"func.func @main({arguments}, %n: tensor<i32>) -> ({results}) {{ {body}\n return {outputs} : {results} }}"
    return text.replace("@main", "private @inner").replace("module {", "module {\n" + main, 1)


def agrees(actual, expected, dtype):
    if not is_inexact(dtype):
        return np.array_equal(actual, expected)
    actual, expected = actual.astype(np.complex128), expected.astype(np.complex128)
    tolerance = max(1e-4, 8 * float(float_info(dtype).eps))
    finite = np.isfinite(expected)
    return np.allclose(actual[finite], expected[finite], tolerance, tolerance * abs(expected[finite]).max(initial=0))


def is_well_conditioned(case, arrays, expected):
    """Whether the result survives the roundings that are left open, and is not thrown by a tie or an overflow."""
    leaves = dict(zip(case.inputs.values(), arrays, strict=True))
    rounding = {part for part in case.root.new_parts(set()) if oracle.is_noisy(part, "fast")}
    noisy = (oracle.value_of(case.root, leaves.get, rounding, np.random.default_rng(seed)) for seed in range(6))
    parts = (oracle.value_of(part, leaves.get) for part in case.root.new_parts(set()) if is_inexact(part.type.dtype))
    return all(np.isfinite(part.astype(np.complex128)).all() for part in parts) and all(
        agrees(x, expected, case.root.type.dtype) for x in noisy
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(int(os.environ.get("DIFFERENTIAL_BATCHES", "3"))))
def test_random_programs(seed):
    draw, numbers = random.Random(seed), np.random.default_rng(seed)
    cases = [random_case(draw, TYPES) for _ in range(BATCH)]
    inputs = [
        values.draw([term.type for term in case.inputs.values()], draw.choice(values.MODERATE), numbers)
        for case in cases
    ]
    expected = [
        oracle.value_of(c.root, dict(zip(c.inputs.values(), own, strict=True)).get)
        for c, own in zip(cases, inputs, strict=True)
    ]
    text, arguments = module_of(graph_of(cases).graph), [array for own in inputs for array in own]
    if seed % 3:
        text, arguments = in_control_flow(text, ("while", "case")[seed % 3 - 1]), [*arguments, np.int32(1)]
    plain = run(text, *arguments)
    trusted = [at for at, case in enumerate(cases) if agrees(plain[at], expected[at], case.root.type.dtype)]
    assert len(trusted) >= 0.7 * BATCH, "the op table and XLA disagree too often"
    for numerics in ("exact", "standard", "fast"):
        result = egraph_xla.optimize(text, numerics=numerics, strict=True)
        assert result.report.warnings == []
        actual = run(result.stablehlo, *arguments)
        for at in trusted:
            if not agrees(actual[at], expected[at], cases[at].root.type.dtype):
                assert not is_well_conditioned(cases[at], inputs[at], expected[at]), f"{numerics}: {cases[at].text}"
