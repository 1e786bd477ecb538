"""What a rule says about one match, and on what condition."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from egraph_xla.ir.dtypes import is_inexact
from egraph_xla.ir.types import Number
from egraph_xla.language.expressions import Bindings
from egraph_xla.language.helpers.builders import reduce_
from egraph_xla.language.helpers.checks import ACCURACY
from egraph_xla.language.helpers.known import is_exactly_known, known
from egraph_xla.language.rounding import can_follow
from egraph_xla.language.rules import RESULT, Relation, Rule
from egraph_xla.language.terms import Reject, Term, make, splat
from egraph_xla.ops import ShapeError

if TYPE_CHECKING:  # the caller's process uses this too, and must not import egglog
    from egraph_xla.search.saturation.egraph import ENode

_WRITTEN_ROUNDINGS = ("Add", "Subtract", "Convert", "Divide")


class Claim(NamedTuple):
    """What one action of a rule said: that two terms are equal, or that a fact holds of its arguments."""

    rule: Rule
    relation: Relation | None
    arguments: tuple[Any, ...]
    regroups: bool = False  # the terms are equal only as long as the second is accurate


def claims_of(rule: Rule, bindings: Bindings, causes: Sequence["ENode"]) -> list[Claim]:
    """Raises Reject if the rule has nothing to say after all."""
    claims: list[Claim] = []
    for relation, arguments in rule.actions:
        claims += _of_action(rule, relation, [argument(bindings) for argument in arguments])
    if rule.check:
        claims = [_checked(claim, rule.check(bindings | {RESULT: claim.arguments[1]})) for claim in claims]
    if any(cause.is_regrouped for cause in causes) and not all(_keeps_check(claim, causes) for claim in claims):
        raise Reject
    return claims


def _of_action(rule: Rule, relation: Relation | None, arguments: list[Any]) -> list[Claim]:
    if relation:
        if not all(isinstance(argument, Term) for argument in arguments[: relation.terms]):
            raise ShapeError(f"`{relation.name}` was given something other than a term")
        return [Claim(rule, relation, tuple(arguments))]
    claims = []
    for left, right in zip(*arguments, strict=True) if isinstance(arguments[0], tuple) else [arguments]:
        right = splat(right, left.type) if isinstance(right, Number) else right
        if right.type != left.type:
            raise ShapeError(f"it changes the shape or type of a value, from {left.type} to {right.type}")
        claims.append(Claim(rule, None, (left, right)))
    return claims


def _checked(claim: Claim, check: object) -> Claim:
    left, right = claim.arguments
    if check is ACCURACY:
        if unknown := next((part.op for part in right.new_parts(set()) if not can_follow(part)), None):
            raise ShapeError(f"`is-accurate` follows sums, products and solves, and not {unknown}")
        return claim._replace(regroups=is_inexact(left.type.dtype))
    if isinstance(check, Term) and check.type.dtype == "pred":
        if not is_exactly_known(check):
            holds = reduce_(check, "And", tuple(range(check.type.rank)))
            return claim._replace(arguments=(left, make("Checked", right, holds)))
        check = bool(known(check).array.all())
    if not isinstance(check, bool):
        raise ShapeError("its `:check` must give a pred term, true, false or `(is-accurate)`")
    if not check:
        raise Reject
    return claim


def _keeps_check(claim: Claim, causes: Sequence["ENode"]) -> bool:
    """Whether the check of a regrouped form can follow it through this claim.

    The check carries all that it follows in a wider type, so a rounding that the program wrote must stay out of it.
    A fact would also be taken to hold of the written form.
    """
    if claim.relation:
        return False
    written = () if claim.regroups else [c.op for c in causes if c.op in _WRITTEN_ROUNDINGS and not c.is_regrouped]
    return all(can_follow(part) and part.op not in written for part in claim.arguments[1].new_parts(set()))
