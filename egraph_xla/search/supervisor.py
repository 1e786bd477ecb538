"""Runs the search in a worker process, which makes the limits on time and memory hard."""

import math
import time
from collections.abc import Callable
from typing import Any

from egraph_xla.ir.graph import Graph
from egraph_xla.search.outcome import Proposal, Variation
from egraph_xla.search.settings import Settings
from egraph_xla.system.limits import part_way
from egraph_xla.system.pools import SEARCHERS
from egraph_xla.system.worker import WorkerFailure

_STUCK_SHARE = 0.55  # of the time: saturation should have stopped itself well before


def run_search(
    graph: Graph, settings: Settings, variation: Variation, deadline: float, on_step: Callable[[str], None]
) -> Proposal:
    """If the worker has to be killed, the search is run again up to a round that it survived."""
    survived, stuck_at = 0, part_way(deadline, _STUCK_SHARE)

    def on_progress(message: Any) -> None:
        nonlocal survived, stuck_at
        if isinstance(message, int):
            survived = message
        elif message:  # saturation is over
            stuck_at = math.inf
        if survived and time.monotonic() > stuck_at:
            raise WorkerFailure("time limit")
        on_step(f"round {message}" if isinstance(message, int) else message or "")

    def attempt(rounds: int | None) -> Proposal:
        with SEARCHERS.borrow() as worker:
            proposal: Proposal = worker.call(
                "egraph_xla.search.job:search",
                *(graph, settings, variation, deadline, rounds),
                seconds=deadline - time.monotonic(),
                memory=settings.memory_limit,
                on_progress=on_progress,
            )
        return proposal

    try:
        return attempt(None)
    except WorkerFailure as failure:
        if failure.cause == "error" or not survived or time.monotonic() > deadline:
            raise
        stuck_at = math.inf
        return attempt((survived + 1) // 2)._replace(stop_reason=failure.cause)
