"""Questions to z3 about integers. Its limits count steps, not time, so an answer is the same on any machine."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import z3

from egraph_xla.proving import polynomials
from egraph_xla.proving.polynomials import Polynomial

_STEPS_FOR_INTEGERS = 1_000_000
Relation = Literal[">=", "=", "distinct"]


class Constraint(NamedTuple):
    """A polynomial against zero."""

    relation: Relation
    polynomial: Polynomial

    @property
    def negation(self) -> "Constraint":
        if self.relation == ">=":
            return Constraint(">=", polynomials.plus({(): -1}, self.polynomial, -1))
        return Constraint("distinct" if self.relation == "=" else "=", self.polynomial)

    def truth(self) -> bool | None:
        """None unless the polynomial is a constant."""
        value = polynomials.as_constant(self.polynomial)
        return (
            None if value is None else value >= 0 if self.relation == ">=" else (value == 0) == (self.relation == "=")
        )


def bearing_on(variables: set[int], constraints: Sequence[Constraint]) -> list[Constraint]:
    """The constraints that are linked to these variables, directly or through others."""
    own, linked = [polynomials.variables(c.polynomial) for c in constraints], set(variables)
    while more := [names for names in own if not names <= linked and not names.isdisjoint(linked)]:
        linked.update(*more)
    return [constraint for constraint, names in zip(constraints, own, strict=True) if not names.isdisjoint(linked)]


def may_hold(question: Constraint, constraints: Sequence[Constraint]) -> bool:
    """False only if z3 shows that it cannot. Variables are renumbered, so that each axis asks the same question."""
    relevant = [question, *bearing_on(polynomials.variables(question.polynomial), constraints)]
    names = {variable: at for at, variable in enumerate(_variables(relevant))}
    return _may_hold(_script(relevant, names))


@lru_cache(maxsize=1 << 16)
def _may_hold(script: str) -> bool:
    return bool(_solver(script).check() != z3.unsat)


def solution(constraints: Sequence[Constraint]) -> dict[int, int] | None:
    names = {variable: variable for variable in _variables(constraints)}
    solver = _solver(_script(constraints, names))
    return integers_of(solver.model()) if solver.check() == z3.sat else None


def integers_of(model: Any) -> dict[int, int]:
    return {int(own.name()[1:]): model[own].as_long() for own in model.decls() if own.name().startswith("#")}


def as_formula(p: Polynomial) -> Any:
    terms = (z3.Product(z3.IntVal(c), *(z3.Int(f"#{own}") for own in monomial)) for monomial, c in p.items())
    return z3.Sum(z3.IntVal(0), *terms)


def as_formulas(constraints: Sequence[Constraint]) -> Any:
    return z3.parse_smt2_string(_script(constraints, {own: own for own in _variables(constraints)}))


def _variables(constraints: Iterable[Constraint]) -> list[int]:
    return sorted(set[int]().union(*(polynomials.variables(own.polynomial) for own in constraints)))


def _solver(script: str) -> Any:
    solver = z3.SimpleSolver()
    solver.set(rlimit=_STEPS_FOR_INTEGERS)
    solver.from_string(script)
    return solver


def _script(constraints: Iterable[Constraint], names: dict[int, int]) -> str:
    def term(monomial: tuple[int, ...], coefficient: int) -> str:
        number = str(coefficient) if coefficient > 0 else f"(- {-coefficient})"
        return f"(* {number} {' '.join([f'|#{names[own]}|' for own in monomial])})" if monomial else number

    claims = {
        f"(assert ({how} (+ 0 {' '.join([term(*own) for own in sorted(p.items())])}) 0))" for how, p in constraints
    }
    return "".join([f"(declare-const |#{name}| Int)" for name in names.values()] + sorted(claims))
