"""Polynomials with integer coefficients. A variable is a number, and a monomial a sorted tuple of them."""

import math
from collections.abc import Mapping

Monomial = tuple[int, ...]
Polynomial = dict[Monomial, int]  # without zero coefficients; never changed once it is made
Frozen = tuple[tuple[Monomial, int], ...]


def constant(value: int) -> Polynomial:
    return {(): int(value)} if value else {}


def as_constant(p: Polynomial) -> int | None:
    return None if any(p) else p.get((), 0)


def frozen(p: Polynomial) -> Frozen:
    return tuple(sorted(p.items()))


def variables(p: Polynomial) -> set[int]:
    return {variable for monomial in p for variable in monomial}


def plus(p: Polynomial, q: Polynomial, factor: int = 1) -> Polynomial:
    """`p` plus `factor` times `q`."""
    total = dict(p)
    for monomial, coefficient in q.items():
        total[monomial] = total.get(monomial, 0) + factor * coefficient
        if not total[monomial]:
            del total[monomial]
    return total


def times(p: Polynomial, q: Polynomial) -> Polynomial:
    total: Polynomial = {}
    for monomial, coefficient in p.items():
        total = plus(total, {tuple(sorted(monomial + other)): own for other, own in q.items()}, coefficient)
    return total


def substituted(p: Polynomial, values: Mapping[int, Polynomial]) -> Polynomial:
    if not any(variable in values for monomial in p for variable in monomial):
        return p
    total: Polynomial = {}
    for monomial, coefficient in p.items():
        term = {tuple(variable for variable in monomial if variable not in values): 1}
        for variable in monomial:
            term = times(term, values[variable]) if variable in values else term
        total = plus(total, term, coefficient)
    return total


def value_of(p: Polynomial, values: Mapping[int, int]) -> int:
    return sum(c * math.prod(values.get(variable, 0) for variable in monomial) for monomial, c in p.items())


def divided(p: Polynomial, divisor: Polynomial) -> tuple[Polynomial, Polynomial]:
    """A quotient and a rest. The quotient holds the terms that a divisor of one term goes into."""
    if len(divisor) != 1:
        return {}, p
    ((factors, scale),), quotient = divisor.items(), {}
    for monomial, coefficient in p.items():
        if coefficient % scale == 0 and all(monomial.count(own) >= factors.count(own) for own in factors):
            left = list(monomial)
            for own in factors:
                left.remove(own)
            quotient[tuple(left)] = coefficient // scale
    return quotient, plus(p, times(quotient, divisor), -1)


def solved(p: Polynomial) -> tuple[int, Polynomial] | None:
    """If `p` = 0 gives one variable in terms of the others: the newest such, and its value."""
    for variable in sorted(variables(p), reverse=True):
        coefficient = p.get((variable,), 0)
        if abs(coefficient) == 1 and sum(variable in monomial for monomial in p) == 1:
            return variable, plus({(variable,): 1}, p, -coefficient)
    return None
