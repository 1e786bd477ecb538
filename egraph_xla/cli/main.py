"""Argument parsing and exit statuses. A command's own module, and with it JAX, is imported only to run it."""

import argparse
import math
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

import egraph_xla
from egraph_xla.errors import Error
from egraph_xla.options import FORMAT_OF_SUFFIX, MEMORY_LIMIT, MOMENTS, TARGETS, TIERS, TIME_LIMIT, TUNE_BUDGET
from egraph_xla.system.garbage import collect_seldom


def _positive(text: str) -> float:
    if not 0 < float(text) <= math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return float(text)


def _count(text: str) -> int:
    return int(_positive(str(int(text))))


def _selection_options() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument(
        "--numerics", choices=TIERS, default="standard", help="how far results may differ (default: standard)"
    )
    for flag, what in (
        ("--disable", "leave out a rule or rule file, or change nothing at a line such as model.py:18"),
        ("--enable", "use a rule or rule file, even if disabled or of a looser tier"),
    ):
        parser.add_argument(flag, action="append", default=[], metavar="NAME", help=f"{what}; takes globs")
    return parser


def _program_options() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--target", choices=TARGETS, default="cpu", help="whose costs to use (default: cpu)")
    parser.add_argument(
        "--inputs", type=Path, metavar="FILE.npz", help="arguments to run with, from numpy.savez(file, *arguments)"
    )
    return parser


def _optimizer_options() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(add_help=False, parents=[_selection_options()])
    parser.add_argument(
        "--rules", action="append", default=[], type=Path, metavar="PATH", help="a rule file or folder to add"
    )
    parser.add_argument(
        "--tune",
        action=argparse.BooleanOptionalAction,
        help="search longer; or with --no-tune, run nothing and let the cost model decide (default: short timings)",
    )
    parser.add_argument("--tune-budget", type=_positive, metavar="SECONDS", help=f"default: {TUNE_BUDGET:g}")
    parser.add_argument("--costs", type=Path, metavar="FILE.json", help="cost constants fitted to your machine")
    parser.add_argument("--time-limit", type=_positive, metavar="SECONDS", help=f"default: {TIME_LIMIT:g}")
    parser.add_argument(
        "--memory-limit",
        type=lambda text: _positive(text) * 2**30,
        metavar="GIB",
        help=f"default: {MEMORY_LIMIT >> 30}",
    )
    parser.add_argument("--lock", type=Path, metavar="FILE", help="replay its decisions, and add those that it lacks")
    parser.add_argument("--frozen", action="store_true", help="fail where the lock file lacks a decision")
    return parser


def _add_script(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="a module and its arguments, as for python")
    parser.add_argument("script", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGUMENT ...]")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="egraph-xla", description=egraph_xla.__doc__)
    parser.add_argument("--version", action="version", version=egraph_xla.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    shared = [_optimizer_options(), _program_options()]

    optimize = commands.add_parser("optimize", parents=shared, help="write a faster equivalent of a program")
    optimize.add_argument(
        "input", type=Path, metavar="IN", help="a program in any format, a dump folder, or - for standard input"
    )
    optimize.add_argument(
        "-o", "--output", type=Path, default=Path("-"), metavar="OUT", help="default: standard output"
    )
    optimize.add_argument(
        "--format", choices=list(FORMAT_OF_SUFFIX.values()), help="default: by OUT's suffix, else stablehlo"
    )
    optimize.add_argument("--report", type=Path, metavar="FILE.json")
    optimize.add_argument("--strict", action="store_true", help="fail, rather than hand the input back")

    run = commands.add_parser(
        "run", parents=shared[:1], allow_abbrev=False, help="run a Python script, optimizing what JAX compiles in it"
    )
    run.add_argument("--strict", action="store_true", help="fail, rather than run a program unoptimized")
    run.add_argument("--when", choices=MOMENTS, help="to optimize a program (default: hot; first-call with --no-tune)")
    run.add_argument("--report", type=Path, metavar="FILE.json", help="write the summary as JSON too")
    _add_script(run)

    summary = "find the fewest changes with which a script exits with an error"
    bisect = commands.add_parser("bisect", parents=shared[:1], allow_abbrev=False, help=summary)
    bisect.set_defaults(strict=False, when=None, report=None)
    _add_script(bisect)

    diff = commands.add_parser("diff", help="compare two reports or two lock files, and fail if a change was lost")
    diff.add_argument("old", type=Path, metavar="OLD")
    diff.add_argument("new", type=Path, metavar="NEW")

    bench = commands.add_parser("bench", parents=shared, help="time programs against their optimized forms")
    bench.add_argument("input", type=Path, nargs="+", metavar="IN", help="programs, or folders of them")
    bench.add_argument("--format", choices=("table", "json", "csv"), help="default: by OUT's suffix, else table")
    bench.add_argument("-o", "--output", type=Path, metavar="OUT", help="a file that is rewritten after each program")
    bench.add_argument("--resume", action="store_true", help="keep what OUT, in JSON or CSV, already holds")
    bench.add_argument(
        "--baseline", type=Path, metavar="FILE", help="an earlier OUT; fail if a speed-up has really fallen"
    )
    bench.add_argument("--rounds", type=_count, default=15, help="default: 15")
    bench.add_argument("--seconds", type=_positive, default=2.0, help="of timing for each program (default: 2)")

    explain = commands.add_parser("explain", parents=shared, help="say where the time goes, and what was done there")
    explain.add_argument("input", type=Path, metavar="IN")
    explain.add_argument("--profile", action="store_true", help="take the hot spots from a real run")
    explain.add_argument("--all", action="store_true", help="also list every change, and what each rule did")
    explain.add_argument("--terms", action="store_true", help="print the program as the terms that rules match")
    explain.add_argument("--html", type=Path, metavar="FILE", help="write a page with the graphs before and after")

    rules = commands.add_parser("rules", help="list, check, prove or audit rules").add_subparsers(
        dest="action", required=True
    )
    actions = {
        "list": "list rules, and whether these options use them",
        "check": "lint rules, run their examples, and search for counterexamples",
        "prove": "prove rules with z3, or refute them",
        "audit": "test every rewrite of random programs, with the built-in rules and these",
    }
    for name, summary in actions.items():
        action = rules.add_parser(
            name, help=summary, parents=[] if name in ("check", "prove") else [_selection_options()]
        )
        action.add_argument("paths", type=Path, nargs="*", metavar="PATH", help="rule files or folders")
        action.add_argument("--rules", action="append", default=[], type=Path, metavar="PATH", help="the same as PATH")
    for name in ("check", "prove"):
        rules.choices[name].add_argument(
            "--numerics", choices=TIERS, default="standard", help="the tier of files outside a tier's folder"
        )
    rules.choices["check"].add_argument("--effort", type=_count, default=1, help="try so many times the cases")
    rules.choices["prove"].add_argument("-o", "--output", type=Path, metavar="FILE", help="write the results as JSON")
    rules.choices["prove"].add_argument(
        "--time-limit",
        type=_positive,
        default=TIME_LIMIT,
        metavar="SECONDS",
        help=f"for each rule (default: {TIME_LIMIT:g})",
    )
    rules.choices["audit"].add_argument("--programs", type=_count, default=200, help="default: 200")
    rules.choices["audit"].add_argument("--seed", type=int, default=0)
    rules.add_parser("reference", help="print every constructor and helper")
    return parser


def _start_workers(arguments: argparse.Namespace) -> None:
    """They start while JAX loads."""
    from egraph_xla.system.pools import PARSERS, SEARCHERS  # `run` does without

    if arguments.command in ("optimize", "explain", "bench"):
        SEARCHERS.warm_up()
    if arguments.command in ("optimize", "explain") and ".mlir" not in arguments.input.suffixes:
        PARSERS.warm_up()


def main(argv: Sequence[str] | None = None) -> int:
    arguments = (parser := make_parser()).parse_args(argv)
    if getattr(arguments, "frozen", False) and not arguments.lock:
        parser.error("--frozen needs --lock")
    if arguments.command == "run":
        return int(import_module("egraph_xla.cli.run").run(arguments))
    if argv is None:
        # Python would hold Ctrl-C back until native code returns. Workers end with their parent.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        collect_seldom()
    try:
        _start_workers(arguments)
        status: int = import_module(f"egraph_xla.cli.{arguments.command}").run(arguments)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (Error, OSError) as error:
        print(f"egraph-xla: error: {error}", file=sys.stderr)
        return 1
