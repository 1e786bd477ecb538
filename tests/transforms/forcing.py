"""Applies transforms to a JAX function without asking whether they pay."""

import contextlib
import math
from random import Random
from typing import NamedTuple
from unittest import mock

import jax
from jaxlib.mlir import ir

from egraph_xla.costs import regions
from egraph_xla.costs.constants import built_in_constants
from egraph_xla.costs.loops import Prices
from egraph_xla.ir.graph import Graph
from egraph_xla.lowering.function import write_module
from egraph_xla.lowering.legalization import legalize
from egraph_xla.readers.function import read_function
from egraph_xla.readers.program import load
from egraph_xla.search.rewriting import rewrite
from egraph_xla.search.settings import make_settings
from egraph_xla.search.tried import transforms_for
from egraph_xla.transforms import interchange, layout, packing, tiling
from egraph_xla.transforms.editor import simplified
from egraph_xla.transforms.sites import SiteMap, Sites
from egraph_xla.transforms.transform import Context, apply_transform
from tests.support import assert_close, lower, run

NAMES, GPU_NAMES = ([own.name for own in transforms_for(make_settings(target=target))] for target in ("cpu", "gpu"))


class EagerPrices(Prices):
    """All work gains by leaving its loop, but for the `refused` share of it."""

    def __init__(self, refused=0.0, seed=0):
        super().__init__(built_in_constants("cpu"), "cpu", False)
        self._refused, self._draw = refused, Random(seed)

    def step(self, *_):
        return 1e5

    def batched(self, *_):
        return math.inf if self._draw.random() < self._refused else 0.0

    def summed_dot(self, *_):
        return 0.0


@contextlib.contextmanager
def small_stakes():
    """Tiny arrays then count as large."""
    with (
        mock.patch.multiple(layout, _LEAST_SAVING=0),
        mock.patch.multiple(tiling, _LARGE=2048, _BLOCK_BYTES=1024, _FEWEST_ROWS=2, _LEAST_GROWTH=1),
        mock.patch.multiple(regions, cheap_ops_to_store=lambda _: 0, nanoseconds_to_transpose=lambda x: x.size / 100),
        mock.patch(
            "egraph_xla.search.tried.rewrite", lambda graph, rules, _, *rest: rewrite(graph, rules, False, *rest)
        ),
        mock.patch.multiple(interchange, _FEWEST_ELEMENTS=2, _SHORTEST_KERNEL=2, _MOST_WRITTEN_OUT=0),
        mock.patch.multiple(packing, _FEWEST_LANES=2, _LEAST_SHRINKING=10),
    ):
        yield


class Forced(NamedTuple):
    graph: Graph
    text: str
    made: set


def transformed(function, *args, names, prices=None, numerics="standard", sites=None, target="cpu"):
    program = load(lower(function, *args))
    with program.module.context, ir.Location.unknown():
        source, origins = graph, _ = read_function(program)
        made, prices = set(), prices or EagerPrices()
        for own in transforms_for(make_settings(numerics, target)):
            context = Context(prices, numerics, True, source, Sites(SiteMap(source), sites))
            if own.name in names and (step := apply_transform(own, simplified(graph), context)):
                graph = step.graph
                made.add(own.name)
        module = write_module(legalize(graph, source, numerics, target), origins, program.entry, program.module, target)
        return Forced(graph, str(module), made)


def checked(function, *args, tolerance=1e-4, backend="cpu", **options):
    found = transformed(function, *args, **options)
    assert_close(run(found.text, *jax.tree.leaves(args), backend=backend), jax.jit(function)(*args), tolerance)
    return found
