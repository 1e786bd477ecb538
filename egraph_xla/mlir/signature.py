"""The tuples in an HLO entry computation's signature, which StableHLO has flattened."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from jax.extend.mlir import ir

from egraph_xla.mlir.attributes import dict_of
from egraph_xla.mlir.xla import Nest

ALIASES = "mhlo.input_output_alias"
DONATION = re.compile(r"(?:tf\.aliasing_output|jax\.buffer_donor) =")  # among the attributes of an argument
_PAIRED = "tf.aliasing_output"


def donations_of(function: Any) -> dict[int, int]:
    """By the position of each donated argument, that of the result which takes its place."""
    described = dict_of(function).get("arg_attrs", ())
    return {at: own[_PAIRED].value for at, own in enumerate(described) if _PAIRED in own}


def donated_arguments(function: Any) -> tuple[int, ...]:
    """Their positions, also of those for which XLA picks the result."""
    described = enumerate(dict_of(function).get("arg_attrs", ()))
    return tuple(at for at, own in described if DONATION.search(str(own)))


class HloSignature(NamedTuple):
    parameters: Nest
    result: Nest
    aliases: str  # as they were before flattening

    @property
    def is_flat(self) -> bool:
        return all(part is None for part in (*self.parameters, *(self.result or ()))) and self.result != ()


def leaf_paths(nest: Nest) -> Iterator[tuple[int, ...]]:
    if nest is None:
        yield ()
    for position, part in enumerate(nest or ()):
        yield from ((position, *path) for path in leaf_paths(part))


def flatten_aliases(module: Any, parameters: Nest, result: Nest) -> HloSignature:
    """XLA's importer flattens the signature but leaves the aliases pointing into the tuples."""
    attributes = module.operation.attributes
    if ALIASES not in attributes:
        return HloSignature(parameters, result, "[]")
    signature = HloSignature(parameters, result, str(attributes[ALIASES]))
    inputs, outputs = list(leaf_paths(parameters)), list(leaf_paths(result))
    entries = []
    for entry in attributes[ALIASES]:
        alias = entry["alias"]
        number = inputs.index((alias["parameter_number"].value, *alias["parameter_index"]))
        output = f": {outputs.index(tuple(entry['output_index']))}" if len(outputs) > 1 else ""
        entries.append(
            f"{{alias = {{kind = {alias['kind']}, parameter_index = array<i64>, parameter_number = {number} : i64}}, "
            f"output_index = array<i64{output}>}}"
        )
    attributes[ALIASES] = ir.Attribute.parse(f"[{', '.join(entries)}]")
    return signature
