"""Follows the calls of one compiled program, for the balance of `run`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from egraph_xla.jitting import background
from egraph_xla.jitting.usage import Usage
from egraph_xla.mlir import xla
from egraph_xla.mlir.dispatch import Call
from egraph_xla.report import Report, measured_speedup

xla.hide_from_tracebacks(__file__)

_SHORTEST_CALL = 1e-4  # seconds; a shorter one is mostly dispatch
_FEW_CALLS = 4  # in a second, on the slow path


@dataclass
class Account:
    """It outlives its program."""

    name: str
    source: str
    shapes: list[str]
    usage: Usage = field(default_factory=Usage)
    bill: background.Bill = field(default_factory=background.Bill)
    report: Report | None = None  # of the form that runs
    unoptimized_seconds: float = 0.0  # of its use, before that form

    @property
    def speedup(self) -> float | None:
        return measured_speedup(self.report) if self.report and self.report.changes else None

    @property
    def seconds_spent(self) -> float:
        return self.bill.waited + self.bill.slowed

    @property
    def seconds_saved(self) -> float:
        """Only a measured speed-up counts."""
        return (self.usage.seconds - self.unoptimized_seconds) * ((self.speedup or 1) - 1)

    @property
    def is_too_small(self) -> bool:
        return len(self.usage.samples) > 2 and self.usage.seconds_a_call < _SHORTEST_CALL and not self.report


class Watch:
    def __init__(self, account: Account, is_counted: bool) -> None:
        self.account, self._is_counted = account, is_counted

    def observe(self, call: Call) -> list[Any]:
        background.pass_gate(call.arguments)
        return self.account.usage.run(call) if self._is_wanted else call.run()

    @property
    def _is_wanted(self) -> bool:
        return self._is_counted and not self.account.is_too_small

    def stays_on_the_slow_path(self, recall: Callable[[], None] | None) -> bool:
        return self._is_wanted and not self.account.usage.naps(_FEW_CALLS, recall)
