"""`egraph-xla explain`."""

import argparse

from egraph_xla.cli.common import optimizer_options, write_output
from egraph_xla.explaining.explanation import explain


def run(arguments: argparse.Namespace) -> int:
    explanation = explain(arguments.input, profile=arguments.profile, **optimizer_options(arguments))
    if arguments.html:
        write_output(arguments.html, explanation.html)
    print(explanation.terms if arguments.terms else explanation.details if arguments.all else explanation)
    return 0
