"""Promises of the stricter tiers that values in NumPy cannot show, since they concern what XLA and a device do."""

from egraph_xla.checking.trial import Instance
from egraph_xla.ir.dtypes import is_inexact
from egraph_xla.language.terms import Term
from egraph_xla.ops import Trait, ops_with
from egraph_xla.ops.dots import PRECISIONS

_CONTRACTIONS = ops_with(Trait.CONTRACTION)


def broken_promise(instance: Instance, tier: str) -> str | None:
    if tier == "fast" or not instance.left:
        return None
    left, right = (set(side.new_parts(set())) for side in (instance.left, instance.right))
    gone, new = left - right, right - left
    complaint = _lower_precision(gone, new) or _lost_division(gone, new)
    heading = f"counterexample to `{instance.rule.name}` in the {tier} tier"
    return complaint and f"{heading}\n  program: {instance.case.text[:600]}\n  {complaint}"


def _lower_precision(gone: set[Term], new: set[Term]) -> str | None:
    """Products that were written out are as precise as HIGHEST."""
    before, after = (
        [PRECISIONS.index(t.attrs[-1]) for t in terms if t.op in _CONTRACTIONS and is_inexact(t.type.dtype)]
        for terms in (gone, new)
    )
    for pick in (min, max) if after else ():
        if (now := pick(after)) < (was := pick(before or [len(PRECISIONS) - 1])):
            return f"it lowers a precision from {PRECISIONS[was]} to {PRECISIONS[now]}, which a GPU rounds further"
    return None


def _lost_division(gone: set[Term], new: set[Term]) -> str | None:
    before, after = ([t.args for t in terms if t.op == "Divide" and is_inexact(t.type.dtype)] for terms in (gone, new))
    if any(map(_is_of_two_variables, before)) and after and all(x.op == "Constant" for x, _ in after):
        return "it turns a division into a product with a reciprocal"
    return None


def _is_of_two_variables(operands: tuple[Term, ...]) -> bool:
    return all(x.made.op != "Constant" for x in operands)
