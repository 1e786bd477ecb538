"""The rules of the rulesets `extracted` and `loops`, as transforms of the program that the search has left."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial

from egraph_xla.ir.graph import Graph, Node
from egraph_xla.language import library
from egraph_xla.language.rules import Rule, op_of
from egraph_xla.language.schedule import DIRECT, EXTRACTED, LOOPS
from egraph_xla.language.terms import VIEWS
from egraph_xla.ops import ShapeError
from egraph_xla.search.loop_terms import with_loop_terms
from egraph_xla.search.regions import with_regions
from egraph_xla.search.rewriting import rewrite
from egraph_xla.search.rule_records import RuleRecord, rule_report
from egraph_xla.search.settings import Settings
from egraph_xla.transforms import catalogue
from egraph_xla.transforms.editor import Editor
from egraph_xla.transforms.transform import RARELY_LOSES, Context, Transform

_LEAST_SAVING = 0.02  # that the model must predict for a loop rule without `:try`


def transforms_for(settings: Settings) -> list[Transform]:
    """Those that the options leave on. In `extracted`, a rule with `:try` brings those of its file that lack it."""
    rules = sorted(_direct_rules(settings), key=lambda rule: rule.path.name)
    extracted = [rule for rule in rules if rule.ruleset == EXTRACTED and settings.measures]
    tried = [
        Transform(
            rule.name,
            rule.summary,
            partial(_apply, rule, [own for own in extracted if own.path == rule.path and not own.is_tried]),
            rule.prior,
            targets=rule.targets,
            is_for_xla=True,
            is_foreign=bool(rule.layer),
        )
        for rule in extracted
        if rule.is_tried
    ]
    as_terms = lru_cache(maxsize=1)(with_loop_terms)
    on_loops = [_LoopRule(rule, as_terms).transform(settings) for rule in rules if rule.ruleset == LOOPS]
    selected = catalogue.selected(settings.disable, settings.enable, on_loops, tried)
    return [own for own in selected if settings.target in own.targets and (settings.has_kernels or not own.is_native)]


def _direct_rules(settings: Settings) -> list[Rule]:
    if settings.disable or settings.enable or settings.rule_texts:
        rules = settings.rules()
    else:  # compiling every file would slow each first call
        texts = [own for own in library.built_in_texts() if any(f":ruleset {name}" in own.text for name in DIRECT)]
        fitting = (own for own in texts if library.is_in_tier(own.tier, settings.numerics))
        rules = [rule for own in fitting for rule in library.compile_file(own).rules]
        rules = [rule for rule in rules if rule.prior >= settings.least_prior]
    return [rule for rule in rules if rule.ruleset in DIRECT]


class _LoopRule:
    def __init__(self, rule: Rule, as_terms: Callable[[Graph], Graph]) -> None:
        self._rule, self._as_terms, self._record = rule, as_terms, RuleRecord()
        self._terms: Graph | None = None  # that it saw last

    def transform(self, settings: Settings) -> Transform:
        rule = self._rule
        return Transform(
            rule.name,
            rule.summary,
            self._apply,
            min(rule.prior, RARELY_LOSES) if settings.measures else RARELY_LOSES,
            -math.inf if rule.is_tried else _LEAST_SAVING,
            targets=rule.targets,
            makes_room_for_rules=True,
            starts_as_written=rule.is_tried,
            is_foreign=bool(rule.layer),
            rule_report=lambda: rule_report(rule, self._record, self._terms) if self._terms else None,
        )

    def _apply(self, graph: Graph, context: Context) -> Graph | None:
        if any(scope.partitioned for scope in graph.scopes):
            return None
        self._terms, self._record = terms, record = self._as_terms(graph), RuleRecord()
        if op_of(self._rule.atoms[0]) not in {*VIEWS, *(node.op for node in terms.nodes)}:
            return None
        found = rewrite(terms, [self._rule], True, lambda _, node: context.sites.admit(node.origin), record)
        try:
            return with_regions(found, graph) if record.applied and not record.fault else None
        except ShapeError as error:
            record.fault = str(error)
            return None


def _apply(leader: Rule, others: Sequence[Rule], graph: Graph, context: Context) -> Graph | None:
    def is_wanted(rule: Rule, node: Node) -> bool:
        return context.sites.admit(node.origin) if rule is leader else context.sites.includes(node.origin)

    if not context.is_raced or any(scope.partitioned for scope in graph.scopes):
        return None
    found = rewrite(graph, [leader], True, is_wanted)
    if not context.sites.used:
        return None
    return _with_stores_shared(rewrite(graph, [leader, *others], True, is_wanted) if others else found)


def _with_stores_shared(graph: Graph) -> Graph:
    """Once a value is stored, all its users read it from memory."""
    stores = {node.args[0]: node for node in graph.nodes if node.op == "Materialize"}
    editor, moved = Editor(graph.scopes), list[int]()
    for index, node in enumerate(graph.nodes):
        args = tuple(moved[arg] for arg in node.args)
        copy = args[0] if node.op == "Materialize" else editor.add(node._replace(args=args))
        is_stored = index in stores and node.op != "Materialize"
        moved.append(editor.add(stores[index]._replace(args=(copy,))) if is_stored else copy)
    return editor.finished(graph, moved)
