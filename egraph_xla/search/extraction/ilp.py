"""An acyclic piece of the extraction problem as an integer program for HiGHS."""

import time
from collections import defaultdict

import highspy
import numpy as np

from egraph_xla.search.extraction.greedy import Choice, Piece

_BRANCH_NODES = 20


def solve_ilp(piece: Piece, roots: set[int], deadline: float, relaxed: bool) -> tuple[Choice, set[int]] | None:
    """The option that weighs most in each slot that has any weight, and the slots that are split between options.

    None if HiGHS finds no solution within its limits.
    """
    columns = [(slot, option) for slot, options in piece.items() for option in options]
    columns_of: dict[int, list[int]] = defaultdict(list)
    needing: dict[tuple[int, int], list[int]] = defaultdict(list)
    for column, (slot, option) in enumerate(columns):
        columns_of[slot].append(column)
        for need in option.needs:
            needing[slot, need].append(column)
    # Summing over a slot's options that share a need keeps the relaxation close to integral.
    rows: list[tuple[list[int], list[int], float]] = [(columns_of[slot], [], 1.0) for slot in sorted(roots)]
    rows += [(columns_of[need], users, 0.0) for (_, need), users in needing.items()]

    costs = np.array([option.cost for _, option in columns])
    model = highspy.HighsLp()
    model.num_col_, model.num_row_ = len(columns), len(rows)
    model.col_cost_ = np.minimum(costs / max(1.0, float(np.median(costs))), 1e12)
    model.col_lower_, model.col_upper_ = np.zeros(len(columns)), np.ones(len(columns))
    model.row_lower_, model.row_upper_ = np.array([row[2] for row in rows]), np.full(len(rows), highspy.kHighsInf)
    model.a_matrix_.format_ = highspy.MatrixFormat.kRowwise
    model.a_matrix_.start_ = np.cumsum([0] + [len(plus) + len(minus) for plus, minus, _ in rows])
    model.a_matrix_.index_ = [column for plus, minus, _ in rows for column in plus + minus]
    model.a_matrix_.value_ = [sign for plus, minus, _ in rows for sign in [1.0] * len(plus) + [-1.0] * len(minus)]
    if not relaxed:
        model.integrality_ = [highspy.HighsVarType.kInteger] * len(columns)

    solver = highspy.Highs()
    limits = {"threads": 1, "mip_max_nodes": _BRANCH_NODES, "time_limit": max(0.01, deadline - time.monotonic())}
    for name, setting in {"output_flag": False, "mip_rel_gap": 1e-3, **limits}.items():
        solver.setOptionValue(name, setting)
    solver.passModel(model)
    solver.run()
    if solver.getInfo().primal_solution_status != highspy.SolutionStatus.kSolutionStatusFeasible:
        return None
    weights = np.array(solver.getSolution().col_value)
    choice = dict(columns[column] for column in np.argsort(weights, kind="stable") if weights[column] > 1e-6)
    return choice, {columns[column][0] for column in np.flatnonzero(abs(weights - weights.round()) > 1e-6)}
