"""How a kernel of ours reduces. It keeps a partial result in each lane, and merges those at the end."""

from collections.abc import Callable
from typing import Any

from egraph_xla.ir.dtypes import DTYPES, is_inexact
from egraph_xla.ops.services import Coder, Lanes

State = tuple[Lanes, ...]

HARMLESS_CHAIN = 64  # terms; even if all are equal, their sum errs less than ten times as much as in a tree
_XLA_WINDOW = 32  # terms that each level of XLA's tree adds in a row
_WIDER = {"f16": "f32", "bf16": "f32", "f32": "f64", "c64": "c128"}


class Accumulator:
    """By a combiner on single values."""

    block = 0  # unless 0, a long chain may be cut into blocks of so many terms, and then needs no wider type

    def __init__(self, start: Lanes, combine: Callable[[Lanes, Lanes], Lanes]) -> None:
        self.start: State = (start.widened(),)
        self._dtype, self._combine = start.dtype, combine

    def add(self, state: State, term: Any) -> State:
        return self.merge(state, (term.widened(),))

    def merge(self, first: State, second: State) -> State:
        return (self._combine(first[0], second[0]),)

    def result(self, state: State) -> Lanes:
        return state[0].convert(self._dtype)


class Sum(Accumulator):
    """A term may be a pair of factors."""

    def __init__(self, code: Coder, dtype: str, carrier: str, block: int = 0) -> None:
        super().__init__(code.constant(0, carrier), lambda x, y: x + y)
        self._dtype, self.block = dtype, block

    def add(self, state: State, term: Any) -> State:
        (total,), factors = state, term if isinstance(term, tuple) else (term,)
        x, *others = (own.convert(total.dtype) for own in factors)
        return (x.multiply_add(*others, total) if others else total + x,)


class CompensatedSum(Accumulator):
    """It also adds up what each addition lost. That is NaN once the sum is infinite."""

    def __init__(self, code: Coder, dtype: str) -> None:
        super().__init__(code.constant(0, dtype), lambda x, y: x + y)
        self.start *= 2

    def add(self, state: State, term: Any) -> State:
        x = term[0].convert(self._dtype) * term[1].convert(self._dtype) if isinstance(term, tuple) else term
        total = state[0] + x
        taken = total - state[0]
        return total, state[1] + ((state[0] - (total - taken)) + (x - taken))

    def merge(self, first: State, second: State) -> State:
        return self.add((first[0], first[1] + second[1]), second[0])

    def result(self, state: State) -> Lanes:
        return state[1].is_nan().select(state[0], state[0] + state[1])


def summing_in_lanes(
    code: Coder, dtype: str, harmless: float = _XLA_WINDOW, block: int = 0
) -> Callable[[int], Accumulator]:
    """The accumulator for a chain of so many terms. A long one must not drift further than XLA's tree."""

    def for_chain(terms: int) -> Accumulator:
        if (DTYPES[dtype].bits > 16 and terms <= max(harmless, block)) or not is_inexact(dtype):
            return Sum(code, dtype, dtype, block)
        return Sum(code, dtype, _WIDER[dtype]) if dtype in _WIDER else CompensatedSum(code, dtype)

    return for_chain


class OfStates(Accumulator):
    """A term is the state of an accumulator of the same kind, which is at most as wide."""

    def __init__(self, inner: Accumulator) -> None:
        self.start, self._inner = inner.start, inner

    def add(self, state: State, term: Any) -> State:
        widened = (own.convert(start.dtype) for own, start in zip(term, self.start, strict=False))
        return self.merge(state, (*widened, *self.start[len(term) :]))

    def merge(self, first: State, second: State) -> State:
        return self._inner.merge(first, second)

    def result(self, state: State) -> Lanes:
        return self._inner.result(state)


class Best(Accumulator):
    """A term is a value with its position. The result is the position of the first that `beats` all others."""

    def __init__(self, worst: Lanes, first: Lanes, beats: str) -> None:
        self.start, self._dtype, self._beats = (worst.widened(), first), first.dtype, beats

    def add(self, state: State, term: Any) -> State:
        """The positions only grow."""
        (a, i), b = state, term[0].widened()
        stays = a.compare(f"{self._beats[0]}E", b) | a.is_nan()
        return stays.select(a, b), stays.select(i, term[1])

    def merge(self, first: State, second: State) -> State:
        (a, i), (b, j) = first, second
        wins, ties = a.compare(self._beats, b), a.equals(b)
        if a.kind == "float":
            wins, ties = wins | a.is_nan() & ~b.is_nan(), ties | a.is_nan() & b.is_nan()
        stays = wins | ties & (i < j)
        return stays.select(a, b), stays.select(i, j)

    def result(self, state: State) -> Lanes:
        return state[1]
