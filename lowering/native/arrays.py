"""Arrays within a kernel: those in memory, and those whose elements are computed where they are read."""

from collections.abc import Callable, Sequence
from typing import Any

from egraph_xla.ir.dtypes import DTYPES, real_part
from egraph_xla.ir.types import Literal, TensorType
from egraph_xla.lowering.native.builder import Block, Builder, Register
from egraph_xla.lowering.native.indices import At, Index, flat
from egraph_xla.lowering.native.lanes import Lanes, Value, llvm_type, of_parts, packed
from egraph_xla.lowering.native.memory import Buffer
from egraph_xla.lowering.native.trials import WRITE

WIDEST_WINDOW = 4  # times the lanes wanted; within it, one load and a shuffle beat a load for each lane
_SHUFFLED_BITS = 128  # processors shuffle quickly within pieces of a vector that are so long


class Computed:
    def __init__(self, builder: Builder, type: TensorType, element: Callable[[tuple[Index, ...]], Value]) -> None:
        self._builder, self._element, self.dtype, self.shape = builder, element, type.dtype, type.shape

    def __getitem__(self, at: At) -> Value:
        place = tuple([Index.of(index if size != 1 else 0) for index, size in zip(at, self.shape, strict=True)])
        return self._builder.remembered((self, place), lambda: self._element(place))


class Stored:
    """One value of the graph, in a buffer that others may hold before and after it.

    What was just written is read from its registers. So a small array, or one that is only read by the loop that
    writes it, never reaches memory.
    """

    def __init__(self, builder: Builder, type: TensorType, buffer: Buffer | None = None) -> None:
        self._builder, self.type, self.dtype, self.shape = builder, type, type.dtype, type.shape
        self.buffer = buffer or builder.buffer(type.nbytes)
        self._name, self.is_loaded = builder.fresh(""), False
        self.is_finished = False  # no write is to come, so a load may be shared and moved
        self._parts, self._scalar = 1 + (DTYPES[type.dtype].kind == "complex"), real_part(type.dtype)
        self._in_memory = "u8" if type.dtype == "pred" else self._scalar
        self._written: dict[int, tuple[Lanes, int]] = {}  # by offset from the terms in `_writer`
        self._writer: tuple[Block, Any] | None = None

    def in_memory(self) -> Buffer:
        """For another array to read."""
        self.is_loaded = True
        return self.buffer

    def successor(self, type: TensorType) -> "Stored":
        """An array that starts with the same elements, and overwrites them."""
        other = Stored(self._builder, type, self.in_memory())
        other._written, other._writer = dict(self._written), self._writer
        return other

    def finished(self) -> "Stored":
        self.is_finished = True
        return self

    def __getitem__(self, at: At) -> Value:
        index = flat(at, self.shape)
        if self._parts == 1:
            return self._read(index)
        return of_parts([self._read(index * 2 + part) for part in range(2)])

    def __setitem__(self, at: At, value: Value) -> None:
        self.stage(at, value)()

    def stage(self, at: At, value: Value) -> Callable[[], None]:
        """From now on it reads as `value` there. The function that is returned writes that to memory."""
        index = flat(at, self.shape) * self._parts
        lanes = [(part, lane) for lane in range(index.width) for part in value.parts]
        offsets = [offset + part for offset in index.lanes(index.width) for part in range(self._parts)]
        if trial := self._builder.trial:
            trial.note(WRITE, index, self._parts)
            return lambda: None
        if self._writer != (writer := (self._builder.block, index.terms)) or index.is_scattered:
            self._written, self._writer = {}, writer
        if index.is_scattered:
            bases = [index.restricted([lane]) for lane in range(index.width) for _ in value.parts]
            return lambda: self._store_each(bases, offsets, lanes)
        self._written.update(zip(offsets, lanes, strict=True))
        ordered = [pick for _, pick in sorted(zip(offsets, lanes, strict=True), key=lambda own: own[0])]
        if max(offsets) - min(offsets) + 1 == len(offsets):
            return lambda: self._store(index, min(offsets), packed(ordered).spread(len(offsets)))
        return lambda: self._store_each([index] * len(offsets), offsets, lanes)

    def _store_each(self, bases: Sequence[Index], offsets: Sequence[int], lanes: Sequence[tuple[Lanes, int]]) -> None:
        for base, offset, pick in zip(bases, offsets, lanes, strict=True):
            self._store(base, offset, packed([pick]))

    def _address(self, base: Index, offset: int) -> tuple[str, int]:
        """The instruction that gives it, and what that depends on."""
        self._builder.touch(self, self.buffer)
        position, depends = f"i64 {offset}", 0
        if base.terms:
            total = base.base(self._builder) + offset if offset else base.base(self._builder)
            position, depends = total.typed, total.depends
        return f"getelementptr inbounds {llvm_type(self._in_memory)}, ptr {self.buffer.name}, {position}", depends

    def _store(self, base: Index, offset: int, value: Lanes) -> None:
        pointer, (address, _) = self._builder.fresh(), self._address(base, offset)
        self._builder.say(
            f"{pointer} = {address}\nstore {value.convert(self._in_memory).typed}, ptr {pointer}, align 1", self
        )

    def _load(self, base: Index, offset: int, width: int) -> Lanes:
        builder, self.is_loaded = self._builder, True
        pointer = builder.pure(*self._address(base, offset))
        text = f"load {llvm_type(self._in_memory, width)}, ptr {pointer.name}, align 1"
        # The comment tells it from a load of the buffer's other values.
        register = builder.pure(f"{text} ; {self._name}", pointer.depends) if self.is_finished else builder.pinned(text)
        loaded: Lanes = Lanes(builder, register, self._in_memory, width).convert(self._scalar)
        return loaded

    def _read(self, index: Index) -> Lanes:
        builder, offsets = self._builder, index.offsets
        if trial := builder.trial:
            return trial.read(index, self._scalar, self._parts)
        if index.is_scattered:
            lanes = (index.restricted([lane]) for lane in range(index.width))
            return packed([(self._load(own, own.offsets[0], 1), 0) for own in lanes])
        if self._is_in_registers(index):
            return packed([self._written[offset] for offset in offsets])
        first, span = min(offsets), max(offsets) - min(offsets) + 1
        if span > WIDEST_WINDOW * len(offsets) and (column := self._column(index)):
            return column
        if span > WIDEST_WINDOW * len(offsets) or (span > len(set(offsets)) == 2):
            return packed([(self._load(index, offset, 1), 0) for offset in offsets])
        first, span = self._in_whole_vectors(index, first, span)
        return self._load(index, first, span).shuffled([offset - first for offset in offsets])

    def _in_whole_vectors(self, index: Index, first: int, span: int) -> tuple[int, int]:
        """A load of an odd length takes many instructions. The neighbours of a strided read also share a whole one."""
        (least, most), spare = index.bounds, -span % len(index.offsets) if span > len(index.offsets) else 0
        before = first % (spare + 1)
        is_within = before <= least and most + spare - before < self.type.size * self._parts
        return (first - before, span + spare) if is_within else (first, span)

    def _column(self, index: Index) -> Lanes | None:
        """Of short rows that are loaded whole, and transposed by shuffles that the neighbouring columns share."""
        side, offsets = _SHUFFLED_BITS // DTYPES[self._in_memory].bits, index.offsets
        column, count = offsets[0] % side, len(offsets)
        multiples = count, self.type.size * self._parts, *(own - column for own in offsets), *dict(index.terms).values()
        if side > 4 or not self.is_finished or any(own % side for own in multiples):
            return None
        rows = [self._load(index, offset - column, side) for offset in offsets]
        vectors = [packed([(row, lane) for row in rows[at::side] for lane in range(side)]) for at in range(side)]
        while len(vectors) > 1:
            starts = (start + count * half for start in range(0, count, side) for half in range(2))
            lanes = [start + lane for start in starts for lane in range(column % 2, side, 2)]
            vectors, column = (
                [x.shuffled(lanes, y) for x, y in zip(vectors[::2], vectors[1::2], strict=True)],
                column // 2,
            )
        return vectors[0]

    def _is_in_registers(self, index: Index) -> bool:
        """While it is being written, an inner loop might have changed it in an earlier trip."""
        if not self._writer or self._writer[1] != index.terms:
            return False
        block = self._writer[0]
        is_in_reach = self._builder.is_in_reach(block) if self.is_finished else block is self._builder.block
        return is_in_reach and all(offset in self._written for offset in index.offsets)


class Table(Stored):
    """A constant. It is put in memory only if it is read at a place that is not."""

    def __init__(self, builder: Builder, literal: Literal) -> None:
        self._symbol, self._literal = builder.fresh("@table"), literal
        super().__init__(builder, literal.type, builder.buffer(0, f"getelementptr i8, ptr {self._symbol}, i64 0"))
        self._elements, self.is_finished = literal.elements.view(DTYPES[self._scalar].numpy), True

    def _read(self, index: Index) -> Lanes:
        if self._literal.is_splat:
            return Lanes.constant(self._builder, self._elements[index.offsets[0] % self._parts], self._scalar)
        if not index.terms:
            return Lanes.constant(self._builder, self._elements[list(index.offsets)], self._scalar)
        if not (self.is_loaded or self._builder.trial):
            data = self._literal.data
            text = f'[{len(data)} x i8] c"\\{data.hex(" ").replace(" ", chr(92))}"'
            self._builder.globals[f"{self._symbol} = private constant {text}, align 64"] = None
        return super()._read(index)


class Variable:
    """A value that a loop changes. LLVM keeps it in a register."""

    def __init__(self, builder: Builder, start: Value, width: int, block: Block) -> None:
        """`block` is one that is still open, and around every use."""
        self._builder, self._width, self._dtypes = builder, width, [part.dtype for part in start.parts]
        self._slots, self.is_loaded = [builder.fresh() for _ in start.parts], False
        self._value, self._block = start, block  # where it was last read or written
        self._write(start, block)

    def get(self) -> Any:
        if self._block is not self._builder.block:
            pairs = list(zip(self._slots, self._dtypes, strict=True))
            if not (self.is_loaded or self._builder.trial):
                self._builder.block.function.variables += [f"{slot} = alloca {self._type(own)}" for slot, own in pairs]
                self.is_loaded = True
            loads = [(self._builder.pinned(f"load {self._type(dtype)}, ptr {slot}"), dtype) for slot, dtype in pairs]
            self._value = of_parts([self._lanes(*own) for own in loads])
            self._block = self._builder.block
        return self._value

    def set(self, value: Value) -> None:
        self._write(value, self._builder.block)

    def _write(self, value: Value, block: Block) -> None:
        self._value, self._block = value, block
        for slot, part in zip(self._slots, value.parts, strict=True):
            self._builder.say(f"store {part.spread(self._width).typed}, ptr {slot}", self, block)

    def _type(self, dtype: str) -> str:
        return llvm_type(dtype, self._width)

    def _lanes(self, register: Register, dtype: str) -> Lanes:
        return Lanes(self._builder, register, dtype, self._width)
