"""One `.egg` file, compiled."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from egraph_xla.language.dialect import refuse_egglog
from egraph_xla.language.expressions import Compiler, Definition, Evaluator, is_variable, require_arity, suggestion
from egraph_xla.language.queries import Query, is_pattern
from egraph_xla.language.rules import RESULT, Action, Example, Relation, Rule, op_of
from egraph_xla.language.schedule import DIRECT, EXPLORE, LOOPS, NORMALISE, schedule
from egraph_xla.language.syntax import Form, Problem, Statement, Symbol, form, parse, show
from egraph_xla.ops import Trait, ops_with
from egraph_xla.options import TARGETS

_EXAMPLE = re.compile(r"(fires|skips):\s*(.*)")
_FLAGS = (":subsume", ":force", ":everywhere", ":try")
_RULE_OPTIONS = (*_FLAGS, ":name", ":ruleset", ":fan-out", ":group", ":worth", ":check", ":prior", ":target")
_CONTROL = ops_with(Trait.CONTROL)
_ROOT = Symbol(" root")


@dataclass
class RuleFile:
    """A file sees its own definitions and those of the prelude. Its own win, so the prelude can grow."""

    path: Path
    tier: str | None = None
    layer: int = 0
    definitions: dict[str, Definition] = field(default_factory=dict)
    relations: dict[str, Relation] = field(default_factory=dict)
    rules: list[Rule] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    make_compiler: Callable[[dict[str, Definition]], Compiler] = Compiler

    @property
    def compiler(self) -> Compiler:
        return self.make_compiler(self.definitions)

    def read(self, text: str) -> "RuleFile":
        try:
            statements = parse(text)
        except Problem as problem:
            statements, self.problems = [], [problem]
        for statement in statements:
            try:
                self._add(statement)
            except Problem as problem:
                self.problems.append(problem)
        return self

    def _add(self, statement: Statement) -> None:
        source = statement.form
        if source.head == "define":
            self._add_definition(source, _summary(statement))
        elif source.head == "relation":
            self._add_relation(source, _summary(statement))
        elif source.head in ("rewrite", "rule"):
            self._add_rule(statement)
        else:
            refuse_egglog(source.head, source.line)
            name = show(source[0]) if source else "()"
            raise Problem(
                source.line, f"syntax error: unknown form `{name}`; expected rewrite, rule, define or relation"
            )

    def _add_definition(self, source: Form, summary: str) -> None:
        require_arity(source, 2)
        name, *parameters = _names(source[1], source.line, "`(define (name parameter ...) body)`", at_least=1)
        definition = self.definitions[name] = Definition(tuple(parameters), summary, source)
        definition.body = self.compiler.expression(source[2], frozenset(parameters), source.line)

    def _add_relation(self, source: Form, summary: str) -> None:
        usage = "`(relation name (Term ... Attribute ...) :of (variable ...) :means term)`"
        options = _options(source, 3, (":of", ":means"))
        if len(options) != 2 or not is_variable(source[1]):
            raise Problem(source.line, f"syntax error: expected {usage}")
        sorts, parameters = _names(source[2], source.line, usage), _names(options[":of"], source.line, usage)
        terms = sorts.count("Term")
        if len(sorts) != len(parameters) or not terms or "Term" in sorts[terms:]:
            raise Problem(source.line, "a relation needs one variable for each column, and its Term columns first")
        meaning = self.compiler.expression(options[":means"], frozenset(parameters), source.line)
        name = source[1]
        self.relations[name] = Relation(name, f"{self.path}:{name}", terms, parameters, meaning, summary, source)

    def _add_rule(self, statement: Statement) -> None:
        source, line = statement.form, statement.form.line
        if source.head == "rewrite":
            options = _options(source, 3, (":when", *_RULE_OPTIONS))
            if not is_pattern(source[1]):
                raise Problem(line, f"unknown constructor on the left of the rewrite: `{show(source[1])[:60]}`")
            conditions = [form((Symbol("="), _ROOT, source[1]), line), *_list(options.get(":when", Form()), line)]
            effects = [form((Symbol("union"), _ROOT, source[2]), line)]
        else:
            options = _options(source, 3, _RULE_OPTIONS)
            conditions, effects = _list(source[1], line), _list(source[2], line)
        query = Query(conditions, self.compiler, self.relations, line)
        subsumes = ":subsume" in options or ":force" in options
        sees_loops = self._names_control(source, set())
        default = LOOPS if sees_loops else NORMALISE if subsumes else EXPLORE
        rulesets, ruleset = schedule().rulesets, options.get(":ruleset", default)
        if sees_loops and ruleset != LOOPS:
            raise Problem(line, f"a rule that matches or builds a loop or a case belongs in the ruleset `{LOOPS}`")
        if ruleset not in rulesets:
            raise Problem(line, f"unknown ruleset `{show(ruleset)}`; there are {', '.join(rulesets)}")
        if not isinstance(options.get(":fan-out", 1), int):
            raise Problem(line, "`:fan-out` takes a number")
        group = _names(options[":group"], line, "`:group (variable ...)`") if ":group" in options else None
        if not query.bound >= set(group or ()):
            raise Problem(line, "`:group` names a variable that is not bound")
        actions = tuple(self._action(effect, query.bound, line) for effect in effects)
        is_direct = source.head == "rewrite" and all(map(op_of, query.atoms))
        if ":everywhere" in options and not is_direct:
            raise Problem(line, "`:everywhere` goes with a `rewrite` that uses no fact")
        if ruleset in DIRECT and not (is_direct and options.keys().isdisjoint((":check", ":force", ":everywhere"))):
            raise Problem(line, f"`{ruleset}` takes a `rewrite` with no fact, `:check`, `:force` or `:everywhere`")
        found = ((number, _EXAMPLE.match(comment)) for number, comment in _comments(statement))
        self.rules.append(
            Rule(
                name=str(options.get(":name", f"{self.path.name}:{line}")),
                path=self.path,
                source=source,
                tier=self.tier,
                layer=self.layer,
                named=":name" in options,
                summary=_summary(statement),
                examples=tuple(Example(match[1] == "fires", number, match[2]) for number, match in found if match),
                atoms=tuple(query.atoms),
                guards=tuple(query.guards),
                actions=actions,
                operand_lists=tuple(query.operand_lists),
                subsumes=subsumes,
                is_forced=":force" in options,
                ruleset=rulesets[ruleset],
                worth=query.worth(_list(options.get(":worth", Form()), line), line),
                fan_out=options.get(":fan-out"),
                group=group,
                check=self._check(options, actions, query.bound, line) if ":check" in options else None,
                is_everywhere=":everywhere" in options,
                is_tried=":try" in options,
                prior=_prior(options, line),
                targets=_targets(options, line),
            )
        )

    def _names_control(self, source: Any, seen: set[str]) -> bool:
        """Itself, or in a function that it calls."""
        if not isinstance(source, Form):
            return False
        if source.head in self.definitions and source.head not in seen:
            seen.add(source.head)
            if self._names_control(self.definitions[source.head].source, seen):
                return True
        return source.head in _CONTROL or any(self._names_control(part, seen) for part in source)

    def _check(
        self, options: dict[str, Any], actions: tuple[Action, ...], bound: frozenset[str], line: int
    ) -> Evaluator:
        if clash := next((name for name in (":subsume", ":force", ":everywhere", ":group") if name in options), None):
            raise Problem(line, f"a rule with `:check` holds only on some data, so it cannot have `{clash}`")
        if len(actions) != 1 or actions[0].relation:
            raise Problem(line, "a rule with `:check` has one action, a `union`")
        return self.compiler.expression(options[":check"], bound | {RESULT}, line)

    def _action(self, source: Any, bound: frozenset[str], line: int) -> Action:
        if not isinstance(source, Form) or source.head not in ("union", *self.relations):
            refuse_egglog(source.head if isinstance(source, Form) else "", line)
            raise Problem(line, f"an action is `(union a b)` or a relation, not `{show(source)[:60]}`")
        relation = self.relations.get(source.head)
        require_arity(source, len(relation.parameters) if relation else 2)
        return Action(relation, tuple(self.compiler.expression(part, bound, source.line) for part in source[1:]))


def _prior(options: dict[str, Any], line: int) -> float:
    timed = next((own for own in (":try", ":prior") if own in options), None)
    prior = options.get(":prior", 0.5)
    if not (isinstance(prior, float) and 0 < prior < 1):
        raise Problem(line, "`:prior` takes a chance between 0 and 1")
    if timed and (clash := next((own for own in (":subsume", ":force") if own in options), None)):
        raise Problem(line, f"a rule with `{timed}` may lose its timing, so it cannot have `{clash}`")
    return prior if timed else 1.0


def _targets(options: dict[str, Any], line: int) -> tuple[str, ...]:
    if options.get(":target", TARGETS[0]) not in TARGETS:
        raise Problem(line, f"`:target` takes {' or '.join(TARGETS)}")
    return (str(options[":target"]),) if ":target" in options else TARGETS


def _comments(statement: Statement) -> list[tuple[int, str]]:
    """An example goes on over as many lines as it takes to close its parentheses."""
    joined: list[tuple[int, str]] = []
    for line, comment in statement.comments:
        first, text = joined[-1] if joined else (0, "")
        if _EXAMPLE.match(text) and text.count("(") > text.count(")") and not _EXAMPLE.match(comment):
            joined[-1] = first, f"{text} {comment}"
        else:
            joined.append((line, comment))
    return joined


def _summary(statement: Statement) -> str:
    return " ".join(comment for _, comment in _comments(statement) if not _EXAMPLE.match(comment))


def _list(source: Any, line: int) -> list[Any]:
    if not isinstance(source, Form):
        raise Problem(line, f"syntax error: expected a list, not `{show(source)}`")
    return list(source)


def _names(source: Any, line: int, usage: str, at_least: int = 0) -> tuple[str, ...]:
    if not isinstance(source, Form) or len(source) < at_least or not all(map(is_variable, source)):
        raise Problem(line, f"syntax error: expected {usage}")
    return tuple(source)


def _options(source: Form, start: int, allowed: tuple[str, ...]) -> dict[str, Any]:
    if len(source) < start or any(isinstance(part, Symbol) and part.startswith(":") for part in source[:start]):
        raise Problem(source.line, f"syntax error: `{source.head}` needs two parts before its options")
    options: dict[str, Any] = {}
    rest = list(source[start:])
    while rest:
        key = rest.pop(0)
        if key not in allowed or key in options:
            refuse_egglog(show(key) if show(key).startswith(":") and key not in allowed else "", source.line)
            raise Problem(
                source.line, f"syntax error: unexpected `{show(key)[:60]}`{suggestion(show(key), set(allowed) - {key})}"
            )
        if key not in _FLAGS and not rest:
            raise Problem(source.line, f"syntax error: `{key}` needs a value")
        options[key] = key in _FLAGS or rest.pop(0)
    return options
