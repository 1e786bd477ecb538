"""A mark in a function's name. JAX carries the name through every transformation, into the lowered module."""

import itertools
import re
import weakref
from dataclasses import replace
from typing import NamedTuple

from egraph_xla.jitting.optimizer import Optimizer, Warner
from egraph_xla.report import Report

_MARK = re.compile(r"__egraph_xla_([0-9a-f]{12})_(\d+)_")
_serials = itertools.count()
# A traced function can be gone before it is lowered, so its options are kept apart from it.
_optimizers: dict[str, Optimizer] = {}


class Reports(list[Report]):
    """Those of one wrapping. JAX compiles nothing for a function wrapped again, so they start as the earlier ones."""

    is_inherited = True


class Audience:
    """Whoever wants the reports on one function."""

    def __init__(self) -> None:
        self.warner = Warner()
        self._all: list[Report] = []
        self._lists = weakref.WeakValueDictionary[int, Reports]()

    def subscribe(self) -> Reports:
        reports = Reports(replace(report, cached=True) for report in self._all)
        self._lists[id(reports)] = reports
        return reports

    def tell(self, report: Report) -> None:
        self._all.append(report)
        for reports in list(self._lists.values()):
            if reports.is_inherited:
                reports.is_inherited = False
                reports.clear()
            reports.append(report)


_audiences = weakref.WeakValueDictionary[int, Audience]()


class Mark(NamedTuple):
    name: str  # of the user's function
    optimizer: Optimizer
    audience: Audience

    def under(self, outer: Optimizer) -> "Mark":
        return self._replace(optimizer=self.optimizer.under(outer))


def marked_name(name: str, optimizer: Optimizer, audience: Audience) -> str:
    serial, digest = next(_serials), optimizer.digest
    _optimizers[digest], _audiences[serial] = optimizer, audience
    return f"{name}__egraph_xla_{digest}_{serial}_"


def without_mark(name: str) -> str:
    return _MARK.sub("", name)


def read_mark(name: str) -> Mark | None:
    """A module that another process exported can hold marks that mean nothing here."""
    found = _MARK.search(name)
    if not found or found[1] not in _optimizers:
        return None
    own = name[: found.start()].removeprefix("jit(")
    return Mark(own, _optimizers[found[1]], _audiences.get(int(found[2])) or Audience())
