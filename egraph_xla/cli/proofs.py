"""`egraph-xla rules prove`."""

import argparse
import json
import multiprocessing
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec

from egraph_xla.cli.common import write_output
from egraph_xla.errors import Error
from egraph_xla.language import library
from egraph_xla.language.library import RuleText
from egraph_xla.proving import statuses
from egraph_xla.proving.statuses import PROVED, REFUTED, TESTED_ONLY, Status
from egraph_xla.system.machine import cores
from egraph_xla.system.progress import progress_bar


def run(arguments: argparse.Namespace) -> int:
    if not find_spec("z3"):
        raise Error('proofs need z3: install it with `pip install z3-solver`, or as the extra "egraph_xla[prove]"')
    texts = library.read_texts(arguments.paths) if arguments.paths else library.built_in_texts()
    files = {text: library.sound(library.compile_file(text)) for text in texts}
    jobs = [
        (text, at, file.tier or arguments.numerics) for text, file in files.items() for at in range(len(file.rules))
    ]
    counts, entries = Counter[str](), {}
    # z3 holds the interpreter's lock, and its answers can depend on what it was asked before.
    pool = ProcessPoolExecutor(cores(), mp_context=multiprocessing.get_context("spawn"))
    with pool, progress_bar("proving rules", len(jobs)) as bar:
        for (text, at, _), status in zip(jobs, pool.map(_prove, jobs), strict=True):
            rule, file = files[text].rules[at], files[text]
            statuses.remember(rule, file, status)
            entries[rule.name] = statuses.shipped_entry(rule, file, status)
            counts[status.word] += 1
            bar.write(_line(rule.name, rule.where, status))
            bar.update()
    if arguments.output:
        lines = (f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items())
        write_output(arguments.output, "{\n" + ",\n".join(lines) + "\n}\n")
    summary = ", ".join(f"{counts[word]} {word}" for word in (PROVED, REFUTED, TESTED_ONLY))
    print(summary if jobs else "found no rule to prove")
    return int(counts[REFUTED] > 0 or not jobs)


def _prove(job: tuple[RuleText, int, str]) -> Status:
    from egraph_xla.proving.prover import prove

    text, at, tier = job
    file = library.compile_file(text)
    return prove(file.rules[at], file, tier)


def _line(name: str, where: str, status: Status) -> str:
    if status.word == REFUTED:
        return f"{name}: {REFUTED}\n{where}: {status.detail}"
    return f"{name}: {status.word}{':' * (status.word == TESTED_ONLY)} {status.detail}"
