"""Any subset of a proposal's patches is a right program, and so is every cut-out of one."""

import random

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jaxlib.mlir import ir

from egraph_xla.ir.graph import PARAMETER
from egraph_xla.lowering.formats import stablehlo_text
from egraph_xla.lowering.function import write_module
from egraph_xla.mlir.program import Program
from egraph_xla.readers.function import read_function
from egraph_xla.readers.program import load
from egraph_xla.search.job import search
from egraph_xla.search.outcome import Variation
from egraph_xla.search.patches import Overlay, apply_patches
from egraph_xla.search.settings import make_settings
from egraph_xla.tuning.cutouts import Cutter
from egraph_xla.tuning.scaling import scaled_down
from tests.support import CHAIN, assert_close, chain, lower, normal, run


def attention(x, w):
    q, k, v = (jnp.einsum("bnd,dhe->bhne", x, w[at]) for at in range(3))
    return (jax.nn.softmax(q @ k.mT / 8) @ v).transpose(0, 2, 1, 3)[:, 0].sum()


def forces(x):
    d = x[:, None] - x[None]
    return (d * ((d * d).sum(-1, keepdims=True) + 1) ** -1.5).sum(1), x.T.T * 1


def recurrent(a, b, v):
    def step(x, _):
        y = jnp.tanh(a @ b @ x / 256 + jnp.sin(jnp.concatenate([v, x]))[:256])
        return lax.cond(y[0] > 0, lambda: (a.T @ b.T).T @ y / 256, lambda: y.T * 1), y[:3]

    return lax.scan(step, v, length=3)


def proposed(function, *args):
    program = load(lower(function, *args))
    graph, origins = read_function(program)
    return program, graph, origins, search(graph, make_settings(), Variation(premium=0.7)).patches


@pytest.mark.parametrize(
    ("function", "args"),
    [
        (jax.grad(attention, (0, 1)), (normal(4, 32, 64), normal(3, 64, 4, 16) / 8)),
        (forces, (normal(200, 3),)),
        (recurrent, CHAIN),
    ],
)
def test_any_subset_gives_the_same_values(function, args):
    program, graph, origins, patches = proposed(function, *args)
    assert len(patches) > 1
    draw, expected = random.Random(0), function(*args)
    for _ in range(5):
        found = apply_patches(graph, [patch for patch in patches if draw.random() < 0.5])
        with program.module.context, ir.Location.unknown():
            module = write_module(found, origins, program.entry, program.module, "cpu")
        assert_close(run(stablehlo_text(Program("subset", module)), *args), expected, 1e-3)


def test_a_simplification_is_apart_from_the_rewrite_beside_it():
    *_, patches = proposed(lambda a, b, v: chain(a, b, jnp.sin(v * 1)), *CHAIN)
    assert [(patch.rules[0], patch.is_plain) for patch in patches] == [
        ("regroup-products", False),
        ("multiply-one", True),
    ]


def test_a_huge_cutout_is_scaled_down_in_both_forms():
    shapes = [jax.ShapeDtypeStruct(shape, "float32") for shape in ((40_000, 40_000),) * 2 + ((40_000,),)]
    _, graph, _, patches = proposed(chain, *shapes)
    whole = Cutter(graph).cut(Overlay(graph, []), Overlay(graph, patches), patches)
    small = scaled_down(whole, lambda form: max(node.type.nbytes for node in form.nodes) > 1 << 24)
    for form in (small.before, small.after):
        assert {node.type.shape for node in form.nodes if node.op == PARAMETER} == {(1250, 1250), (1250,)}
