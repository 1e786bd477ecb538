"""The speed-up that is left on each workload when one of the rule files that it uses is switched off."""

import egraph_xla
from experiments import workloads
from experiments.common import make_parser, save, speedup_text


def main() -> None:
    options = make_parser(__doc__).parse_args()
    results = {}
    for name in options.only:
        program, inputs = workloads.lowered(name, options.target)
        report = egraph_xla.optimize(program, target=options.target, tune=False).report
        used = {rule for change in report.changes for rule in change.rules}
        for file in ["", *sorted({rule.file.split(":")[0] for rule in report.rules if rule.name in used})]:
            timed = egraph_xla.bench(program, inputs=inputs, target=options.target, disable=file or (), float64=False)
            label = f"{name} without {file}" if file else name
            results[label] = timed.to_dict()
            print(f"{label}: {speedup_text(results[label])}")
    save(options.output, f"ablation-{options.target}", results)


if __name__ == "__main__":
    main()
