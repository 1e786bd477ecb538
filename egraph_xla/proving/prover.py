"""Proves a rule by following every path through its pattern, its guards and its right side."""

import contextlib
from collections.abc import Sequence

from egraph_xla.checking.patterns import MISFITS
from egraph_xla.language.files import RuleFile
from egraph_xla.language.reach import sources_of
from egraph_xla.language.rules import Rule, op_of, roots_of
from egraph_xla.language.terms import Reject, Term, Undecided
from egraph_xla.ops import ShapeError
from egraph_xla.proving.elements import Elements
from egraph_xla.proving.goals import Goal, Witness, witness_against
from egraph_xla.proving.matches import EveryChoice, WholeMatch
from egraph_xla.proving.paths import Path, all_paths
from egraph_xla.proving.replay import counterexample
from egraph_xla.proving.scopes import MODELLED, Scope, scopes_of
from egraph_xla.proving.statuses import PROVED, REFUTED, TESTED_ONLY, Status

# Paths multiply with each rank, so the last is only tried where the one before took few.
_LEAST_RANK, _MOST_RANK, _FEW_PATHS, _MOST_PATHS = 2, 3, 700, 40_000
_MOST_DOUBTS = 12


class _Refuted(Exception):
    pass


def prove(rule: Rule, file: RuleFile, tier: str) -> Status:
    """A proof is of equal bits, whatever the tier. A counterexample must break the tier's promise."""
    reason = _beyond_reach(rule)
    for scope in () if reason else scopes_of(rule, sources_of(rule, file)):
        try:
            return Status(PROVED, scope.claim.format(_Proof(rule, file, tier, scope).highest_rank()))
        except _Refuted as refutation:
            return Status(REFUTED, str(refutation))
        except Undecided as doubt:
            reason = reason or str(doubt)
        except Exception as error:  # from a helper, which `rules check` reports as the rule's fault
            reason = reason or f"it raises {type(error).__name__}: {error}"
    return Status(TESTED_ONLY, reason)


def _beyond_reach(rule: Rule) -> str:
    if rule.check:
        return "it holds only where its check does"
    nodes = [atom for atom in rule.atoms if op_of(atom)]
    if others := sorted({op_of(atom) for atom in nodes} - MODELLED):
        return "it matches constants of any contents" if others == ["Constant"] else f"{others[0]} is not modelled"
    if rule.group is not None or len(roots_of(rule)) != 1 or len({atom.columns[0] for atom in nodes}) < len(nodes):
        return "its pattern is not one term"
    relations = [action.relation for action in rule.actions if action.relation]
    if any(atom.terms > 1 for atom in rule.atoms if not op_of(atom)) or any(own.terms > 1 for own in relations):
        return "it uses a fact about several terms"
    return "a fact about a reduction needs induction" if relations and "Reduce" in map(op_of, nodes) else ""


class _Proof:
    def __init__(self, rule: Rule, file: RuleFile, tier: str, scope: Scope) -> None:
        self._rule, self._relations, self._tier, self._scope = rule, list(file.relations.values()), tier, scope

    def highest_rank(self) -> int:
        """Raises _Refuted or Undecided if there is none."""
        scope = self._scope
        # Among opaque elements, the first type that the pattern takes stands for all.
        for dtypes in [[own] for own in scope.dtypes] if scope.is_opaque else [scope.dtypes]:
            rank = _LEAST_RANK * scope.has_shapes
            paths, claims = self._follow(rank, dtypes)
            if scope.has_shapes and paths <= _FEW_PATHS:
                with contextlib.suppress(Undecided):
                    claims, rank = self._follow(_MOST_RANK, dtypes)[1], _MOST_RANK
            if claims:
                return rank
        raise Undecided(f"it never applies at ranks up to {_MOST_RANK}")

    def _follow(self, rank: int, dtypes: Sequence[str]) -> tuple[int, int]:
        """Counts the paths, and the claims that were proved on them."""
        paths, claims, doubts = 0, 0, list[str]()
        for paths, path in enumerate(all_paths(), 1):
            if paths > _MOST_PATHS:
                doubts.append(f"it has more than {_MOST_PATHS:,} cases")
            if paths > _MOST_PATHS or len(doubts) >= _MOST_DOUBTS:
                break
            try:
                match = WholeMatch(self._rule, self._relations, EveryChoice(path, self._scope, rank, dtypes))
            except MISFITS:
                continue
            try:
                claims += self._settle(path, match)
            except Undecided as doubt:  # another path may yet refute it
                doubts.append(str(doubt))
        if doubts:
            raise Undecided(doubts[0])
        return paths, claims

    def _settle(self, path: Path, match: WholeMatch) -> int:
        elements = Elements(path, self._scope.is_bitwise)
        try:
            claims = match.claims()
            # One path follows one claim, since each splits on places of its own.
            goal = _goal(elements, *path.choose(claims), match.facts)
        except Reject:
            return 0
        except ShapeError:
            goal = None
        if goal and goal.left == goal.right:
            return 1
        is_by_names = self._scope.is_opaque or self._scope.is_bitwise
        witness = witness_against(goal, path.constraints) if goal and not is_by_names else Witness({}, {})
        if witness is None:
            return 1
        if found := counterexample(path, match, elements, witness, self._tier):
            raise _Refuted(found)
        if self._tier == "exact":
            raise Undecided("z3 could not rule out a counterexample, and NumPy bore none out")
        raise Undecided("its sides need not have equal bits")


def _goal(elements: Elements, left: Term | None, right: Term, facts: Sequence[tuple[Term, Term]]) -> Goal:
    """The claim at one place that may be any. A fact is assumed wherever its subject is read."""
    place = elements.anywhere(left or right)
    before, after = elements.tree(left, place) if left else None, elements.tree(right, place)
    visits = list(elements.visits)
    premises = [elements.tree(fact, at) for subject, fact in facts for term, at in visits if term is subject]
    frozen = elements.frozen
    return Goal(before and frozen(before), frozen(after), tuple(dict.fromkeys(map(frozen, premises))))
