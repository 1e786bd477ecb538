"""What users can rely on, as plain data: `python -m tests.released.surface > tests/released/COMMIT/surface.json`."""

import argparse
import dataclasses
import inspect
import json

import egraph_xla
from egraph_xla.benchmarks.bench import Measurement
from egraph_xla.checking.check import RuleCheck
from egraph_xla.cli.main import make_parser
from egraph_xla.explaining.explanation import Explanation
from egraph_xla.language import library
from egraph_xla.language.helpers import HELPERS
from egraph_xla.ops import OPS
from egraph_xla.report import ChangeReport, Report, RuleReport


def _parameters(function):
    return [f"{p.name} {p.kind.name}" for p in inspect.signature(function).parameters.values()]


def _members(cls):
    fields = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    return sorted(name for name in {*vars(cls), *fields} if not name.startswith("_"))


def _commands(parser, name):
    flags = []
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for word, own in action.choices.items():
                yield from _commands(own, f"{name} {word}")
        else:
            words = action.option_strings or [action.dest]
            flags += [f"{word} {choice}".strip() for word in words for choice in action.choices or [""]]
    yield name, flags


def surface():
    """For each topic, a list that a later release may only add to."""
    public = {name: getattr(egraph_xla, name) for name in egraph_xla.__all__}
    classes = [cls for cls in public.values() if inspect.isclass(cls)]
    defined = library.prelude().definitions | library.prelude().relations | library.retired()
    return {
        "names": list(public),
        **{f"arguments of {name}": _parameters(f) for name, f in public.items() if inspect.isfunction(f)},
        "fields of Report, in order": [f"{at} {field.name}" for at, field in enumerate(dataclasses.fields(Report))],
        **{
            f"members of {c.__name__}": _members(c) for c in (*classes, RuleReport, Measurement, Explanation, RuleCheck)
        },
        "members of Change": _members(ChangeReport),
        **{f"bases of {cls.__name__}": [base.__name__ for base in cls.__mro__] for cls in classes},
        **dict(_commands(make_parser(), "egraph-xla")),
        "rules": [rule.name for rule in library.all_rules()],
        "rule files": [f"{text.tier}/{text.path.name}" for text in library.built_in_texts()],
        "constructors": [
            f"{op.name} {len(op.operands)} {len(op.attributes)}" for op in OPS.values() if not op.is_internal
        ],
        "functions": [
            *(f"{name} {len(_parameters(helper))}" for name, helper in HELPERS.items()),
            *(f"{name} {len(own.parameters)}" for name, own in defined.items()),
        ],
    }


if __name__ == "__main__":
    print("{\n" + ",\n".join(f" {json.dumps(topic)}: {json.dumps(own)}" for topic, own in surface().items()) + "\n}")
