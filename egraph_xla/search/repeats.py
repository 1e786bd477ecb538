"""Splits a large graph so that a layer which it repeats is searched once, and copies that layer's patches.

Layers hang together by running sums, such as a residual stream, and by values that all of them read, such as a mask.
Cut there, a graph falls into regions. No rule sees across a cut, so this is done only where it saves much time.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from networkx.utils import UnionFind

from egraph_xla.ir.graph import FLOATING, NO_ORIGIN, PARAMETER, ROOT, STRUCTURAL, Graph, Node, behind
from egraph_xla.search.patches import Patch

_LARGE_GRAPH = 8000  # nodes
_LEAST_SAVED_BY_A_PART, _LEAST_SAVED_SHARE = 200, 0.4  # nodes that are not searched
_MANY_USERS, _LONG_SUM = 12, 8
_VIEWS = ("BroadcastInDim", "Reshape")


class Part(NamedTuple):
    """The origin of each of its nodes is that node's own index."""

    graph: Graph
    copies: list[tuple[int, ...]]  # for each place that it stands for, the node of the whole behind each of its own
    borrowed: frozenset[int]  # the nodes that it only reads, since other parts have them too


def repeated_parts(graph: Graph) -> list[Part]:
    """One for each region that repeats, then one for the rest. There are none if that would save little."""
    if len(graph.nodes) < _LARGE_GRAPH:
        return []
    shared, regions = _regions(graph)
    owners = {index: number for number, region in enumerate(regions) for index in region}
    read_outside = set(graph.roots)
    for index, node in enumerate(graph.nodes):
        read_outside.update(arg for arg in node.args if owners.get(arg) != owners.get(index))
    sizes, kinds = Counter(map(len, regions)), dict[Graph, Part]()
    for region in (own for own in regions if len(own) * (sizes[len(own)] - 1) >= _LEAST_SAVED_BY_A_PART):
        part = _part(graph, region, shared, [index for index in region if index in read_outside])
        kinds.setdefault(part.graph, part._replace(copies=[])).copies.extend(part.copies)
    parts = [part for part in kinds.values() if _saved(part) >= _LEAST_SAVED_BY_A_PART]
    if sum(map(_saved, parts)) < _LEAST_SAVED_SHARE * len(graph.nodes):
        return []
    return [*parts, _rest(graph, parts)]


def _saved(part: Part) -> int:
    return (len(part.graph.nodes) - len(part.borrowed)) * (len(part.copies) - 1)


def _regions(graph: Graph) -> tuple[set[int], list[list[int]]]:
    """The nodes that any region may look into, and the regions, which lie outside all loops."""
    nodes, scopes = graph.nodes, graph.node_scopes()
    users = Counter(arg for node in nodes for arg in set(node.args))
    hubs = [index for index, count in users.items() if count >= _MANY_USERS]
    shared = {index for index, scope in enumerate(scopes) if scope == FLOATING}
    for index in hubs:
        while nodes[index].op in _VIEWS:
            shared.add(index)
            index = nodes[index].args[0]
    cuts = {*hubs, *_running_sums(nodes)}
    inside = {i for i, node in enumerate(nodes) if scopes[i] == ROOT and node.op not in STRUCTURAL} - shared
    links = UnionFind()
    for index in inside:
        links.union(index, *(arg for arg in nodes[index].args if arg in inside and arg not in cuts))
    return shared, sorted(map(sorted, links.to_sets()))


def _running_sums(nodes: Sequence[Node]) -> set[int]:
    """The additions on long chains of additions."""
    adds = {
        index: [behind(nodes, arg, ("Reshape", "Convert")) for arg in node.args]
        for index, node in enumerate(nodes)
        if node.op == "Add"
    }
    below, above = defaultdict[int, int](int), defaultdict[int, int](int)
    for index, terms in adds.items():
        below[index] = 1 + max(below[term] for term in terms)
    for index, terms in reversed(adds.items()):
        for term in terms:
            above[term] = max(above[term], above[index] + 1)
    on_a_chain = {index for index in adds if below[index] + above[index] >= _LONG_SUM}
    # A short sum that joins a long one, such as a product and its bias, is no step of it.
    return {max(adds[index], key=below.__getitem__) for index in on_a_chain} & on_a_chain


def _part(graph: Graph, own: Sequence[int], shared: set[int], results: Sequence[int]) -> Part:
    """`own` with the shared nodes that they read. Any other value that they read becomes a parameter."""
    places: dict[int, int] = {}
    nodes: list[Node] = []
    known, pending = set(own), list(reversed(own))
    while pending:
        index = pending[-1]
        node = graph.nodes[index]
        if index not in known and index not in shared:
            node = Node(PARAMETER, (), (ROOT, -1 - len(nodes)), node.type)
        if missing := [arg for arg in node.args if arg not in places]:
            pending += reversed(missing)
        elif places.setdefault(pending.pop(), len(nodes)) == len(nodes):
            nodes.append(node._replace(args=tuple([places[arg] for arg in node.args]), origin=len(nodes)))
    has_regions = any(graph.nodes[index].op in STRUCTURAL for index in own)
    return Part(
        Graph(tuple(nodes), tuple(places[i] for i in results), graph.scopes if has_regions else graph.scopes[:1]),
        [tuple(places)],
        frozenset(place for index, place in places.items() if index not in known),
    )


def _rest(graph: Graph, parts: Sequence[Part]) -> Part:
    places = [(part, at, index) for part in parts for copy in part.copies for at, index in enumerate(copy)]
    taken = {index for part, at, index in places if at not in part.borrowed}
    read = [index for part, at, index in places if part.graph.nodes[at].op == PARAMETER]
    results = [index for index in dict.fromkeys([*graph.roots, *read]) if index not in taken]
    return _part(graph, [index for index in range(len(graph.nodes)) if index not in taken], set(), results)


def copied_patches(graph: Graph, found: Sequence[tuple[Part, list[Patch]]], serial: int) -> list[Patch]:
    """Each part's patches at every place that it stands for, the largest predicted saving first."""
    numbers = itertools.count(-1 - (serial << 32), -1)
    patches = [patch for part, own in found for copy in part.copies for patch in _at(graph, part, copy, own, numbers)]
    return sorted(patches, key=lambda patch: patch.nanoseconds[1] - patch.nanoseconds[0])


def _at(graph: Graph, part: Part, copy: Sequence[int], patches: list[Patch], numbers: Iterator[int]) -> Iterator[Patch]:
    new = sorted({number for patch in patches for number in patch.nodes}, reverse=True)
    moved = dict(enumerate(copy)) | {number: next(numbers) for number in new}

    def origin(local: int) -> int:
        return NO_ORIGIN if local == NO_ORIGIN else graph.nodes[copy[local]].origin

    for patch in patches:
        if replaces := {moved[old]: moved[to] for old, to in patch.replaces.items() if old not in part.borrowed}:
            yield replace(
                patch,
                replaces=replaces,
                nodes={
                    moved[number]: node._replace(args=tuple([moved[a] for a in node.args]), origin=origin(node.origin))
                    for number, node in patch.nodes.items()
                },
                scopes={moved[number]: scope for number, scope in patch.scopes.items()},
                removed=tuple(sorted(moved[old] for old in patch.removed if old not in part.borrowed)),
                origin=origin(patch.origin),
            )
