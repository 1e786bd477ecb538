"""A loop's body, written once and thrown away, to learn how it moves through memory."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from egraph_xla.ir.dtypes import DTYPES
from egraph_xla.ir.types import Shape
from egraph_xla.lowering.native.builder import Builder, Register
from egraph_xla.lowering.native.indices import Index, Term
from egraph_xla.lowering.native.lanes import Lanes

READ, WRITE, COUNT = "read", "write", "count"  # the last uses a position as a number


class Access(NamedTuple):
    kind: str
    strides: Shape  # for each axis of the loop
    irregular: frozenset[int]  # the axes on which its place also depends through data
    parts: int = 1  # of an element


class Trial:
    def __init__(self, builder: Builder, shape: Shape, body: Callable[[tuple[Index, ...]], object]) -> None:
        self._builder, self._counters = builder, dict[Term, int]()
        self._rank, self._widths = len(shape), Counter[int]()
        self.accesses: Counter[Access] = Counter()
        self.seams: dict[int, set[int]] = defaultdict(set)  # by axis, where a join or a pad changes its source
        size, builder.trial = builder.block.function.size, self
        with contextlib.ExitStack() as blocks:
            blocks.enter_context(builder.nested(is_kept=False))
            at = []
            for axis, length in enumerate(shape):
                depth = blocks.enter_context(builder.nested(is_fenced=False)).depth
                at.append(Index.between(Lanes(builder, Register(builder.fresh(), 1 << depth), "s64", 1), 0, length - 1))
                self._counters |= {term: axis for term, _ in at[-1].terms}
            body(tuple(at))
        self.instructions = builder.block.function.size - size
        builder.block.function.size, builder.trial = size, None

    @property
    def element_bytes(self) -> int:
        """Of the type that it mostly reads."""
        return max(self._widths, key=self._widths.__getitem__, default=4)

    @contextlib.contextmanager
    def once_for_a_result(self) -> Iterator[None]:
        """What is done after a reduction has no say in the size of its tile. Its reads count as its write does."""
        function = self._builder.block.function
        size, widths, accesses, self.accesses = function.size, self._widths.copy(), self.accesses, Counter()
        yield
        accesses.update(own._replace(kind=WRITE) for own in self.accesses.elements())
        function.size, self._widths, self.accesses = size, widths, accesses

    def note(self, kind: str, index: Index, parts: int = 1) -> int:
        """Returns what the place depends on."""
        strides, depends, through_data = [0] * self._rank, 0, 0
        for term, factor in index.terms:
            depends |= term.value.depends
            if term in self._counters:
                strides[self._counters[term]] = factor
            else:
                through_data |= term.value.depends
        irregular = frozenset(axis for term, axis in self._counters.items() if term.value.depends & through_data)
        self.accesses[Access(kind, tuple(strides), irregular, parts)] += 1
        return depends

    def read(self, index: Index, dtype: str, parts: int) -> Lanes:
        self._widths[max(4, DTYPES[dtype].bits // 8)] += bool(index.terms) * (3 if DTYPES[dtype].kind == "float" else 1)
        return Lanes(self._builder, Register(self._builder.fresh(), self.note(READ, index, parts)), dtype, 1)

    def cut(self, index: Index, seam: int) -> bool:
        """Whether cutting a loop in two can keep `index` on one side of `seam`. If so, that is noted."""
        if len(index.terms) != 1 or index.terms[0][0] not in self._counters:
            return False
        ((term, factor),), distance = index.terms, seam - index.offsets[0]
        self.seams[self._counters[term]].add(-(-distance // factor) if factor > 0 else distance // factor + 1)
        return True
