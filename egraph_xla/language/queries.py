"""The left-hand side of a rule, split into joins and guards."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from egraph_xla.ir.dtypes import float_info, is_inexact
from egraph_xla.ir.types import Literal, TensorType, plain_number
from egraph_xla.language.expressions import Bindings, Compiler, constructor_arity, is_bound, is_variable, require_arity
from egraph_xla.language.rules import Atom, Guard, Relation, Variable
from egraph_xla.language.syntax import Form, Problem, Symbol, form, show
from egraph_xla.language.terms import VIEWS, table_of_arity
from egraph_xla.ops import OPS


def is_pattern(expression: Any) -> bool:
    return isinstance(expression, Form) and expression.head[:1].isupper()


class Query:
    def __init__(
        self, conditions: Sequence[Any], compiler: Compiler, relations: dict[str, Relation], line: int
    ) -> None:
        self.atoms: list[Atom] = []
        self.operand_lists: list[str] = []
        self._compiler, self._relations = compiler, relations
        self._kinds: dict[str, bool] = {}  # whether each matched variable is a term
        self._attribute_tests: list[Form] = []
        self._decimals: list[Guard] = []
        self._numbers = itertools.count()
        tests = []
        for condition in conditions:
            if not isinstance(condition, Form):
                raise Problem(line, f"syntax error: `{show(condition)}` is no condition; write `:when ((helper ...))`")
            if not self._add_join(condition):
                tests.append(condition)
        if not self.atoms:
            raise Problem(line, "the rule has no pattern to match")
        self.bound = frozenset(self._kinds)
        self.guards = self._decimals + [self._guard(test) for test in self._attribute_tests + tests]

    def worth(self, conditions: Sequence[Any], line: int) -> tuple[Guard, ...]:
        """What these bind is theirs alone, since the rule must stand without them."""
        bound = self.bound
        for condition in conditions:
            if not isinstance(condition, Form):
                raise Problem(line, f"syntax error: `{show(condition)}` is no condition; write `:worth ((helper ...))`")
            if condition.head in self._relations or is_pattern(condition):
                raise Problem(condition.line, "`:worth` takes helpers; a pattern or a fact belongs with the conditions")
        guards, self.bound = tuple(map(self._guard, conditions)), bound
        return guards

    def _add_join(self, condition: Form) -> bool:
        if condition.head in self._relations:
            relation = self._relations[condition.head]
            require_arity(condition, len(relation.parameters))
            self._add_atom(
                relation.table, condition[1 : 1 + relation.terms], condition[1 + relation.terms :], condition.line
            )
        elif is_pattern(condition):
            self._add_pattern(self._fresh(), condition)
        elif condition.head == "=" and len(condition) == 3 and any(map(is_pattern, condition[1:])):
            name = next((side for side in condition[1:] if is_variable(side)), self._fresh())
            for side in condition[1:]:
                if side is not name:
                    self._add_pattern(name, side if isinstance(side, Form) else _splat(side, condition.line))
        else:
            return False
        return True

    def _fresh(self) -> Symbol:
        """A name that no file can spell."""
        return Symbol(f" {next(self._numbers)}")

    def _variable(self, name: str, is_term: bool, line: int) -> Variable:
        name = self._fresh() if name == "_" else name
        if self._kinds.setdefault(name, is_term) != is_term:
            raise Problem(line, f"`{name}` is used both as a term and as an attribute")
        return Variable(name)

    def _add_pattern(self, name: Symbol, pattern: Form) -> None:
        if pattern.head not in OPS and pattern.head not in VIEWS:
            if is_pattern(pattern) or not pattern.head:
                raise self._compiler.unknown(pattern)
            raise Problem(pattern.line, f"unknown constructor `{pattern.head}`: a pattern cannot call a helper")
        require_arity(pattern, constructor_arity(pattern.head))
        table = pattern.head
        attributes: tuple[Any, ...]
        operands: tuple[Any, ...]
        if table == "Splat" and _is_rounded_in_f32(pattern[1]):
            name, value = self._fresh() if name == "_" else name, self._fresh()
            self._decimals.append(_rounds_to(pattern[1], name, value))
            attributes, operands = (value,), ()
        elif table in VIEWS:
            attributes, operands = pattern[1:2], pattern[2:]
        else:
            count = 1 + len(OPS[table].operands)
            operands, attributes = pattern[1:count], pattern[count:]
        if table in OPS and OPS[table].is_variadic:
            operands, listed = operands[:-1], operands[-1]
            if is_variable(listed):
                if listed in self._kinds:
                    raise Problem(pattern.line, f"`{listed}` is a list of operands, so a pattern can have it only once")
                attributes = (listed, *attributes)
                self.operand_lists += [listed] * (listed != "_")
            elif isinstance(listed, Form) and listed.head == "vec-of":
                operands += listed[1:]
                table = table_of_arity(table, len(operands))
            else:
                raise Problem(pattern.line, f"expected a variable or a list of patterns, not `{show(listed)[:60]}`")
        self._add_atom(table, (name, *operands), attributes, pattern.line)

    def _add_atom(self, table: str, terms: Sequence[Any], attributes: Sequence[Any], line: int) -> None:
        names = [term if is_variable(term) else self._fresh() for term in terms]
        columns = [self._variable(name, True, line) for name in names]
        self.atoms.append(Atom(table, (*columns, *(self._attribute(a, line) for a in attributes)), len(terms)))
        for name, term in zip(names, terms, strict=True):
            if name is not term:
                self._add_pattern(name, term if isinstance(term, Form) else _splat(term, line))

    def _attribute(self, source: Any, line: int) -> Any:
        if is_variable(source):
            return self._variable(source, False, line)
        if not isinstance(source, Form):
            return str(source) if isinstance(source, str) else plain_number(source)
        name = self._fresh()
        self._attribute_tests.append(form((Symbol("="), source, name), line))
        return self._variable(name, False, line)

    def _guard(self, test: Form) -> Guard:
        if test.head != "=" or len(test) != 3:
            return Guard(show(test), self._compiler.expression(test, self.bound, test.line))
        pattern, source = test[1:]
        if is_variable(source) and not is_bound(source, self.bound):
            pattern, source = source, pattern
        value = self._compiler.expression(source, self.bound, test.line)
        before, (bind, self.bound) = self.bound, self._compiler.binder(pattern, self.bound, test.line)

        def holds(bindings: Bindings) -> bool:
            bind(bindings, value(bindings))
            return True

        text = f"attribute {show(pattern)}" if str(source).startswith(" ") else show(test)
        return Guard(text, holds, binds=self.bound != before)


def _is_rounded_in_f32(number: Any) -> bool:
    if not isinstance(number, int | float) or not math.isfinite(number):
        return False
    return bool(Literal.splat(float(number), TensorType("f32", ())).first != number)


def _rounds_to(number: float, term: str, value: str) -> Guard:
    """0.1 is the nearest value of each float type, unless that is zero or beyond the type's range."""

    def holds(bindings: Bindings) -> bool:
        dtype = bindings[term].type.dtype
        if not is_inexact(dtype):
            return bool(bindings[value] == number)
        nearest = Literal.splat(float(number), TensorType(dtype, ())).first
        return abs(number) <= float(float_info(dtype).max) and nearest != 0 and bool(bindings[value] == nearest)

    return Guard(f"the constant {number}", holds)


def _splat(value: Any, line: int) -> Form:
    if isinstance(value, str):
        raise Problem(line, f"expected a term, not `{value}`")
    return form((Symbol("Splat"), value), line)
