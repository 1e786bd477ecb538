"""The partial results of a reduction that runs in blocks."""

from collections.abc import Callable

from egraph_xla.ir.types import Shape, TensorType
from egraph_xla.lowering.native.arrays import Stored
from egraph_xla.lowering.native.builder import Builder
from egraph_xla.lowering.native.indices import At
from egraph_xla.ops.accumulators import Accumulator, OfStates, State


class Partials:
    def __init__(
        self, builder: Builder, shape: Shape, accumulator: Callable[[int], Accumulator], chain: int, in_turn: int
    ) -> None:
        """A block has a `chain` of terms for each result, and up to `in_turn` blocks add to one place."""
        self._accumulator, self._longest, self._is_shared = accumulator, max(chain, in_turn), in_turn > 1
        self._own = self.merging(1)
        self._arrays = [Stored(builder, TensorType(own.dtype, shape)) for own in self._own.start]

    def merging(self, terms: int) -> Accumulator:
        return OfStates(self._accumulator(max(terms, self._longest)))

    def state(self, at: At) -> State:
        return tuple(own[at] for own in self._arrays)

    def clear(self, at: At) -> None:
        self._store(at, self._own.start)

    def add(self, at: At, state: State) -> None:
        self._store(at, self._own.add(self.state(at), state) if self._is_shared else state)

    def _store(self, at: At, state: State) -> None:
        for array, value in zip(self._arrays, state, strict=True):
            array[at] = value
