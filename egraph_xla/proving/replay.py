"""Turns a path on which a claim may fail into real arrays, and lets NumPy say whether it does."""

import math
from typing import Any

import numpy as np

from egraph_xla.checking import values
from egraph_xla.checking.counterexamples import Refuter
from egraph_xla.checking.patterns import MISFITS
from egraph_xla.checking.trial import Instance, Values
from egraph_xla.ir.dtypes import DTYPES
from egraph_xla.ir.types import Literal, TensorType
from egraph_xla.ops import ShapeError
from egraph_xla.proving import polynomials, solver
from egraph_xla.proving.constants import Element, Float
from egraph_xla.proving.elements import Elements
from egraph_xla.proving.goals import Witness
from egraph_xla.proving.matches import EveryChoice, Replay, WholeMatch
from egraph_xla.proving.paths import Integer, Path
from egraph_xla.proving.solver import Constraint

_BOUNDS_ON_SIZES, _LARGEST = (3, 8, 300, 70_000), 1 << 20


class _FreeInputs:
    def __init__(self, match: WholeMatch) -> None:
        self._names = {term.id: name for name, term in match.inputs.items()}
        self._types = {term.id: term.type for term in match.inputs.values()}

    def name_of(self, parameter: int) -> str:
        return self._names[parameter]

    def parameters(self, instance: Instance) -> dict[int, TensorType]:
        return self._types

    def values(self, instance: Instance, inputs: Values) -> Values:
        return inputs


def counterexample(path: Path, match: WholeMatch, elements: Elements, witness: Witness, tier: str) -> str | None:
    """None if NumPy does not bear it out."""
    draw: EveryChoice = match.draw
    solution = _small_solution(path, match, witness)
    if solution is None:
        return None
    constants = {id(own): witness.elements.get(at) for at, (own, _) in enumerate(elements.unknowns)}

    def concrete(value: Any) -> Any:
        if isinstance(value, Integer):
            return polynomials.value_of(path.resolved(value), solution)
        if isinstance(value, Element):
            found = constants.get(id(value))
            return Literal.of(found).first if found is not None else value.bounds[0] if isinstance(value, Float) else 1
        return tuple(map(concrete, value)) if isinstance(value, tuple) else value

    try:
        again = WholeMatch(match.rule, match.relations, Replay(map(concrete, draw.answers), draw.most_rank))
    except MISFITS:
        return None
    case = again.as_case()
    try:
        instances = again.instances()
    except ShapeError as error:
        return f"counterexample to `{match.rule.name}`: {error}\n  program: {case.text}"
    if case.size > _LARGEST:
        return None
    random = np.random.default_rng(0)
    types = {term.id: term.type for term in again.inputs.values()}
    arrays = dict(zip(types, map(np.array, values.draw(list(types.values()), "large", random)), strict=True))
    given = {at: np.asarray(concrete(start)) for at, start in elements.starts.items()} | witness.elements
    reads = [
        (own.id, concrete(place.offset), given[at])
        for at, (own, place) in enumerate(elements.unknowns)
        if place and at in given
    ]
    # A fact must hold of every element, so all get the value of the first that is read.
    for id_, _, value in reversed(reads):
        arrays[id_][...] = value.astype(DTYPES[types[id_].dtype].numpy)
    for id_, offset, value in reads:
        arrays[id_].flat[offset % math.prod(types[id_].shape)] = value
    refuter = Refuter(_FreeInputs(again), tier, random)
    for instance in instances:
        if found := refuter.confirm(instance, arrays) or refuter.refute(instance, values.STYLES * 2):
            return refuter.describe(found)
    return None


def _small_solution(path: Path, match: WholeMatch, witness: Witness) -> dict[int, int] | None:
    fixed = [Constraint("=", polynomials.plus({(own,): 1}, {(): value}, -1)) for own, value in witness.integers.items()]
    sizes = [size for term in (match.root, *match.inputs.values()) for size in term.type.shape]
    for bound in _BOUNDS_ON_SIZES:
        small = [Constraint(">=", path.resolved(bound - size)) for size in sizes]
        if (found := solver.solution([*path.constraints, *fixed, *small])) is not None:
            return found
    return None
