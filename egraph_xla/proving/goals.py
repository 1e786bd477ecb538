"""Whether a claim about single elements holds for every value."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import z3

from egraph_xla.checking import oracle, values
from egraph_xla.ir.dtypes import DTYPES, integer_range, is_float, is_inexact
from egraph_xla.ir.types import Array, Literal, TensorType
from egraph_xla.language.terms import Undecided
from egraph_xla.ops import OPS, Trait, evaluate
from egraph_xla.proving import formulas, polynomials, solver
from egraph_xla.proving.elements import FOLD, INTEGER, KNOWN, READ, Tree
from egraph_xla.proving.solver import Constraint

_STEPS, _MOST_BITS_TO_TRY = 30_000_000, 16
_MOST_PRODUCTS = 32  # z3 expands each into a circuit, and its limit on steps does not bound that
_ON_WHOLE_NUMBERS = (READ, KNOWN, INTEGER, "Compare", "And", "Or", "Not", "Select")


class Goal(NamedTuple):
    """`left` is `right`; or, without `left`, `right` is true."""

    left: Tree | None
    right: Tree
    premises: tuple[Tree, ...]

    def parts(self) -> Iterator[Tree]:
        pending = [own for own in (self.left, self.right, *self.premises) if own]
        while pending:
            yield (tree := pending.pop())
            pending += tree.args


class Witness(NamedTuple):
    elements: dict[int, Array]  # by the number of their READ
    integers: dict[int, int]  # by variable


def witness_against(goal: Goal, constraints: Sequence[Constraint]) -> Witness | None:
    """None if the goal is proved. Raises Undecided if z3 cannot tell."""
    integers = (
        dict(own)
        for tree in goal.parts()
        if tree.op in (INTEGER, FOLD)
        for own in tree.attrs
        if not isinstance(own, str)
    )
    relevant = solver.bearing_on(set[int]().union(*map(polynomials.variables, integers)), constraints)
    return _witness_against(goal, tuple((how, polynomials.frozen(p)) for how, p in relevant))


@lru_cache(maxsize=1 << 14)
def _witness_against(goal: Goal, constraints: tuple[tuple[solver.Relation, polynomials.Frozen], ...]) -> Witness | None:
    reads = {tree.attrs[0]: tree for tree in goal.parts() if tree.op == READ}
    if sum(DTYPES[tree.dtype].bits for tree in reads.values()) <= _MOST_BITS_TO_TRY and all(
        map(_is_exact, goal.parts())
    ):
        return _by_trying(goal, list(reads.values()))
    if len({tree for tree in goal.parts() if tree.op == "Multiply" and is_float(tree.dtype)}) > _MOST_PRODUCTS:
        raise Undecided("it has too many float products for z3")
    translator = _Translator(goal)
    own = z3.Solver()
    own.set(rlimit=_STEPS)
    right = translator.value(goal.right)
    own.add(z3.Not(formulas.identical(right, translator.value(goal.left))) if goal.left else right != 1)
    own.add(*(translator.value(premise) == 1 for premise in goal.premises))
    own.add(*translator.conditions, solver.as_formulas([Constraint(how, dict(p)) for how, p in constraints]))
    verdict = own.check()
    if verdict == z3.unknown:
        raise Undecided(f"z3 reached its limit on {goal.right.dtype}")
    if verdict == z3.unsat:
        return None
    model = own.model()
    elements = {number: formulas.as_array(model, translator.value(tree), tree.dtype) for number, tree in reads.items()}
    return Witness(elements, solver.integers_of(model))


def _is_exact(tree: Tree) -> bool:
    """Whether NumPy gives the one right value."""
    return tree.op in (READ, KNOWN) or (tree.op in OPS and Trait.APPROXIMATE not in OPS[tree.op].traits)


@np.errstate(all="ignore")
def _by_trying(goal: Goal, reads: Sequence[Tree]) -> Witness | None:
    count = 1 << sum(DTYPES[tree.dtype].bits for tree in reads)
    inputs = values.every_combination([TensorType(tree.dtype, (count,)) for tree in reads]) if reads else []
    known = dict(zip(reads, inputs, strict=True))

    def value(tree: Tree) -> Array:
        if tree.op == KNOWN:
            return Literal(TensorType(tree.dtype, (count,)), tree.attrs[0]).array
        return known[tree] if tree.op == READ else evaluate(tree.op, [*map(value, tree.args)], tree.attrs)

    wrong = ~(oracle.identical(value(goal.left), value(goal.right)) if goal.left else value(goal.right))
    for premise in goal.premises:
        wrong &= value(premise)
    for tree in (tree for tree in reads if tree.attrs[1:]):
        wrong &= (tree.attrs[1] <= known[tree].astype(float)) & (known[tree].astype(float) <= tree.attrs[2])
    at = int(wrong.argmax())
    return Witness({tree.attrs[0]: np.asarray(known[tree][at]) for tree in reads}, {}) if wrong[at] else None


class _Translator:
    """Integers are bits, unless they are only compared, with sizes and the like: z3 is slow to mix the two."""

    def __init__(self, goal: Goal) -> None:
        self.conditions: list[Any] = []
        self._values: dict[Tree, Any] = {}
        self._calls: list[tuple[str, Sequence[Any], Any]] = []
        parts = list(goal.parts())
        self._has_whole_numbers = any(tree.op == INTEGER for tree in parts) and all(
            tree.op in _ON_WHOLE_NUMBERS and (tree.op not in ("And", "Or", "Not") or tree.dtype == "pred")
            for tree in parts
        )

    def _is_whole(self, dtype: str) -> bool:
        return self._has_whole_numbers and dtype != "pred" and not is_inexact(dtype)

    def value(self, tree: Tree) -> Any:
        if tree not in self._values:
            self._values[tree] = self._translated(tree)
        return self._values[tree]

    def _translated(self, tree: Tree) -> Any:
        op, dtype, attrs, args = tree
        if op == READ:
            return self._unknown(dtype, *attrs)
        if op == KNOWN:
            literal = Literal(TensorType(dtype, ()), attrs[0])
            return z3.IntVal(literal.first) if self._is_whole(dtype) else formulas.known(literal.array, dtype)
        if op == INTEGER:
            whole, (low, high) = solver.as_formula(dict(attrs[0])), integer_range(dtype)
            return (
                (whole - low) % (high - low + 1) + low
                if self._is_whole(dtype)
                else z3.Int2BV(whole, DTYPES[dtype].bits)
            )
        operands = [*map(self.value, args)]
        if op == FOLD:
            extents = (solver.as_formula(dict(own)) for own in attrs[1:])
            return self._function(attrs[0], dtype, *operands, *extents)
        if op == "BitcastConvert":
            return self._same_bits(operands[0], args[0].dtype, dtype)
        return formulas.apply(
            op, attrs, "s64" if self._is_whole(args[-1].dtype) else args[-1].dtype, dtype, operands, self._function
        )

    def _unknown(self, dtype: str, number: int, *bounds: float) -> Any:
        if self._is_whole(dtype):
            found, (low, high) = z3.Int(f"read {number}"), integer_range(dtype)
            self.conditions += [low <= found, found <= high]
            return found
        found = formulas.unknown(dtype)
        self.conditions.append(formulas.is_a_value(found, dtype))
        if bounds:
            self.conditions += [formulas.number(bounds[0], dtype) <= found, found <= formulas.number(bounds[1], dtype)]
        return found

    def _same_bits(self, x: Any, source: str, target: str) -> Any:
        if source == target:
            return x
        if any(is_float(own) and DTYPES[own].bits <= 8 for own in (source, target)):
            raise Undecided("the bits of the smallest floats are not modelled")
        if is_float(source):  # a NaN may have any of its patterns
            bits = z3.FreshConst(z3.BitVecSort(DTYPES[source].bits))
            self.conditions.append(z3.fpBVToFP(bits, x.sort()) == x)
            x = bits
        return z3.fpBVToFP(x, formulas.sort_of(target)) if is_float(target) else x

    def _function(self, name: str, dtype: str, *operands: Any) -> Any:
        """All that is known of it is that equal operands give equal results."""
        result, name = formulas.unknown(dtype), f"{name} {dtype} {len(operands)}"
        for _, earlier, its_result in (call for call in self._calls if call[0] == name):
            same_operands = formulas.identical(operands, tuple(earlier))
            self.conditions.append(z3.Implies(same_operands, formulas.identical(result, its_result)))
        self._calls.append((name, operands, result))
        return result
