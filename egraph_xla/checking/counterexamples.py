"""Searches for inputs on which a claim is false, then shrinks and prints them."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from egraph_xla.checking import oracle, values
from egraph_xla.checking.trial import Instance, Values
from egraph_xla.ir.dtypes import is_inexact
from egraph_xla.ir.types import Array, TensorType, type_of
from egraph_xla.language.terms import Term
from egraph_xla.ops import Trait, ops_with
from egraph_xla.ops.values import widened

_SUMMING = ops_with(Trait.ACCUMULATES | Trait.BACKWARD_STABLE)
_SHRINK_STEPS = 150
_DRAWS_OF_ROLES = 6  # a regrouping fails only where each input has the right role, along the right axis


class Counterexample(NamedTuple):
    instance: Instance
    inputs: Values


class Inputs(Protocol):
    """Where the leaves of a claim come from; see `Trial`."""

    def name_of(self, parameter: int) -> str: ...

    def parameters(self, instance: Instance) -> dict[int, TensorType]: ...

    def values(self, instance: Instance, inputs: Values) -> Values: ...


class Refuter:
    """Holds claims to the promise of a tier. `numbers` are those that their rule names."""

    def __init__(self, trial: Inputs, tier: str, random: np.random.Generator, numbers: Sequence[float] = ()) -> None:
        self._trial, self._tier, self._random, self._numbers = trial, tier, random, numbers

    @np.errstate(all="ignore")
    def confirm(self, instance: Instance, inputs: Values) -> Counterexample | None:
        return Counterexample(instance, self._shrunk(instance, inputs)) if self._compare(instance, inputs) else None

    @np.errstate(all="ignore")
    def refute(self, instance: Instance, styles: Iterable[str]) -> Counterexample | None:
        parameters = self._trial.parameters(instance)
        types, splats = list(parameters.values()), (part.attrs[0] for part in instance.parts if part.op == "Constant")
        numbers = [*self._numbers, *(splat.first for splat in splats)]
        numbers = [n for n in numbers if not isinstance(n, complex) and math.isfinite(n)]
        fair = [style for style in styles if self._is_fair(style, instance)]
        if self._tier == "standard" and _has_several_sums(instance):
            fair += [style for style in dict.fromkeys(fair) if style in values.ROLES] * _DRAWS_OF_ROLES
        for style in fair if parameters else ["normal"]:
            if style != "exhaustive":
                arrays = values.draw(types, style, self._random, numbers)
            elif (arrays := values.every_combination(types)) and self._tier != "exact":
                arrays = [values.without_extremes(array) for array in arrays]
            inputs = dict(zip(parameters, arrays, strict=True))
            if style == "opposed":
                inputs |= self._cancelling(instance, inputs)
            if found := self.confirm(instance, inputs):
                return found
        return None

    def _is_fair(self, style: str, instance: Instance) -> bool:
        if style in ("extreme", "physical", "filled") and self._tier == "exact":
            return not any(map(oracle.accumulates, instance.parts))  # where a sum overflows depends on its order
        if style == "extreme":
            return False
        return self._tier != "fast" or style in values.OVER_THE_REALS

    def _cancelling(self, instance: Instance, inputs: Values) -> Values:
        """New values for the inputs that are added to a computed value, such that those sums nearly cancel."""
        known, found = self._trial.values(instance, inputs), {}
        for part in instance.left.new_parts(set()) if instance.left else ():
            if part.op in ("Add", "Subtract") and is_inexact(part.type.dtype):
                for own, other in (part.args, part.args[::-1]):
                    if own.id in inputs and other.id not in inputs:
                        value = oracle.value_of(other, lambda leaf: known[leaf.id])
                        found[own.id] = values.near(value, -1 if part.op == "Add" else 1, self._random)
        return found

    def _compare(self, instance: Instance, inputs: Values) -> oracle.Disagreement | None:
        known = self._trial.values(instance, inputs)
        floats = [value for value in known.values() if is_inexact(type_of(value).dtype)]
        finite = all(np.isfinite(widened(value)).all() for value in floats)

        def leaves(leaf: Term) -> Array:
            return known[leaf.id]

        if instance.left:
            found = oracle.disagreement(instance.left, instance.right, leaves, self._tier, finite)
            if found and (self._tier != "exact" or any(map(oracle.accumulates, instance.parts))):
                found = None if oracle.is_out_of_range(instance.left, leaves, floats, self._tier) else found
        elif finite or self._tier == "exact":
            holds = oracle.value_of(instance.right, leaves)
            found = None if holds.all() else oracle.Disagreement(~holds, np.ones_like(holds), holds)
        else:
            return None
        # A false premise is the fault of the rule that stated it, or holds only up to the rounding of a merge.
        return found if found and all(oracle.value_of(fact, leaves).all() for fact in instance.premises) else None

    def _shrunk(self, instance: Instance, inputs: Values) -> Values:
        """Zeroes ever smaller runs of elements, then rounds the rest, while the claim stays false."""
        edits = [
            (max(1, array.size >> level), simplify, parameter, start)
            for parameter, array in inputs.items()
            for simplify in (np.zeros_like, lambda part: np.round(widened(part)) if part.dtype != bool else part)
            for level in range(min(6, array.size.bit_length() + 1))
            for start in range(0, array.size, max(1, array.size >> level))
        ]
        for length, simplify, parameter, start in sorted(edits, key=lambda edit: -edit[0])[:_SHRINK_STEPS]:
            flat = inputs[parameter].flatten()
            flat[start : start + length] = simplify(flat[start : start + length])
            simpler = inputs | {parameter: flat.reshape(inputs[parameter].shape)}
            inputs = simpler if self._compare(instance, simpler) else inputs
        return inputs

    @np.errstate(all="ignore")
    def describe(self, counterexample: Counterexample) -> str:
        instance, inputs = counterexample
        found = self._compare(instance, inputs)
        assert found
        at = tuple(map(int, np.argwhere(found.where)[0]))
        is_long = found.where.size > 64 and all(array.shape == found.where.shape for array in inputs.values())
        lines = [
            f"counterexample to `{instance.rule.name}` in the {self._tier} tier",
            f"  program: {instance.case.text[:600]}",
        ]
        for parameter, array in inputs.items():
            name, shown = self._trial.name_of(parameter), array[at] if is_long else array
            lines.append(f"  {name}{list(at) if is_long else ''} = {_printed(shown)}")
        place = f" at {list(at)}" if at else ""
        if instance.left:
            lines.append(f"  original{place}: {_printed(found.expected[at])}")
            lines.append(f"  rewritten{place}: {_printed(found.actual[at])}")
        else:
            lines.append(f"  the fact that it states is false{place}")
        return "\n".join(lines)


def _has_several_sums(instance: Instance) -> bool:
    return instance.left is not None and sum(part.op in _SUMMING for part in instance.left.new_parts(set())) > 1


def _printed(array: Array) -> str:
    text = np.array2string(widened(np.asarray(array)), separator=", ", threshold=64, floatmode="unique")
    return " ".join(text.split())
