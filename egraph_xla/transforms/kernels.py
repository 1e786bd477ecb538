"""Picks the regions of a graph that become kernels of our own: all that lies between the ops that stay with XLA."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache

from egraph_xla.costs.fusion import fusion_of
from egraph_xla.ir.dtypes import real_part
from egraph_xla.ir.graph import CAPTURE, FLOATING, OPAQUE, PARAMETER, RESULT, ROOT, STRUCTURAL, WHILE, Graph, Node
from egraph_xla.language.helpers.constants import fold
from egraph_xla.language.terms import Reject, Term, make
from egraph_xla.ops import OPS, Trait, ops_with
from egraph_xla.ops.kernels import Forms, cheap_ops, has_native_form, size_of_work
from egraph_xla.transforms.loops import is_plain_loop
from egraph_xla.transforms.masks import masked_products
from egraph_xla.transforms.outlining import with_kernels
from egraph_xla.transforms.sites import TOP
from egraph_xla.transforms.transform import Context, Transform

# In elements or operations of one op. XLA's libraries block a larger product for the caches, and a kernel does not.
_LARGEST_OP = 1 << 32
_SMALL_OP = 1 << 14  # up to here, XLA's time goes on starting the op, so a kernel wins without a timing
_LARGEST_CONSTANT, _LARGEST_FOLDED = 1 << 12, 64  # elements that a kernel holds itself, and computes from constants
_FEWEST_REPLACED = 3  # of XLA's kernels, which take as long to start as one call of ours
_SMALLEST_VECTOR = 4  # for fewer elements, C's library beats a polynomial
_BRANCHES = ("stablehlo.case", "stablehlo.if")
_IDENTITIES = ("stablehlo.optimization_barrier", "sdy.sharding_constraint")  # where nothing is partitioned
_FOLDED = ("Add", "Subtract", "Multiply", "Divide", "Negate", "Convert", "BroadcastInDim", "Reshape")
_FUNCTIONS = ops_with(Trait.APPROXIMATE)
_CHEAP = cheap_ops() | ops_with(Trait.VIEW) | {"Iota"}


def _generated(graph: Graph) -> list[bool]:
    """Whether cheap ops give each node, from positions and broadcast constants."""
    found: list[bool] = []
    for node in graph.nodes:
        is_cheap = node.attrs[0].is_splat if node.op == "Constant" else node.op in _CHEAP
        is_spread = node.op == "BroadcastInDim" and graph.nodes[node.args[0]].op == "Constant"
        found.append(is_spread or (is_cheap and all(found[arg] for arg in node.args)))
    return found


def _scopes_at_run_time(graph: Graph, is_generated: Sequence[bool]) -> list[int]:
    """XLA folds no broadcast and no iota. So a table of sines, say, runs in every call, though it reads no argument."""
    scopes, is_folded, is_spread = graph.node_scopes(), list[bool](), list[bool]()
    with_regions = {node.attrs[1].name for node in graph.nodes if node.op == OPAQUE and node.attrs[1].regions}
    if not with_regions <= {WHILE, *_BRANCHES}:  # other regions cannot read a kernel's result
        return scopes
    for index, node in enumerate(graph.nodes):
        is_known = all(is_folded[arg] or is_spread[arg] for arg in node.args) and any(is_folded[a] for a in node.args)
        is_spread.append(is_known and node.op == "BroadcastInDim")
        is_folded.append(node.op == "Constant" or (is_known and not is_spread[-1]))
        is_work = not (is_folded[-1] or is_spread[-1] or is_generated[index]) and node.type.size > _LARGEST_FOLDED
        if scopes[index] == FLOATING and (is_work or any(scopes[arg] == ROOT for arg in node.args)):
            scopes[index] = ROOT
    return scopes


def _functions(node: Node) -> set[tuple[str, str]]:
    """Those that it calls, each with the type that it is computed in."""
    names = (
        OPS[node.op].functions(node.type.dtype) if node.op in _FUNCTIONS and has_native_form(node, [node.type]) else ()
    )
    return {(name, "f64" if real_part(node.type.dtype) == "f64" else "f32") for name in names}


class Regions:
    """What could run in kernels, given the size of the `largest` op."""

    def __init__(self, graph: Graph, largest: float, left: Collection[int] = ()) -> None:
        """Some nodes may be `left` to XLA."""
        self._graph, self._nodes, self._is_generated = graph, graph.nodes, _generated(graph)
        self._scopes = _scopes_at_run_time(graph, self._is_generated)
        self._largest, self._left = largest, left
        self._owners = {
            own: at for at, node in enumerate(graph.nodes) if node.op == OPAQUE for own, _ in node.attrs[1].regions
        }
        self._holders: dict[int, tuple[int, ...]] = {FLOATING: (), ROOT: ()}
        for scope, owner in sorted(self._owners.items()):
            self._holders[scope] = (owner, *self._around(owner))
        self._fits = self._fitting()
        self.is_copied = [fits and self._is_copied(at) for at, fits in enumerate(self._fits)]

    def _around(self, index: int) -> tuple[int, ...]:
        """The ops whose regions hold a node, from the inside out."""
        return self._holders[self._scopes[index]]

    def _fitting(self) -> list[bool]:
        fits, spoilt = list[bool](), set[int]()
        for node, scope in zip(self._nodes, self._scopes, strict=True):
            if node.op == OPAQUE:
                fits.append(self._is_known(node) and spoilt.isdisjoint(dict(node.attrs[1].regions)))
            else:
                fits.append(fits[node.args[0]] if node.op in (RESULT, "Part") else self._size(node) <= self._largest)
            fits[-1] &= has_native_form(node, [self._nodes[arg].type for arg in node.args]) and self._can_call(scope)
            fits[-1] &= len(fits) - 1 not in self._left
            spoilt |= set() if fits[-1] else {scope}
        return fits

    def _is_known(self, node: Node) -> bool:
        if node.attrs[1].name == "stablehlo.constant":  # an empty one is opaque
            results = (own for own in self._nodes if own.op == RESULT and self._nodes[own.args[0]] is node)
            return all(not own.type.size and has_native_form(own, ()) for own in results)
        return node.attrs[1].name in (*_BRANCHES, *_IDENTITIES) or is_plain_loop(self._graph, node)

    def _can_call(self, scope: int) -> bool:
        """Not where XLA splits the values among devices, nor in the region of a reduction or a sort."""
        name = self._nodes[self._owners[scope]].attrs[1].name if scope > ROOT else WHILE
        is_open = name in (WHILE, *_BRANCHES, "sdy.manual_computation")
        return scope == FLOATING or (is_open and not self._graph.scopes[scope].partitioned)

    def _size(self, node: Node) -> float:
        if node.op == "Constant":
            return math.inf if node.type.size > _LARGEST_CONSTANT and not node.attrs[0].is_splat else 0
        return 0 if node.op in STRUCTURAL else size_of_work(node, [self._nodes[arg].type for arg in node.args])

    def _is_copied(self, index: int) -> bool:
        """Into each kernel that reads it, and left to XLA for its other users."""
        node = self._nodes[index]
        is_folded = self._scopes[index] == FLOATING and node.type.size <= _LARGEST_FOLDED
        return is_folded or self._is_generated[index] or node.op in ("Constant", "Iota", "BroadcastInDim", "Reshape")

    def groups(self) -> list[list[int]]:
        """The nodes of each kernel. Those of one scope go together unless an op of XLA's must run between them."""
        groups, stages = defaultdict[tuple[int, int], list[int]](list), self._stages()
        for index, node in enumerate(self._nodes):
            top = next((own for own in reversed(self._around(index)) if self._fits[own]), index)
            is_given = top == index and node.op in (PARAMETER, CAPTURE)
            if self._fits[top] and not (is_given or self.is_copied[index]) and self._scopes[top] != FLOATING:
                groups[self._scopes[top], stages[top]].append(index)
        return [members for (scope, _), members in groups.items() if self._stays_in(scope, members)]

    def _stays_in(self, scope: int, members: list[int]) -> bool:
        """A kernel that reads nothing of its loop would leave it, and then run even if that makes no trip."""
        read = {arg for at in members for arg in self._nodes[at].args}.difference(members)
        return self._graph.scopes[scope].fenced or any(self._scopes[own] == scope for own in read)

    def _stages(self) -> list[int]:
        """For each node, how many ops of XLA's must run one after another before it, within its scope."""
        counts: list[dict[int, int]] = []
        for node, scope, fits in zip(self._nodes, self._scopes, self._fits, strict=True):
            counts.append(own := dict[int, int]())
            for outer, count in (item for arg in node.args for item in counts[arg].items() if item[0] <= scope):
                own[outer] = max(count, own.get(outer, 0))
            own[scope] = own.get(scope, 0) + (not fits and node.op not in (PARAMETER, CAPTURE, RESULT, "Part"))
        return [own[scope] for own, scope in zip(counts, self._scopes, strict=True)]

    def worth_a_call(self, groups: list[list[int]], only_in_loops: bool) -> list[list[int]]:
        nodes, stored = self._nodes, fusion_of(self._graph).stored

        def is_wanted(members: list[int]) -> bool:
            if any(is_plain_loop(self._graph, nodes[at]) for at in members):
                return True
            if only_in_loops and all(nodes[own].attrs[1].name != WHILE for own in self._around(members[-1])):
                return False
            replaced = sum(stored[at] and nodes[at].op not in (*STRUCTURAL, "Part") for at in members)
            return replaced >= _FEWEST_REPLACED or any(self._size(nodes[at]) > _SMALL_OP for at in members)

        return list(filter(is_wanted, groups))

    def same_functions(self, taken: Collection[int]) -> list[int]:
        """The other uses of the functions in `taken`. They follow, so that equal arguments give equal results."""
        functions = {own for at in taken for own in _functions(self._nodes[at])}
        others = (at for at, node in enumerate(self._nodes) if at not in taken and functions & _functions(node))
        return [at for at in others if self._can_call(self._scopes[at]) and self._scopes[at] != FLOATING]

    def forms(self, taken: Iterable[int]) -> Forms:
        weights, votes = self._graph.scope_weights(), Counter[tuple[str, str]]()
        for at in taken:
            size = self._nodes[at].type.size
            vote = (size if size >= _SMALLEST_VECTOR else -_SMALLEST_VECTOR) * weights[self._scopes[at]]
            votes.update(dict.fromkeys(_functions(self._nodes[at]), vote))
        exponents = (self._nodes[node.args[1]] for node in self._nodes if node.op == "Power")
        return Forms(tuple(sorted(+votes)), all(own.op == "Constant" and own.attrs[0].is_splat for own in exponents))


def _with_exponents_folded(graph: Graph) -> Graph:
    """Extraction may leave a constant such as a gradient's `n - 1` for XLA to fold. A kernel must know it itself."""
    nodes, scopes = list(graph.nodes), graph.node_scopes()

    @cache
    def folded(index: int) -> Term:
        node = nodes[index]
        if node.op == "Constant":
            return make(node.op, *node.attrs)
        if node.op not in _FOLDED:
            raise Reject
        return fold(Term(node.type, node.op, tuple(map(folded, node.args)), node.attrs))

    for index in {node.args[1] for node in nodes if node.op == "Power" and scopes[node.args[1]] == FLOATING}:
        with suppress(Reject, RecursionError):
            nodes[index] = nodes[index]._replace(op="Constant", args=(), attrs=folded(index).attrs)
    return replace(graph, nodes=tuple(nodes))


def _in_kernels(graph: Graph, context: Context) -> Graph | None:
    """All or none. A gradient may compute a step again in a second loop, and rely on getting the same bits."""
    if not (context.is_raced or any(is_plain_loop(graph, node) for node in graph.nodes)):
        return None
    graph = _with_exponents_folded(graph)
    # Only XLA knows whether such a product hides a NaN. The other tiers have read them as selects.
    left = masked_products(graph) if context.numerics == "exact" else ()
    regions = Regions(graph, _LARGEST_OP if context.is_raced else _SMALL_OP, left)
    groups = regions.worth_a_call(regions.groups(), only_in_loops=not context.is_raced)
    followers = regions.same_functions(taken := {at for members in groups for at in members})
    is_risky = not context.is_raced and any(graph.nodes[at].type.size > _SMALL_OP for at in followers)
    if not groups or is_risky or not context.sites.admit(TOP):
        return None
    forms = Forms() if context.numerics == "exact" else regions.forms([*taken, *followers])
    return with_kernels(graph, [*groups, *([at] for at in followers)], regions.is_copied, forms)


NATIVE = Transform(
    "native",
    "Run it as a kernel of our own.",
    _in_kernels,
    is_native=True,
)
