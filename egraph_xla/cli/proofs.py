"""`egraph-xla rules prove`."""

import argparse
import json
import sys
from collections import Counter
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from importlib.util import find_spec

from egraph_xla.cli.common import write_output
from egraph_xla.errors import Error
from egraph_xla.language import library
from egraph_xla.language.library import RuleText
from egraph_xla.proving import statuses
from egraph_xla.proving.statuses import PROVED, REFUTED, TESTED_ONLY, Status
from egraph_xla.system.machine import cores
from egraph_xla.system.pools import Pool
from egraph_xla.system.worker import WorkerFailure

_QUIET_SECONDS = 5.0
_PROVERS = Pool(OPENBLAS_NUM_THREADS="1")  # z3 holds the interpreter's lock, and only its process's end stops it


def run(arguments: argparse.Namespace) -> int:
    if not find_spec("z3"):
        raise Error('proofs need z3: install it with `pip install z3-solver`, or as the extra "egraph_xla[prove]"')
    texts = library.read_texts(arguments.paths) if arguments.paths else library.built_in_texts()
    files = {text: library.sound(library.compile_file(text)) for text in texts}
    jobs = [
        (text, at, file.tier or arguments.numerics) for text, file in files.items() for at in range(len(file.rules))
    ]
    names = [files[text].rules[at].name for text, at, _ in jobs]
    counts, entries = Counter[str](), dict.fromkeys(names)
    with ThreadPoolExecutor(cores()) as threads:
        pending = {threads.submit(_prove_in_time, job, arguments.time_limit): at for at, job in enumerate(jobs)}
        while pending:
            done = wait(pending, _QUIET_SECONDS, FIRST_COMPLETED).done
            if not done:
                running = ", ".join(names[at] for own, at in pending.items() if own.running())
                print(f"{counts.total()} of {len(jobs)} done; still proving {running}", file=sys.stderr, flush=True)
            for future in done:
                (text, at, _), (status, is_final) = jobs[pending.pop(future)], future.result()
                rule, file = files[text].rules[at], files[text]
                if is_final:
                    statuses.remember(rule, file, status)
                entries[rule.name] = statuses.shipped_entry(rule, file, status)
                counts[status.word] += 1
                print(_line(rule.name, rule.where, status), flush=True)
    if arguments.output:
        lines = (f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items())
        write_output(arguments.output, "{\n" + ",\n".join(lines) + "\n}\n")
    summary = ", ".join(f"{counts[word]} {word}" for word in (PROVED, REFUTED, TESTED_ONLY))
    print(summary if jobs else "found no rule to prove")
    return int(counts[REFUTED] > 0 or not jobs)


def _prove_in_time(job: tuple[RuleText, int, str], seconds: float) -> tuple[Status, bool]:
    """And whether another try would give the same."""
    try:
        with _PROVERS.borrow() as worker:
            return worker.call(f"{__name__}:_prove", job, seconds=seconds), True
    except WorkerFailure as failure:
        reason = f"there was no answer within {seconds:g} s" if failure.cause == "time limit" else str(failure)
        return Status(TESTED_ONLY, reason), False


def _prove(job: tuple[RuleText, int, str]) -> Status:
    from egraph_xla.proving.prover import prove

    text, at, tier = job
    file = library.compile_file(text)
    return prove(file.rules[at], file, tier)


def _line(name: str, where: str, status: Status) -> str:
    if status.word == REFUTED:
        return f"{name}: {REFUTED}\n{where}: {status.detail}"
    return f"{name}: {status.word}{':' * (status.word == TESTED_ONLY)} {status.detail}"
