"""What one rule did, and how a report says that."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from egraph_xla.ir.graph import Graph
from egraph_xla.language.library import short_path
from egraph_xla.language.rules import Rule
from egraph_xla.ops import ShapeError
from egraph_xla.report import RuleReport
from egraph_xla.search.nearest import nearest_term

if TYPE_CHECKING:  # the caller's process uses this too, and must not import egglog
    from egraph_xla.search.saturation.egraph import ENode


@dataclass
class RuleRecord:
    matches: int = 0  # of its pattern
    applied: int = 0
    too_costly: int = 0
    unworthy: Counter[str] = field(default_factory=Counter)  # true matches, by the `:worth` that refused them
    added: int = 0
    seconds: float = 0.0
    limited: bool = False
    failed_guards: Counter[str] = field(default_factory=Counter)
    fault: str = ""
    fault_at: "ENode | None" = None


def summed(records: Sequence[RuleRecord]) -> RuleRecord:
    """One rule's record over several searches."""
    return RuleRecord(
        matches=sum(own.matches for own in records),
        applied=sum(own.applied for own in records),
        too_costly=sum(own.too_costly for own in records),
        unworthy=sum((own.unworthy for own in records), Counter()),
        added=sum(own.added for own in records),
        seconds=sum(own.seconds for own in records),
        limited=any(own.limited for own in records),
        failed_guards=sum((own.failed_guards for own in records), Counter()),
        fault=max(own.fault for own in records),
    )


def fault_of(error: Exception) -> str:
    return str(error) if isinstance(error, ShapeError) else f"{type(error).__name__}: {error}"


def rule_report(rule: Rule, record: RuleRecord, graph: Graph, too_large: bool = False) -> RuleReport:
    matches = record.applied + record.too_costly
    statuses = {
        "failed": record.fault,
        "stopped by a limit": record.limited,
        "refused for memory": too_large,
        "lost on cost": matches,
        "not worth it": record.unworthy,
    }
    status = next((status for status, holds in statuses.items() if holds), "never matched")
    refusals = [f":worth {condition} refused {count}" for condition, count in record.unworthy.most_common(3)]
    refusals += [f"{guard} refused {count}" for guard, count in record.failed_guards.most_common(3 - len(refusals))]
    if rule.layer and status == "never matched" and not refusals:
        refusals = [nearest_term(rule, graph)]
    where = f"{short_path(rule.path)}:{rule.source.line}"
    return RuleReport(rule.name, where, status, matches, record.seconds, record.fault or "; ".join(refusals))
