"""What is known of each rule: from the file that ships with the rules, or from an earlier `rules prove`."""

import json
from functools import cache
from typing import NamedTuple

from egraph_xla.language import library
from egraph_xla.language.files import RuleFile
from egraph_xla.language.reach import sources_of
from egraph_xla.language.rules import Rule
from egraph_xla.language.syntax import show
from egraph_xla.system import cache as disk

PROVED, REFUTED, TESTED_ONLY = "proved", "refuted", "tested only"
SHIPPED = library.BUILT_IN / "proofs.json"


class Status(NamedTuple):
    word: str
    detail: str  # the bounds of a proof, a counterexample, or why there is neither


def fingerprint(rule: Rule, file: RuleFile) -> str:
    """A status is of one text, and is lost when that changes."""
    return disk.digest("proof", rule.tier, [show(source) for source in sources_of(rule, file)])


@cache
def _shipped() -> dict[str, list[str]]:
    found: dict[str, list[str]] = json.loads(SHIPPED.read_text())
    return found


def shipped_entry(rule: Rule, file: RuleFile, status: Status) -> list[str]:
    return [fingerprint(rule, file)[:12], *status]


def known_status(rule: Rule, file: RuleFile) -> Status | None:
    key = fingerprint(rule, file)
    start, *status = _shipped().get(rule.name, [None])
    if start == key[:12]:
        return Status(*status)
    return Status(*json.loads(stored)) if (stored := disk.get(key)) else None


def remember(rule: Rule, file: RuleFile, status: Status) -> None:
    disk.put(fingerprint(rule, file), json.dumps(status).encode())
