"""`egraph-xla bench`."""

import argparse
import sys

from egraph_xla.benchmarks import records
from egraph_xla.benchmarks.bench import Measurement, bench
from egraph_xla.benchmarks.reading import read_records
from egraph_xla.cli.common import optimizer_options, write_output
from egraph_xla.errors import Error, InputError
from egraph_xla.readers.files import programs_in
from egraph_xla.system.progress import progress_bar

_WRITERS = {"table": records.as_table, "json": records.as_json, "csv": records.as_csv}


def run(arguments: argparse.Namespace) -> int:
    output = arguments.output
    format = arguments.format or (output.suffix[1:] if output and output.suffix[1:] in _WRITERS else "table")
    if arguments.resume and (not output or format == "table"):
        raise Error("--resume needs -o with a JSON or CSV file")
    baseline = read_records(arguments.baseline) if arguments.baseline else None
    earlier = read_records(output) if arguments.resume and output.exists() else []
    done = {record["name"]: record for record in earlier}
    sources = [source for path in arguments.input for source in (programs_in(path) if path.is_dir() else [path])]
    with progress_bar("timing", len(sources)) as bar:
        for source in sources:
            if done.get(str(source), {}).get("status", "failed") == "failed":
                try:
                    measured = bench(
                        source, rounds=arguments.rounds, seconds=arguments.seconds, **optimizer_options(arguments)
                    )
                except InputError as error:
                    if len(sources) == 1:
                        raise
                    measured = Measurement(str(source), detail=str(error))
                done[str(source)] = done.get(str(source), {}) | measured.to_dict()
                if output:
                    write_output(output, _WRITERS[format](list(done.values())))
            bar.update()
    results = list(done.values())
    print(_WRITERS["table" if output else format](results), end="")
    problems = [
        f"{record['name']}: {record['status']}: {record['detail']}" for record in results if record["status"] != "ok"
    ]
    problems += [f"regression: {line}" for line in records.regressions(baseline, results)] if baseline else []
    for problem in problems:
        print(f"egraph-xla: {problem}", file=sys.stderr)
    return int(bool(problems))
