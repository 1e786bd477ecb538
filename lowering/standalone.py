"""A graph without regions or opaque ops as a module of its own."""

from jax.extend.mlir import ir

from egraph_xla.ir.graph import PARAMETER, Graph
from egraph_xla.ir.types import TensorType
from egraph_xla.lowering.emitter import mlir_type
from egraph_xla.lowering.function import write_module


def signature(graph: Graph) -> tuple[list[TensorType], list[TensorType]]:
    parameters = sorted((node.attrs[1], node.type) for node in graph.nodes if node.op == PARAMETER)
    return [type for _, type in parameters], [graph.nodes[result].type for result in graph.results]


def standalone_text(graph: Graph, target: str, looped: bool = False) -> str:
    """Needs an MLIR context. If `looped`, `main` takes a trip count, the arguments, and values like the results."""
    inputs, outputs = ([str(mlir_type(type)) for type in types] for types in signature(graph))
    name = "private @body" if looped else "@main"
    results = _names("r", outputs)
    template = f"""
        func.func {name}({_declared("a", inputs)}) -> ({", ".join(outputs)}) {{
          {results} = "builtin.unrealized_conversion_cast"() : () -> ({", ".join(outputs)})
          return {results} : {", ".join(outputs)}
        }}"""
    module = ir.Module.parse(template + (_loop(inputs, outputs) if looped else ""))
    return str(write_module(graph, [], module.body.operations[0].operation, module, target))


def _names(prefix: str, types: list[str]) -> str:
    return ", ".join(f"%{prefix}{at}" for at in range(len(types)))


def _declared(prefix: str, types: list[str]) -> str:
    return ", ".join(f"%{prefix}{at}: {type}" for at, type in enumerate(types))


def _loop(inputs: list[str], outputs: list[str]) -> str:
    """The barrier ties the arguments to the counter, or XLA would move the work out of the loop."""
    carried = ["tensor<i32>", *inputs, *outputs]
    types, first_output = ", ".join(carried), 1 + len(inputs)
    read = ", ".join(f"%b#{at}" for at in range(1, first_output))
    kept = [f"%c{at}" for at in range(1, first_output)]
    return f"""
        func.func @main({_declared("a", carried)}) -> ({", ".join(outputs)}) {{
          %w:{len(carried)} = "stablehlo.while"({_names("a", carried)}) ({{
            ^bb0({_declared("c", carried)}):
            %zero = stablehlo.constant dense<0> : tensor<i32>
            %more = stablehlo.compare GT, %c0, %zero : (tensor<i32>, tensor<i32>) -> tensor<i1>
            stablehlo.return %more : tensor<i1>
          }}, {{
            ^bb0({_declared("c", carried)}):
            %b:{first_output} = stablehlo.optimization_barrier {", ".join(["%c0", *kept])}
              : {", ".join(carried[:first_output])}
            {_names("r", outputs)} = func.call @body({read}) : ({", ".join(inputs)}) -> ({", ".join(outputs)})
            %one = stablehlo.constant dense<1> : tensor<i32>
            %left = stablehlo.subtract %b#0, %one : tensor<i32>
            stablehlo.return {", ".join(["%left", *kept, _names("r", outputs)])} : {types}
          }}) : ({types}) -> ({types})
          return {", ".join(f"%w#{at}" for at in range(first_output, len(carried)))} : {", ".join(outputs)}
        }}"""
