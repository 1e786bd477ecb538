"""A report as one web page. The data goes in as JSON, and the page sets it only as text."""

import dataclasses
import json
from collections.abc import Sequence
from importlib import resources
from typing import Any

from egraph_xla.explaining import text
from egraph_xla.explaining.hot_spots import HotSpots
from egraph_xla.ir.graph import OPAQUE, STRUCTURAL, Graph
from egraph_xla.language.printing import show_op
from egraph_xla.pipeline import Optimized
from egraph_xla.report import change_line, summary


def _nodes(graph: Graph | None, changed: Sequence[Sequence[int]]) -> list[dict[str, Any]]:
    change_of = {index: number for number, indices in enumerate(changed) for index in indices}
    return [
        {
            "op": node.attrs[1].name if node.op == OPAQUE else node.op,
            "type": "" if node.op == OPAQUE else str(node.type),
            "detail": "" if node.op in STRUCTURAL else show_op(node.op, [f"#{arg}" for arg in node.args], node.attrs),
            "args": node.args,
            "change": change_of.get(index, -1),
        }
        for index, node in enumerate(graph.nodes if graph else ())
    ]


def render(optimized: Optimized, hot_spots: HotSpots) -> str:
    report, outcome = optimized.report, optimized.outcome
    differences = outcome.differences if outcome else []
    data = {
        "name": report.name,
        "summary": summary(report),
        "heading": text.heading(hot_spots),
        "hot_spots": text.hot_spots(hot_spots),
        "change_of_line": {spot.source: spot.change for spot in hot_spots.spots},
        "changes": [change_line(change) for change in report.changes],
        "declined": [f"{change.verdict}: {change_line(change)}" for change in report.declined],
        "rules": [dataclasses.asdict(rule) for rule in report.rules],
        "before": _nodes(optimized.graph, [difference.removed for difference in differences]),
        "after": _nodes(
            outcome.graph if outcome else optimized.graph, [difference.added for difference in differences]
        ),
    }
    escaped = json.dumps(data).replace("<", "\\u003c").replace(">", "\\u003e").replace("&", "\\u0026")
    return resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8").replace("@DATA@", escaped)
