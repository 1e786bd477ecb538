"""Which nodes to move, when each has a cost on either side and values cost something to pass between the sides."""

import math
from collections.abc import Hashable, Iterable

import numpy as np

from egraph_xla.ir.types import Array

STAYS, MOVES = "stays", "moves"  # stand for any node that has no choice
_CAPACITY = 1 << 29  # SciPy's flows are 32-bit integers


class Cut:
    """A minimum cut. In a tie, a node stays."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {MOVES: 0, STAYS: 1}
        self._edges: dict[tuple[int, int], float] = {}

    def charge(self, moving: Hashable, staying: Hashable, cost: float = math.inf) -> None:
        """A cost for the first moving while the second stays."""
        start, end = (self._numbers.setdefault(node, len(self._numbers)) for node in (moving, staying))
        if start != end and cost > 0:
            self._edges[start, end] = self._edges.get((start, end), 0.0) + cost

    def offer(self, node: Hashable, gain: float) -> None:
        self.charge(MOVES, node, gain)
        self.charge(node, STAYS, -gain)

    def charge_if_any_stays(self, moving: Hashable, others: Iterable[Hashable], cost: float) -> None:
        self.charge(moving, all_move := object(), cost)
        for other in others:
            self.charge(all_move, other)

    def charge_if_any_moves(self, staying: Hashable, others: Iterable[Hashable], cost: float) -> None:
        self.charge(any_moves := object(), staying, cost)
        for other in others:
            self.charge(other, any_moves)

    def solve(self) -> tuple[set[Hashable], float]:
        """The nodes that move, and what that saves over moving none."""
        if not self._edges:
            return set(), 0.0
        from scipy.sparse import csgraph, csr_array  # slow to import, and most programs never come here

        (starts, ends), costs = np.array(list(self._edges), np.int32).T, np.array(list(self._edges.values()))
        is_finite = np.isfinite(costs)
        # No cut costs more than that of leaving all, so nothing needs a finer scale.
        stake = costs[is_finite & (starts == 0)].sum() + self._forced(starts, ends, costs)
        scale = _CAPACITY / 2 / max(stake, 1.0)
        capacities = np.ceil(np.minimum(costs * scale, _CAPACITY)).astype(np.int32)
        network = csr_array((capacities, (starts, ends)), shape=(len(self._numbers),) * 2)
        flow = csgraph.maximum_flow(network, 0, 1)
        reached = set(csgraph.breadth_first_order((network - flow.flow) > 0, 0, return_predecessors=False).tolist())
        moving = {node for node, number in self._numbers.items() if number in reached}
        return moving, stake - flow.flow_value / scale

    @staticmethod
    def _forced(starts: Array, ends: Array, costs: Array) -> float:
        """What is charged for the users that must move."""
        return float(costs[np.isfinite(costs) & np.isin(starts, ends[(starts == 0) & np.isinf(costs)])].sum())
