"""Example programs, such as `(Negate x:f32[4])`, as terms and as graphs."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from egraph_xla.ir.dtypes import DTYPES
from egraph_xla.ir.graph import PARAMETER, ROOT, Graph, GraphBuilder, Node
from egraph_xla.ir.types import TensorType
from egraph_xla.language.expressions import Compiler
from egraph_xla.language.syntax import Form, Problem, Symbol, form, parse, show
from egraph_xla.language.terms import Reject, Term
from egraph_xla.ops.record import holds_float

_DECLARATION = re.compile(r"([\w-]+):(\w+)\[([\d, ]*)]")


class Input(NamedTuple):
    """A declaration within an example."""

    name: str
    type: TensorType

    def __str__(self) -> str:
        return f"{self.name}:{self.type}"


class Case(NamedTuple):
    text: str
    root: Term
    inputs: dict[str, Term]

    @property
    def size(self) -> int:
        return sum(term.type.size for term in (*self.inputs.values(), *self.root.new_parts(set())))


def parse_example(text: str, line: int) -> Form:
    statements = parse(text, line)
    if len(statements) != 1:
        raise Problem(line, "an example is one term, such as `(Negate x:f32[4])`")

    def declare(part: Any) -> Any:
        if isinstance(part, Form):
            return form(map(declare, part), line)
        found = _DECLARATION.fullmatch(part) if isinstance(part, Symbol) else None
        if found and found[2] not in DTYPES:
            raise Problem(line, f"unknown element type `{found[2]}`")
        return Input(found[1], TensorType(found[2], tuple(map(int, re.findall(r"\d+", found[3]))))) if found else part

    declared: Form = declare(statements[0].form)
    return declared


def build_case(example: Form, compiler: Compiler) -> Case:
    inputs: dict[str, Term] = {}

    def strip(part: Any) -> Any:
        if not isinstance(part, Input):
            return form(map(strip, part), example.line) if isinstance(part, Form) else part
        if inputs.setdefault(part.name, Term(part.type)).type != part.type:
            raise Problem(example.line, f"`{part.name}` is given two types")
        return Symbol(part.name)

    bare = strip(example)
    evaluator = compiler.expression(bare, frozenset(inputs), example.line)
    try:
        root = evaluator(dict(inputs))
    except (Reject, ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
        raise Problem(
            example.line, f"the example is not well typed: {error or 'a constant does not fit its type'}"
        ) from None
    if not isinstance(root, Term):
        raise Problem(example.line, "the example is not a term")
    if any(holds_float(part.attrs) for part in root.new_parts(set())):  # `infer` remembers 1.0 as 1
        raise Problem(example.line, "an attribute is not a whole number")
    return Case(show(example), root, inputs)


class CaseGraph(NamedTuple):
    graph: Graph
    owners: list[Case]  # of each node
    inputs: dict[int, str]  # the name of each parameter node


def graph_of(cases: Sequence[Case]) -> CaseGraph:
    """All the cases side by side in one graph, each with its own parameters."""
    builder, results = GraphBuilder(), []
    owners: list[Case] = []
    names: dict[int, str] = {}
    for case in cases:
        indices: dict[Term, int] = {}
        for name, term in case.inputs.items():
            indices[term] = builder.add(Node(PARAMETER, (), (ROOT, len(names)), term.type))
            names[indices[term]] = name
        for part in case.root.new_parts(set()):
            indices[part] = builder.add(Node(part.op, tuple(indices[arg] for arg in part.args), part.attrs, part.type))
        results.append(indices[case.root])
        owners += [case] * (len(builder.nodes) - len(owners))
    return CaseGraph(Graph(tuple(builder.nodes), tuple(results)), owners, names)
