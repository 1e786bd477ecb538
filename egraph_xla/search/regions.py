"""From loops and branches as terms back to the regions of a graph. The inverse of `loop_terms.py`."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from egraph_xla.ir.graph import (
    CAPTURE,
    CASE,
    FLOATING,
    OPAQUE,
    RESULT,
    ROOT,
    STRUCTURAL,
    WRITTEN_ANEW,
    Graph,
    Node,
    OpaqueOp,
    Scope,
)
from egraph_xla.ir.types import UNMODELLED
from egraph_xla.language.helpers.loops import variable_of
from egraph_xla.ops import ShapeError
from egraph_xla.transforms.editor import Editor
from egraph_xla.transforms.loops import Loop

_OPEN_LOOP = Scope(ROOT, False, 8.0, depends_on_data=True)


class _Place(NamedTuple):
    values: dict[int, int]  # the new node of each term that can be read here
    fence: int  # the innermost new branch around it


def with_regions(terms: Graph, source: Graph) -> Graph:
    """`source` is what the terms were read from. Raises ShapeError if a variable is outside its loop."""
    writer, place = _Writer(terms, source), _Place({}, ROOT)
    writer.write([*terms.roots, *(at for at, node in enumerate(terms.nodes) if node.op in STRUCTURAL)], place)
    return writer.out.finished(terms, place.values)


class _Writer:
    def __init__(self, terms: Graph, source: Graph) -> None:
        self._nodes, self.out, self._old_scopes = terms.nodes, Editor(terms.scopes), terms.scopes
        self._old_cases = {node.origin for node in source.nodes if node.op == OPAQUE and node.attrs[1].name == CASE}
        self._read: list[int] = []  # the scope of each value that was asked for
        self._open: list[frozenset[int]] = []
        for node in terms.nodes:
            own = frozenset[int]().union(*(self._open[arg] for arg in node.args), variable_of(node.op, node.attrs))
            self._open.append(own - {self._number(node)} if node.op == "Final" else own)

    def _number(self, final: Node) -> int:
        carry, loop = (self._nodes[arg] for arg in final.args[::2])
        if (carry.op, loop.op) != ("Carry", "Loop") or carry.attrs[0][0] != loop.attrs[0]:
            raise ShapeError("a `Final` takes a `Carry`, its next value and its `Loop`")
        return int(loop.attrs[0])

    def write(self, roots: Iterable[int], place: _Place) -> list[int]:
        roots = list(roots)
        due, groups = self._due(roots, place), defaultdict[object, list[int]](list)
        for index in due:
            groups[self._group(index)].append(index)
        for index in (own for own in due if own not in place.values):
            node = self._nodes[index]
            if node.op in ("Final", "Case"):
                write = self._write_loop if node.op == "Final" else self._write_case
                write([own for own in groups[self._group(index)] if own not in place.values], place)
            elif variable_of(node.op, node.attrs):
                raise ShapeError(f"a `{node.op}` is used where nothing gives it a value")
            else:
                place.values[index] = self.out.add(node._replace(args=tuple(self._values(node.args, place))))
        return self._values(roots, place)

    def _due(self, roots: Sequence[int], place: _Place) -> list[int]:
        """What is computed at this place: not what lies within a further loop, nor what only a branch needs."""
        seen, pending, due = set(), [(root, frozenset[int]()) for root in roots], set()
        while pending:
            index, inner = state = pending.pop()
            is_here = inner.isdisjoint(self._open[index])
            if state in seen or (is_here and index in place.values):
                continue
            seen.add(state)
            due |= {index} if is_here else set()
            node = self._nodes[index]
            if node.op == "Final":
                live = self._live([index])
                needs = (*live, *live.values(), self._nodes[node.args[2]].args[0])
                pending += [(own, inner | {self._number(node)}) for own in needs]
            else:
                pending += [(arg, inner) for arg in (node.args[:1] if node.op == "Case" else node.args)]
        return sorted(due)

    def _state(self, final: Node) -> dict[int, int]:
        state = self._nodes[final.args[2]].args[1:]
        return dict(zip(state[: len(state) // 2], state[len(state) // 2 :], strict=True))

    def _group(self, index: int) -> object:
        """Those of one group are the results of one op."""
        node = self._nodes[index]
        if node.op == "Final":
            return node.args[2:] if self._state(node).get(node.args[0]) == node.args[1] else node.args
        return (CASE, node.args[0], len(node.args)) if node.op == "Case" else index

    def _live(self, finals: Sequence[int]) -> dict[int, int]:
        """The next value of each carry that these results and the test depend on."""
        first = self._nodes[finals[0]]
        state, number = self._state(first) | {first.args[0]: first.args[1]}, self._number(first)
        seen, pending = set[int](), [self._nodes[first.args[2]].args[0], *(self._nodes[own].args[0] for own in finals)]
        while pending:
            if (index := pending.pop()) not in seen and number in self._open[index]:
                seen.add(index)
                pending += [state[index]] if index in state else self._nodes[index].args
        return {own: update for own, update in state.items() if own in seen}

    def _cone(self, roots: Iterable[int], known: Collection[int]) -> set[int]:
        found, pending = set[int](), list(roots)
        while pending:
            if (index := pending.pop()) not in found and index not in known:
                found.add(index)
                pending += self._nodes[index].args
        return found

    def _values(self, indices: Iterable[int], place: _Place) -> list[int]:
        out, found = self.out, []
        for value in (place.values[index] for index in indices):
            self._read.append(scope := out.scope_of[value])
            if place.fence != ROOT and FLOATING < scope < place.fence:
                value = out.add(Node(CAPTURE, (value,), (place.fence,), out.type_of(value)))
            found.append(value)
        return found

    def _outer(self, first_scope: int, since: int, place: _Place) -> int:
        """The outermost scope that has all that a new op reads."""
        return max([place.fence, *(own for own in self._read[since:] if own < first_scope)])

    def _write_loop(self, finals: list[int], place: _Place) -> None:
        out, first, since, live = self.out, self._nodes[finals[0]], len(self._read), self._live(finals)
        number, test = self._number(first), self._nodes[first.args[2]].args[0]
        within = (self._nodes[own] for own in self._cone([test, *live.values()], ()))
        trips = dict.fromkeys(own for own in within if own.op == "Trip" and own.attrs[0] == number)
        counters = sorted(self._nodes.index(own) for own in trips)
        out.origin = first.origin
        starts = [out.splat(0, self._nodes[own].type) for own in counters]
        starts += self._values((self._nodes[own].args[0] for own in live), place)
        scope = len(out.scopes)
        out.scopes += [self._scope_of_a_loop(number, test)] * 2
        loop = Loop(out, ROOT, scope, scope + 1, tuple(starts), 0, (), (), frozenset(), first.origin)

        def within_region(scope: int) -> _Place:
            outer = {own: value for own, value in place.values.items() if number not in self._open[own]}
            entering = {own: loop.carry(at, scope) for at, own in enumerate((*counters, *live))}
            return _Place(outer | entering, place.fence)

        (goes_on,), updates = (
            self.write([test], within_region(scope)),
            self.write(live.values(), within_region(scope + 1)),
        )
        out.origin, outer = first.origin, self._outer(scope, since, place)
        steps = [
            out.make("Add", [loop.carry(at), out.splat(1, out.type_of(starts[at]))]) for at in range(len(counters))
        ]
        out.scopes[scope : scope + 2] = [out.scopes[scope]._replace(parent=outer)] * 2
        positions = {own: len(counters) + list(live).index(self._nodes[own].args[0]) for own in finals}
        results = (
            replace(loop, outer=outer, test=goes_on, updates=(*steps, *updates)).closed(positions.values()).results
        )
        place.values.update({own: results[at] for own, at in positions.items()})

    def _scope_of_a_loop(self, number: int, test: int) -> Scope:
        compare = self._nodes[test]
        if compare.attrs == ("LT",) and [self._nodes[arg].op for arg in compare.args] == ["Trip", "Constant"]:
            return Scope(ROOT, False, max(1.0, float(self._nodes[compare.args[1]].attrs[0].first)))
        return self._old_scopes[number]._replace(depends_on_data=True) if number < len(self._old_scopes) else _OPEN_LOOP

    def _write_case(self, group: list[int], place: _Place) -> None:
        """One that needs another of its group is left for an op of its own."""
        cases = [own for own in group if self._cone(self._nodes[own].args, place.values).isdisjoint(group)]
        out, first, since, start = self.out, self._nodes[cases[0]], len(self._read), len(self.out.scopes)
        args, count, regions = self._values(first.args[:1], place), len(first.args) - 1, []
        # The reader weighs each branch in full, and so a case that was read must be priced as before.
        weight = 1.0 if first.origin in self._old_cases else 1 / count
        for branch in range(1, 1 + count):
            regions.append((scope := len(out.scopes), len(cases)))
            out.scopes.append(Scope(ROOT, True, weight))
            args += self.write((self._nodes[own].args[branch] for own in cases), _Place({**place.values}, scope))
        outer = self._outer(start, since, place)
        for scope, _ in regions:
            out.scopes[scope] = out.scopes[scope]._replace(parent=outer)
        attrs = outer, OpaqueOp(CASE, WRITTEN_ANEW, 1, tuple(regions))
        opaque = out.add(Node(OPAQUE, tuple(args), attrs, UNMODELLED, first.origin))
        for at, own in enumerate(cases):
            place.values[own] = out.add(Node(RESULT, (opaque,), (outer, at), self._nodes[own].type, first.origin))
