"""One program's entry in a lock file, and its form in JSON."""

import json
from dataclasses import dataclass, replace
from typing import Any

from egraph_xla.search.outcome import Variation
from egraph_xla.search.patches import Decision
from egraph_xla.tuning.record import NamedChange, TuningRecord


@dataclass(frozen=True)
class Subject:
    """What an entry is for."""

    function: str
    arguments: str
    options: str  # as JSON
    program: str  # a digest


@dataclass(frozen=True)
class Entry:
    subject: Subject
    record: TuningRecord
    was_timed: bool  # so that the rules which need a timing were on
    result: str  # a digest of the program that the changes give, or empty if any will do
    versions: str

    def as_written(self) -> "Entry":
        return replace(self, record=TuningRecord(is_input=True), result="")

    def with_only(self, changes: set[NamedChange]) -> "Entry":
        kept = tuple(own for own in self.record.changes if own in changes)
        return replace(self, record=self.record._replace(changes=kept), result="")

    def to_dict(self) -> dict[str, Any]:
        subject, record = self.subject, self.record
        return {
            "function": subject.function,
            "arguments": subject.arguments,
            "options": json.loads(subject.options),
            "program": subject.program,
            "result": self.result,
            "versions": self.versions,
            "timed": self.was_timed,
            "raced": record.is_raced,
            "as_written": record.is_input,
            "may_communicate": record.may_communicate,
            "extractions": list(map(_variation_to_dict, record.variations)),
            "changes": list(map(_change_to_dict, record.changes)),
        }

    @staticmethod
    def from_dict(data: Any) -> "Entry":
        """Raises ValueError, LookupError, TypeError or AttributeError if `data` is no entry."""
        function, arguments, program, result, versions = (
            of_type(str, data[name]) for name in ("function", "arguments", "program", "result", "versions")
        )
        was_timed, *flags = (of_type(bool, data[name]) for name in ("timed", "raced", "as_written", "may_communicate"))
        variations, changes = (of_type(list, data[name]) for name in ("extractions", "changes"))
        record = TuningRecord(tuple(map(_variation, variations)), tuple(map(_change, changes)), *flags)
        options = json.dumps(of_type(dict, data["options"]), sort_keys=True)
        return Entry(Subject(function, arguments, options, program), record, was_timed, result, versions)


def of_type(kind: type, value: Any) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"{json.dumps(value)[:40]} is no {kind.__name__}")
    return value


def _without_defaults(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value not in (None, "", [], {})}


def _variation_to_dict(variation: Variation) -> dict[str, Any]:
    banned = list(map(list, variation.banned))
    return _without_defaults(
        {"premium": variation.premium, "costs": dict(variation.constants), "banned": banned, "wanted": variation.wanted}
    )


def _variation(data: Any) -> Variation:
    return Variation(
        float(data["premium"]) if "premium" in data else None,
        tuple((kind, float(price)) for kind, price in data.get("costs", {}).items()),
        tuple(Decision(of_type(str, rule), of_type(str, type)) for rule, type in data.get("banned", ())),
        of_type(str, data.get("wanted", "")),
    )


def _change_to_dict(change: NamedChange) -> dict[str, Any]:
    fields = {"name": change.name, "source": change.source, "site": change.site, "extraction": change.extraction}
    others = [own for own in change.rules if own != change.name]
    return _without_defaults(fields | {"ordinal": change.ordinal or None, "with": others})


def _change(data: Any) -> NamedChange:
    name, *others = (of_type(str, own) for own in (data["name"], *data.get("with", ())))
    extraction = of_type(int, data["extraction"]) if "extraction" in data else None
    place = of_type(int, data["site"]), extraction, of_type(int, data.get("ordinal", 0))
    return NamedChange(name, *place, rules=(name, *others), source=of_type(str, data.get("source", "")))
