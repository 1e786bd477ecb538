"""Writes LLVM IR as text. It shares equal instructions, and moves each out of the loops that it does not depend on.

Doing that here spares most of LLVM's passes, which take far longer than the code generation itself.
"""

import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

from egraph_xla.lowering.native.memory import Buffer, in_lines, place_temporaries

if TYPE_CHECKING:
    from egraph_xla.lowering.native.trials import Trial

_MEMORY = "ptr %arguments, ptr %results, ptr %scratch"
_MOST_SCRATCHES = 32  # for a routine that runs in threads
_T = TypeVar("_T")


class Owner(Protocol):
    """Of some stores, which are left out unless something loads it."""

    is_loaded: bool


class Register(NamedTuple):
    name: str
    depends: int  # one bit for each open block that it cannot leave


@dataclass(eq=False)
class Block:
    """A run of instructions that ends as a whole: a function's body, a loop's or a branch's."""

    function: "Function"
    depth: int
    floor: int  # the depth of the outermost block to which its instructions may move
    lines: list[str | tuple[Owner, str]] = field(default_factory=list)
    is_open: bool = True


@dataclass(eq=False)
class Function:
    name: str
    parameters: str = f"{_MEMORY}, ptr %team"
    size: int = 0  # in instructions
    lines: list[str | tuple[Owner, str]] = field(default_factory=list)
    variables: list[str] = field(default_factory=list)
    buffers: dict[Owner, Buffer] = field(default_factory=dict)
    known: dict[Hashable, tuple[Any, Block]] = field(default_factory=dict)

    @property
    def used(self) -> list[Buffer]:
        return list(dict.fromkeys(buffer for owner, buffer in self.buffers.items() if owner.is_loaded))


class Routine(NamedTuple):
    """A function that serves several steps. It takes a table of pointers, and scratch memory of its own."""

    name: str
    scratch_bytes: int


class _Always:
    is_loaded = True


class Builder:
    def __init__(self) -> None:
        self._serials = itertools.count()
        self._functions = [Function("body")]
        self._blocks = [Block(self._functions[0], 0, 0, self._functions[0].lines)]
        self._loops: list[tuple[int, list[Buffer]]] = []  # when each open one began, and the older buffers that it uses
        self.globals: dict[str, None] = {}
        self.trial: Trial | None = None

    @property
    def block(self) -> Block:
        return self._blocks[-1]

    def fresh(self, prefix: str = "%v") -> str:
        return f"{prefix}{next(self._serials)}"

    def is_in_reach(self, block: Block) -> bool:
        return block.is_open and block.function is self.block.function

    def remembered(self, key: Hashable, make: Callable[[], _T]) -> _T:
        """`make` is called again only where its last result is out of reach."""
        known = self.block.function.known
        if (found := known.get(key)) is None or not found[1].is_open:
            known[key] = found = make(), self.block
        value: _T = found[0]
        return value

    def pure(self, text: str, depends: int) -> Register:
        """An instruction whose value its operands decide."""
        block = self._blocks[-1]
        found = block.function.known.get(text)
        if found is None or not found[1].is_open:
            home = self._blocks[max(block.floor, depends.bit_length() - 1)]
            found = block.function.known[text] = Register(self.fresh(), depends | 1 << home.depth), home
            home.lines.append(f"{found[0].name} = {text}")
            block.function.size += 1
        register: Register = found[0]
        return register

    def pinned(self, text: str) -> Register:
        """An instruction whose value depends on when it runs."""
        register = Register(self.fresh(), (2 << self.block.depth) - 1)
        self.say(f"{register.name} = {text}")
        return register

    def say(self, text: str, owner: Owner | None = None, block: Block | None = None) -> None:
        (block or self.block).lines.append((owner, text) if owner else text)
        self.block.function.size += 1

    def buffer(self, size: int, address: str = "") -> Buffer:
        now = next(self._serials)
        return Buffer(f"%m{now}", size, address, now, now)

    def touch(self, owner: Owner, buffer: Buffer) -> None:
        self.block.function.buffers[owner] = buffer
        buffer.dies = next(self._serials)
        if outermost := next((loop for loop in self._loops if loop[0] > buffer.born), None):
            outermost[1].append(buffer)

    @contextlib.contextmanager
    def nested(self, is_fenced: bool = True, is_kept: bool = True) -> Iterator[Block]:
        """Nothing moves out of a fenced block."""
        outer = self.block
        block = Block(outer.function, outer.depth + 1, outer.depth + 1 if is_fenced else outer.floor)
        self._blocks.append(block)
        yield block
        self._blocks.pop().is_open = False
        outer.lines += block.lines if is_kept else ()

    @contextlib.contextmanager
    def _repeated(self, is_fenced: bool) -> Iterator[None]:
        self._loops.append((next(self._serials), []))
        with self.nested(is_fenced):
            yield
        end = next(self._serials)
        for buffer in self._loops.pop()[1]:
            buffer.dies = end

    def _go_on_at(self, label: str) -> None:
        self.say(f"br label %{label}\n{label}:")

    @contextlib.contextmanager
    def counted_loop(self, start: str, stop: str, is_fenced: bool) -> Iterator[Register]:
        """Yields its i64 counter. Unless it is fenced, it must make a trip."""
        entry, head, latch, done, following = (self.fresh("L") for _ in range(5))
        with self._repeated(is_fenced):
            counter = Register(self.fresh(), 1 << self.block.depth)
            is_entered = self.pinned(f"icmp slt i64 {start}, {stop}").name
            self.say(f"br i1 {is_entered}, label %{entry}, label %{done}\n{entry}:")
            self._go_on_at(head)
            self.say(f"{counter.name} = phi i64 [{start}, %{entry}], [%{following}, %{latch}]")
            yield counter
            self._go_on_at(latch)
            self.say(f"%{following} = add nsw i64 {counter.name}, 1")
            goes_on = self.pinned(f"icmp slt i64 %{following}, {stop}").name
            self.say(f"br i1 {goes_on}, label %{head}, label %{done}\n{done}:")

    def while_loop(self, test: Callable[[], str], body: Callable[[], None]) -> None:
        head, inside, done = (self.fresh("L") for _ in range(3))
        with self._repeated(is_fenced=True):
            self._go_on_at(head)
            self.say(f"br i1 {test()}, label %{inside}, label %{done}\n{inside}:")
            body()
            self.say(f"br label %{head}\n{done}:")

    def switch(self, selector: str, branches: list[Callable[[], None]]) -> None:
        """`selector` is an i32. The last branch also takes every number that is out of range."""
        *labels, done = (self.fresh("L") for _ in range(len(branches) + 1))
        cases = " ".join(f"i32 {number}, label %{label}" for number, label in enumerate(labels[:-1]))
        self.say(f"switch i32 {selector}, label %{labels[-1]} [{cases}]")
        for label, branch in zip(labels, branches, strict=True):
            with self.nested():
                self.say(f"{label}:")
                branch()
                self.say(f"br label %{done}")
        self.say(f"{done}:")

    @contextlib.contextmanager
    def _within(self, function: Function) -> Iterator[None]:
        self._functions.append(function)
        outer, self._blocks = self._blocks, [Block(function, 0, 0, function.lines)]
        yield
        self._blocks = outer

    @contextlib.contextmanager
    def outlined(self) -> Iterator[None]:
        """In a function of its own, which shares only memory with its caller."""
        with self._within(function := Function(self.fresh("steps"))):
            yield
        self.say(f"call void @{function.name}({function.parameters})")

    @contextlib.contextmanager
    def in_threads(self, parts: int) -> Iterator[Register]:
        """As `outlined`, but it runs once for each part, in any order or at once. Yields the part's number."""
        with self._within(function := Function(self.fresh("part"), f"{_MEMORY}, i64 %part")):
            yield Register("%part", 1)
        self.say(f"call void @team_run(ptr %team, ptr @{function.name}, i64 {parts}, {_MEMORY})")

    def routine(self, count: int, write: Callable[[list[Buffer]], None]) -> Routine:
        """`write` is given a buffer for each pointer."""
        first, loops, self._loops = len(self._functions), self._loops, []
        with self._within(function := Function(self.fresh("routine"))):
            write([self.buffer(0, f"call ptr @entry(ptr %arguments, i64 {at})") for at in range(count)])
        self._loops = loops
        return Routine(function.name, _placed(self._functions[first:]))

    def call(self, routine: Routine, buffers: Sequence[Buffer]) -> None:
        table, scratch = self.buffer(8 * len(buffers)), self.buffer(routine.scratch_bytes)
        self._use([*buffers, table, scratch])
        self._call(routine, [own.name for own in buffers], table.name, scratch.name, "%team")

    def call_in_threads(self, routine: Routine, buffers: Sequence[Buffer], count: int, step: int) -> None:
        """`count` times. It takes one more buffer, with an i32 that goes up from 0 by `step`."""
        parts, table_bytes = min(count, _MOST_SCRATCHES), in_lines(8 * len(buffers) + 12)
        memory = self.buffer(parts * (stride := table_bytes + in_lines(routine.scratch_bytes)))
        self._use([memory])  # so that it is not on one thread's stack

        def value(text: str) -> str:
            return self.pinned(text).name

        with self.in_threads(parts) as part:
            self._use([*buffers, memory])
            table = value(f"getelementptr [{stride} x i8], ptr {memory.name}, i64 {part.name}")
            cell, scratch = (value(f"getelementptr i8, ptr {table}, i64 {at}") for at in (table_bytes - 4, table_bytes))
            scaled = (value(f"mul i64 {own}, {count}") for own in (part.name, value(f"add i64 {part.name}, 1")))
            start, stop = (value(f"udiv i64 {own}, {parts}") for own in scaled)
            with self.counted_loop(start, stop, is_fenced=True) as number:
                self.say(
                    f"store i32 {value(f'mul i32 {step}, ' + value(f'trunc i64 {number.name} to i32'))}, ptr {cell}"
                )
                self._call(routine, [*(own.name for own in buffers), cell], table, scratch, "null")

    def _use(self, buffers: Sequence[Buffer]) -> None:
        for buffer in buffers:
            self.touch(_Always(), buffer)

    def _call(self, routine: Routine, pointers: Sequence[str], table: str, scratch: str, team: str) -> None:
        for at, pointer in enumerate(pointers):
            self.say(f"store ptr {pointer}, ptr {self.pinned(f'getelementptr ptr, ptr {table}, i64 {at}').name}")
        self.say(f"call void @{routine.name}(ptr {table}, ptr %results, ptr {scratch}, ptr {team})")

    def finished(self) -> tuple[str, int]:
        """The functions, of which `body` is the first, and the bytes of scratch memory that they need."""
        scratch = _placed(self._functions)
        lines = list(self.globals)
        for function in self._functions:
            lines.append(f"define internal void @{function.name}({function.parameters}) noinline nounwind {{")
            lines += function.variables
            lines += (f"{own.name} = {own.address}" for own in function.used)
            lines += (own if isinstance(own, str) else own[1] for own in function.lines if _is_kept(own))
            lines.append("ret void\n}")
        return "\n".join(lines), scratch


def _placed(functions: Sequence[Function]) -> int:
    for function in functions:
        for buffer in function.used:
            buffer.functions.add(function.name)
    return place_temporaries(dict.fromkeys(buffer for function in functions for buffer in function.used))


def _is_kept(line: str | tuple[Owner, str]) -> bool:
    return isinstance(line, str) or line[0].is_loaded
