"""The program that is being decided on."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import PurePath
from typing import Any, NamedTuple

from egraph_xla.ir.graph import NO_ORIGIN, Graph
from egraph_xla.ir.types import Array
from egraph_xla.lowering.function import write_module
from egraph_xla.lowering.legalization import legalize
from egraph_xla.mlir.locations import Origin, location_of, source_line
from egraph_xla.mlir.program import Program
from egraph_xla.search.outcome import Outcome, Proposal, Variation
from egraph_xla.search.settings import Settings
from egraph_xla.search.supervisor import run_search
from egraph_xla.tuning.job import Job
from egraph_xla.tuning.record import TuningRecord


@dataclass
class TuningTask:
    program: Program
    graph: Graph
    origins: Sequence[Origin]
    settings: Settings
    inputs: Sequence[Array] | None
    deadline: float = math.inf
    on_step: Callable[[str], None] = field(default=lambda _: None)
    is_a_call: bool = False  # `inputs` are those of just one call among many
    job: Job | None = None  # that runs meanwhile
    fixed: frozenset[int] = frozenset()  # the origins that no change may touch
    may_communicate: bool = False
    _serials: "itertools.count[int]" = field(default_factory=itertools.count)
    _last: tuple[Graph, Program] | None = field(default=None, init=False)

    def propose(self, variation: Variation) -> Proposal:
        variation = variation._replace(may_communicate=self.may_communicate, serial=next(self._serials))
        return run_search(self.graph, self.settings, variation, self.deadline, self.on_step)

    def source_of(self, origin: int) -> str:
        name = self.program.name
        return PurePath(name).name if origin == NO_ORIGIN else source_line(location_of(self.origins[origin]), name)

    def lowered(self, found: Graph) -> Program:
        """The program with `found` as its body. The last is kept, since a candidate that wins is asked for again."""
        if self._last and self._last[0] is found:
            return self._last[1]
        program, (numerics, target, *_) = self.program, self.settings
        last_steps = partial(legalize, source=self.graph, numerics=numerics, target=target)
        module = write_module(found, self.origins, program.entry, program.module, target, last_steps)
        self._last = found, replace(program, module=module)
        return self._last[1]


class TuningResult(NamedTuple):
    outcome: Outcome
    record: TuningRecord
    by: str = "model"
    log: dict[str, Any] | None = None  # the report's `tuning`
    warnings: tuple[str, ...] = ()
    lifetime: float = math.inf  # the seconds for which it may be used again

    @property
    def is_input(self) -> bool:
        return self.record.is_input
