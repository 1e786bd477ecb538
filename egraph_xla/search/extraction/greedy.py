"""Quick choices for an acyclic problem, and their improvement one slot at a time."""

from collections import Counter
from collections.abc import Iterable

from egraph_xla.search.extraction.problem import Option

Piece = dict[int, list[Option]]  # needs come before their users
Choice = dict[int, Option]


def needed(choice: Choice, roots: Iterable[int]) -> set[int]:
    pending = list(roots)
    found = set(pending)
    while pending:
        for need in choice[pending.pop()].needs:
            if need not in found:
                found.add(need)
                pending.append(need)
    return found


def total_cost(choice: Choice, roots: Iterable[int]) -> float:
    return sum([choice[slot].cost for slot in sorted(needed(choice, roots))])


def by_shares(piece: Piece, users: Iterable[Option]) -> Choice:
    """Each slot's cheapest option, if a slot's cost is split among those `users` that need it."""
    uses = Counter(need for option in users for need in set(option.needs))
    choice: Choice = {}
    shares: dict[int, float] = {}
    for slot, options in piece.items():
        costs = [option.cost + sum([shares[need] for need in set(option.needs)]) for option in options]
        choice[slot] = options[costs.index(min(costs))]
        shares[slot] = min(costs) / max(1, uses[slot])
    return choice


def candidates(piece: Piece) -> list[Choice]:
    """A hopeful choice, a soberer one made in its light, and the input's."""
    hopeful = by_shares(piece, (option for options in piece.values() for option in options))
    sober = by_shares(piece, hopeful.values())
    return [{slot: next((o for o in piece[slot] if o.original), sober[slot]) for slot in piece}, sober, hopeful]


def improved(piece: Piece, roots: set[int], start: Choice) -> Choice:
    """Switches single slots while that lowers the true cost, in which a shared slot counts once."""
    choice, references = dict(start), Counter[int]()

    def count(needs: Iterable[int], step: int) -> float:
        """Adds or removes references, and returns the cost of the slots that thereby come or go."""
        cost, pending = 0.0, list(needs)
        while pending:
            slot = pending.pop()
            references[slot] += step
            if references[slot] == (step > 0):
                cost += choice[slot].cost
                pending += choice[slot].needs
        return cost

    count(roots, 1)
    for _ in range(3):
        changed = False
        for slot in reversed(piece):
            for option in piece[slot] if references[slot] else ():
                current = choice[slot]
                if option is current:
                    continue
                if option.cost + count(option.needs, 1) < (current.cost + count(current.needs, -1)) * (1 - 1e-9):
                    choice[slot], changed = option, True
                else:
                    count(current.needs, 1)
                    count(option.needs, -1)
        if not changed:
            break
    return choice
