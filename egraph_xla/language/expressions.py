"""Guards and right-hand sides, compiled to closures over the variables of a match."""

import difflib
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache, partial
from operator import itemgetter
from typing import Any

from egraph_xla.ir.dtypes import DTYPES
from egraph_xla.language.dialect import refuse_egglog
from egraph_xla.language.helpers import HELPERS
from egraph_xla.language.syntax import Form, Problem, Symbol, show
from egraph_xla.language.terms import VIEWS, Reject, make, make_elementwise
from egraph_xla.ops import OPS, ShapeError
from egraph_xla.ops.dots import PRECISIONS
from egraph_xla.ops.elementwise import COMPARISONS
from egraph_xla.ops.fourier import TRANSFORMS
from egraph_xla.ops.scatters import SET

Bindings = dict[str, Any]
Evaluator = Callable[[Bindings], Any]
Binder = Callable[[Bindings, Any], None]  # raises Reject if the value does not fit

# Bare words that stand for themselves.
WORDS = frozenset({*DTYPES, *OPS, *COMPARISONS, *PRECISIONS, *TRANSFORMS, SET})
# For each named field: the attribute that has it, its place there, and that attribute's length.
FIELDS = {
    name.replace("_", "-"): (attribute, at, len(record._fields))
    for op in OPS.values()
    for attribute, record in op.records.items()
    for at, name in enumerate(record._fields)
}


@dataclass
class Definition:
    """A function written in an `.egg` file."""

    parameters: tuple[str, ...]
    summary: str
    source: Form
    body: Evaluator = field(init=False)

    def __call__(self, *arguments: Any) -> Any:
        return self.body(dict(zip(self.parameters, arguments, strict=True)))


def is_variable(expression: Any) -> bool:
    return isinstance(expression, Symbol) and expression not in WORDS


def is_bound(variable: str, bound: frozenset[str]) -> bool:
    """Whether it is a variable that has a value, or a field of one."""
    name, _, field = variable.rpartition(".")
    return variable in bound or (name in bound and field in FIELDS)


def suggestion(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), 1)
    return f"; did you mean `{close[0]}`?" if close else ""


def constructor_arity(name: str) -> int:
    return sum(VIEWS[name]) if name in VIEWS else len(OPS[name].operands) + len(OPS[name].attributes)


@cache
def _helper_arity(name: str) -> tuple[int, bool]:
    kinds = [parameter.kind for parameter in inspect.signature(HELPERS[name]).parameters.values()]
    variadic = inspect.Parameter.VAR_POSITIONAL in kinds
    return len(kinds) - variadic, variadic


def require_arity(call: Form, count: int, or_more: bool = False) -> None:
    if len(call) - 1 != count and not (or_more and len(call) - 1 > count):
        raise Problem(call.line, f"`{call[0]}` takes {count} argument{'s' * (count != 1)}, not {len(call) - 1}")


class Compiler:
    def __init__(self, definitions: dict[str, Definition]) -> None:
        self._definitions = definitions

    def expression(self, source: Any, bound: frozenset[str], line: int) -> Evaluator:
        if is_variable(source):
            if source not in bound and source.rpartition(".")[0] in bound:
                return _field(source, line)
            if source not in bound:
                raise Problem(line, f"the variable `{source}` is not bound{suggestion(source, bound)}")
            return itemgetter(source)
        if not isinstance(source, Form):
            value = str(source) if isinstance(source, Symbol) else source
            return lambda _: value
        if source.head in ("if", "and", "or", "let", "for") or (
            source.head == "for-fold" and "for-fold" not in self._definitions
        ):
            special: Evaluator = getattr(self, f"_{source.head.replace('-', '_')}")(source, bound)
            return special
        return _call(self._function(source), self._each(source[1:], bound, source.line))

    def binder(self, pattern: Any, bound: frozenset[str], line: int) -> tuple[Binder, frozenset[str]]:
        """Binds the variables of `pattern` that are new, and compares the rest."""
        if is_variable(pattern) and (not is_bound(pattern, bound) or pattern == "_"):
            return lambda bindings, value: bindings.__setitem__(pattern, value), bound | {pattern}
        if not (isinstance(pattern, Form) and pattern.head == "vec-of"):
            expected = self.expression(pattern, bound, line)
            return lambda bindings, value: _reject_unless(expected(bindings) == value), bound
        parts = []
        for item in pattern[1:]:
            part, bound = self.binder(item, bound, line)
            parts.append(part)

        def bind_items(bindings: Bindings, items: Any) -> None:
            _reject_unless(isinstance(items, tuple) and len(items) == len(parts))
            for part, item in zip(parts, items, strict=False):
                part(bindings, item)

        return bind_items, bound

    def condition(self, within: Form, source: Any, bound: frozenset[str]) -> Evaluator:
        """What an `if` or an `or` branches on."""
        return self.expression(source, bound, within.line)

    def _each(self, sources: Iterable[Any], bound: frozenset[str], line: int) -> list[Evaluator]:
        return [self.expression(source, bound, line) for source in sources]

    def _function(self, call: Form) -> Callable[..., Any]:
        name = str(call.head)  # a Symbol in a graph would keep it out of the cache
        if name in self._definitions:
            require_arity(call, len(self._definitions[name].parameters))
            return self._definitions[name]
        if name in HELPERS:
            require_arity(call, *_helper_arity(name))
            return HELPERS[name]
        if name in OPS or name in VIEWS:
            require_arity(call, constructor_arity(name))
            return (
                partial(make, name) if name in OPS else (lambda value: value) if name == "Splat" else make_elementwise
            )
        refuse_egglog(name if name.startswith("vec-") else "", call.line)
        raise self.unknown(call)

    def unknown(self, call: Form) -> Problem:
        if not call.head:
            return Problem(call.line, f"syntax error: `{show(call)[:60]}` does not start with a name")
        kind = "constructor" if call.head[0].isupper() else "helper"
        known = [*OPS, *VIEWS] if kind == "constructor" else [*HELPERS, *self._definitions]
        longer = [name for name in known if name.startswith(call.head)]
        return Problem(
            call.line, f"unknown {kind} `{call.head}`{suggestion(longer[0] if longer else call.head, known)}"
        )

    def _if(self, source: Form, bound: frozenset[str]) -> Evaluator:
        require_arity(source, 3)
        condition, (then, otherwise) = (
            self.condition(source, source[1], bound),
            self._each(source[2:], bound, source.line),
        )
        return lambda bindings: then(bindings) if condition(bindings) else otherwise(bindings)

    def _and(self, source: Form, bound: frozenset[str]) -> Evaluator:
        parts = self._each(source[1:], bound, source.line)
        return lambda bindings: all(part(bindings) for part in parts)

    def _or(self, source: Form, bound: frozenset[str]) -> Evaluator:
        parts = [self.condition(source, part, bound) for part in source[1:]]
        return lambda bindings: any(part(bindings) for part in parts)

    def _shadowing_binder(self, pattern: Any, bound: frozenset[str], line: int) -> tuple[Binder, frozenset[str]]:
        bind, fresh = self.binder(pattern, frozenset(), line)
        return bind, bound | fresh

    def _let(self, source: Form, bound: frozenset[str]) -> Evaluator:
        require_arity(source, 2)
        if not isinstance(source[1], Form) or not all(isinstance(p, Form) and len(p) == 2 for p in source[1]):
            raise Problem(source.line, "syntax error: expected `(let ((name value) ...) body)`")
        steps = []
        for pair in source[1]:
            value = self.expression(pair[1], bound, pair.line)
            bind, bound = self._shadowing_binder(pair[0], bound, pair.line)
            steps.append((bind, value))
        body = self.expression(source[2], bound, source.line)

        def evaluate(bindings: Bindings) -> Any:
            inner = dict(bindings)
            for bind, value in steps:
                bind(inner, value(inner))
            return body(inner)

        return evaluate

    def _for(self, source: Form, bound: frozenset[str]) -> Evaluator:
        require_arity(source, 3)
        items = self.expression(source[2], bound, source.line)
        bind, bound = self._shadowing_binder(source[1], bound, source.line)
        body = self.expression(source[3], bound, source.line)

        def evaluate(bindings: Bindings) -> tuple[Any, ...]:
            inner, results = dict(bindings), []
            for item in items(bindings):
                bind(inner, item)
                results.append(body(inner))
            return tuple(results)

        return evaluate

    def _for_fold(self, source: Form, bound: frozenset[str]) -> Evaluator:
        require_arity(source, 4)
        if not isinstance(source[1], Form) or len(source[1]) != 2:
            raise Problem(source.line, "syntax error: expected `(for-fold (state start) item list body)`")
        start, items = self._each([source[1][1], source[3]], bound, source.line)
        bind_state, bound = self._shadowing_binder(source[1][0], bound, source.line)
        bind_item, bound = self._shadowing_binder(source[2], bound, source.line)
        body = self.expression(source[4], bound, source.line)

        def evaluate(bindings: Bindings) -> Any:
            inner, state = dict(bindings), start(bindings)
            for item in items(bindings):
                bind_state(inner, state)
                bind_item(inner, item)
                state = body(inner)
            return state

        return evaluate


def _field(source: str, line: int) -> Evaluator:
    name, _, field = source.rpartition(".")
    if field not in FIELDS:
        raise Problem(line, f"there is no field `{field}`{suggestion(field, FIELDS)}")
    owner, at, count = FIELDS[field]

    def evaluate(bindings: Bindings) -> Any:
        if not isinstance(bindings[name], tuple) or len(bindings[name]) != count:
            raise ShapeError(f"`{field}` is a field of `{owner}`, which `{name}` is not")
        return bindings[name][at]

    return evaluate


def _reject_unless(condition: bool) -> None:
    if not condition:
        raise Reject


def _call(function: Callable[..., Any], arguments: list[Evaluator]) -> Evaluator:
    if len(arguments) == 1:
        (only,) = arguments
        return lambda bindings: function(only(bindings))
    if len(arguments) == 2:
        first, second = arguments
        return lambda bindings: function(first(bindings), second(bindings))
    return lambda bindings: function(*[argument(bindings) for argument in arguments])
