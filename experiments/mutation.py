"""Breaks the built-in rules by program, and counts how many of the false mutants `rules check` refutes.

A mutant that survives is tried again by the prover and by a far longer check. If either refutes it, it was missed.
"""

import argparse
import multiprocessing
import random
import signal
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from egraph_xla.checking.check import findings_of, rule_checks
from egraph_xla.language import library
from egraph_xla.language.library import RuleText
from egraph_xla.language.reach import sources_of
from egraph_xla.language.syntax import Form, Symbol, form, parse, show
from egraph_xla.ops import Trait, ops_with
from egraph_xla.proving.prover import prove
from egraph_xla.proving.statuses import PROVED, REFUTED, TESTED_ONLY

_LONG_CHECK, _SECONDS_FOR_A_PROOF, _LEAST_SHARE = 8, 6, 0.95
_FLIPPED = {"<": ">=", "<=": ">", ">": "<=", ">=": "<", "LT": "GE", "LE": "GT", "GT": "LE", "GE": "LT", "EQ": "NE"}
_WIDENED = {"<": "<=", ">": ">=", "LT": "LE", "GT": "GE", "GE": "GT", "LE": "LT", "NE": "EQ"}
_EITHER_ORDER = {
    *ops_with(Trait.SYMMETRIC) - {"Compare"},
    *["+", "*", "=", "!=", "min", "max", "and", "or", "union", "let", "for", "for-fold"],
}


class Mutant(NamedTuple):
    file: RuleText
    rule: str
    edit: str


def _edits(part: Any) -> Iterator[tuple[str, Any]]:
    """Each description, with `part` as it then is."""
    if type(part) is int:
        yield from ((f"{part} to {part + step}", part + step) for step in (1, -1))
    elif isinstance(part, Symbol):
        yield from ((f"{part} to {own[part]}", Symbol(own[part])) for own in (_FLIPPED, _WIDENED) if part in own)
    elif isinstance(part, Form):
        for at in (2,) if part.head in ("Binary", "Select", "if") else (1,):
            if part.head and part.head not in _EITHER_ORDER and len(part) > at + 1 and _are_alike(*part[at : at + 2]):
                yield f"swap in {show(part)[:60]}", _put(_put(part, at, part[at + 1]), at + 1, part[at])
        for at, item in enumerate(part):
            for edit, new in _edits(item):
                yield edit if " in " in edit else f"{edit} in {show(part)[:60]}", _put(part, at, new)


def _are_alike(a: Any, b: Any) -> bool:
    """To swap a term with an attribute gives a mutant that is refused at once, and teaches nothing."""
    return show(a) != show(b) and not any(isinstance(own, Form) and own.head == "vec-of" for own in (a, b))


def _put(part: Form, at: int, new: Any) -> Form:
    return form((*part[:at], new, *part[at + 1 :]), part.line)


def _statement_edits(source: Form) -> Iterator[tuple[str, Form]]:
    if source.head == "define":
        yield from ((edit, _put(source, 2, new)) for edit, new in _edits(source[2]))
        return
    places = [1] if source.head == "rule" else [at + 1 for at, part in enumerate(source) if part == ":when"]
    for at in places:
        for guard in source[at]:
            yield f"drop {show(guard)[:60]}", _put(source, at, form([g for g in source[at] if g is not guard], 0))
    for at in (*places, 2):
        yield from ((edit, _put(source, at, new)) for edit, new in _edits(source[at]))


def mutants() -> Iterator[Mutant]:
    """A function that several rules use is broken for the first."""
    for text in library.built_in_texts():
        file, statements = library.compile_file(text), parse(text.text)
        unused = {statement.form.line: statement for statement in statements}
        for rule in file.rules:
            own = [source for source in sources_of(rule, file)[1:] if source in [s.form for s in unused.values()]]
            for statement in [unused.pop(source.line) for source in (rule.source, *own)]:
                for edit, new in _statement_edits(statement.form):
                    written = [
                        "".join(f"; {line}\n" for _, line in s.comments) + show(new if s is statement else s.form)
                        for s in statements
                    ]
                    broken = text._replace(text="\n".join(written))
                    if not library.compile_file(broken).problems:
                        yield Mutant(broken, rule.name, edit)


def fate(mutant: Mutant) -> str:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, mutant.file.tier or "", mutant.file.path.name)
        path.parent.mkdir()
        path.write_text(mutant.file.text)
        (check,) = (check for check in rule_checks(path) if check.name == mutant.rule)
        problems, coverage = findings_of(check)
        if _refutes(problems):
            return "ill-typed" if not any("\n  original" in own or "is false" in own for own in problems) else "refuted"
        proof = _short_proof(mutant)
        if proof == PROVED:
            return "proved true"
        problems, coverage = findings_of(check, _LONG_CHECK)
    if proof == REFUTED or _refutes(problems):
        return "missed"
    return "not known to be false" if coverage and coverage.claims else "never applies"


def _short_proof(mutant: Mutant) -> str:
    file = library.compile_file(mutant.file)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, _SECONDS_FOR_A_PROOF, 1)  # again, since a finalizer may swallow it
    try:
        return prove(next(rule for rule in file.rules if rule.name == mutant.rule), file, file.tier or "").word
    except KeyboardInterrupt:
        return TESTED_ONLY
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def _refutes(problems: list[str]) -> bool:
    return any("counterexample to" in problem for problem in problems)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sample", type=int, default=400, help="how many mutants to try")
    parser.add_argument("--seed", type=int, default=0)
    options, counts = parser.parse_args(), Counter[str]()
    every = list(mutants())
    chosen = random.Random(options.seed).sample(every, min(options.sample, len(every)))
    with multiprocessing.get_context("spawn").Pool() as pool:
        for mutant, found in zip(chosen, pool.imap(fate, chosen), strict=True):
            counts[found] += 1
            print(f"{found}: {mutant.rule}: {mutant.edit}", flush=True)
    print(f"{len(chosen)} of {len(every)} mutants:", ", ".join(f"{n} {word}" for word, n in counts.most_common()))
    caught = counts["refuted"] + counts["ill-typed"]
    print(f"{caught / (caught + counts['missed']):.1%} of those known to be false were refuted")
    return int(caught < _LEAST_SHARE * (caught + counts["missed"]))


if __name__ == "__main__":
    sys.exit(main())
