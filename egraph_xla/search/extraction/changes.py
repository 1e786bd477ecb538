"""The difference between the input and the extracted graph, split into patches."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator

import networkx as nx
from networkx.utils import UnionFind

from egraph_xla.costs.fusion import KERNELS, fusion_of
from egraph_xla.costs.model import CostModel, node_flops
from egraph_xla.ir.graph import CAPTURE, FLOATING, PARAMETER, Node
from egraph_xla.search.extraction.alignment import Alignment, Extraction
from egraph_xla.search.extraction.guarding import guarded
from egraph_xla.search.patches import Decision, Patch
from egraph_xla.search.saturation.egraph import EGraph, ENode, lineage

_FREE = ("Reshape", "BroadcastInDim", CAPTURE, PARAMETER)


def patches_of(egraph: EGraph, extraction: Extraction, model: CostModel, serial: int = 0) -> list[Patch]:
    """Largest predicted saving first. Any of them can be applied without the others."""
    splitter = _Splitter(egraph, extraction, serial)
    describer = _Describer(egraph, extraction, splitter, model)
    found = guarded([describer.patch(group) for group in splitter.groups()], egraph, splitter, model)
    return sorted(found, key=lambda patch: patch.nanoseconds[1] - patch.nanoseconds[0])


class _Splitter(Alignment):
    def __init__(self, egraph: EGraph, extraction: Extraction, serial: int) -> None:
        super().__init__(egraph, extraction, serial)
        self._stored = fusion_of(egraph.graph).stored, fusion_of(extraction.graph).stored
        self._links = UnionFind()

    def groups(self) -> list[list[int]]:
        """The replaced nodes, in groups that only make sense together."""
        # Work that two replacements share, old or new, is only saved or paid for once.
        for number in (*self.replaces, *filter(self._is_inner, self.nodes)):
            if number in self.replaces or not self._is_free(number):
                below = (*self.nodes[number].args, *([self.replaces[number]] if number in self.replaces else ()))
                self._links.union(number, *filter(self._is_inner_work, map(self._behind_free, below)))
        for cycle in self._cycles():
            self._links.union(*(number for number in cycle if number in self.replaces))
        # Rewrites that meet inside one fusion cannot be timed apart.
        rewrites = [group for group in self._grouped() if not self.is_plain(group)]
        rewritten = {old for group in rewrites for old in group}
        for group in rewrites:
            read = {arg for number in (*self.removed(group), *self.added(group)) for arg in self.nodes[number].args}
            self._links.union(group[0], *(old for old in read & rewritten if not self._is_always_stored(old)))
        return self._grouped()

    def _grouped(self) -> list[list[int]]:
        groups: dict[Hashable, list[int]] = defaultdict(list)
        for old in self.replaces:
            groups[self._links[old]].append(old)
        return list(groups.values())

    def _is_inner(self, number: int) -> bool:
        """Whether only one of the graphs has a node."""
        return number < 0 or number in self.dead

    def _is_free(self, number: int) -> bool:
        return self.nodes[number].op in _FREE or self.scopes[number] == FLOATING

    def _is_inner_work(self, number: int) -> bool:
        return self._is_inner(number) and not self._is_free(number)

    def _behind_free(self, number: int) -> int:
        while self._is_inner(number) and self.nodes[number].op in _FREE and self.nodes[number].args:
            number = self.nodes[number].args[0]
        return number

    def _is_always_stored(self, old: int) -> bool:
        new = self.replaces[old]
        was = self._stored[0][old] or self._is_from_kernel(old)
        return was and (self._stored[1][self.places[old]] or self._is_from_kernel(new))

    def _is_from_kernel(self, number: int) -> bool:
        while self.nodes[number].op == "Reshape":
            number = self.nodes[number].args[0]
        return self.nodes[number].op in KERNELS

    def _cycles(self) -> Iterator[set[int]]:
        """Where one replacement without another would compute a value from itself."""
        edges = nx.DiGraph([(number, arg) for number, node in self.nodes.items() for arg in node.args])
        edges.add_edges_from(self.replaces.items())
        return (members for members in nx.strongly_connected_components(edges) if len(members) > 1)

    def _inner_below(self, starts: Iterable[int]) -> set[int]:
        found, pending = set[int](), list(starts)
        while pending:
            number = pending.pop()
            if self._is_inner(number) and number not in found:
                found.add(number)
                pending += self.nodes[number].args
        return found

    def removed(self, group: list[int]) -> list[int]:
        dead = self._inner_below(arg for old in group for arg in self.nodes[old].args)
        return sorted([*group, *(old for old in dead if self.nodes[old].op != PARAMETER)])

    def added(self, group: list[int]) -> list[int]:
        return sorted(self._inner_below(self.replaces[old] for old in group), reverse=True)

    def is_plain(self, group: list[int]) -> bool:
        """Whether each new node does the work of a removed one, or a part of it. No cost enters this."""
        spare: dict[Hashable, list[tuple[int, ...]]] = defaultdict(list)
        for old in self.removed(group):
            spare[self._kind(self.nodes[old])].append(_long_axes(self.nodes[old]))
        for new in (self.nodes[number] for number in self.added(group) if not self._is_free(number)):
            own, shapes = _long_axes(new), spare[self._kind(new)]
            match = own if own in shapes else next((s for s in shapes if _is_part_of(own, s)), None)
            if match is None:
                return False
            shapes.remove(match)
        return True

    def _kind(self, node: Node) -> Hashable:
        if node.op in KERNELS:
            return node.op, node.attrs, tuple(self.nodes[arg].type for arg in node.args)
        return node.op, node.type.dtype


def _long_axes(node: Node) -> tuple[int, ...]:
    return tuple(size for size in node.type.shape if size != 1)


def _is_part_of(part: tuple[int, ...], whole: tuple[int, ...]) -> bool:
    sizes = iter(whole)
    return all(any(size <= other for other in sizes) for size in part)


class _Describer:
    def __init__(self, egraph: EGraph, extraction: Extraction, split: _Splitter, model: CostModel) -> None:
        self._egraph, self._chosen, self._split = egraph, extraction.chosen, split
        self._times = model.node_times(egraph.graph), model.node_times(extraction.graph)
        self._flops = node_flops(egraph.graph), node_flops(extraction.graph)
        self._counted: set[int] = set()

    def _is_a_piece(self, node: ENode) -> bool:
        """Large forms share their first steps, so the rule that is named first should be one that made a last step."""
        find = self._egraph.find
        is_last_step = any(find(node.eclass) == find(matched.eclass) for matched in node.causes[:1])
        return not (node.rule and node.rule.expands and is_last_step)

    def patch(self, group: list[int]) -> Patch:
        split, (old_times, new_times) = self._split, self._times
        removed, added = split.removed(group), split.added(group)
        places = [split.places[number] for number in added]
        made = [self._chosen[at] for at in sorted(places, key=lambda at: -new_times[at]) if self._chosen[at].rule]
        made.sort(key=self._is_a_piece)
        merged = [old for old in removed if not made or split.replaces.get(old, -1) >= 0]
        rules = dict.fromkeys([*lineage(made), *(r for old in merged for r in self._egraph.nodes[old].rewritten_by)])
        ordered = sorted(rules, key=lambda rule: rule.subsumes or rule.states_facts)
        # An operand that stays can still change its price, such as one that is now stored.
        read = {arg for number in (*removed, *added) for arg in split.nodes[number].args}
        repriced = [
            old
            for old in sorted(read - self._counted - split.dead)
            if old >= 0 and old not in split.replaces and old_times[old] != new_times[split.places[old]]
        ]
        self._counted.update(repriced)
        is_forced = any(rule.is_forced for rule in rules)
        return Patch(
            replaces={old: split.replaces[old] for old in group},
            nodes={number: split.nodes[number] for number in added},
            scopes={number: split.scopes[number] for number in added},
            removed=tuple(removed),
            is_plain=is_forced or split.is_plain(group),
            is_forced=is_forced,
            foreign_rules=tuple(rule.name for rule in ordered if rule.layer),
            origin=split.nodes[max(removed, key=old_times.__getitem__)].origin,
            rules=tuple(rule.name for rule in ordered),
            summary=ordered[0].summary if ordered else "",
            decisions=frozenset(Decision(node.rule.name, str(node.type)) for node in made if node.rule),
            everywhere=frozenset(rule.name for rule in rules if rule.is_everywhere),
            nanoseconds=(
                sum(old_times[old] for old in (*removed, *repriced)),
                sum(new_times[at] for at in (*places, *(split.places[old] for old in repriced))),
            ),
            flops=(sum(self._flops[0][old] for old in removed), sum(self._flops[1][at] for at in places)),
        )
