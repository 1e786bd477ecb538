"""The phases of a search, as `rules/schedule.egg` gives them."""

from functools import cache
from importlib import resources
from typing import NamedTuple

from egraph_xla.language.syntax import parse

NORMALISE, EXPLORE, EXPAND = "normalise", "explore", "expand"
EXTRACTED, LOOPS = DIRECT = "extracted", "loops"  # no phase of the search runs these


class Phase(NamedTuple):
    name: str
    rulesets: tuple[str, ...]
    rounds: int
    is_final: bool  # it runs even if a limit ended the phases before it


class Schedule(NamedTuple):
    phases: tuple[Phase, ...]
    rulesets: dict[str, str]  # by each name that a rule may use


@cache
def schedule() -> Schedule:
    text = resources.files("egraph_xla.rules").joinpath("schedule.egg").read_text(encoding="utf-8")
    forms = [statement.form for statement in parse(text)]
    phases = tuple(
        Phase(form[1], tuple(form[2]), form[form.index(":rounds") + 1], ":final" in form)
        for form in forms
        if form.head == "phase"
    )
    aliases = {form[1]: form[2] for form in forms if form.head == "alias"}
    return Schedule(phases, {name: name for phase in phases for name in (*phase.rulesets, *DIRECT)} | aliases)
