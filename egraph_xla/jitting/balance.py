"""What a run's programs used, what was spent on them, and what that saved."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from egraph_xla.display.tables import table, with_prefix
from egraph_xla.report import FORMAT, Report, outcome

if TYPE_CHECKING:  # this is loaded before the script imports JAX
    from egraph_xla.jitting.watching import Account

_MOST_ROWS, _MOST_SHAPES = 8, 3
_LEAST_SHARE = 0.01  # of all programs' time, for one that nothing was done for to be listed


def _state(report: Report | None) -> str:
    return (
        "not hot" if not report else "fell back" if report.fallback else "optimized" if report.changes else "unchanged"
    )


def _shapes(shapes: Sequence[str]) -> str:
    """The last arguments tend to be the batch, by which the programs of one function differ."""
    return " ".join(["..."] * (len(shapes) > _MOST_SHAPES) + [*shapes[-_MOST_SHAPES:]])


def as_data(accounts: Sequence["Account"]) -> dict[str, Any]:
    programs = [
        {
            "function": own.name,
            "source": own.source,
            "shapes": own.shapes,
            "state": _state(own.report),
            "calls": round(own.usage.calls),
            "calls_are_estimated": own.usage.is_estimated,
            "seconds": own.usage.seconds,
            "seconds_waited": own.bill.waited,
            "seconds_beside": own.bill.beside,
            "seconds_spent": own.seconds_spent,
            "seconds_saved": own.seconds_saved,
            "report": own.report and own.report.to_dict(),
        }
        for own in accounts
    ]
    spent, saved = sum(own.seconds_spent for own in accounts), sum(own.seconds_saved for own in accounts)
    return {"format": FORMAT, "programs": programs, "seconds_spent": spent, "seconds_saved": saved}


def as_text(accounts: Sequence["Account"], skipped: int) -> str:
    states = [_state(own.report) for own in accounts if not own.is_too_small]
    counts = [f"{states.count(state)} {state}" for state in ("optimized", "unchanged", "fell back", "not hot")]
    small = skipped + len(accounts) - len(states)
    least = _LEAST_SHARE * sum(own.usage.seconds for own in accounts)
    listed = [own for own in accounts if own.report or (own.usage.seconds >= least and not own.is_too_small)]
    listed.sort(key=lambda own: (_state(own.report) != "fell back", -own.usage.seconds - own.seconds_spent))
    rows = [
        (
            own.name,
            own.source,
            _shapes(own.shapes),
            f"{'~' * own.usage.is_estimated}{own.usage.calls:.0f}",
            *(with_prefix(seconds, "s") for seconds in (own.usage.seconds, own.seconds_spent, own.seconds_saved)),
            outcome(own.report) if own.report else "not hot",
        )
        for own in listed[:_MOST_ROWS]
    ]
    spent, saved = sum(own.seconds_spent for own in accounts), sum(own.seconds_saved for own in accounts)
    balance = f"a {'gain' if saved >= spent else 'loss'} of {abs(saved - spent):.1f} s"
    parts = [
        f"egraph-xla: programs: {', '.join(counts)}, {small} too small to matter",
        rows and table([("function", "line", "shapes", "calls", "time", "spent", "saved", "result"), *rows]),
        f"egraph-xla: spent {spent:.1f} s and saved {saved:.1f} s: {balance}",
    ]
    return "\n".join(part for part in parts if isinstance(part, str))
