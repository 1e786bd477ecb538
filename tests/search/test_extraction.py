import itertools
import random

import jax.numpy as jnp
import pytest
from jax import lax

from egraph_xla.readers.function import read_function
from egraph_xla.readers.program import load
from egraph_xla.search.extraction import greedy
from egraph_xla.search.extraction.problem import Option
from egraph_xla.search.extraction.solver import solve
from egraph_xla.search.job import search
from egraph_xla.search.outcome import Variation
from egraph_xla.search.patches import apply_patches
from egraph_xla.search.settings import make_settings
from tests.support import lower, normal


def random_problem(seed, cyclic):
    draw = random.Random(seed)

    def option(slot, number):
        # The first option of each slot leads downwards, as the input's does.
        reachable = range(9) if cyclic and number else range(slot)
        return Option(
            draw.uniform(1, 20),
            tuple(draw.sample(reachable, min(len(reachable), draw.randint(0, 3)))),
            number,
            not number,
        )

    return [[option(slot, number) for number in range(draw.randint(1, 3))] for slot in range(9)]


@pytest.mark.parametrize("seed", range(25))
def test_finds_the_optimum_with_shared_slots_counted_once(seed):
    options = random_problem(seed, cyclic=False)
    best = min(greedy.total_cost(dict(enumerate(choice)), [7, 8]) for choice in itertools.product(*options))
    assert greedy.total_cost(solve(options, [7, 8]), [7, 8]) == pytest.approx(best, rel=2e-3)


@pytest.mark.parametrize("seed", range(25))
def test_never_closes_a_cycle(seed):
    done = set()
    for slot, option in solve(random_problem(seed, cyclic=True), [7, 8]).items():
        assert done >= set(option.needs)
        done.add(slot)
    assert done == set(range(9))


@pytest.mark.parametrize("seed", range(10))
def test_without_time_for_the_solver_it_is_no_worse_than_the_input(seed):
    options = random_problem(seed, cyclic=False)
    written = greedy.total_cost({slot: own[0] for slot, own in enumerate(options)}, [7, 8])
    assert greedy.total_cost(solve(options, [7, 8], deadline=0), [7, 8]) <= written


def test_a_value_stays_in_its_loop_if_the_rewrite_that_hoists_it_is_banned():
    def function(a, start):
        return lax.fori_loop(0, 50, lambda _, x: x + jnp.tan(jnp.concatenate([a, x]))[:999], start)

    def scopes_of_tangents(proposal):
        found = apply_patches(graph, proposal.patches)
        placed = zip(found.nodes, found.node_scopes(), strict=True)
        return [scope for node, scope in placed if node.op == "Tan"]

    program = load(lower(function, normal(999), normal(999)))
    graph, _ = read_function(program)
    free = search(graph, make_settings(), Variation())
    assert scopes_of_tangents(free) == [0]
    banned = frozenset().union(*(patch.decisions for patch in free.patches))
    assert scopes_of_tangents(search(graph, make_settings(), Variation(banned=tuple(banned)))) == [2]
