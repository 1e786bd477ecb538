"""Carries that a loop updates alike become one array, so that one kernel does the work of many."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from egraph_xla.ir.graph import STRUCTURAL
from egraph_xla.ops import OPS, Trait, ops_with
from egraph_xla.ops.batching import LAST
from egraph_xla.options import TARGETS
from egraph_xla.transforms.batching import Batcher, can_batch
from egraph_xla.transforms.editor import Editor
from egraph_xla.transforms.loops import Loop, Replacement, with_loops_changed
from egraph_xla.transforms.transform import RARELY_LOSES, Transform

_FEWEST_LANES = 4
_LARGEST_LANE = 64  # elements that a step writes
_DEEPEST = 200
_LEAST_SHRINKING = 0.7  # of the body's ops
_VIEWS = ops_with(Trait.VIEW)


def _pack(loop: Loop) -> Replacement | None:
    return _Packer(loop).pack() if len(loop.starts) > _FEWEST_LANES else None


PACKED_CARRIES = Transform(
    "pack-carries",
    "Join the small carries that a loop updates alike into one array.",
    lambda graph, context: with_loops_changed(graph, context.sites, _pack),
    RARELY_LOSES,
    targets=TARGETS,
    is_for_xla=True,
)


class _Packer:
    def __init__(self, loop: Loop) -> None:
        self._loop, self._editor, self._nodes = loop, loop.editor, loop.editor.nodes
        self._copies_much = False
        self._packs: dict[tuple[int, ...], int] = {}
        # Nodes of one kind are computed by the same ops, from whichever carries and outer values.
        self._numbers: dict[Hashable, int] = {}
        self._kinds: dict[int, int] = {}
        for index in loop.inside(loop.updates):
            node = self._nodes[index]
            parts = () if node.op in STRUCTURAL else (node.attrs, *map(self._kind, self._operands(index)))
            self._kinds[index] = self._numbers.setdefault((node.op, node.type, parts), len(self._numbers))

    def _kind(self, index: int) -> int:
        return self._kinds.get(index, -1)

    def _operands(self, index: int) -> Sequence[int]:
        node = self._nodes[index]
        record = OPS[node.op]
        commutes = record.elementwise and Trait.SYMMETRIC in record.traits and not node.attrs
        return sorted(node.args, key=self._kind) if commutes and node.op not in ("Maximum", "Minimum") else node.args

    def _is_small(self, position: int) -> bool:
        update = self._nodes[self._loop.updates[position]]
        written = self._nodes[update.args[1]] if update.op == "DynamicUpdateSlice" else update
        fits = update.type.size <= _LARGEST_LANE * (self._loop.trips() or 1)
        return (
            0 < written.type.size <= _LARGEST_LANE
            and fits
            and update.op not in STRUCTURAL
            and not self._loop.counter(position)
        )

    def pack(self) -> Replacement | None:
        old, editor, alike = self._loop, self._editor, defaultdict[int, list[int]](list)
        for position in old.live(old.used):
            if old.updates[position] in self._kinds and self._is_small(position):
                alike[self._kinds[old.updates[position]]].append(position)
        groups = dict(enumerate((own for own in alike.values() if len(own) >= _FEWEST_LANES), len(old.starts)))
        if not groups:
            return None
        loop, lanes = old, dict[int, int]()
        for place, group in groups.items():
            loop = loop.with_carry(_stacked(editor, [old.starts[at] for at in group]), lambda own: own)
            self._packs[tuple(map(old.carry, group))] = loop.carry(place)
            for scope in (old.test_scope, old.body_scope):
                lanes |= {
                    old.carry(at, scope): _lane(editor, loop.carry(place, scope), n) for n, at in enumerate(group)
                }
        updates = [self._pack(tuple(old.updates[at] for at in group), 0) for group in groups.values()]
        loop = loop.with_updates((*map(self._with_padded_lanes_packed, old.updates), *updates)).substituted(lanes)
        places = {at: (place, lane) for place, group in groups.items() for lane, at in enumerate(group)}
        wanted = {places[at][0] if at in places else at for at in old.used}
        if self._copies_much or self._work(loop, wanted) > _LEAST_SHRINKING * self._work(old, old.used):
            return None
        closed = loop.closed(wanted)
        results = {at: _lane(editor, closed.results[places[at][0]], places[at][1]) for at in old.used & places.keys()}
        return Replacement({**closed.results, **results}, closed.loop)

    def _with_padded_lanes_packed(self, update: int) -> int:
        """The gradient of `rates[i]` adds each lane by itself, padded with zeros to the whole vector."""
        editor, base, lanes = self._editor, update, dict[int, int]()
        while self._nodes[base].op == "Add" and self._nodes[base].type.rank == 1:
            args = self._nodes[base].args
            own = [(arg, self._nodes[pad]) for arg, pad in (args, args[::-1]) if self._is_padded_lane(pad)]
            if not own or own[0][1].attrs[0][0] in lanes:
                break
            base, pad = own[0]
            lanes[pad.attrs[0][0]] = editor.reshape(pad.args[0], ())
        type = self._nodes[update].type
        if len(lanes) < _FEWEST_LANES or max(lanes) - min(lanes) >= len(lanes):
            return update
        pack, zero = self._pack(tuple(lanes[at] for at in sorted(lanes)), 0), editor.splat(0, type.with_shape(()))
        whole = editor.make("Pad", [pack, zero], (min(lanes),), (type.size - 1 - max(lanes),), (0,))
        # The padding of the other lanes turned -0 into +0.
        return editor.make("Add", [editor.make("Add", [base, whole]), editor.splat(0, type)])

    def _is_padded_lane(self, index: int) -> bool:
        node = self._nodes[index]
        if node.op != "Pad" or self._nodes[node.args[0]].type.size != 1 or min(*node.attrs[0], *node.attrs[1]) < 0:
            return False
        fill = self._nodes[node.args[1]]
        return fill.op == "Constant" and not any(fill.attrs[0].data)

    def _work(self, loop: Loop, wanted: frozenset[int] | set[int]) -> int:
        roots = (loop.test, *loop.effects, *(loop.updates[at] for at in loop.live(wanted)))
        return sum(self._nodes[index].op not in _VIEWS for index in loop.inside(roots))

    def _pack(self, lanes: tuple[int, ...], depth: int) -> int:
        """The lanes side by side, along a last axis."""
        if lanes not in self._packs:
            node, batcher = self._nodes[lanes[0]], Batcher(self._editor, len(lanes), LAST)
            is_alike = len(set(map(self._kind, lanes))) == 1 and lanes[0] in self._kinds and node.op not in STRUCTURAL
            columns = list(zip(*map(self._operands, lanes), strict=True)) if is_alike and depth < _DEEPEST else []
            varies = [len(set(column)) > 1 for column in columns]
            types = [{self._editor.type_of(arg) for arg in column} for column in columns]
            if (
                any(varies)
                and all(len(own) == 1 for own in types)
                and can_batch(node, [t.pop() for t in types], varies)
            ):
                args = [self._pack(c, depth + 1) if own else c[0] for c, own in zip(columns, varies, strict=True)]
                self._editor.origin = node.origin
                self._packs[lanes] = batcher.make(node.op, args, varies, node.attrs)
            else:
                # Joining the lanes copies them: in each step, or once if they come from outside.
                steps = 1 if any(map(self._loop.is_inside, lanes)) else self._loop.trips() or 1
                self._copies_much |= node.type.size > _LARGEST_LANE * steps
                self._packs[lanes] = _stacked(self._editor, lanes)
        return self._packs[lanes]


def _lane(editor: Editor, pack: int, lane: int) -> int:
    return editor.index(pack, editor.type_of(pack).rank - 1, lane)


def _stacked(editor: Editor, lanes: Sequence[int]) -> int:
    if len(set(lanes)) == 1:
        return Batcher(editor, len(lanes), LAST).spread(lanes[0])
    part = editor.nodes[lanes[0]]
    part = editor.nodes[part.args[0]] if part.op == "Reshape" else part
    shape = editor.type_of(lanes[0]).shape
    is_cut = part.op == "Slice" and editor.type_of(part.args[0]).shape == (*shape, len(lanes))
    if is_cut and all(lane == _lane(editor, part.args[0], at) for at, lane in enumerate(lanes)):
        return part.args[0]
    whole, *columns = (editor.reshape(lane, (*shape, 1)) for lane in lanes)
    for column in columns:
        whole = editor.make("Concatenate", [whole, column], len(shape))
    return whole
