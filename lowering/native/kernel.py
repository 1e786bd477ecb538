"""A graph as the functions of a kernel: its loops and branches, and which buffer holds each value."""

import contextlib
import itertools
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from egraph_xla.ir.graph import CAPTURE, OPAQUE, PARAMETER, ROOT, WHILE, Graph, Node
from egraph_xla.ir.types import TensorType
from egraph_xla.lowering.native import abi
from egraph_xla.lowering.native.abi import Aliases
from egraph_xla.lowering.native.arrays import Stored
from egraph_xla.lowering.native.builder import Builder, Routine
from egraph_xla.lowering.native.coder import Coder
from egraph_xla.lowering.native.epilogues import Epilogue
from egraph_xla.lowering.native.indices import At, Index
from egraph_xla.lowering.native.machine import Processor
from egraph_xla.lowering.native.mapping import Mapping
from egraph_xla.lowering.native.memory import Buffer
from egraph_xla.lowering.native.nests import Place
from egraph_xla.lowering.native.preparing import prepared
from egraph_xla.lowering.native.schedule import Schedule, Step, regions_of
from egraph_xla.ops import OPS
from egraph_xla.ops.kernels import Forms, size_of_work
from egraph_xla.transforms.loops import INDEX

_LARGEST_FUNCTION = 2500  # instructions; LLVM's time grows faster than a function does
_SMALLEST_ROUTINE = 1024  # elements of a step, beside which a call costs little
_FREE, _UNUSED = -1, -2  # as nodes: what an empty buffer holds, and a result that nothing reads
_SMALLEST_ALIASED = 256  # bytes. XLA may have to copy such an argument first, which costs more than we would.


class Source(NamedTuple):
    """A kernel that is ready for LLVM."""

    ir: str
    scratch_bytes: int  # its last result is that much memory to work in
    aliases: Aliases


def write_kernel(graph: Graph, forms: Forms, processor: Processor, spare: Aliases = ()) -> Source:
    """Each `spare` argument is where XLA wants that result anyway, as after a donation."""
    builder = Builder()
    return _Writer(prepared(graph, processor), builder, Coder(builder, processor, forms)).write(spare)


class _Scope:
    """The buffers that one run of a scope may overwrite, and from which of its steps on."""

    def __init__(self, steps: Sequence[Step], at_the_end: Iterable[int]) -> None:
        self.last_read = {own: position for position, step in enumerate(steps) for own in step.reads}
        self.last_read |= dict.fromkeys(at_the_end, len(steps))
        self.holders: dict[Buffer, int] = {}  # the node that each holds now
        self.wanted: dict[int, Buffer] = {}  # where a node should be, so that no copy is needed at the end
        self.position = 0

    def claim(self, buffer: Buffer, index: int) -> Buffer:
        self.holders[buffer], self.last_read[index] = index, max(self.position, self.last_read.get(index, _FREE))
        return buffer

    def is_last_use(self, index: int, buffer: Buffer) -> bool:
        return self.holders.get(buffer) == index and self.last_read.get(index, _FREE) <= self.position

    def is_free(self, buffer: Buffer) -> bool:
        return self.last_read.get(self.holders.get(buffer, _FREE), _FREE) < self.position


class _Writer:
    def __init__(self, graph: Graph, builder: Builder, code: Coder) -> None:
        self._graph, self._nodes, self._schedule = graph, graph.nodes, Schedule(graph)
        self._builder, self._code = builder, code
        self._arrays: dict[int, Any] = {}
        self._routines: dict[Hashable, Routine] = {}
        self._parameters = {node.attrs: index for index, node in enumerate(self._nodes) if node.op == PARAMETER}

    def write(self, spare: Aliases) -> Source:
        builder, results, overwritten = self._builder, self._graph.results, self._overwritten_arguments(spare)
        sizes = [self._nodes[own].type.nbytes for own in results]
        outs = [builder.buffer(size, abi.address("results", at)) for at, size in enumerate(sizes)]
        for (scope, position), index in self._parameters.items():
            if index in overwritten:
                self._found_in(outs[overwritten[index]], index)
            elif scope == ROOT:
                self._found_in(builder.buffer(0, abi.address("arguments", position)), index)
        self._scope(ROOT, results, outs, {outs[at]: index for index, at in overwritten.items()})
        functions, scratch_bytes = builder.finished()
        aliases = tuple((at, self._nodes[index].attrs[1]) for index, at in overwritten.items())
        return Source(abi.with_entry(functions, sizes, scratch_bytes), scratch_bytes, aliases)

    def write_block(self, mapping: Mapping, wholes: Sequence[TensorType], buffers: Sequence[Buffer]) -> None:
        """The buffers are those of the whole results, and then those of the parameters."""
        for (scope, position), index in self._parameters.items():
            if scope == ROOT:
                self._found_in(buffers[len(wholes) + position], index)
        self._scope(ROOT, self._graph.results, [], {})
        start: Any = Stored(self._builder, INDEX, buffers[-1]).finished()[()]
        first = Index.between(start, 0, (mapping.blocks - 1) * mapping.lanes)

        def store(block: Any, whole: Stored, axis: int | None) -> None:
            def move(at: Place) -> None:
                whole[[index + first if own == axis else index for own, index in enumerate(at)]] = block[at]

            whole.in_memory()
            is_due: Any = start.equals(0) if axis is None else self._code.constant(1, "pred")
            self._code.when(is_due, lambda: self._code.each(block.shape, move))

        for result, type, buffer, axis in zip(self._graph.results, wholes, buffers, mapping.axes, strict=False):
            store(self._array(result), Stored(self._builder, type, buffer), axis)

    def _mapped(self, node: Node, outs: Sequence[Stored]) -> None:
        (body, mapping), operands = node.attrs, [self._arrays[self._schedule.owner(arg)] for arg in node.args]
        write = partial(_Writer(body, self._builder, self._code.alone()).write_block, mapping, node.type.parts)
        routine = self._builder.routine(len(outs) + len(operands) + 1, write)
        buffers = [own.in_memory() for own in (*outs, *operands)]
        self._builder.call_in_threads(routine, buffers, mapping.blocks, mapping.lanes)

    def _overwritten_arguments(self, spare: Aliases) -> dict[int, int]:
        """Each with the result that is an update of it, or else with that which it is spare for."""
        found: dict[int, int] = {}
        for at, result in enumerate(self._graph.results):
            first, type = self._schedule.holders(result, ROOT)[-1], self._nodes[result].type
            node = self._nodes[first]
            if node.op == PARAMETER and node.type == type and type.nbytes >= _SMALLEST_ALIASED:
                found.setdefault(first, at)
        for at, position in spare:
            if at not in found.values() and (index := self._parameters.get((ROOT, position))) is not None:
                found.setdefault(index, at)
        return found

    def _found_in(self, buffer: Buffer, index: int) -> None:
        """Notes that the buffer now holds a node's value."""
        self._arrays[index] = Stored(self._builder, self._nodes[index].type, buffer).finished()

    def _array(self, index: int) -> Any:
        if index not in self._arrays:
            self._arrays[index] = self._computed(self._nodes[index])
        return self._arrays[index]

    def _computed(self, node: Node) -> Any:
        operands = list(map(self._array, node.args))
        if node.op == CAPTURE:
            return operands[0]
        record = OPS[node.op]
        arguments = *record.grouped(operands), *node.attrs
        return self._code.computed(node.type, lambda at: record.element(self._code, at, *arguments))

    def _scope(self, number: int, yields: Sequence[int], outs: Sequence[Buffer], holders: dict[Buffer, int]) -> None:
        """Leaves the `yields` in `outs`. It may overwrite the nodes in `holders`."""
        steps, builder = self._schedule.steps[number], self._builder
        scope = _Scope(steps, self._schedule.reads(yields))
        scope.holders = dict(holders)
        for value, out in zip(yields, outs, strict=False):
            scope.wanted |= dict.fromkeys(self._schedule.holders(value, number), out)
        with contextlib.ExitStack() as part:
            for scope.position, step in enumerate(steps):
                # A loop that starts in a fresh function has room for its body, and so keeps its carries in registers.
                is_a_region = self._nodes[step.nodes[0]].op == OPAQUE
                if builder.block.function.size > _LARGEST_FUNCTION / (2 if is_a_region else 1):
                    part.close()
                    part.enter_context(builder.outlined())
                self._step(step, scope)
        self._move(yields[: len(outs)], outs)

    def _move(self, values: Sequence[int], outs: Sequence[Buffer]) -> None:
        """All at once, so one that is read from another's destination is copied aside first."""
        moves = []
        for value, out in zip(values, outs, strict=True):
            array = self._array(self._schedule.owner(value))
            if isinstance(array, Stored) and array.buffer is out:
                array.in_memory()
            else:
                moves.append((value, out))
        overwritten, sources = {out for _, out in moves}, []
        for value, _ in moves:
            is_in_the_way = any(self._arrays[own].buffer in overwritten for own in self._schedule.reads([value]))
            sources.append(self._copy(value).finished() if is_in_the_way else self._array(value))
        for (value, out), source in zip(moves, sources, strict=True):
            array = Stored(self._builder, self._nodes[value].type, out)
            self._code.fill(array, source, is_closed=True)
            array.in_memory()

    def _copy(self, index: int, buffer: Buffer | None = None) -> Stored:
        copy = Stored(self._builder, self._nodes[index].type, buffer)
        self._code.fill(copy, self._array(index), is_closed=True)
        return copy

    def _buffer_for(self, index: int, type: TensorType, scope: _Scope, nest: Step | None = None) -> Buffer:
        """A `nest` may overwrite a value that it reads for the last time, if it reads each element where it writes."""
        buffer = scope.wanted.get(index)
        if buffer and not scope.is_free(buffer):
            holder = scope.holders[buffer]
            is_aligned = nest and holder in nest.aligned and holder not in (*nest.moved, *nest.nodes)
            buffer = (
                buffer
                if is_aligned and self._nodes[holder].type == type and scope.is_last_use(holder, buffer)
                else None
            )
        return scope.claim(buffer or self._builder.buffer(type.nbytes), index)

    def _taken_over(self, value: int, index: int, scope: _Scope, still_read: Collection[int]) -> Stored:
        """An array for the node `index` that starts as `value`: in its buffer if that is needed no more, or a copy."""
        owner, type = self._schedule.owner(value), self._nodes[value].type
        array = self._array(owner)
        if isinstance(array, Stored) and scope.is_last_use(owner, array.buffer) and owner not in still_read:
            scope.claim(array.buffer, index)
            return array.successor(type)
        return self._copy(value, self._buffer_for(index, type, scope))

    def _step(self, step: Step, scope: _Scope) -> None:
        index, node = step.nodes[0], self._nodes[step.nodes[0]]
        if node.op != OPAQUE:
            made, arrays = zip(*self._outputs(step, scope), strict=True)
            if node.op == "Kernel":
                self._mapped(node, arrays)
            elif self._is_large(step):
                is_needed = [step.shape is None or scope.last_read[own] > scope.position for own in made]
                self._call(step, arrays, is_needed)
                arrays = tuple(Stored(self._builder, own.type, own.buffer) for own in arrays)
            else:
                self._compute(step, arrays)
            self._arrays |= {own: array.finished() for own, array in zip(made, arrays, strict=True)}
            return
        op, results = node.attrs[1], self._schedule.outputs[index]
        outs = (self._loop if op.name == WHILE else self._branches if op.regions else self._identity)(
            node, results, scope
        )
        for at, own in results.items():
            self._found_in(outs[at], own)

    def _outputs(self, step: Step, scope: _Scope) -> list[tuple[int, Stored]]:
        """The arrays that a step writes, each with its node."""
        index, node = step.nodes[0], self._nodes[step.nodes[0]]
        if OPS[node.op].overwrites:
            return [(index, self._taken_over(node.args[0], index, scope, self._schedule.reads(node.args[1:])))]
        parts = self._schedule.outputs[index]
        types = [(parts.get(at, _UNUSED), own) for at, own in enumerate(node.type.parts)]
        found = []
        for own, type in types or [(own, self._nodes[own].type) for own in step.nodes]:
            is_in_place = step.shape is not None and self._nodes[own].op != "Reduce"
            buffer = self._buffer_for(own, type, scope, step if is_in_place else None)
            found.append((own, Stored(self._builder, type, buffer)))
        return found

    def _compute(self, step: Step, outs: Sequence[Stored]) -> None:
        if step.shape is None:
            return self._compute_whole(step.nodes[0], list(outs) if self._nodes[step.nodes[0]].type.parts else outs[0])
        if (product := self._schedule.products.get(step.nodes[0])) is not None:

            def finish(at: At) -> None:
                outs[0][at] = self._computed(self._nodes[step.nodes[0]])[at]

            self._arrays[product] = Epilogue(self._builder, self._nodes[product].type, step.shape, finish)
            return self._compute_whole(product, self._arrays[product])
        with self._code.one_nest(step.shape, step.over):
            for index, out in zip(step.nodes, outs, strict=True):
                node, self._arrays[index] = self._nodes[index], out
                if node.op == "Reduce":
                    OPS[node.op].compute(self._code, out, self._array(node.args[0]), *node.attrs)
                else:
                    self._code.fill(out, self._computed(node))

    def _compute_whole(self, index: int, out: Any) -> None:
        if (node := self._nodes[index]).type.nbytes:
            operands = OPS[node.op].grouped(list(map(self._array, node.args)))
            OPS[node.op].compute(self._code, out, *operands, *node.attrs)

    def _is_large(self, step: Step) -> bool:
        node = self._nodes[step.nodes[0]]
        work = size_of_work(node, [self._nodes[arg].type for arg in node.args])
        return max(work, math.prod(step.shape or ())) >= _SMALLEST_ROUTINE

    def _call(self, step: Step, outs: Sequence[Stored], is_needed: Sequence[bool]) -> None:
        """Equal steps, as of a network's layers, share their code."""
        form, read = self._schedule.form(step)
        passed = [*(self._arrays[own] for own in read), *itertools.compress(outs, is_needed)]

        def write(buffers: list[Buffer]) -> None:
            given = iter([Stored(self._builder, own.type, buffer) for own, buffer in zip(passed, buffers, strict=True)])
            outer, self._arrays = self._arrays, {own: next(given).finished() for own in read}
            inner = [
                next(given) if needed else self._code.array(own.type)
                for own, needed in zip(outs, is_needed, strict=True)
            ]
            for array in itertools.compress(inner, is_needed):
                array.in_memory()
            self._compute(step, inner)
            self._arrays = outer

        if (key := (form, *is_needed)) not in self._routines:
            self._routines[key] = self._builder.routine(len(passed), write)
        self._builder.call(self._routines[key], [own.in_memory() for own in passed])

    def _identity(self, node: Node, results: dict[int, int], scope: _Scope) -> dict[int, Buffer]:
        """A barrier; or an op with no operands, whose results are empty or undefined."""
        if not node.args:
            return {at: self._buffer_for(own, self._nodes[own].type, scope) for at, own in results.items()}
        return {at: self._taken_over(node.args[at], own, scope, ()).in_memory() for at, own in results.items()}

    def _loop(self, node: Node, results: dict[int, int], scope: _Scope) -> dict[int, Buffer]:
        (test_scope, (test,)), (body_scope, updates) = regions_of(node)
        inside, carries = self._schedule.reads_within(node), {}
        for at, start in enumerate(node.args[: len(updates)]):
            carries[at] = self._taken_over(start, results.get(at, _UNUSED), scope, inside).in_memory()

        def enter(number: int) -> dict[Buffer, int]:
            held = {out: own for at, out in carries.items() if (own := self._parameters.get((number, at))) is not None}
            for out, index in held.items():
                self._found_in(out, index)
            return held

        def tested() -> str:
            enter(test_scope)
            self._scope(test_scope, [test], [], {})
            return str(self._array(test)[()].text)

        def body() -> None:
            self._scope(body_scope, [updates[at] for at in carries], list(carries.values()), enter(body_scope))

        self._builder.while_loop(tested, body)
        return carries

    def _branches(self, node: Node, results: dict[int, int], scope: _Scope) -> dict[int, Buffer]:
        outs, lent = {}, {}
        for at, own in results.items():
            earlier = self._schedule.predecessor(own)
            array = None if earlier is None else self._arrays[earlier]
            if earlier is not None and array and scope.is_last_use(earlier, array.buffer):
                outs[at], lent[array.buffer] = scope.claim(array.in_memory(), own), earlier
            else:
                outs[at] = self._buffer_for(own, self._nodes[own].type, scope)
        branches: list[Callable[[], None]] = [
            partial(self._scope, number, [yields[at] for at in outs], list(outs.values()), lent)
            for number, yields in regions_of(node)
        ]
        selector = self._array(node.args[0])[()]
        self._builder.switch((~selector).convert("s32").text if selector.dtype == "pred" else selector.text, branches)
        return outs
