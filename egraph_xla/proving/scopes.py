"""What a proof ranges over. A rule that never looks at shapes, or at element types, need not be tried with each."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from egraph_xla.ir.dtypes import DTYPES
from egraph_xla.language.helpers import HELPERS, lists
from egraph_xla.language.reach import atoms_in, parts_of
from egraph_xla.language.rules import Rule, Variable, op_of
from egraph_xla.language.syntax import Form
from egraph_xla.language.terms import VIEWS
from egraph_xla.ops import OPS, Trait, ops_with


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


MOVEMENT = _words(
    "BroadcastInDim Reshape Transpose Slice Reverse Concatenate Pad DynamicSlice DynamicUpdateSlice Materialize"
)
# Among opaque elements these stand for any op, and for any combiner. Subtract's operands cannot change places.
ANY_OPERATOR, ANY_COMBINER = ("Negate", "Subtract"), "Add"
_ELEMENTWISE = ops_with(Trait.ELEMENTWISE)
MODELLED = MOVEMENT | _ELEMENTWISE | {"Iota", "BitcastConvert", "Reduce", *VIEWS}

_ON_LISTS = {name for name, helper in HELPERS.items() if helper.__module__ == lists.__name__}
_ON_ELEMENTS = _words(
    "dtype bits is-float is-complex is-integer is-signed integer-range preserves-values like identity exact-log2 "
    "is-finite-number is-positive-or-plus-zero convert widen"
)
_ON_SHAPES = _words(
    "shape rank size axes shared-axes merged-axes reshape squeeze arrange reorder transpose broadcast slice "
    "slice-axes index pad concatenate stack flatten"
)
_TAKING_AN_OP = {"elementwise", "combine", "reduce"}
_OF_EACH_WIDTH = (*(f"{kind}{bits}" for bits in (4, 8, 16, 32, 64) for kind in "su"), "pred", "c64", "c128")


class Scope(NamedTuple):
    claim: str  # what a proof in it shows, with a place for its bound on ranks
    dtypes: Sequence[str]
    has_shapes: bool = True
    is_opaque: bool = False  # elements are mere names, and an op on them is any function
    is_bitwise: bool = False  # each bit is followed by itself
    varies_ops: bool = True


def scopes_of(rule: Rule, sources: Sequence[Form]) -> Iterator[Scope]:
    """Those in which a proof is a proof of the rule, the cheapest first."""
    bodies = [source for source in sources if source.head != "relation"]
    called = {part.head for body in bodies for part in parts_of(body) if isinstance(part, Form)}
    called &= {*HELPERS, *OPS, *VIEWS}
    called -= _ON_LISTS
    words, has_facts = atoms_in(bodies), len(bodies) < len(sources)
    if called <= _ELEMENTWISE | _ON_ELEMENTS | set(VIEWS) and all(map(_is_pointwise, sources[len(bodies) :])):
        yield Scope("for every value of each element type", list(DTYPES), has_shapes=False)
        return
    is_plain = not has_facts and not any(word in DTYPES or isinstance(word, float) for word in words)
    if (
        is_plain
        and called <= MOVEMENT | _ON_SHAPES | {"BitcastConvert", "bits", "dtype"}
        and "BitcastConvert" in called
    ):
        yield Scope("for every size at ranks up to {}, and each width of element", _OF_EACH_WIDTH, is_bitwise=True)
    elif is_plain and called <= (MODELLED - {"Iota", "BitcastConvert"}) | _ON_SHAPES | _TAKING_AN_OP:
        operators, combiners = _variables(rule, "Unary", "Binary", "Convert"), _variables(rule, "Reduce")
        if not operators or _may_be_any(operators, ANY_OPERATOR, bodies):
            varies = not _may_be_any(combiners, [ANY_COMBINER], bodies)
            claim = "for every size at ranks up to {}, whatever the elements"
            yield Scope(claim, ("s32", "f32", "pred", "c64"), is_opaque=True, varies_ops=varies)
    yield Scope("for every size at ranks up to {}, and every value of each element type", list(DTYPES))


def _is_pointwise(relation: Form) -> bool:
    called = {part.head for part in parts_of(relation[-1]) if isinstance(part, Form)} & {*HELPERS, *OPS, *VIEWS}
    return called <= _ELEMENTWISE | _ON_ELEMENTS | _ON_LISTS | {"BitcastConvert"}


def _variables(rule: Rule, *constructors: str) -> set[Any]:
    """Those that stand first among the attributes of these constructors."""
    firsts = (atom.columns[atom.terms] for atom in rule.atoms if op_of(atom) in constructors)
    return {column.name for column in firsts if isinstance(column, Variable)}


def _may_be_any(names: set[str], stand_ins: Sequence[str], sources: Sequence[Form]) -> bool:
    """Whether there is one variable, which is passed on and never looked at, and its stand-in is no op of the rule."""
    calls = [part for source in sources for part in parts_of(source) if isinstance(part, Form)]
    users = {call.head for call in calls if any(name in call for name in names)}
    return len(names) == 1 and users <= {*OPS, *VIEWS, *_TAKING_AN_OP} and set(stand_ins).isdisjoint(atoms_in(sources))
