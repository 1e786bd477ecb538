"""Speed-up over `jax.jit` on the programs that `experiments.programs.trace` wrote to FOLDER."""

import argparse
import sys
from pathlib import Path

import jax

from experiments import calls, peer
from experiments.common import (
    SUMMARIES,
    Record,
    in_a_new_process,
    markdown_table,
    save,
    saved,
    speedup_text,
    summary_texts,
)
from experiments.programs import SET_NAMES


def table(results: dict[str, dict[str, Record]], columns: list[str]) -> str:
    """`results` are by program, and then by column."""
    rows = [[name, *(speedup_text(own[column]) for column in columns)] for name, own in results.items()]
    summaries = (summary_texts([own[column] for own in results.values()]) for column in columns)
    return markdown_table(["Program", *columns], [*rows, *map(list, zip(SUMMARIES, *summaries, strict=True))])


def main() -> None:
    available = [name for name in calls.CONTENDERS if name != peer.NAME or peer.IS_INSTALLED]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sets", nargs="+", choices=SET_NAMES, default=SET_NAMES)
    parser.add_argument("--contenders", nargs="+", choices=available, default=available)
    parser.add_argument("--output", type=Path, default=Path("results"), help="a folder")
    parser.add_argument("--resume", action="store_true", help="keep the timings already in the output folder")
    options = parser.parse_args()
    for set_name in options.sets:
        paths = sorted((options.folder / set_name).glob("*.mlir"))
        if not paths:
            parser.error(f"{options.folder / set_name} has no programs: run experiments.programs.trace first")
        stem = f"{set_name}-jax-{jax.__version__}"
        results = saved(options.output, stem) if options.resume else {}
        for path in paths:
            own = results.setdefault(path.stem, {})
            for contender in (contender for contender in options.contenders if contender not in own):
                own[contender] = in_a_new_process(calls.of_a_file, str(path), contender)
                print(path.stem, contender, speedup_text(own[contender]), file=sys.stderr)
                save(options.output, stem, results)
        print(f"\n{stem}\n\n{table({path.stem: results[path.stem] for path in paths}, options.contenders)}")


if __name__ == "__main__":
    main()
