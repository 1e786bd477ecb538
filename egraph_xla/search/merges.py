"""Does for a kernel what XLA's simplifier does for its own, where that keeps a value in range.

Under some versions `log(exp(x))` is right for an `x` of 100. As with XLA, only a pair that the user wrote is merged.
"""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache

from egraph_xla.ir.graph import Graph, Node
from egraph_xla.language import library
from egraph_xla.language.rules import Rule
from egraph_xla.search.rewriting import rewrite


def with_merges_of_xla(graph: Graph, source: Graph, xla_merges: Callable[[], bool]) -> Graph:
    if not ((written := _written(source)) and xla_merges()):
        return graph
    return rewrite(graph, _rules(), False, lambda rule, node: (rule.name, node.origin) in written)


@cache
def _rules() -> Sequence[Rule]:
    return library.built_in_rules("fast", "merges.egg")


@lru_cache(maxsize=1)
def _written(source: Graph) -> set[tuple[str, int]]:
    found = set[tuple[str, int]]()

    def note(rule: Rule, node: Node) -> bool:
        found.add((rule.name, node.origin))
        return True

    rewrite(source, _rules(), False, note)
    return found
