"""Progress on a terminal or in a notebook, shown only once work has taken a while."""

import sys
import threading
from typing import Any

from tqdm import tqdm

_QUIET_SECONDS = 2.0


class _Bar(tqdm):  # type: ignore[misc]
    """tqdm's own lock would fix the start method of `multiprocessing`, and its monitor thread would stay for good."""

    _lock, monitor_interval = threading.RLock(), 0


def progress_bar(description: str, total: float | None = None) -> Any:
    layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}{postfix}" if total else "{desc} {elapsed}{postfix}"
    return _Bar(
        desc=f"egraph_xla: {description}",
        total=total,
        bar_format=layout,
        delay=_QUIET_SECONDS,
        miniters=0,
        leave=False,
        disable=False if "ipykernel" in sys.modules else None if sys.stderr else True,
    )


def show_step(bar: Any, step: str) -> None:
    if step:
        bar.set_postfix_str(step, refresh=False)
    bar.update(0)
