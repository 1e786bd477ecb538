"""Loops and branches as terms. Only the ruleset `loops` sees them; everywhere else they are regions of a graph.

A `Carry` or a `Trip` is a variable, which the nearest `Final` of its loop binds.
"""

from egraph_xla.ir.types import TensorType
from egraph_xla.ops.record import Op, Trait, define, require
from egraph_xla.ops.services import Choices, Use

FLAG, BRANCH_INDEX = TensorType("pred", ()), TensorType("s32", ())


class _Control(Op):
    traits, frequency = Trait.CONTROL, 0


@define
class Final(_Control):
    """The `carry` after the last trip of `loop`, where each trip replaces it with `next`."""

    signature = "carry next loop"

    def type(self, carry: TensorType, next: TensorType, loop: TensorType) -> TensorType:
        require(carry == next and loop == FLAG, "a carry and its next value have one type")
        return carry


@define
class Carry(_Control):
    """A carry on entering a trip. In the first it is `start`."""

    signature = "start : name"

    def type(self, start: TensorType, name: tuple[int, int]) -> TensorType:
        require(len(name) == 2, "a carry's name is the number of its loop, and its own")
        return start


@define
class Trip(_Control):
    """How many trips the loop of this `number` has made, as a scalar."""

    signature = ": number dtype"

    def type(self, number: int, dtype: str) -> TensorType:
        require(dtype in ("s32", "s64"), "trips are counted in s32 or s64")
        return TensorType(dtype, ())


@define
class Loop(_Control):
    """It makes trips while the scalar `test` holds. `state` lists its carries, and then their next values."""

    signature = "test state... : number"

    def type(self, test: TensorType, state: tuple[TensorType, ...], number: int) -> TensorType:
        require(test == FLAG, "a loop's test is one pred")
        require(state[: len(state) // 2] == state[len(state) // 2 :], "each carry has a next value of its type")
        return FLAG


@define
class Case(_Control):
    """The branch at the s32 scalar `index`, or the last if that is out of range. The others are not computed."""

    signature = "index branches..."

    def type(self, index: TensorType, branches: tuple[TensorType, ...]) -> TensorType:
        require(index == BRANCH_INDEX and len(set(branches)) == 1, "a case takes an s32, and branches of one type")
        return branches[0]

    def operands_for(self, draw: Choices, result: TensorType) -> Use:
        return [BRANCH_INDEX, *[result] * draw.integer(1, 4)], ()
