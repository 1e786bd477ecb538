"""Which of the modules that `install` sees do enough work to repay a search.

The reader and the cost model are imported only once a module is read.
"""

import contextlib
from dataclasses import replace

from egraph_xla.costs.constants import built_in_constants
from egraph_xla.mlir.program import Program
from egraph_xla.options import TARGET_OF_PLATFORM
from egraph_xla.readers.arguments import argument_bytes

# In predicted nanoseconds. An eager operation is seldom repeated as often as a jitted step, and seldom gains.
_LEAST_WORK, _LEAST_WORK_OF_ONE_OPERATION = 1e5, 1e8
_OPEN_LOOP = 30  # a sampler or solver takes far more trips than the cost model assumes
_LEAST_BYTES_OF_ONE_OPERATION = 1 << 20
_LONG_SCAN = 200  # trips; without so many, no module is read to find out how long its call takes
_OVERPRICING = 3  # by the model, on a quick machine


def is_large(program: Program) -> bool:
    """Whether one eager operation is worth watching."""
    return argument_bytes(program) >= _LEAST_BYTES_OF_ONE_OPERATION


def least_seconds(program: Program, platform: str, longest_scan: int) -> float:
    """Of a call that is one long scan, or else 0. A loop of unknown length counts as one trip."""
    with contextlib.suppress(Exception):
        if longest_scan >= _LONG_SCAN:
            from egraph_xla.costs.loops import Prices
            from egraph_xla.readers.function import read_function

            graph, target = read_function(program)[0], TARGET_OF_PLATFORM[platform]
            scopes = tuple(own._replace(trips=1.0) if own.depends_on_data else own for own in graph.scopes)
            times = Prices(built_in_constants(target), target, False).node_times(replace(graph, scopes=scopes))
            return sum(times) / _OVERPRICING / 1e9
    return 0.0


def is_worth_optimizing(program: Program, platform: str, is_one_operation: bool) -> bool:
    """Also true where the optimizer will fail, so that it says why."""
    try:
        from egraph_xla.costs.model import CostModel
        from egraph_xla.readers.function import read_function

        graph, _ = read_function(program)
        work = sum(CostModel(built_in_constants(TARGET_OF_PLATFORM[platform])).node_times(graph))
    except Exception:
        return not is_one_operation
    if is_one_operation:
        return work >= _LEAST_WORK_OF_ONE_OPERATION
    return work * (_OPEN_LOOP if any(scope.depends_on_data for scope in graph.scopes) else 1) >= _LEAST_WORK
