"""Each record against itself: its NumPy value is what XLA computes from its MLIR form, and that form reads back."""

import subprocess
import sys
from random import Random

import numpy as np
import pytest

from egraph_xla.checking import oracle, values
from egraph_xla.checking.cases import graph_of
from egraph_xla.checking.programs import random_case
from egraph_xla.costs.constants import built_in_constants
from egraph_xla.costs.model import total_work
from egraph_xla.ir.graph import OPAQUE
from egraph_xla.ops import OPS, Trait
from egraph_xla.readers.function import read_function
from egraph_xla.readers.program import load
from tests.support import assert_close, module_of, run

DTYPES = ("f32", "f64", "s32", "u8", "c64", "pred")
# Only rules make these.
READ_BACK_AS = {"ArgTopK": "TopK", "Materialize": "Parameter", "SelectRarely": OPAQUE, "AtRunTime": OPAQUE}


def examples(name, count=10):
    draw = Random(0)
    cases = (random_case(draw, DTYPES, [OPS[name]]) for _ in range(500))
    fitting = (case for case in cases if case.size < 2000 and name in {x.op for x in case.root.new_parts(set())})
    return [next(fitting) for _ in range(count)]


@pytest.mark.parametrize(
    "name", [name for name, op in OPS.items() if not (op.is_internal or Trait.CONTROL in op.traits)]
)
def test_numpy_and_xla_agree_and_the_form_reads_back(name):
    cases, random = examples(name), np.random.default_rng(0)
    graph = graph_of(cases).graph
    text = module_of(graph)
    for style in values.MODERATE:
        inputs = {term: values.draw([term.type], style, random)[0] for case in cases for term in case.inputs.values()}
        # The integer 0 / 0 is the implementation's choice. XLA's is -1, or 1 where it sees that the operands are one.
        for top, bottom in (case.root.args for case in cases if name == case.root.op == "Divide"):
            if top == bottom and top in inputs and inputs[top].dtype.kind in "iu":
                inputs[top] = np.where(inputs[top] == 0, 1, inputs[top])
        assert_close(run(text, *inputs.values()), [oracle.value_of(case.root, inputs.get) for case in cases], 1e-5)
    program = load(text)
    read = {node.op for node in read_function(program)[0].nodes}
    assert READ_BACK_AS.get(name, name) in read
    assert OPAQUE not in read - {READ_BACK_AS.get(name)}
    assert set(total_work(graph)) <= built_in_constants("cpu").keys() & built_in_constants("gpu").keys()


@pytest.mark.parametrize("name", ["ArgMax", "ArgMin", "TopK", "SortBy", "SortByKeys"])
def test_selection_agrees_on_nan_and_infinities(name):
    cases, random = examples(name, 20), np.random.default_rng(0)
    inputs = {term: values.draw([term.type], "special", random)[0] for case in cases for term in case.inputs.values()}
    for case, result in zip(cases, run(module_of(graph_of(cases).graph), *inputs.values()), strict=True):
        assert oracle.identical(result, oracle.value_of(case.root, inputs.get)).all(), case.text


def test_the_search_starts_without_jax():
    script = "import sys, egraph_xla.search.job; sys.exit(any(name.startswith('jax') for name in sys.modules))"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
