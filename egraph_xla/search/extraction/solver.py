"""Chooses the cheapest options, counting a shared slot once and never closing a cycle."""

import heapq
import math
import time
from collections.abc import Iterable, Iterator, Sequence

import networkx as nx

from egraph_xla.search.extraction import greedy
from egraph_xla.search.extraction.greedy import Choice, Piece
from egraph_xla.search.extraction.ilp import solve_ilp
from egraph_xla.search.extraction.problem import Option

# Slots that every choice needs are looked for this far below each slot.
_HORIZON = 8192
_BATCH = 1500  # slots handed to HiGHS at once, where the pieces are small
_LARGEST_RELAXED, _LARGEST_EXACT = 20_000, 400  # slots in a piece
_MOST_EXACT = 12  # pieces, beyond one in a hundred
_WORTH_EXACT = 0.01  # of the whole cost; branching can take seconds, and gains a few percent of its piece


def solve(options: Sequence[list[Option]], roots: Sequence[int], deadline: float = math.inf) -> Choice:
    """An option for each slot that can be computed. Needs come before their users."""
    acyclic = _without_cycles(options)
    choice = greedy.by_shares(acyclic, (option for own in acyclic.values() for option in own if option.original))
    pieces, required = _pieces(_without_negligible(acyclic, choice, roots), roots)
    exact_left = _MOST_EXACT + len(pieces) // 100
    least = _WORTH_EXACT * greedy.total_cost(choice, roots)
    for batch in _batches(pieces):
        whole = {slot: own for piece in batch for slot, own in piece.items()}
        relaxed, split = _attempt(whole, required, deadline, relaxed=True)
        for piece in batch:
            solved = relaxed
            if not split.isdisjoint(piece):
                own_roots = required & piece.keys()
                solved = _best_improved(piece, own_roots, relaxed)
                if len(piece) <= _LARGEST_EXACT and exact_left and greedy.total_cost(solved, own_roots) >= least:
                    exact, exact_left = _attempt(piece, required, deadline, relaxed=False)[0], exact_left - 1
                    solved = _best_improved(piece, own_roots, relaxed, exact)
            choice |= {slot: acyclic[slot][_number(solved[slot])] for slot in piece if slot in solved}
    return choice


def _number(option: Option) -> int:
    assert isinstance(option.source, int)
    return option.source


def _attempt(piece: Piece, required: set[int], deadline: float, relaxed: bool) -> tuple[Choice, set[int]]:
    possible = len(piece) <= _LARGEST_RELAXED and time.monotonic() < deadline
    return (solve_ilp(piece, required & piece.keys(), deadline, relaxed) if possible else None) or ({}, set(piece))


def _best_improved(piece: Piece, roots: set[int], *partial: Choice) -> Choice:
    starts = greedy.candidates(piece)
    starts += [starts[1] | {slot: own[slot] for slot in piece if slot in own} for own in partial if own]
    return min((greedy.improved(piece, roots, start) for start in starts), key=lambda c: greedy.total_cost(c, roots))


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch: list[Piece] = []
    size = 0
    for piece in pieces:
        if batch and size + len(piece) > _BATCH:
            yield batch
            batch, size = [], 0
        batch.append(piece)
        size += len(piece)
    if batch:
        yield batch


def _without_negligible(options: Piece, choice: Choice, roots: Sequence[int]) -> Piece:
    """Slots too cheap to matter keep their choice and are charged to each user, which unties the pieces.

    The source of each option that is left becomes its number in `options`.
    """
    negligible = 1e-6 * greedy.total_cost(choice, roots)
    cheap: dict[int, float] = {}
    left: Piece = {}
    for slot, own in options.items():
        as_tree = choice[slot].cost + sum([cheap.get(need, math.inf) for need in set(choice[slot].needs)])
        if as_tree <= negligible:
            cheap[slot] = as_tree
            continue
        left[slot] = _undominated(
            Option(
                o.cost + sum([cheap.get(n, 0.0) for n in o.needs]),
                tuple([n for n in o.needs if n not in cheap]),
                number,
                o.original,
            )
            for number, o in enumerate(own)
        )
    return left


def _without_cycles(options: Sequence[list[Option]]) -> Piece:
    """Within a strongly connected component, a slot may only need those that are quicker to reach."""
    waiting = [[len(set(option.needs)) for option in own] for own in options]
    users: list[list[tuple[int, int]]] = [[] for _ in options]
    ready = []
    for slot, own in enumerate(options):
        for number, option in enumerate(own):
            for need in set(option.needs):
                users[need].append((slot, number))
            if not option.needs:
                ready.append((option.cost, slot))
    heapq.heapify(ready)
    rank: dict[int, int] = {}
    while ready:
        reached, slot = heapq.heappop(ready)
        if slot not in rank:
            rank[slot] = len(rank)
            for user, number in users[slot]:
                waiting[user][number] -= 1
                if not waiting[user][number]:
                    heapq.heappush(ready, (reached + options[user][number].cost, user))
    feasible = {slot: [o for o, left in zip(options[slot], waiting[slot], strict=True) if not left] for slot in rank}
    graph = nx.DiGraph()
    graph.add_nodes_from(feasible)
    graph.add_edges_from((slot, need) for slot, own in feasible.items() for option in own for need in option.needs)
    order: list[int] = []
    for component in nx.strongly_connected_components(graph):  # yields needs first
        order += sorted(component, key=rank.__getitem__)
        for slot in component:
            feasible[slot] = [
                option
                for option in feasible[slot]
                if all(need not in component or rank[need] < rank[slot] for need in option.needs)
            ]
    return {slot: feasible[slot] for slot in order}


def _undominated(options: Iterable[Option]) -> list[Option]:
    kept: list[Option] = []
    for option in sorted(options, key=lambda option: (option.cost, len(option.needs))):
        if not any(set(other.needs).issubset(option.needs) for other in kept):
            kept.append(option)
    return kept


def _required(options: Piece, roots: Iterable[int]) -> set[int]:
    """Slots that every choice needs. Bit `k` of a slot's mask stands for the slot `k` places before it."""
    position = {slot: at for at, slot in enumerate(options)}
    masks: dict[int, int] = {}
    everything = (1 << _HORIZON) - 1
    for slot in options:
        common = everything
        for option in options[slot]:
            own = 0
            for need in option.needs:
                distance = position[slot] - position[need]
                own |= masks[need] << distance if distance < _HORIZON else 0
            common &= own
        masks[slot] = common | 1
    required, ahead = {root for root in roots if root in options}, 0
    for slot in reversed(options):
        if ahead & 1 or slot in required:
            required.add(slot)
            required.update(set.intersection(*(set(option.needs) for option in options[slot])))
            ahead |= masks[slot]
        ahead >>= 1
    return required


def _pieces(options: Piece, roots: Sequence[int]) -> tuple[list[Piece], set[int]]:
    """Parts that can be solved apart, largest first, and the slots that are needed whatever they choose."""
    required = set(roots) & options.keys()
    for _ in range(3):
        required = _required(options, required)
        live, reduced = set(required), {}
        for slot in reversed(options):
            if slot in live:
                reduced[slot] = own = _undominated(
                    Option(o.cost, tuple(sorted(set(o.needs) - required)), o.source, o.original) for o in options[slot]
                )
                live.update(need for option in own for need in option.needs)
        options = dict(reversed(reduced.items()))
    graph = nx.Graph()
    graph.add_nodes_from(options)
    graph.add_edges_from((slot, need) for slot, own in options.items() for option in own for need in option.needs)
    position = {slot: at for at, slot in enumerate(options)}
    components = sorted(nx.connected_components(graph), key=len, reverse=True)
    return [{slot: options[slot] for slot in sorted(part, key=position.__getitem__)} for part in components], required
