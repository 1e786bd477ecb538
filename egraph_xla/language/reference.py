"""The reference part of `rules/README.md`, generated from the op table, the helpers and the prelude."""

import inspect
import sys
from collections.abc import Iterable
from itertools import groupby

from egraph_xla.language.helpers import HELPERS
from egraph_xla.language.library import prelude
from egraph_xla.ops import OPS


def _section(title: str, rows: Iterable[tuple[str, Iterable[str], str]], introduction: str = "") -> str:
    lines = [f"| `({' '.join([name, *parameters])})` | {summary} |" for name, parameters, summary in rows if summary]
    return "\n".join(
        [
            f"### {title}\n",
            *([f"{introduction}\n"] if introduction else []),
            "| Form | Meaning |",
            "|---|---|",
            *lines,
            "",
        ]
    )


def _parameters(name: str) -> list[str]:
    parameters = inspect.signature(HELPERS[name]).parameters.values()
    return [p.name.rstrip("_").replace("_", "-") + "..." * (p.kind == p.VAR_POSITIONAL) for p in parameters]


def reference() -> str:
    functions = [op for op in OPS.values() if not (op.summary or op.is_internal)]
    plain = [", ".join(f"`{op.name}`" for op in functions if len(op.operands) == count) for count in (1, 2)]
    constructors = [
        (
            op.name,
            (*(f"[{name}]" if name.endswith("...") else name for name in op.operands), *op.attributes),
            op.summary,
        )
        for op in OPS.values()
        if not op.is_internal
    ] + [
        ("Splat", ["value"], "A constant whose elements are all `value`. A bare number means the same."),
        ("Unary", ["op", "x"], "Any elementwise op of one operand, `Convert` included."),
        ("Binary", ["op", "x", "y"], "Any elementwise op of two operands, `Compare` included."),
    ]
    sections = [
        _section(
            "Constructors", constructors, f"Of one operand: {plain[0]}.\n\nOf two operands of one type: {plain[1]}."
        )
    ]
    records = {name: record for op in OPS.values() for name, record in op.records.items()}
    fields = [
        f"| `{name}` | {', '.join(f'`{x}`' for x in record._fields).replace('_', '-')} |"
        for name, record in records.items()
    ]
    sections.append("\n".join(["### Fields\n", "| Attribute | Its fields, in order |", "|---|---|", *fields, ""]))
    for module, names in groupby(
        sorted(HELPERS, key=lambda name: HELPERS[name].__module__), lambda name: HELPERS[name].__module__
    ):
        rows = [(name, _parameters(name), " ".join((HELPERS[name].__doc__ or "").split())) for name in names]
        sections.append(_section(str(sys.modules[module].__doc__), rows))
    sections.append(_section("Prelude", ((name, d.parameters, d.summary) for name, d in prelude().definitions.items())))
    sections.append(_section("Facts", ((name, r.parameters, r.summary) for name, r in prelude().relations.items())))
    return "\n".join(sections)
