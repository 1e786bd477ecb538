"""A while loop by its carries: what each is, how often the loop runs, and the loop with other carries."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from egraph_xla.ir.dtypes import integer_range, is_integer
from egraph_xla.ir.graph import OPAQUE, PARAMETER, RESULT, WHILE, WRITTEN_ANEW, Graph, Node, OpaqueOp, Scope
from egraph_xla.ir.types import UNMODELLED, TensorType
from egraph_xla.transforms.editor import Editor
from egraph_xla.transforms.sites import Sites

INDEX = TensorType("s32", ())
RARELY = 0.01  # the trips of a loop behind a check, for the cost model


class Counter(NamedTuple):
    start: int
    step: int


class Replacement(NamedTuple):
    results: Mapping[int, int]  # by position, at least for those that are used
    loop: int | None = None  # what later effects wait for


@dataclass(frozen=True)
class Loop:
    editor: Editor
    outer: int  # the scope that it runs in
    test_scope: int
    body_scope: int
    starts: tuple[int, ...]
    test: int
    updates: tuple[int, ...]
    effects: tuple[int, ...]  # the last of those before it, and of those within it
    used: frozenset[int]  # the positions whose final values are needed
    origin: int

    @staticmethod
    def counted(editor: Editor, outer: int, trips: float, start: int, step: int, limit: int) -> "Loop":
        """A new loop, whose only carry counts from the node `start`. `trips` is for the cost model."""
        test_scope, type = len(editor.scopes), editor.type_of(start)
        editor.scopes += [Scope(outer, False, trips)] * 2
        loop = Loop(editor, outer, test_scope, test_scope + 1, (), 0, (), (), frozenset(), editor.origin)
        loop = loop.with_carry(start, lambda count: editor.make("Add", [count, editor.splat(step, type)]))
        return loop.with_test(editor.make("Compare", [loop.carry(0, test_scope), editor.splat(limit, type)], "LT"))

    def carry(self, position: int, scope: int | None = None) -> int:
        """Its value on entering the body."""
        place = (self.body_scope if scope is None else scope, position)
        return self.editor.add(Node(PARAMETER, (), place, self.editor.type_of(self.starts[position])))

    def is_inside(self, index: int) -> bool:
        return self.editor.scope_of[index] >= self.test_scope

    def inside(self, roots: Iterable[int] | None = None) -> list[int]:
        """The nodes within it that `roots` need; by default, all of them."""
        return self.editor.cone((self.test, *self.updates, *self.effects) if roots is None else roots, self.is_inside)

    def position_of(self, index: int) -> int | None:
        node = self.editor.nodes[index]
        return node.attrs[1] if node.op == PARAMETER and node.attrs[0] in (self.test_scope, self.body_scope) else None

    def _integer(self, index: int) -> int | None:
        node = self.editor.nodes[index]
        is_number = node.op == "Constant" and is_integer(node.type.dtype) and node.attrs[0].is_splat
        return node.attrs[0].first if is_number else None

    def counter(self, position: int) -> Counter | None:
        """If the carry is an integer that goes from a constant in constant steps."""
        update, own = self.editor.nodes[self.updates[position]], self.carry(position)
        if update.op not in ("Add", "Subtract") or own not in update.args[: 1 + (update.op == "Add")]:
            return None
        start, step = self._integer(self.starts[position]), self._integer(update.args[update.args[0] == own])
        return None if start is None or step is None else Counter(start, step if update.op == "Add" else -step)

    def trips(self) -> int | None:
        """Exact, unlike a scope's weight: it can be 0, and is None if the counter would wrap around."""
        test = self.editor.nodes[self.test]
        if test.op != "Compare":
            return None
        mirrored = {"LT": "GT", "LE": "GE", "GT": "LT", "GE": "LE"}
        for (own, other), direction in ((test.args, test.attrs[0]), (test.args[::-1], mirrored.get(test.attrs[0]))):
            position, limit = self.position_of(own), self._integer(other)
            counter = None if position is None else self.counter(position)
            if counter and limit is not None and direction in mirrored:
                sign = 1 if direction in ("LT", "LE") else -1
                distance = sign * (limit - counter.start) + (direction in ("LE", "GE"))
                if distance <= 0 or sign * counter.step <= 0:
                    return 0 if distance <= 0 else None
                count = -(-distance // abs(counter.step))
                low, high = integer_range(self.editor.type_of(own).dtype)
                return count if low <= counter.start + count * counter.step <= high else None
        return None

    def with_carry(self, start: int, update: Callable[[int], int]) -> "Loop":
        """With one more, at the end. `update` is given its value on entering the body."""
        longer = replace(self, starts=(*self.starts, start))
        return replace(longer, updates=(*self.updates, update(longer.carry(len(self.starts)))))

    def with_stack(self, type: TensorType, rows: int, start: int, axis: int) -> "Loop":
        """With one more carry, into which each step writes `rows`."""
        editor = self.editor
        return self.with_carry(
            editor.splat(0, type), lambda own: editor.make("DynamicUpdateSlice", [own, rows, start], axis)
        )

    def with_test(self, test: int) -> "Loop":
        return replace(self, test=test)

    def with_updates(self, updates: Iterable[int]) -> "Loop":
        return replace(self, updates=tuple(updates))

    def substituted(self, replacements: Mapping[int, int]) -> "Loop":
        new = self.editor.substituted(self.inside(), replacements)
        updates, effects = (tuple(new.get(index, index) for index in own) for own in (self.updates, self.effects))
        return replace(self, test=new.get(self.test, self.test), updates=updates, effects=effects)

    def live(self, wanted: Iterable[int]) -> list[int]:
        """The carries that the test, the effects and the final values at `wanted` depend on."""
        found, seen = set(wanted), set[int]()
        pending = [self.test, *self.effects, *(self.updates[position] for position in found)]
        while pending:
            if (index := pending.pop()) not in seen and self.is_inside(index):
                seen.add(index)
                pending += self.editor.nodes[index].args
                if (position := self.position_of(index)) is not None:
                    found.add(position)
                    pending.append(self.updates[position])
        return sorted(found)

    def closed(self, wanted: Iterable[int]) -> Replacement:
        """Adds it to the graph, without the carries that are dead."""
        editor, live = self.editor, self.live(wanted)
        short = replace(
            self, starts=tuple(self.starts[at] for at in live), updates=tuple(self.updates[at] for at in live)
        )
        scopes = (self.test_scope, self.body_scope)
        loop = short.substituted(
            {self.carry(old, s): short.carry(at, s) for at, old in enumerate(live) for s in scopes}
        )
        description = OpaqueOp(WHILE, WRITTEN_ANEW, len(live), ((self.test_scope, 1), (self.body_scope, len(live))))
        args = (*loop.starts, loop.test, *loop.updates, *loop.effects)
        opaque = editor.add(Node(OPAQUE, args, (self.outer, description), UNMODELLED, self.origin))
        results = {
            old: editor.add(Node(RESULT, (opaque,), (self.outer, at), editor.type_of(self.starts[old]), self.origin))
            for at, old in enumerate(live)
        }
        return Replacement(results, opaque)


def is_plain_loop(graph: Graph, node: Node) -> bool:
    """Whether it is a loop with no attributes, on one device, that carries arrays alone."""
    if node.op != OPAQUE or node.attrs[1].name != WHILE:
        return False
    body = graph.scopes[node.attrs[1].regions[1][0]]
    starts = node.args[: node.attrs[1].operands]
    return not (body.fenced or body.partitioned) and all(graph.nodes[start].type != UNMODELLED for start in starts)


def loop_of(editor: Editor, node: Node, args: Sequence[int], used: Iterable[int]) -> Loop:
    (test_scope, _), (body_scope, count) = node.attrs[1].regions
    starts, updates, effects = args[:count], args[count + 1 : 2 * count + 1], args[2 * count + 1 :]
    scopes = node.attrs[0], test_scope, body_scope
    return Loop(editor, *scopes, (*starts,), args[count], (*updates,), (*effects,), frozenset(used), node.origin)


def with_loops_changed(graph: Graph, sites: Sites, change: Callable[[Loop], Replacement | None]) -> Graph | None:
    """Inner loops come first. None if `change` leaves them all."""
    if not any(is_plain_loop(graph, node) for node in graph.nodes):
        return None
    used: dict[int, set[int]] = defaultdict(set)
    for node in graph.nodes:
        if node.op == RESULT:
            used[node.args[0]].add(node.attrs[1])
    editor, moved, replaced = Editor(graph.scopes), dict[int, int](), dict[int, Replacement]()
    for index, node in enumerate(graph.nodes):
        if node.op == RESULT and node.args[0] in replaced:
            moved[index] = replaced[node.args[0]].results[node.attrs[1]]
            continue
        args, editor.origin = [moved[arg] for arg in node.args], node.origin
        found = change(loop_of(editor, node, args, used[index])) if is_plain_loop(graph, node) else None
        if found and sites.admit(node.origin):
            replaced[index] = found
            moved |= {} if found.loop is None else {index: found.loop}
        else:
            moved[index] = editor.add(node._replace(args=tuple(args)))
    return editor.finished(graph, moved) if replaced else None
