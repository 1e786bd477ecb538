"""Progress on a terminal or in a notebook, shown only once work has taken a while."""

import sys
from typing import Any

from tqdm import tqdm

_QUIET_SECONDS = 2.0


def progress_bar(description: str, total: float | None = None) -> Any:
    layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}{postfix}" if total else "{desc} {elapsed}{postfix}"
    return tqdm(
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
