"""Puts each fast form that needs a check behind a branch, whose other side is the program as written.

One check covers a whole chain of regroupings, and the written side holds all the work that the chain saves.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

import numpy as np
from networkx.utils import UnionFind

from egraph_xla.costs.fusion import interface_bytes, peaks_of
from egraph_xla.costs.model import CostModel, node_flops
from egraph_xla.ir.graph import NO_ORIGIN, PARAMETER, ROOT, STRUCTURAL, Graph, Node, innermost
from egraph_xla.language.helpers.builders import combine
from egraph_xla.language.helpers.known import is_known, known
from egraph_xla.language.rounding import with_error_check
from egraph_xla.language.terms import Reject, Term, make
from egraph_xla.ops import Trait, ops_with
from egraph_xla.ops.guards import Written
from egraph_xla.search.extraction.alignment import Alignment
from egraph_xla.search.patches import CycleError, Patch, apply_patches
from egraph_xla.search.saturation.egraph import EGraph

# A branch reads its operands from memory, so it repeats these rather than have them stored.
_REPEATED = ops_with(Trait.LAYOUT) | {"BroadcastInDim", "Iota"}

Checks = dict[Term, None]  # preds, in a fixed order


def guarded(patches: Sequence[Patch], egraph: EGraph, alignment: Alignment, model: CostModel) -> list[Patch]:
    """Left out is a patch whose check fails on constants, or whose written side would need the patch's own result."""
    needing = [
        patch
        for patch in patches
        if any(number in alignment.regrouped or node.op == "Checked" for number, node in patch.nodes.items())
    ]
    found = [patch for patch in patches if patch not in needing]
    numbers = itertools.count(min(alignment.nodes, default=0) - 1, -1)
    for patch in needing:
        guard = _Guard(patch, egraph, alignment, numbers)
        for outputs in (guard.outputs_by_shared_work(), [[old] for old in patch.replaces]):
            with contextlib.suppress(CycleError, Reject):
                own = guard.patch(outputs, model)
                apply_patches(egraph.graph, [*found, own])
                found.append(own)
                break
    return found


class _Guard:
    """Rebuilds one patch as terms, among which a value of the input has its index as its id."""

    def __init__(self, patch: Patch, egraph: EGraph, alignment: Alignment, numbers: Iterator[int]) -> None:
        self._patch, self._egraph, self._alignment, self._numbers = patch, egraph, alignment, numbers
        self._nodes, self._value = egraph.graph.nodes, cache(self._finished)
        self._unfinished: dict[int, tuple[Term, Checks]] = {}
        self._chained: dict[int, int] = {}  # regrouped nodes, each with the input's node that it descends from
        self._given: set[Term] = set()  # to the chains
        self._origins: dict[Term, int] = {}
        for number in sorted(patch.nodes, reverse=True):
            self._add(number, patch.nodes[number])

    def _add(self, number: int, node: Node) -> None:
        reshaped = self._chained.get(node.args[0]) if node.op == "Reshape" else None
        if (site := self._alignment.regrouped.get(number, reshaped)) is not None:
            self._chained[number] = site
            self._given.update(self._value(arg)[0] for arg in node.args if arg not in self._chained)
        operands = [
            self._unfinished[arg] if {number, arg} <= self._chained.keys() else self._value(arg) for arg in node.args
        ]
        args, checks = tuple(term for term, _ in operands), {check: None for _, own in operands for check in own}
        if node.op == "Checked":
            self._unfinished[number] = args[0], checks | {args[1]: None}
        else:
            self._unfinished[number] = (term := Term(node.type, node.op, args, node.attrs)), checks
            self._origins[term] = node.origin

    def _finished(self, number: int) -> tuple[Term, Checks]:
        """A node's value, and all the checks that it rests on."""
        if number >= 0:
            term = Term(self._nodes[number].type, id=number)
            term.first = self._egraph.terms[number].first
            return term, {}
        term, checks = self._unfinished[number]
        if number not in self._chained:
            return term, checks
        last = self._nodes[self._chained[number]]
        written = Term(last.type, last.op, tuple(self._value(arg)[0] for arg in last.args), last.attrs)
        term, holds = with_error_check(term, self._given, written)
        return term, checks | {holds: None} if holds else checks

    def _written_nodes(self, outputs: Sequence[int]) -> set[int]:
        """What gives these values in the input, as far as the new program does not compute it."""
        found, pending = set(outputs), [arg for old in outputs for arg in self._nodes[old].args]
        while pending:
            index = pending.pop()
            node = self._nodes[index]
            is_cheap = node.op in _REPEATED or (node.op == "Constant" and node.attrs[0].is_splat)
            is_saved = index in self._alignment.dead and bool(node.args) and node.op not in STRUCTURAL
            if node.op == "Part":
                is_saved &= node.args[0] in self._alignment.dead
            if index not in found and (is_cheap or is_saved):
                found.add(index)
                pending += node.args
        return found

    def outputs_by_shared_work(self) -> list[list[int]]:
        """Values that share a branch share the written work too."""
        together, outputs = UnionFind(), self._patch.replaces
        for old in (old for old, new in outputs.items() if self._value(new)[1]):
            work = (at for at in self._written_nodes([old]) if self._nodes[at].op not in (*_REPEATED, "Constant"))
            together.union(old, *((at, self._alignment.scopes[old]) for at in work))
        groups: dict[object, list[int]] = {}
        for old in outputs:
            groups.setdefault(together[old], []).append(old)
        return list(groups.values())

    def _branched(self, outputs: Sequence[int]) -> list[Term]:
        fast = [self._value(self._patch.replaces[old]) for old in outputs]
        values, checks = [term for term, _ in fast], tuple({check: None for _, own in fast for check in own})
        if not all(known(check).array for check in checks if is_known(check)):
            raise Reject
        if not (checks := tuple(check for check in checks if not is_known(check))):
            return values
        inside = sorted(self._written_nodes(outputs))
        given = sorted({arg for index in inside for arg in self._nodes[index].args}.difference(inside))
        if any(self._nodes[index].type.parts for index in (*given, *outputs)):
            raise Reject
        graph = _alone({index: self._nodes[index] for index in inside}, given, outputs, self._alignment)
        operands = (*values, *(self._value(index)[0] for index in given))
        both = make("Guarded", combine("And", checks), operands, Written(graph.nodes, graph.results))
        return [make("Part", both, at) for at in range(len(outputs))]

    def patch(self, groups: Sequence[Sequence[int]], model: CostModel) -> Patch:
        """With one branch for each group of the values that it replaces."""
        results = {old: term for own in groups for old, term in zip(own, self._branched(own), strict=True)}
        numbers, nodes, scopes, seen = dict[Term, int](), dict[int, Node](), dict[int, int](), set[Term]()
        for part in (part for term in results.values() for part in term.new_parts(seen)):
            numbers[part] = number = next(self._numbers)
            args = tuple(numbers.get(arg, arg.id) for arg in part.args)
            nodes[number] = Node(part.op, args, part.attrs, part.type, self._origins.get(part, self._patch.origin))
            scopes[number] = innermost(scopes[arg] if arg < 0 else self._alignment.scopes[arg] for arg in args)
        replaces = {old: numbers.get(term, term.id) for old, term in results.items()}
        bare, found = self._patch, replace(self._patch, replaces=replaces, nodes=nodes, scopes=scopes)
        time, flops = self._price(found, model) - self._price(bare, model)
        return replace(
            found,
            is_plain=bare.is_forced,
            nanoseconds=(bare.nanoseconds[0], bare.nanoseconds[1] + float(time)),
            flops=(bare.flops[0], bare.flops[1] + float(flops)),
        )

    def _price(self, patch: Patch, model: CostModel) -> np.ndarray:
        """The time and the operations of its new nodes."""
        nodes, weights = dict(sorted(patch.nodes.items(), reverse=True)), self._egraph.graph.scope_weights()
        given = sorted({arg for node in nodes.values() for arg in node.args if arg >= 0})
        graph = _alone(nodes, given, [new for new in patch.replaces.values() if new < 0], self._alignment)
        runs = [0.0] * len(given) + [weights[patch.scopes[number]] for number in nodes]
        paging = model.paging(peaks_of(graph).in_order - interface_bytes(graph))  # wide copies are large
        return np.array([np.dot(model.node_times(graph), runs) + paging, np.dot(node_flops(graph), runs)])


def _alone(nodes: dict[int, Node], given: Sequence[int], results: Sequence[int], alignment: Alignment) -> Graph:
    """`nodes`, which are in order, as a graph with a parameter for each value that they are `given`."""
    places = {number: at for at, number in enumerate([*given, *nodes])}
    parameters = [Node(PARAMETER, (), (ROOT, at), alignment.nodes[number].type) for at, number in enumerate(given)]
    moved = [node._replace(args=tuple(places[arg] for arg in node.args), origin=NO_ORIGIN) for node in nodes.values()]
    return Graph((*parameters, *moved), tuple(places[number] for number in results))
