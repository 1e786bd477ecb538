"""All the source that a rule rests on: its own, and that of the functions and facts that it uses."""

from collections.abc import Iterator, Sequence
from typing import Any

from egraph_xla.language.files import RuleFile
from egraph_xla.language.rules import Rule
from egraph_xla.language.syntax import Form, form

_NO_BEARING_ON_TRUTH = (":worth", ":name", ":fan-out", ":ruleset")


def parts_of(source: Any) -> Iterator[Any]:
    yield source
    for part in source if isinstance(source, Form) else ():
        yield from parts_of(part)


def sources_of(rule: Rule, file: RuleFile) -> list[Form]:
    """The rule comes first, without the options that do not change what it claims."""
    skipped = {at + step for at, part in enumerate(rule.source) if part in _NO_BEARING_ON_TRUTH for step in (0, 1)}
    sources = [form((part for at, part in enumerate(rule.source) if at not in skipped), rule.source.line)]
    named = {name: own.source for table in (file.relations, file.definitions) for name, own in table.items()}
    for source in sources:
        calls = (part.head for part in parts_of(source) if isinstance(part, Form))
        sources += [named.pop(name) for name in calls if name in named]
    return sources


def atoms_in(sources: Sequence[Form]) -> list[Any]:
    """Each word and number."""
    return [part for source in sources for part in parts_of(source) if not isinstance(part, Form)]
