"""What identifies a program and its result, in any process and wherever its lines lie."""

import itertools
import json
import re
from collections.abc import Collection
from pathlib import PurePath

from egraph_xla.costs.constants import built_in_constants
from egraph_xla.ir.graph import Graph
from egraph_xla.ir.types import Literal
from egraph_xla.locking.entries import Subject
from egraph_xla.mlir.program import Program
from egraph_xla.readers.arguments import argument_types
from egraph_xla.search.settings import Settings
from egraph_xla.system import cache

_LARGEST_COUNTED = 64  # elements of a constant; a larger one is data, which may change under the same decisions
_DIGITS = 16


def subject_of(program: Program, settings: Settings) -> Subject:
    text = program.module.operation.get_asm(assume_verified=True, large_elements_limit=_LARGEST_COUNTED)
    runs = ((str(type), len(list(run))) for type, run in itertools.groupby(argument_types(program)))
    arguments = " ".join(type if count == 1 else f"{count}*{type}" for type, count in runs)
    return Subject(PurePath(program.name).name, arguments, _options(settings), cache.digest(text)[:_DIGITS])


def _options(settings: Settings) -> str:
    """Those that limit what may be decided. How long it may take to decide does not count."""
    has_costs = settings.constants != built_in_constants(settings.target)
    off, on = (sorted(map(_without_folders, own)) for own in (settings.disable + settings.lines, settings.enable))
    options = {
        "numerics": settings.numerics,
        "target": settings.target,
        "kernels": settings.has_kernels,
        "disable": off,
        "enable": on,
        "rules": {own.path.name: _text_digest(own.tier, own.text) for own in settings.rule_texts},
        "costs": has_costs and cache.digest(sorted(settings.constants.items()))[:_DIGITS],
    }
    return json.dumps({name: value for name, value in options.items() if value}, sort_keys=True)


def _without_folders(pattern: str) -> str:
    return PurePath(pattern).name if PurePath(pattern).is_absolute() else pattern


def _text_digest(tier: str | None, rules: str) -> str:
    """Comments and line ends do not count."""
    return cache.digest(tier, re.sub(r"(?m)^\s*;.*", "", rules).split())[:_DIGITS]


def digest_of(graph: Graph) -> str:
    def told_apart(attribute: object) -> object:
        if isinstance(attribute, Literal):
            return attribute.is_splat and attribute.data
        return digest_of(attribute) if isinstance(attribute, Graph) else isinstance(attribute, str) and str(attribute)

    nodes = [(str(node.op), node.args, str(node.type), *map(told_apart, node.attrs)) for node in graph.nodes]
    return cache.digest(nodes, graph.roots)[:_DIGITS]


def why_missing(wanted: Subject, present: Collection[Subject]) -> str:
    namesakes = [own for own in present if own.function == wanted.function]
    alike = [own for own in namesakes if own.arguments == wanted.arguments]
    if any(own.options == wanted.options for own in alike):
        return "its entry is stale: the function's code, its constants or the version of jax have changed"
    if alike:
        return f"its entry is stale: it was made with the options {alike[0].options}, and these are {wanted.options}"
    if namesakes:
        return f"its entry is missing: there is one only for other arguments, such as {namesakes[0].arguments}"
    return "its entry is missing"
