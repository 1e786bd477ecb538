"""Fast forms that hold on most data, with the check that tells at run time."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from egraph_xla.ir.graph import PARAMETER, Node
from egraph_xla.ir.types import Array, TensorType
from egraph_xla.ops.record import Op, Trait, define, evaluate, infer, require
from egraph_xla.ops.services import Emitter, Value
from egraph_xla.ops.work import Work

_FLAG = TensorType("pred", ())
_BRANCHING: Work = {"launch": 2}


class Written(NamedTuple):
    """A part of the input program, without regions. Its parameters are numbered from 0."""

    nodes: tuple[Node, ...]
    results: tuple[int, ...]

    def run(self, arguments: Sequence[Any], apply: Callable[[Node, list[Any]], Any]) -> tuple[Any, ...]:
        values: list[Any] = []
        for node in self.nodes:
            is_given = node.op == PARAMETER
            values.append(arguments[node.attrs[1]] if is_given else apply(node, [values[arg] for arg in node.args]))
        return tuple(values[result] for result in self.results)


@define
class Checked(Op):
    """`x`, provided that `holds`. It exists only in the search, after which `Guarded` takes its place."""

    signature, traits = "x holds", Trait.KERNEL | Trait.LIBRARY
    frequency, is_internal = 0, True

    def type(self, x: TensorType, holds: TensorType) -> TensorType:
        require(holds == _FLAG, "a check gives one pred")
        return x

    def value(self, x: Array, holds: Array) -> Array:
        return x

    def work(self, *_: Any) -> Work:
        return dict(_BRANCHING)


@define
class Guarded(Op):
    """The first of `values` if `holds`. If not, and only then, `written` computes them from the others."""

    signature, traits = "holds values... : written", Trait.KERNEL | Trait.LIBRARY
    frequency, is_internal = 0, True

    def type(self, holds: TensorType, values: tuple[TensorType, ...], written: Written) -> TensorType:
        fast, given = _split(values, written)
        results = written.run(given, lambda node, operands: infer(node.op, tuple(operands), node.attrs))
        require(holds == _FLAG and results == fast, "its two forms differ in type")
        return TensorType.of_parts(*fast)

    def value(self, holds: Array, values: tuple[Array, ...], written: Written) -> tuple[Array, ...]:
        fast, given = _split(values, written)
        return fast if holds else written.run(given, lambda node, operands: evaluate(node.op, operands, node.attrs))

    def work(self, *_: Any) -> Work:
        return dict(_BRANCHING)

    def write(self, out: Emitter, holds: Value, values: tuple[Value, ...], written: Written) -> tuple[Value, ...]:
        fast, given = _split(values, written)
        return out.branch(
            holds, fast, lambda: written.run(given, lambda node, operands: out.emit(node.op, operands, *node.attrs))
        )


def _split(values: tuple[Any, ...], written: Written) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    return values[: len(written.results)], values[len(written.results) :]
