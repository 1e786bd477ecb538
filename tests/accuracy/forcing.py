"""A program in the form that each rule gives it, whatever that costs."""

import math
from functools import cache

from jaxlib.mlir import ir

from egraph_xla.checking.trial import searchable
from egraph_xla.costs.model import CostModel
from egraph_xla.lowering.formats import stablehlo_text
from egraph_xla.readers.function import read_function
from egraph_xla.readers.program import load
from egraph_xla.search.extraction.changes import patches_of
from egraph_xla.search.extraction.extract import cheapest
from egraph_xla.search.extraction.problem import Preferences, Problem
from egraph_xla.search.extraction.scopes import Classes
from egraph_xla.search.saturation.applier import Limits
from egraph_xla.search.saturation.egraph import lineage
from egraph_xla.search.saturation.runner import saturate
from egraph_xla.search.settings import make_settings
from egraph_xla.search.uniformity import usable, with_patches
from egraph_xla.transforms.masks import with_masks_as_selects
from egraph_xla.tuning.task import TuningTask

_LIMITS = Limits(rounds=12, nodes=1500, nodes_per_rule=300)


class _Priced(Problem):
    """Only the prices change. What extraction refuses for the sake of accuracy stays refused."""

    def __init__(self, price, *arguments):
        self._price = price
        super().__init__(*arguments)

    def _computing(self, node, writes=False):
        return super()._computing(node, writes)._replace(cost=self._price(node))

    def _write(self, node):
        return 0.0


def forced_forms(source, random, mixtures, **options):
    """Each distinct form as text, with the rules that made it: one for each rule, then random mixtures of them."""
    program, settings = load(source), make_settings(**options)
    with program.module.context, ir.Location.unknown():
        graph, origins = read_function(program)
        graph = graph if settings.numerics == "exact" else with_masks_as_selects(graph)
        egraph = saturate(graph, list(map(searchable, usable(settings.rules(), graph))), _LIMITS).egraph
        classes, model = Classes(graph, egraph.classes()), CostModel(settings.constants)
        preferences = Preferences(numerics=settings.numerics, target=settings.target)
        makers = cache(lambda node: frozenset(lineage([node])))
        rules = dict.fromkeys(node.rule for node in egraph.nodes if node.rule)

        def favouring(rule):
            needed = frozenset().union(*(makers(node) for node in egraph.nodes if node.rule is rule))
            return lambda node: 1e-3 if rule in makers(node) else 1e3 if makers(node) <= needed else 1e6

        def mixture():
            prices = {rule: 10 ** random.uniform(-3, 1) for rule in rules}
            return lambda node: prices.get(node.rule, 10.0)

        forms = {}
        for price in [*map(favouring, rules), *(mixture() for _ in range(mixtures))]:
            found = cheapest(egraph, _Priced(price, egraph, classes, model, preferences), math.inf)
            patches = patches_of(egraph, found, model)
            form = TuningTask(program, graph, origins, settings, None).lowered(with_patches(graph, patches, settings))
            form.has_locations = False
            forms.setdefault(stablehlo_text(form), set()).update(name for patch in patches for name in patch.rules)
    return forms
