"""What decoders work with: one op with its operands' nodes, and the forms of its regions."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from egraph_xla.ir.graph import GraphBuilder, Node
from egraph_xla.ir.types import UNMODELLED, Literal, TensorType
from egraph_xla.mlir import attributes
from egraph_xla.ops import evaluate, infer
from egraph_xla.ops.reduction import COMBINERS, identity

_IN_FORMULAS = {"value", "comparison_direction", "compare_type"}


class Unmodelled(Exception):
    pass


class Site:
    """An op being decoded: its operands' nodes, and the means to add nodes for it."""

    def __init__(self, op: Any, args: Sequence[int], type: TensorType, builder: GraphBuilder, origin: int) -> None:
        self.op, self.args, self.type = op, args, type
        self._builder, self._origin = builder, origin

    def add(self, name: str, args: Sequence[int], *attrs: Any) -> int:
        result = infer(name, tuple([self.type_of(arg) for arg in args]), attrs)
        operand = self.literal(args[0]) if name in ("BroadcastInDim", "Convert", "Reshape") else None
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

    def literal(self, index: int) -> Literal | None:
        node = self.node(index)
        return node.attrs[0] if node.op == "Constant" else None

    def spread(self, index: int) -> int:
        """A scalar operand at the shape of the result."""
        scalar = self.type_of(index).shape != self.type.shape
        return self.add("BroadcastInDim", [index], (), self.type.shape) if scalar else index

    def integers(self, name: str, default: tuple[int, ...] = ()) -> tuple[int, ...]:
        return attributes.integers(self.op, name, default)

    def integer(self, name: str) -> int:
        return int(self.op.attributes[name].value)


def need(condition: object) -> None:
    if not condition:
        raise Unmodelled


def region_formula(region: Any) -> str:
    """A small region as one expression in its arguments $0, $1, ..., to compare with known forms.

    One that holds anything more, such as an effect or an attribute, has no formula.
    """
    block = region.blocks[0]
    formulas = {argument: f"${number}" for number, argument in enumerate(block.arguments)}
    need(len(block.operations) <= 16)
    formula = ""
    for view in block.operations:
        op = view.operation
        need(op.name.startswith("stablehlo.") and set(op.attributes) - attributes.HINTS <= _IN_FORMULAS)
        is_used = len(op.results) == 1 and any(True for _ in op.results[0].uses)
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
        formulas.update(dict.fromkeys(op.results, formula))
    return formula.removeprefix("return")[1:-1]


def combiner(site: Site, region: int) -> str:
    formula = region_formula(site.op.regions[region])
    name = next((name for name in COMBINERS if formula in (f"{name.lower()}($0,$1)", f"{name.lower()}($1,$0)")), "")
    need(name and attributes.tensor_type(site.op.regions[region].blocks[0].arguments[0].type).dtype == site.type.dtype)
    return name


def combiner_from_identity(site: Site, region: int, start: int) -> str:
    name = combiner(site, region)
    need(site.literal(start) == Literal.splat(identity(name, site.type.dtype), site.type.with_shape(())))
    return name
