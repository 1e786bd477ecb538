"""A graph with its loops and branches as the terms that rules match. `regions.py` has the way back."""

from egraph_xla.ir.graph import CAPTURE, CASE, OPAQUE, PARAMETER, RESULT, ROOT, Graph, Node
from egraph_xla.ir.types import UNMODELLED
from egraph_xla.search.patches import Overlay
from egraph_xla.transforms.editor import Editor
from egraph_xla.transforms.loops import Loop, is_plain_loop, loop_of


def with_loop_terms(graph: Graph) -> Graph:
    """A loop or a case stays opaque if it has an effect, or holds an op that is not modelled."""
    return _Reader(graph, owners).read() if (owners := _readable(graph)) else graph


def _readable(graph: Graph) -> dict[int, int]:
    """For each region that can be read, the node of its op."""
    owners, spoilt, scopes = dict[int, int](), set[int](), graph.node_scopes()
    for index, node in enumerate(graph.nodes):
        if node.op != OPAQUE:
            continue
        outer, op = node.attrs
        regions, is_pure = dict(op.regions), len(node.args) == op.operands + sum(count for _, count in op.regions)
        fits = is_pure and index not in graph.effects and spoilt.isdisjoint(regions)
        fits &= all(graph.nodes[arg].type != UNMODELLED for arg in node.args) and not graph.scopes[outer].partitioned
        if fits and is_plain_loop(graph, node):
            # As a term it runs wherever its operands allow, and one that may never end must not leave its place.
            is_tied = outer == ROOT or any(scopes[start] == outer for start in node.args[: op.operands])
            fits = is_tied or not graph.scopes[op.regions[0][0]].depends_on_data
        else:
            fits &= op.name == CASE
        if fits:
            owners |= dict.fromkeys(regions, index)
        else:
            spoilt.add(outer)
    return owners


class _Reader:
    def __init__(self, graph: Graph, owners: dict[int, int]) -> None:
        self._graph, self._owners, self._out = graph, owners, Editor(graph.scopes)
        self._moved: dict[int, int] = {}
        source = Editor(graph.scopes, graph)
        ops = {index: graph.nodes[index] for index in self._owners.values()}
        self._loops = {at: loop_of(source, own, own.args, ()) for at, own in ops.items() if own.attrs[1].name != CASE}
        self._ops = set(ops)

    def read(self) -> Graph:
        graph = self._graph
        for index in Overlay(graph, ()).postorder(range(len(graph.nodes)), self._operands):
            self._out.origin = graph.nodes[index].origin
            self._moved[index] = self._term(index, graph.nodes[index])
        return self._out.finished(graph, self._moved)

    def _loop_of(self, node: Node) -> Loop | None:
        return self._loops.get(self._owners.get(node.attrs[0], -1)) if node.op == PARAMETER else None

    def _operands(self, index: int) -> tuple[int, ...]:
        node = self._graph.nodes[index]
        return (loop.starts[node.attrs[1]],) if (loop := self._loop_of(node)) else node.args

    def _term(self, index: int, node: Node) -> int:
        args = tuple(self._moved[arg] for arg in node.args)
        if loop := self._loop_of(node):
            return self._on_entry(loop, node.attrs[1])
        if index in self._loops:
            return self._loop(self._loops[index])
        if index in self._ops or (node.op == CAPTURE and node.attrs[0] in self._owners):
            return args[0]
        if node.op == RESULT and node.args[0] in self._ops:
            return self._result(node.args[0], node.attrs[1])
        return self._out.add(node._replace(args=args))

    def _trip(self, loop: Loop) -> int | None:
        trips, test = loop.trips(), loop.editor.nodes[loop.test]
        if trips is None or (dtype := loop.editor.type_of(test.args[0]).dtype) not in ("s32", "s64"):
            return None
        return self._out.make("Trip", (), loop.body_scope, dtype) if trips < 1 << 31 else None

    def _on_entry(self, loop: Loop, position: int) -> int:
        """A counter is said in terms of the `Trip`."""
        out, start, counter = self._out, self._moved[loop.starts[position]], loop.counter(position)
        type, out.origin = out.type_of(start), loop.origin
        if loop.updates[position] == loop.carry(position):
            return start
        if not counter or type.shape or type.dtype not in ("s32", "s64") or (value := self._trip(loop)) is None:
            return out.add(Node("Carry", (start,), ((loop.body_scope, position),), type, loop.origin))
        if out.type_of(value) != type:
            value = out.make("Convert", [value], type.dtype)
        if counter.step != 1:
            value = out.make("Multiply", [value, out.splat(counter.step, type)])
        return out.make("Add", [value, start]) if counter.start else value

    def _is_a_carry(self, index: int, loop: Loop) -> bool:
        node = self._out.nodes[index]
        return bool(node.op == "Carry" and node.attrs[0][0] == loop.body_scope)

    def _loop(self, loop: Loop) -> int:
        out, entering = self._out, [self._on_entry(loop, at) for at in range(len(loop.starts))]
        pairs = zip(entering, loop.updates, strict=True)
        state = {own: self._moved[update] for own, update in pairs if self._is_a_carry(own, loop)}
        test, trip = self._moved[loop.test], self._trip(loop)
        if trip is not None:
            test = out.make("Compare", [trip, out.splat(loop.trips() or 0, out.type_of(trip))], "LT")
        return out.add(
            Node("Loop", (test, *state, *state.values()), (loop.body_scope,), out.type_of(test), loop.origin)
        )

    def _result(self, op: int, position: int) -> int:
        out, node = self._out, self._graph.nodes[op]
        if not (loop := self._loops.get(op)):
            chosen = (node.args[0], *node.args[1 + position :: node.attrs[1].regions[0][1]])
            args = tuple(self._moved[own] for own in chosen)
            return out.add(Node("Case", args, (), out.type_of(args[1]), node.origin))
        carry, counter = self._on_entry(loop, position), loop.counter(position)
        if not self._is_a_carry(carry, loop):
            if not counter:
                return carry
            type = out.type_of(carry)
            steps = out.make("Multiply", [out.splat(own, type) for own in (counter.step, loop.trips() or 0)])
            return out.make("Add", [self._moved[loop.starts[position]], steps])
        args = (carry, self._moved[loop.updates[position]], self._moved[op])
        return out.add(Node("Final", args, (), out.type_of(carry), loop.origin))
