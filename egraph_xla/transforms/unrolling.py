"""Runs several steps of a loop in each trip. A GPU's host starts every trip, and XLA fuses nothing across trips."""

from collections.abc import Sequence
from dataclasses import replace

from egraph_xla.ir.graph import OPAQUE, RESULT, Graph
from egraph_xla.transforms.loops import Loop, Replacement, with_loops_changed
from egraph_xla.transforms.steps import MOST_TRIPS, Steps
from egraph_xla.transforms.transform import Context, Transform

_MOST_OPS, _MOST_STEPS = 1200, 16  # in one trip; XLA's compile time grows with both
_STEPS_BETWEEN_TESTS = 4  # all but one may be wasted


def _unrolled(graph: Graph, context: Context) -> Graph | None:
    return with_loops_changed(graph, context.sites, _unroll)


def _tested_less_often(graph: Graph, context: Context) -> Graph | None:
    return with_loops_changed(graph, context.sites, _test_less_often)


COUNTED_LOOPS = Transform(
    "unroll-loops",
    "Run several steps of a counted loop in each trip, and write what they collect as one block.",
    _unrolled,
    prior=0.7,
    least_saving=0.3,
    targets=("gpu",),
)
OPEN_LOOPS = Transform(
    "test-less-often",
    "Run several steps of a `while` between the tests that the host waits for, and drop those past its end.",
    _tested_less_often,
    targets=("gpu",),
)


def _steps_that_fit(loop: Loop) -> int:
    nodes = [loop.editor.nodes[index] for index in loop.inside()]
    has_regions = any(node.op == OPAQUE and node.attrs[1].regions for node in nodes)
    return 0 if loop.effects or has_regions else min(_MOST_STEPS, _MOST_OPS // max(1, len(nodes)))


def _unroll(loop: Loop) -> Replacement | None:
    trips = loop.trips() or 0
    if (most := min(trips, _steps_that_fit(loop))) < 2 or trips > MOST_TRIPS:
        return None
    count, steps = min(range(most, most // 2, -1), key=lambda own: trips % own), Steps(loop, trips)
    first = _after_steps(steps, loop.starts, trips % count, loop.outer)
    updates = _after_steps(steps, [loop.carry(at) for at in range(len(loop.starts))], count, loop.body_scope)
    return _with_fewer_trips(replace(loop, starts=tuple(first)).with_updates(updates), count)


def _after_steps(steps: Steps, starts: Sequence[int], count: int, scope: int) -> list[int]:
    loop, editor, values, copies = steps.loop, steps.editor, list(starts), list[dict[int, int]]()
    for _ in range(count):
        copies.append(new := _copied(loop, loop.body_scope, loop.updates, values, scope))
        values = [new.get(update, update) for update in loop.updates]
    for at, (row, axis, falls) in steps.collected().items() if count > 1 else ():
        update = editor.nodes[loop.updates[at]]
        lowest, *others = copies if falls == steps.is_reversed else reversed(copies)
        block, editor.origin = lowest.get(row, row), update.origin
        for new in others:
            block = editor.make("Concatenate", [block, new.get(row, row)], axis)
        values[at] = editor.make(update.op, [starts[at], block, lowest[update.args[2]]], axis)
    return values


def _test_less_often(loop: Loop) -> Replacement | None:
    """A step past the end sees values that the loop never gave its body, so an unknown op rules it out."""
    editor, count = loop.editor, min(_STEPS_BETWEEN_TESTS, _steps_that_fit(loop))
    is_open = editor.scopes[loop.body_scope].depends_on_data
    if count < 2 or not is_open or any(editor.nodes[index].op == OPAQUE for index in loop.inside()):
        return None
    values = list(loop.updates)
    for _ in range(count - 1):
        goes_on = _copied(loop, loop.test_scope, [loop.test], values, loop.body_scope).get(loop.test, loop.test)
        new, editor.origin = _copied(loop, loop.body_scope, loop.updates, values, loop.body_scope), loop.origin
        values = [
            editor.make("Select", [editor.broadcast(goes_on, (), editor.type_of(old).shape), new.get(own, own), old])
            for own, old in zip(loop.updates, values, strict=True)
        ]
    return _with_fewer_trips(loop.with_updates(values), count)


def _copied(loop: Loop, region: int, roots: Sequence[int], values: Sequence[int], scope: int) -> dict[int, int]:
    """What each node of a region becomes in `scope`, with these values for the carries."""
    editor, new = loop.editor, {loop.carry(at, region): value for at, value in enumerate(values)}
    for index in (own for own in loop.inside(roots) if own not in new):
        node = editor.nodes[index]
        node = node._replace(attrs=(scope, *node.attrs[1:])) if node.op in (OPAQUE, RESULT) else node
        new[index] = editor.copy(node, [new.get(arg, arg) for arg in node.args])
    return new


def _with_fewer_trips(loop: Loop, factor: int) -> Replacement:
    for number in (loop.test_scope, loop.body_scope):
        scope = loop.editor.scopes[number]
        loop.editor.scopes[number] = scope._replace(trips=max(1.0, scope.trips // factor))
    return loop.closed(loop.used)
