"""Extraction as a choice of one option for each needed slot.

Reshapes are free, so classes that are reshapes of each other count as one *value*.

Fusion is part of the problem. A value has a slot for itself in memory and one for itself in any form;
an elementwise op asks for the second, a dot for the first, and only the first pays for a write.

Values that are transposes of each other form small cycles everywhere. These are cut without loss: such
a transpose may only read its operand's *direct* slots, which leave out the transposes that lead back.
"""

from typing import NamedTuple

from networkx.utils import UnionFind

from egraph_xla.costs.fusion import (
    KERNELS,
    NEED_STORED_OPERANDS,
    RECOMPUTED,
    branching,
    fusion_of,
    must_be_written,
)
from egraph_xla.costs.model import CostModel
from egraph_xla.ir.graph import CAPTURE, FLOATING, OPAQUE, STRUCTURAL
from egraph_xla.search.extraction.accuracy import drifting_sums, forced_out, new_products_with_masks
from egraph_xla.search.extraction.scopes import Classes, is_local
from egraph_xla.search.patches import Decision
from egraph_xla.search.saturation.egraph import EGraph, ENode

# The model's error. A new op must win by this much over what the user wrote.
PREMIUM = 1.25
_SAME_WORK_PREMIUM = 1.005
# A call whose check fails pays for both forms, so a regrouped one must take at most half the time.
_MARGIN_OF_A_GUARD = 2

FUSED, KERNEL, ANY, PART, STORED = range(5)  # PART is ANY, as a part of a concatenation
Slot = tuple[int, int, bool]  # a value, one of the forms above, and whether it is direct


class Option(NamedTuple):
    cost: float
    needs: tuple[int, ...]
    source: ENode | int  # the node that computes the value, or the slot that has it
    original: bool


class Preferences(NamedTuple):
    premium: float = PREMIUM
    memory_price: float = 0.0  # nanoseconds for each byte stored in a value that the input does not have
    banned: frozenset[Decision] = frozenset()
    wanted: str = ""
    may_communicate: bool = False
    numerics: str = "standard"
    target: str = "cpu"


class _Usable(NamedTuple):
    fused: list[ENode]
    kernels: list[ENode]  # and others that are in memory anyway
    mutual_transposes: list[ENode]


def _unwanted(egraph: EGraph, classes: Classes, preferences: Preferences) -> set[ENode]:
    """The nodes that the preferences rule out."""
    unwanted = forced_out(egraph)
    if preferences.numerics == "exact":
        unwanted |= new_products_with_masks(egraph)
    if preferences.numerics != "fast":
        unwanted |= drifting_sums(egraph, preferences.target)
    if preferences.banned:
        unwanted |= {n for n in egraph.nodes if n.rule and Decision(n.rule.name, str(n.type)) in preferences.banned}
    # What a wanted rule has rewritten gives way to its form.
    unwanted |= {n for n in egraph.nodes if preferences.wanted in (rule.name for rule in n.rewritten_by)}
    partitioned = {number for number, scope in enumerate(egraph.graph.scopes) if scope.partitioned}
    if partitioned and not preferences.may_communicate:
        for node in (node for node in egraph.nodes if node.rule):
            steps = (node, *(cause for cause in node.causes if cause.op == "Reshape"))
            if classes.scope_of(node) in partitioned and not all(
                is_local(step.op, egraph.types(step.args), step.type) for step in steps
            ):
                unwanted.add(node)
    return unwanted


class Problem:
    def __init__(self, egraph: EGraph, classes: Classes, model: CostModel, preferences: Preferences) -> None:
        self._egraph, self._model, self._preferences = egraph, model, preferences
        allowed = classes.without(_unwanted(egraph, classes, preferences))
        self.classes, self._scopes, nodes = classes.nodes, allowed.scopes, allowed.in_scope
        self._weights, self._repeats = egraph.graph.scope_weights(), fusion_of(egraph.graph).repeats
        reshapes = UnionFind()
        for node in nodes:
            if node.op == "Reshape":
                reshapes.union(node.eclass, node.args[0])
        self._values = {eclass: eclass for eclass in self.classes}
        for members in reshapes.to_sets():
            self._values |= dict.fromkeys(members, min(members))
        self._transposes = {self._ends(node) for node in nodes if node.op == "Transpose"}
        self._usable = {value: _Usable([], [], []) for value in self._values.values()}
        for node in nodes:
            self._file(node)
        self._barriers = {
            self._values[n.eclass]: n for n in nodes if n.op == "Materialize" and len({*self._ends(n)}) == 1
        }
        self._trusted: dict[ENode, bool] = {}
        self._numbers: dict[Slot, int] = {}
        self._slots: list[Slot] = []
        self.options: list[list[Option]] = []
        self.roots = [self._slot(egraph.find(root), STORED) for root in egraph.graph.roots]
        while len(self.options) < len(self._slots):
            self.options.append(self._options_of(*self._slots[len(self.options)]))

    def _ends(self, node: ENode) -> tuple[int, int]:
        return self._values[node.eclass], self._values[node.args[0]]

    def _is_mutual(self, node: ENode) -> bool:
        return node.op == "Transpose" and self._ends(node)[::-1] in self._transposes

    def _file(self, node: ENode) -> None:
        value = self._values[node.eclass]
        if all(self._values[arg] != value for arg in node.args):
            fused, kernels, transposes = self._usable[value]
            is_kernel = node.op in STRUCTURAL or node.op in KERNELS
            (transposes if node.rule and self._is_mutual(node) else kernels if is_kernel else fused).append(node)

    def _slot(self, eclass: int, form: int, direct: bool = False) -> int:
        value = self._values[eclass]
        fused, kernels, transposes = self._usable[value]
        direct = direct or not transposes
        if direct and form in (ANY, PART, STORED) and not fused:
            form = KERNEL
        elif direct and form in (ANY, PART) and not kernels and (form == PART or value not in self._barriers):
            form = FUSED
        number = self._numbers.setdefault((value, form, direct), len(self._slots))
        if number == len(self._slots):
            self._slots.append((value, form, direct))
        return number

    def _options_of(self, value: int, form: int, direct: bool) -> list[Option]:
        fused, kernels, transposes = self._usable[value]
        if not direct:
            own = [self._same_as(value, form, fused + kernels)] if fused or kernels else []
            return own + [self._computing(node, writes=form == STORED) for node in transposes]
        if form in (FUSED, KERNEL):
            return [self._computing(node) for node in (fused if form == FUSED else kernels)]
        options = [self._same_as(value, KERNEL, kernels)] if kernels else []
        if form == ANY and value in self._barriers:
            return [*options, *map(self._inside_a_fusion, fused), self._computing(self._barriers[value])]
        if form in (ANY, PART):
            return [*options, self._same_as(value, FUSED, fused)]
        options += [self._computing(node) for node in fused if not must_be_written(node.op, node.attrs)]
        written = [node for node in fused if must_be_written(node.op, node.attrs)]
        return [*options, self._same_as(value, FUSED, written, self._write(written[0]))] if written else options

    def _same_as(self, value: int, form: int, nodes: list[ENode], cost: float = 0.0) -> Option:
        slot = self._slot(value, form, direct=True)
        return Option(cost, (slot,), slot, any(node.rule is None for node in nodes))

    def _write(self, node: ENode) -> float:
        return self._model.store(node.type) * self._weights[self._scopes[node.eclass]] + self._memory_charge(node)

    def _computing(self, node: ENode, writes: bool = False) -> Option:
        scope, direct = self._scopes[node.eclass], self._is_mutual(node)
        stored = node.op in (OPAQUE, CAPTURE) or node.op in NEED_STORED_OPERANDS
        form = STORED if stored else PART if node.op == "Concatenate" else ANY
        needs = tuple([self._slot(arg, STORED if self._crosses(arg, scope) else form, direct) for arg in node.args])
        if node.op in STRUCTURAL:
            return Option(0.0, needs, node, True)
        cost = self._time(node) * self._weights[scope] * (self._repeats[node.anchor] if node.op in RECOMPUTED else 1)
        if node.rule:
            cost *= _SAME_WORK_PREMIUM if self._is_trusted(node) else self._preferences.premium
            cost += self._memory_charge(node) if node.op in KERNELS else 0.0
        if node.rule and node.rule.name == self._preferences.wanted:
            return Option(0.0, needs, node, False)
        return Option(cost + (self._write(node) if writes else 0.0), needs, node, node.rule is None)

    def _inside_a_fusion(self, node: ENode) -> Option:
        option, weight = self._computing(node), self._weights[self._scopes[node.eclass]]
        return option._replace(cost=option.cost + weight * self._model.price(branching(node.op, node.type)))

    def _crosses(self, arg: int, scope: int) -> bool:
        """Whether an operand is handed in from an outer scope, and so lies in memory."""
        return FLOATING != self._scopes[arg] != scope and all(n.op != "BroadcastInDim" for n in self.classes[arg])

    def _memory_charge(self, node: ENode) -> float:
        return self._preferences.memory_price * node.type.nbytes if node.rule else 0.0

    def _time(self, node: ENode) -> float:
        strided = any(self._egraph.strided[arg] for arg in node.args)
        time = self._model.own(node.op, self._egraph.types(node.args), node.attrs, node.type, strided)
        return _MARGIN_OF_A_GUARD * self._model.checked(node.op, node.type, time) if node.is_regrouped else time

    def _is_trusted(self, node: ENode) -> bool:
        """Whether a node does just the work of one that the user wrote, so that no prediction is involved."""
        if node.rule and node not in self._trusted:
            twins = (cause for cause in node.causes if cause.op == node.op and self._time(cause) == self._time(node))
            self._trusted[node] = any(map(self._is_trusted, twins))
        return node.rule is None or self._trusted[node]
