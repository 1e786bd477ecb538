"""The options of one run, checked and with their files read."""

import math
import os
from collections.abc import Iterable
from importlib import import_module
from itertools import filterfalse
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from egraph_xla.costs.constants import read_constants
from egraph_xla.options import MEMORY_LIMIT, SOURCE_LINE, TARGETS, TIERS, TIME_LIMIT, TUNE_BUDGET

if TYPE_CHECKING:  # the rule language takes a tenth of a second to load, which a job with nothing hot is spared
    from egraph_xla.language.library import RuleText
    from egraph_xla.language.rules import Rule

PathLike = str | os.PathLike[str]


class Settings(NamedTuple):
    numerics: str
    target: str
    rule_texts: tuple["RuleText", ...]
    disable: tuple[str, ...]
    enable: tuple[str, ...]
    constants: dict[str, float]
    time_limit: float
    memory_limit: float
    measures: bool  # whether anything may be run
    tune_budget: float  # 0 without the longer search
    has_kernels: bool = False  # whether the result is to run in this process, and so may hold kernels of our own
    lines: tuple[str, ...] = ()  # of the user's source, at which nothing may change
    lock: Path | None = None
    is_frozen: bool = False

    @property
    def least_prior(self) -> float:
        from egraph_xla.transforms.transform import TRUSTED_PRIOR

        return 0.0 if self.measures else TRUSTED_PRIOR

    def rules(self) -> list["Rule"]:
        from egraph_xla.language import library
        from egraph_xla.transforms.catalogue import NAMES

        named = self.disable, self.enable, NAMES
        return library.select(self.numerics, self.rule_texts, *named, self.least_prior, self.target)


def as_paths(paths: PathLike | Iterable[PathLike] | None) -> list[Path]:
    return [Path(paths)] if isinstance(paths, str | os.PathLike) else [Path(path) for path in paths or ()]


def make_settings(
    numerics: str = "standard",
    target: str = "cpu",
    rules: PathLike | Iterable[PathLike] | None = (),
    disable: str | Iterable[str] = (),
    enable: str | Iterable[str] = (),
    costs: PathLike | None = None,
    time_limit: float = TIME_LIMIT,
    memory_limit: float = MEMORY_LIMIT,
    tune: bool | None = None,
    tune_budget: float = TUNE_BUDGET,
    lock: PathLike | None = None,
    frozen: bool = False,
) -> Settings:
    for name, value, choices in (("numerics", numerics, TIERS), ("target", target, TARGETS)):
        if value not in choices:
            raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    for name, amount in (("time_limit", time_limit), ("memory_limit", memory_limit), ("tune_budget", tune_budget)):
        if not 0 < amount <= math.inf:
            raise ValueError(f"{name} must be positive, not {amount!r}")
    if frozen and lock is None:
        raise ValueError("frozen needs a lock file")
    off, on = ((names,) if isinstance(names, str) else tuple(names) for names in (disable, enable))
    lines, off = tuple(filter(SOURCE_LINE.fullmatch, off)), tuple(filterfalse(SOURCE_LINE.fullmatch, off))
    texts = import_module("egraph_xla.language.library").read_texts(paths) if (paths := as_paths(rules)) else ()
    constants = read_constants(target, Path(costs) if costs else None)
    measures, budget = tune is None or bool(tune), tune_budget if tune else 0
    settings = Settings(numerics, target, texts, off, on, constants, time_limit, memory_limit, measures, budget)
    settings = settings._replace(lines=lines, lock=None if lock is None else Path(lock).absolute(), is_frozen=frozen)
    if texts or off or on:
        settings.rules()  # a mistake here is the caller's to fix, not a reason to fall back
    return settings
