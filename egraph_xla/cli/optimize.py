"""`egraph-xla optimize`."""

import argparse
import gzip
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import BinaryIO

from egraph_xla.api import optimize
from egraph_xla.cli.common import open_output, optimizer_options, write_output
from egraph_xla.errors import Error
from egraph_xla.lowering.formats import write
from egraph_xla.options import FORMAT_OF_SUFFIX
from egraph_xla.readers.files import programs_in
from egraph_xla.report import summary


def run(arguments: argparse.Namespace) -> int:
    if not arguments.input.is_dir():
        _optimize_file(arguments, arguments.input, arguments.output, arguments.report)
        return 0
    sources = programs_in(arguments.input)
    if (
        len(sources) == 1
        and (arguments.output == Path("-") or arguments.output.suffix)
        and not arguments.output.is_dir()
    ):
        _optimize_file(arguments, sources[0], arguments.output, arguments.report)
        return 0
    if arguments.output == Path("-") or arguments.output.suffix in FORMAT_OF_SUFFIX:
        raise Error(f"{arguments.input}: the folder holds {len(sources)} programs, so -o must name a folder")
    suffix = next(suffix for suffix, format in FORMAT_OF_SUFFIX.items() if format == (arguments.format or "stablehlo"))
    failures = 0
    for source in sources:
        name = ".".join(source.name.split(".")[:2]) if source.name.startswith("module_") else source.name
        name = name if name.endswith(suffix) else name + suffix
        report = arguments.report and arguments.report / f"{name.removesuffix(suffix)}.json"
        try:
            _optimize_file(arguments, source, arguments.output / name, report)
        except Error as error:
            failures += 1
            print(f"egraph-xla: error: {error}", file=sys.stderr)
    return int(failures > 0)


def _optimize_file(arguments: argparse.Namespace, source: Path, output: Path, report: Path | None) -> None:
    result = optimize(source, strict=arguments.strict, **optimizer_options(arguments))
    format = arguments.format or FORMAT_OF_SUFFIX.get(Path(output.name.removesuffix(".gz")).suffix, "stablehlo")
    with (
        open_output(output) as stream,
        _compressed(stream) if output.suffix == ".gz" else nullcontext(stream) as packed,
    ):
        write(result._optimized.program, format, packed)
    if report:
        write_output(report, result.report.to_json())
    print(summary(result.report), file=sys.stderr)


def _compressed(stream: BinaryIO) -> gzip.GzipFile:
    """Without a name or a time, so that equal programs give equal files."""
    return gzip.GzipFile("", "wb", fileobj=stream, mtime=0)
