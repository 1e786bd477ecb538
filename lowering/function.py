"""A graph as the body of a copy of the MLIR function that it was read from."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func

from egraph_xla.ir.graph import (
    CAPTURE,
    NO_ORIGIN,
    OPAQUE,
    PARAMETER,
    RESULT,
    ROOT,
    STRUCTURAL,
    WHILE,
    WRITTEN_ANEW,
    Graph,
    Node,
)
from egraph_xla.ir.types import UNMODELLED
from egraph_xla.lowering.emitter import Emitter, mlir_type
from egraph_xla.lowering.native import calls
from egraph_xla.lowering.placement import Placement
from egraph_xla.lowering.workarounds import clamp_nested_slices, updates_to_store
from egraph_xla.mlir.attributes import dict_of
from egraph_xla.mlir.copies import empty_like
from egraph_xla.mlir.locations import Origin, location_of
from egraph_xla.mlir.signature import donations_of
from egraph_xla.mlir.symbols import copy_symbols
from egraph_xla.ops import Trait, ops_with

Legalizer = Callable[[Graph], Graph]  # the last steps before the graph, or the body of a kernel in it, is written

_ALIASES = ops_with(Trait.ALIAS)
_IN_MEMORY = STRUCTURAL | ops_with(Trait.LIBRARY) | {"Constant", "ClosedOver", "Materialize"}


def write_module(
    graph: Graph,
    origins: Sequence[Origin],
    entry: Any,
    source: Any,
    target: str,
    legalize: Legalizer = lambda graph: graph,
) -> Any:
    """A verified copy of the module `source` in which the function `entry` has `graph` as its body."""
    module = empty_like(source)
    with ir.InsertionPoint(module.body):
        function = ir.Operation.create("func.func", attributes=dict_of(entry), regions=1, loc=entry.location)
    old = entry.regions[0].blocks[0]
    block = _block_like(old, function.regions[0])
    _terminate(block, old, _Writer(graph, origins, block, target, legalize).write())
    for op in (view.operation for view in source.body if "sym_name" not in view.attributes):  # another front end's
        op.clone(ir.InsertionPoint(function))
    copy_symbols(function, source, module, keep_public=True)
    module.operation.verify()
    return module


def _block_like(block: Any, region: Any) -> Any:
    arguments = list(block.arguments)
    return region.blocks.append(*(a.type for a in arguments), arg_locs=[a.location for a in arguments])


def _terminate(block: Any, like: Any, values: list[Any]) -> None:
    old = like.operations[len(like.operations) - 1].operation
    ir.Operation.create(old.name, operands=values, loc=old.location, ip=ir.InsertionPoint(block))


def _sharing_buffers(graph: Graph, donations: Mapping[int, int]) -> Iterator[tuple[int, int]]:
    """Each value that XLA puts where an older one lies, with that one: after a donation, and in a loop's carries."""
    successors = {(ROOT, position): graph.results[result] for position, result in donations.items()}
    for node in (own for own in graph.nodes if own.op == OPAQUE and own.attrs[1].name == WHILE):
        body, count = node.attrs[1].regions[1]
        successors |= {(body, at): update for at, update in enumerate(node.args[count + 1 : 2 * count + 1])}
    for index, node in enumerate(graph.nodes):
        if node.op == PARAMETER and node.attrs in successors and graph.nodes[successors[node.attrs]].type == node.type:
            yield successors[node.attrs], index


class _Writer:
    def __init__(self, graph: Graph, origins: Sequence[Origin], block: Any, target: str, legalize: Legalizer) -> None:
        """`block` is the empty body of a function."""
        graph, function, self._legalize = legalize(graph), block.owner.operation, legalize
        self._graph, self._origins, self._location = graph, origins, function.location
        self._out = Emitter(function, target)
        self._module = function.parent
        self._placement = Placement(graph)
        self._values: dict[tuple[int, int], Any] = {}
        self._blocks = {ROOT: block}
        # A region is filled before its op can be made, so until then its block waits in the function.
        for node in graph.nodes:
            if node.op == OPAQUE and node.attrs[1].source == WRITTEN_ANEW:
                carries = node.args[: node.attrs[1].operands] if node.attrs[1].name == WHILE else ()
                types = [mlir_type(graph.nodes[start].type) for start in carries]
                for scope, _ in node.attrs[1].regions:
                    self._blocks[scope] = function.regions[0].blocks.append(
                        *types, arg_locs=[self._location] * len(types)
                    )
            elif node.op == OPAQUE:
                for (scope, _), region in zip(node.attrs[1].regions, self._source_op(node).regions, strict=True):
                    self._blocks[scope] = _block_like(region.blocks[0], function.regions[0])
        self._in_one_buffer = list(_sharing_buffers(graph, donations_of(function)))
        self._absorbed = self._nested_concatenations()
        self._stored_updates = updates_to_store(graph) if target == "cpu" else {}

    def write(self) -> list[Any]:
        """Returns the results."""
        clamped: set[Any] = set()
        for index, node in enumerate(self._graph.nodes):
            for scope in () if index in self._absorbed else sorted(self._placement.homes[index]):
                self._values[index, scope] = value = self._emit(index, node, scope)
                if node.op in ("DynamicSlice", "Gather", RESULT):
                    clamp_nested_slices(self._out, value, clamped)
        return [self._value(result, ROOT) for result in self._graph.results]

    def _source_op(self, node: Node) -> Any:
        return self._origins[node.attrs[1].source].op

    def _value(self, index: int, user: int) -> Any:
        return self._values[index, self._placement.home(index, user)]

    def _is_in_memory(self, index: int) -> bool:
        while self._graph.nodes[index].op in _ALIASES:
            index = self._graph.nodes[index].args[0]
        return self._graph.nodes[index].op in _IN_MEMORY

    def _nested_concatenations(self) -> set[int]:
        nodes = self._graph.nodes
        uses = Counter([*self._graph.roots, *(arg for node in nodes for arg in node.args)])
        return {
            arg
            for index, node in enumerate(nodes)
            if node.op == "Concatenate"
            for arg in node.args
            if uses[arg] == 1
            and (nodes[arg].op, nodes[arg].attrs) == (node.op, node.attrs)
            and self._placement.homes[arg] == self._placement.homes[index]
        }

    def _parts(self, node: Node) -> list[int]:
        parts, pending = [], list(reversed(node.args))
        while pending:
            index = pending.pop()
            if index in self._absorbed:
                pending += reversed(self._graph.nodes[index].args)
            else:
                parts.append(index)
        return parts

    def _emit(self, index: int, node: Node, scope: int) -> Any:
        if node.op == PARAMETER:
            return self._blocks[scope].arguments[node.attrs[1]]
        location = self._location if node.origin == NO_ORIGIN else location_of(self._origins[node.origin])
        with ir.InsertionPoint(self._blocks[scope]), location:
            if node.op == "Concatenate":
                return self._out.write(
                    node.op, node.type, [self._value(x, scope) for x in self._parts(node)], node.attrs
                )
            operands = list(map(self._value, node.args, self._placement.user_scopes(index, scope)))
            if index in self._stored_updates:
                at = self._stored_updates[index]
                type = self._graph.nodes[node.args[at]].type
                operands[at] = operands[at] if type == UNMODELLED else self._out.stored(operands[at])
            if node.op == CAPTURE or (node.op == "Materialize" and self._is_in_memory(node.args[0])):
                return operands[0]
            if node.op == RESULT:
                return operands[0].results[node.attrs[1]]
            if node.op == OPAQUE:
                write = self._write_anew if node.attrs[1].source == WRITTEN_ANEW else self._copy_opaque
                return write(node, operands)
            if node.op == "Kernel":
                return self._write_kernel(index, node, operands)
            return self._out.write(node.op, node.type, operands, node.attrs)

    def _write_kernel(self, index: int, node: Node, values: list[Any]) -> tuple[Any, ...]:
        """As a call of a function that computes the same."""
        nodes, (body, forms) = self._graph.nodes, node.attrs
        parts = ((nodes[new], old) for new, old in self._in_one_buffer if old in node.args)
        spare = tuple((new.attrs[0], node.args.index(old)) for new, old in parts if new[:2] == ("Part", (index,)))
        name = calls.name_for(tuple(nodes[arg].type for arg in node.args), body, forms, spare)
        types = [value.type for value in values], list(map(mlir_type, node.type.parts))
        if name not in ir.SymbolTable(self._module):
            at_end = ir.InsertionPoint(self._module.regions[0].blocks[0])
            function = func.FuncOp(name, types, visibility="private", ip=at_end)
            block = function.add_entry_block()
            func.ReturnOp(
                _Writer(node.attrs[0], self._origins, block, self._out.target, self._legalize).write(),
                ip=ir.InsertionPoint(block),
            )
        return tuple(func.CallOp(types[1], name, values).results)

    def _write_anew(self, node: Node, values: list[Any]) -> Any:
        """A loop or a case. Either gives what its last region does."""
        name, _, count, regions = node.attrs[1]
        end = count + sum(yields for _, yields in regions)
        types = [value.type for value in values[end - regions[-1][1] : end]]
        op = ir.Operation.create(name, types, values[:count], regions=len(regions))
        for (scope, yields), region in zip(regions, op.regions, strict=True):
            block = self._blocks[scope]
            ir.Operation.create(
                "stablehlo.return", operands=values[count : count + yields], ip=ir.InsertionPoint(block)
            )
            block.append_to(region)
            count += yields
        return op.operation

    def _copy_opaque(self, node: Node, values: list[Any]) -> Any:
        source, count = self._source_op(node), node.attrs[1].operands
        if not len(source.regions):
            copy = source.clone().operation
            copy.location = ir.Location.current
            for position in range(count):
                copy.operands[position] = values[position]
            return copy
        types = [result.type for result in source.results]
        copy = ir.Operation.create(source.name, types, values[:count], dict_of(source), regions=len(source.regions))
        for (scope, yields), old, new in zip(node.attrs[1].regions, source.regions, copy.regions, strict=True):
            _terminate(self._blocks[scope], old.blocks[0], values[count : count + yields])
            self._blocks[scope].append_to(new)
            count += yields
        return copy.operation
