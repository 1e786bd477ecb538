"""Writes modelled ops as MLIR, at the current insertion point and location. Each op's record says how."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo

from egraph_xla.ir.dtypes import DTYPES
from egraph_xla.ir.types import Literal, Number, Shape, TensorType
from egraph_xla.mlir.attributes import tensor_type
from egraph_xla.ops import OPS, infer
from egraph_xla.ops.services import Region, Value


def mlir_type(type: TensorType) -> Any:
    return ir.Type.parse(f"tensor<{''.join(f'{size}x' for size in type.shape)}{DTYPES[type.dtype].mlir}>")


def _attribute(value: Any) -> Any:
    if isinstance(value, bool):
        return ir.BoolAttr.get(value)
    if isinstance(value, int):
        return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), value)
    if isinstance(value, str):
        return ir.Attribute.parse(value)
    return ir.DenseI64ArrayAttr.get(list(value)) if isinstance(value, tuple) else value


class Emitter:
    """It serves one function."""

    def __init__(self, function: Any, target: str) -> None:
        self.target, self._function, self._module = target, function, function.parent
        self._mlir_type, self._tensor_type = cache(mlir_type), cache(tensor_type)
        self._being_written: list[TensorType] = []

    @property
    def type(self) -> TensorType:
        return self._being_written[-1]

    def write(self, op: str, type: TensorType, operands: Sequence[Value], attrs: tuple[Any, ...]) -> Value:
        self._being_written.append(type)
        try:
            return OPS[op].write(self, *OPS[op].grouped(operands), *attrs)
        finally:
            self._being_written.pop()

    def emit(self, op: str, operands: Sequence[Value], *attrs: Any) -> Value:
        return self.write(op, infer(op, tuple(map(self.type_of, operands)), attrs), operands, attrs)

    def create(
        self,
        name: str,
        operands: Sequence[Value],
        type: TensorType | None = None,
        regions: Sequence[Region] = (),
        **attributes: Any,
    ) -> Value:
        type = type or self.type
        results = [self._mlir_type(part) for part in type.parts or (type,)]
        converted = {key: _attribute(value) for key, value in attributes.items()}
        op = ir.Operation.create(name, results, list(operands), converted, regions=len(regions))
        for region, (dtypes, body) in zip(op.regions if regions else (), regions, strict=True):
            block = region.blocks.append(*(self._mlir_type(TensorType(dtype, ())) for dtype in dtypes))
            with ir.InsertionPoint(block):
                stablehlo.ReturnOp(list(body(*block.arguments)))
        return tuple(op.results) if type.parts else op.result

    def loop(self, trips: Value, starts: Sequence[Value], body: Callable[..., Sequence[Value]]) -> Sequence[Value]:
        carries = [self.scalar(0, "s32"), *starts]
        types = [carry.type for carry in carries]
        op = ir.Operation.create("stablehlo.while", types, carries, regions=2)
        test, step = (region.blocks.append(*types) for region in op.regions)
        with ir.InsertionPoint(test):
            stablehlo.ReturnOp([self.emit("Compare", [test.arguments[0], trips], "LT")])
        with ir.InsertionPoint(step):
            stablehlo.ReturnOp([self.emit("Add", [step.arguments[0], self.scalar(1, "s32")]), *body(*step.arguments)])
        return list(op.results)[1:]

    def branch(
        self, holds: Value, values: Sequence[Value], otherwise: Callable[[], Sequence[Value]]
    ) -> tuple[Value, ...]:
        index = self.emit("Convert", [holds], "s32")
        return tuple(
            self.create("stablehlo.case", [index], regions=[Region((), otherwise), Region((), lambda: values)])
        )

    def argument(self, position: int) -> Value:
        return self._function.regions[0].blocks[0].arguments[position]

    def scalar(self, value: Number, dtype: str) -> Value:
        return self.constant(Literal.splat(value, TensorType(dtype, ())))

    def constant(self, literal: Literal) -> Value:
        is_pred = literal.type.dtype == "pred"
        elements = str(literal.array.tolist()).lower() if is_pred else f'"0x{literal.data.hex()}"'
        # Parsed as a whole op because the bindings cannot hold a complex attribute.
        op = ir.Operation.parse(
            f"%0 = stablehlo.constant dense<{elements}> : {self._mlir_type(literal.type)}"
        ).operation
        op.location = ir.Location.current
        ir.InsertionPoint.current.insert(op)
        return op.result

    def stored(self, value: Value) -> Value:
        """A call to an identity function that XLA may not inline. It copies nothing.

        `optimization_barrier` would not do: older versions of XLA remove it before they fuse.
        """
        if self.target != "cpu":
            return value
        type = self.type_of(value)
        name = f"materialize_{type.dtype}_{'x'.join(map(str, type.shape))}"
        if name not in ir.SymbolTable(self._module):
            at_end = ir.InsertionPoint(self._module.regions[0].blocks[0])
            block = func.FuncOp(name, ([value.type], [value.type]), visibility="private", ip=at_end).add_entry_block()
            func.ReturnOp(list(block.arguments), ip=ir.InsertionPoint(block))
        call = func.CallOp([value.type], name, [value])
        call.attributes["mhlo.frontend_attributes"] = ir.DictAttr.get({"inlineable": ir.StringAttr.get("false")})
        return call.result

    def type_of(self, value: Value) -> TensorType:
        return (
            TensorType.of_parts(*map(self.type_of, value))
            if isinstance(value, tuple)
            else self._tensor_type(value.type)
        )

    def padding(self, low: Shape, high: Shape) -> Any:
        return ir.DenseElementsAttr.get(np.ascontiguousarray(np.array([low, high], np.int64).T))

    def numbers(self, kind: str, *values: Any) -> Any:
        return getattr(stablehlo, kind).get(*values)
