"""What an op costs in each step of a loop, and for all steps at once."""

import math
from collections.abc import Sequence
from typing import Any

from egraph_xla.costs.model import CostModel
from egraph_xla.costs.summation_error import drift, rounding
from egraph_xla.ir import einsum
from egraph_xla.ir.dtypes import is_inexact, real_part
from egraph_xla.ir.graph import STRUCTURAL, Graph, Node
from egraph_xla.ir.types import TensorType
from egraph_xla.ops import Trait, infer, ops_with
from egraph_xla.ops.accumulators import HARMLESS_CHAIN
from egraph_xla.ops.kernels import carrying_work, has_native_form, native_work

# The fitted costs of starting a kernel include those of a call. In a loop on a CPU, they are these nanoseconds.
_IN_A_LOOP = {"launch": 150.0, "reduce_launch": 40.0, "first_bytes": 0.0}
_VIEWS, _DEAR = ops_with(Trait.VIEW), ops_with(Trait.DEAR)
_SAME_ORDER = 4
_INTERRUPTION = 6  # launches that an op of XLA's costs, where it cuts a kernel of ours in two

Form = tuple[str, tuple[TensorType, ...], tuple[Any, ...]]  # an op, the types of its operands, and its attributes


def spec_of_sum(spec: str) -> str:
    """A dot's spec for two stacks, summed over their rows too."""
    left, right, result = einsum.parse(spec)
    return einsum.spec_of((0, *left), (0, *right), result)


class Prices:
    """In nanoseconds. A form whose sums would drift further than the loop's has no finite price."""

    def __init__(self, constants: dict[str, float], target: str, keeps_precision: bool) -> None:
        self._model = CostModel(constants | _IN_A_LOOP if target == "cpu" else constants)
        self._target, self._keeps_precision = target, keeps_precision
        self.launch = self._model.constants["launch"]
        self.byte = self._model.constants["memory_bytes"]

    def node_times(self, graph: Graph) -> list[float]:
        return self._model.node_times(graph)

    def in_a_kernel(self, node: Node, operands: tuple[TensorType, ...]) -> float:
        """Or alone, if it has no native form."""
        if node.op in STRUCTURAL:
            return 0.0
        if has_native_form(node, operands):
            return self._model.price(native_work(node, operands))
        return self._model.alone(node.op, operands, node.attrs, node.type) + _INTERRUPTION * self.launch

    def in_kernels(self, graph: Graph) -> float:
        weights, nodes = graph.scope_weights(), graph.nodes
        times = (self.in_a_kernel(node, tuple(nodes[arg].type for arg in node.args)) for node in nodes)
        of_ops = sum(time * weights[scope] for time, scope in zip(times, graph.node_scopes(), strict=True))
        return of_ops + self._model.price(carrying_work(graph))

    def step(self, op: str, operands: tuple[TensorType, ...], attrs: tuple[Any, ...]) -> float:
        if op in _VIEWS:
            return 0.0
        result = infer(op, operands, attrs)
        # A stored value is a kernel of its own, and a dear one often is.
        launches = 1.0 if op == "Materialize" else 0.5 if op in _DEAR else 0.0
        return self._model.own(op, operands, attrs, result, False) + launches * self.launch

    def batched(self, one: Form, forms: Sequence[Form]) -> float:
        """Of the `forms` that do `one` for all steps."""
        return math.inf if any(self._drifts(one, form, 0) for form in forms) else sum(self.step(*own) for own in forms)

    def summed_dot(self, operands: tuple[TensorType, ...], attrs: tuple[Any, ...], trips: int) -> float:
        stacks = tuple(x.with_shape((trips, *x.shape)) for x in operands)
        form = "DotGeneral", stacks, (spec_of_sum(attrs[0]), *attrs[1:])
        if not is_inexact(dtype := operands[0].dtype):
            return self.step(*form)
        if real_part(dtype) == "f64" and self._drifts(("DotGeneral", operands, attrs), form, trips):
            return math.inf
        return self._model.checked("DotGeneral", infer(*form), self.step(*form))

    def _drifts(self, before: Form, after: Form, additions: int) -> bool:
        old, new = (drift(*form, self._target, self._keeps_precision) for form in (before, after))
        if not (old and new):
            return False
        unit = rounding(after[1][0].dtype)
        allowed = max(_SAME_ORDER * (old.in_order + additions * unit), HARMLESS_CHAIN * unit)
        return new.in_order > allowed or new.in_operands > old.in_operands
