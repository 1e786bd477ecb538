"""An MLIR function as a graph, with its calls inlined. The MLIR is not changed."""

import contextlib
import math
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from egraph_xla.errors import OptimizationError
from egraph_xla.ir.graph import (
    CAPTURE,
    FLOATING,
    OPAQUE,
    PARAMETER,
    RESULT,
    ROOT,
    STRUCTURAL,
    Graph,
    GraphBuilder,
    Node,
    OpaqueOp,
    Scope,
    innermost,
)
from egraph_xla.ir.types import UNMODELLED
from egraph_xla.mlir import attributes
from egraph_xla.mlir.locations import Origin
from egraph_xla.mlir.program import Program
from egraph_xla.ops import ShapeError
from egraph_xla.ops.services import Unmodelled
from egraph_xla.readers import bisection, factorizations
from egraph_xla.readers.calls import Callees, check_nesting, check_size, pure_target
from egraph_xla.readers.idioms import Idioms
from egraph_xla.readers.loops import count_trips
from egraph_xla.readers.site import Site
from egraph_xla.transforms import masks

_ASSUMED_TRIPS = 8.0
_EFFECTFUL = re.compile(
    r"(?!stablehlo\.|chlo\.).*|stablehlo\.(custom_call|composite|infeed|outfeed|send|recv|rng|after_all"
    r"|async_.*|all_.*|collective_.*|reduce_scatter|cross-replica-sum)"
)
# By the last of the ops that stand for one.
_IDIOMS = {
    "Select": (
        factorizations.cholesky,
        factorizations.checked_lu_factors,
        factorizations.eigenvalues,
        factorizations.singular_values,
    ),
    "Subtract": (factorizations.lu_swaps,),
    "TriangularSolve": (factorizations.lu_solve,),
    "Gather": (factorizations.transposed_lu_solve,),
    RESULT: (factorizations.lu_factors, factorizations.lu_order, bisection.search),
}


@dataclass
class _Place:
    """The scope being read."""

    scope: int
    fence: int
    effects: list[int] = field(default_factory=list)


def read_function(program: Program, deadline: float = math.inf) -> tuple[Graph, list[Origin]]:
    reader = _Reader(program.module, program.count("partitions") > 1, deadline)
    place = _Place(ROOT, ROOT)
    block = program.entry.regions[0].blocks[0]
    arguments = reader.parameters(block, ROOT)
    for position, literal in program.closed_over.items():
        arguments[position] = reader.builder.add(Node("ClosedOver", (), (position, literal), literal.type))
    results = reader.read_block(block, arguments, {}, place, ())
    graph = Graph(tuple(reader.builder.nodes), tuple(results), tuple(reader.scopes), tuple(place.effects[-1:]))
    return reader.idioms.settled(graph).pruned(), reader.origins


class _Reader:
    def __init__(self, module: Any, partitioned: bool, deadline: float) -> None:
        self.builder = GraphBuilder()
        self.scopes = [Scope(FLOATING, True, 1.0, partitioned)]
        self.origins: list[Origin] = []
        self._callees, self._deadline = Callees(module), deadline
        self._mesh_axes = max((str(op).count('"=') for op in module.body if op.operation.name == "sdy.mesh"), default=0)
        self._node_scopes: list[int] = []
        self._type_of = cache(attributes.tensor_type)
        self._depth = 0
        self.idioms = Idioms(self.builder, self.origins)
        self._pure_calls: dict[tuple[Any, ...], list[int]] = {}
        self._conversions: set[tuple[int, int]] = set()  # each with a scope in which it was written

    def parameters(self, block: Any, scope: int) -> list[int]:
        return [
            self.builder.add(Node(PARAMETER, (), (scope, position), self._type_of(argument.type)))
            for position, argument in enumerate(block.arguments)
        ]

    def read_block(
        self, block: Any, arguments: Sequence[int], values: dict[Any, int], place: _Place, calls: tuple[Any, ...]
    ) -> list[int]:
        """Reads `block` into `place` and returns the nodes that it yields."""
        self._depth += 1
        check_nesting(self._depth)
        values.update(zip(block.arguments, arguments, strict=True))
        *body, terminator = (view.operation for view in block.operations)
        for op in body:
            args = [self._captured(values[operand], place) for operand in op.operands]
            results = self._read_op(op, args, values, place, calls)
            values.update(zip(reversed(op.results), map(self._raised, reversed(results)), strict=False))
        self._depth -= 1
        return [self._captured(values[operand], place) for operand in terminator.operands]

    def _raised(self, index: int) -> int:
        for recognise in _IDIOMS.get(self.builder.nodes[index].op, ()):
            with contextlib.suppress(Unmodelled, ShapeError):
                return recognise(self.idioms, index)
        return index

    def _scope_of(self, index: int) -> int:
        for node in self.builder.nodes[len(self._node_scopes) : index + 1]:
            inherited = (self._node_scopes[arg] for arg in node.args)
            self._node_scopes.append(node.attrs[0] if node.op in STRUCTURAL else innermost(inherited))
        return self._node_scopes[index]

    def _captured(self, index: int, place: _Place) -> int:
        if place.fence == ROOT or not FLOATING < self._scope_of(index) < place.fence:
            return index
        return self.builder.add(Node(CAPTURE, (index,), (place.fence,), self.builder.nodes[index].type))

    def _read_op(
        self, op: Any, args: list[int], values: dict[Any, int], place: _Place, calls: tuple[Any, ...]
    ) -> list[int]:
        """The nodes of the op's results. If only the last is used, it may come alone."""
        name, attribute_names = op.name, attributes.meaningful_names(op)
        if name == "func.call" and attribute_names == {"callee"}:
            callee = self._callees.inlinable(op)
            if callee:
                check_size(len(self.origins) + callee.ops)
                return self.read_block(callee.block, args, {}, place, (*calls, op))
        if name in ("stablehlo.case", "stablehlo.if") and not attribute_names:
            selector = self.builder.nodes[args[0]]
            if selector.op == "Constant":
                branch = 1 - selector.attrs[0].first if name == "stablehlo.if" else selector.attrs[0].first
                taken = op.regions[branch if 0 <= branch < len(op.regions) else len(op.regions) - 1]
                return self.read_block(taken.blocks[0], (), values, place, calls)
        check_size(len(self.origins) + 1)
        if time.monotonic() > self._deadline:
            raise OptimizationError("time limit")
        self.origins.append(Origin(op, calls))
        if name == "stablehlo.multiply":
            args = [self._as_factor(arg, place) for arg in args]
        if len(op.results):
            types = [self._type_of(result.type) for result in op.results]
            results = Site(op, args, types, self.builder, len(self.origins) - 1).read(attribute_names)
            if results:
                self._conversions |= {(results[0], place.scope)} if name == "stablehlo.convert" else set()
                return results
        if pure_target(op):
            return self._read_pure_call(op, args, place)
        return self._read_opaque(
            op, args, values, place, calls, plain_loop=name == "stablehlo.while" and not attribute_names
        )

    def _as_factor(self, index: int, place: _Place) -> int:
        mask = masks.conversion_of_mask(self.builder.nodes, index)
        is_apart = mask is not None and (mask, place.scope) not in self._conversions
        return masks.stored_mask(self.builder, index) if is_apart else index

    def _read_pure_call(self, op: Any, args: list[int], place: _Place) -> list[int]:
        """Like a modelled op, it is shared, and runs in the outermost scope that has its operands."""
        scope = innermost([place.fence, *map(self._scope_of, args)])
        key = (scope, *args, *attributes.dict_of(op).items(), *(result.type for result in op.results))
        if key not in self._pure_calls:
            origin = len(self.origins) - 1
            description = OpaqueOp(op.name, origin, len(args), ())
            call = self.builder.add(Node(OPAQUE, tuple(args), (scope, description), UNMODELLED, origin))
            self._pure_calls[key] = [
                self.builder.add(Node(RESULT, (call,), (scope, at), self._type_of(result.type), origin))
                for at, result in enumerate(op.results)
            ]
        return self._pure_calls[key]

    def _read_opaque(
        self, op: Any, args: list[int], values: dict[Any, int], place: _Place, calls: tuple[Any, ...], plain_loop: bool
    ) -> list[int]:
        origin = len(self.origins) - 1
        is_idle = op.name == "sdy.sharding_constraint" and not self.scopes[place.scope].partitioned
        effectful = bool(_EFFECTFUL.fullmatch(op.name)) and not is_idle
        invariant = self._invariant_operands(op, args) if plain_loop else {}
        regions: list[tuple[int, int]] = []
        yields, effects = [], place.effects[-1:]
        for region in op.regions:
            if len(region.blocks) != 1:
                raise OptimizationError(f"{op.name} has a region that is not a single block")
            scope = len(self.scopes)
            self.scopes.append(Scope(place.scope, not plain_loop, 1.0, self._stays_partitioned(op, place)))
            inner = _Place(scope, place.fence if plain_loop else scope)
            arguments = [invariant.get(at, node) for at, node in enumerate(self.parameters(region.blocks[0], scope))]
            yields.append(self.read_block(region.blocks[0], arguments, values, inner, calls))
            for at in invariant if regions else ():
                yields[-1][at] = self.parameters(region.blocks[0], scope)[at]
            regions.append((scope, len(yields[-1])))
            effects += inner.effects[-1:]
            effectful = effectful or bool(inner.effects)
        if op.name == "stablehlo.while":
            trips = count_trips(self.builder.nodes, args, [scope for scope, _ in regions], *yields)
            weight = _ASSUMED_TRIPS if trips is None else float(max(1, trips))
            for scope, _ in regions:
                self.scopes[scope] = self.scopes[scope]._replace(trips=weight, depends_on_data=trips is None)
        needs = (*args, *(node for part in yields for node in part), *(effects if effectful else ()))
        description = OpaqueOp(op.name, origin, len(args), tuple(regions))
        opaque = self.builder.add(Node(OPAQUE, needs, (place.scope, description), UNMODELLED, origin))
        if effectful:
            place.effects.append(opaque)
        results = (
            Node(RESULT, (opaque,), (place.scope, at), self._type_of(result.type), origin)
            for at, result in enumerate(op.results)
        )
        return [invariant[at] if at in invariant else self.builder.add(node) for at, node in enumerate(results)]

    def _invariant_operands(self, loop: Any, args: list[int]) -> dict[int, int]:
        body = loop.regions[1].blocks[0]
        yielded = body.operations[len(body.operations) - 1].operands
        return {
            at: arg
            for at, arg in enumerate(args)
            if yielded[at] == body.arguments[at] and self.builder.nodes[arg].type != UNMODELLED
        }

    def _stays_partitioned(self, op: Any, place: _Place) -> bool:
        manual = op.name == "sdy.manual_computation"
        is_local = manual and str(op.attributes["manual_axes"]).count('"') // 2 >= self._mesh_axes
        return self.scopes[place.scope].partitioned and not is_local
