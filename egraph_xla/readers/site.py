"""One MLIR op as modelled nodes. Each op's record says how, given a Site."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from egraph_xla.ir.graph import GraphBuilder, Node
from egraph_xla.ir.types import UNMODELLED, Literal, Number, Shape, TensorType
from egraph_xla.mlir import attributes
from egraph_xla.ops import ShapeError, evaluate, infer
from egraph_xla.ops.record import READERS
from egraph_xla.ops.services import Unmodelled, need
from egraph_xla.readers.calls import call_config, has_library_layouts, matrix_routine, pure_target

_LONGEST_FORMULA = 160  # ops; each key of a sort adds about 15
_IN_FORMULAS = {"value", "comparison_direction", "compare_type"}


class Site:
    def __init__(
        self, op: Any, args: Sequence[int], types: Sequence[TensorType], builder: GraphBuilder, origin: int
    ) -> None:
        self.name, self.args, self.type = op.name, args, types[-1]
        self._op, self._types, self._builder, self._origin = op, tuple(types), builder, origin

    def read(self, attribute_names: set[str]) -> list[int]:
        """The nodes of all results, or of the last ones if only those are used; or none if no record fits."""
        if UNMODELLED in (*self._types, *map(self.type_of, self.args)):
            return []
        for reader in READERS.get(self.name, ()):
            try:
                need(attribute_names <= reader.attributes)
                result = reader.read(self)
            except (Unmodelled, ShapeError):
                continue
            parts = self.type_of(result).parts
            types = parts or (self.type_of(result),)
            if types == self._types[-len(types) :] and not any(map(self.is_used, range(len(self._types) - len(types)))):
                return [self.add("Part", [result], position) for position in range(len(parts))] or [result]
        return []

    def add(self, name: str, args: Sequence[int], *attrs: Any) -> int:
        result = infer(name, tuple([self.type_of(arg) for arg in args]), attrs)
        operand = self._literal(args[0]) if name in ("BroadcastInDim", "Convert", "Reshape") else None
        # JAX spells every splat as a converted, broadcast scalar. Inits and loop bounds are needed as values.
        if operand is not None and operand.is_splat and result.size:
            element = Literal(operand.type.with_shape(()), operand.data).array
            data = evaluate(name, [element], attrs).tobytes() if name == "Convert" else operand.data
            name, args, attrs = "Constant", (), (Literal(result, data),)
        return self._builder.add(Node(name, tuple(args), attrs, result, self._origin))

    def node(self, index: int) -> Node:
        return self._builder.nodes[index]

    def type_of(self, index: int) -> TensorType:
        return self._builder.nodes[index].type

    def _literal(self, index: int) -> Literal | None:
        node = self.node(index)
        return node.attrs[0] if node.op == "Constant" else None

    def is_scalar(self, index: int, value: Number) -> bool:
        return self._literal(index) == Literal.splat(value, self.type_of(index).with_shape(()))

    def spread(self, index: int) -> int:
        scalar = self.type_of(index).shape != self.type.shape
        return self.add("BroadcastInDim", [index], (), self.type.shape) if scalar else index

    def is_used(self, result: int) -> bool:
        return _is_used(self._op.results[result])

    def constant(self, largest: int) -> Literal:
        need(attributes.is_dense_constant(self._op) and self.type.size)
        is_small = self.type.size <= largest or attributes.is_splat_constant(self._op, self.type)
        need(is_small or attributes.has_structure(self.type, lambda: np.asarray(self._op.attributes["value"])))
        return attributes.literal(self._op, self.type)

    def integer(self, name: str, default: int | None = None) -> int:
        if default is not None and name not in self._op.attributes:
            return default
        return int(self._op.attributes[name].value)

    def integers(self, name: str, default: Shape = ()) -> Shape:
        return tuple(self._op.attributes[name]) if name in self._op.attributes else default

    def words(self, name: str) -> tuple[str, ...]:
        if name not in self._op.attributes:
            return ()
        found = self._op.attributes[name]
        return tuple(map(attributes.enum_value, found if isinstance(found, ir.ArrayAttr) else [found]))

    def text(self, name: str) -> str:
        return str(self._op.attributes[name]) if name in self._op.attributes else ""

    def matrix_routine(self) -> str:
        return matrix_routine(self._op)

    def pure_routine(self) -> str:
        return pure_target(self._op)

    def has_library_layouts(self, rank: int) -> bool:
        return has_library_layouts(self._op, rank)

    def call_config(self) -> str:
        return call_config(self._op)

    def padding(self, rank: int) -> tuple[Shape, Shape]:
        if "padding" not in self._op.attributes or not rank:
            return (0,) * rank, (0,) * rank
        low, high = np.array(self._op.attributes["padding"]).T.tolist()
        return tuple(low), tuple(high)

    def numbers(self, kind: str, name: str) -> Any:
        return getattr(stablehlo, kind)(self._op.attributes[name])

    def formula(self, region: int) -> str:
        return _formula(self._op.regions[region])


def _is_used(value: Any) -> bool:
    return any(True for _ in value.uses)


def _formula(region: Any) -> str:
    """A small region as one expression in its arguments $0, $1, ..., to compare with known forms.

    One that holds anything more, such as an effect or an attribute, has no formula.
    """
    block = region.blocks[0]
    formulas = {argument: f"${number}" for number, argument in enumerate(block.arguments)}
    need(len(block.operations) <= _LONGEST_FORMULA)
    formula = ""
    for view in block.operations:
        op = view.operation
        need(op.name.startswith("stablehlo.") and attributes.meaningful_names(op) <= _IN_FORMULAS)
        is_used = len(op.results) == 1 and _is_used(op.results[0])
        need((is_used or op.name == "stablehlo.return") and not len(op.regions))
        if op.name == "stablehlo.constant":
            type = attributes.tensor_type(op.results[0].type)
            need(type.size == 1 and type != UNMODELLED and attributes.is_dense_constant(op))
            value = attributes.literal(op, type).first
            formula = "-nan" if value != value and np.signbit(np.real(value)) else str(value)
        else:
            need(all(operand in formulas for operand in op.operands))
            words = [
                attributes.enum_value(op.attributes[name])
                for name in ("comparison_direction", "compare_type")
                if name in op.attributes
            ]
            head = " ".join(
                [op.name.split(".")[1], *(word for word in words if len(word) == 2 or word == "TOTALORDER")]
            )
            formula = f"{head}({','.join(formulas[operand] for operand in op.operands)})"
        need(len(formula) < 100 * _LONGEST_FORMULA)
        formulas.update(dict.fromkeys(op.results, formula))
    return formula.removeprefix("return")[1:-1]
