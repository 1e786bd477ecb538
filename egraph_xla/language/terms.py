"""The terms that rules build, and the tables that their patterns match."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from egraph_xla.ir.dtypes import integer_range, is_inexact, is_integer
from egraph_xla.ir.types import Literal, Number, TensorType
from egraph_xla.ops import OPS, ShapeError, Trait, infer, ops_with

_SYMMETRIC = ops_with(Trait.SYMMETRIC)
_T = TypeVar("_T")


class Reject(Exception):
    """A helper has no answer for these arguments, so the rule does not apply."""


class Undecided(Exception):
    """A proof cannot follow what was done with a value that it leaves open."""


class Unknown:
    """A number that a proof leaves open. It stands in for an int or a float, so that proofs run the real helpers."""

    def __hash__(self) -> int:
        raise Undecided("it looks a size or a value up in a table")

    def literal(self, type: TensorType) -> Literal:
        raise Undecided("it converts a constant that may be any")

    def exact_log2(self) -> int:
        raise Undecided("it takes the logarithm of a constant that may be any")


class Term:
    """Either a value that exists already, known by its `id`, or a new op on other terms."""

    __slots__ = ("args", "attrs", "facts", "first", "id", "op", "type")

    def __init__(
        self, type: TensorType, op: str = "", args: tuple["Term", ...] = (), attrs: tuple[Any, ...] = (), id: int = -1
    ) -> None:
        self.type, self.op, self.args, self.attrs, self.id = type, op, args, attrs, id
        self.first: Term | None = None  # for a value that exists, the op that first gave it
        self.facts: dict[Any, Any] | None = None  # by analysis

    @property
    def made(self) -> "Term":
        """How the value is computed, as far as that is known."""
        return self.first or self

    @property
    def operand_types(self) -> tuple[TensorType, ...]:
        return tuple([arg.type for arg in self.args])

    def new_parts(self, seen: set["Term"]) -> list["Term"]:
        """The new ops within this term that are not in `seen`, operands first."""
        parts, pending = [], [(self, False)]
        while pending:
            term, expanded = pending.pop()
            if expanded:
                parts.append(term)
            elif term.op and term not in seen:
                seen.add(term)
                pending.append((term, True))
                for arg in reversed(term.args):
                    if arg.op:
                        pending.append((arg, False))
        return parts

    def fold(self, leaf: Callable[["Term"], _T], op: Callable[["Term", tuple[_T, ...]], _T]) -> _T:
        """Maps the values that exist by `leaf`, and then each new op, once, with what its operands gave."""
        done: dict[Term, _T] = {}
        for part in self.new_parts(set()):
            done[part] = op(part, tuple(done[arg] if arg.op else leaf(arg) for arg in part.args))
        return done[self] if self.op else leaf(self)


def cone(roots: Iterable[Term], is_inside: Callable[[Term], bool]) -> list[Term]:
    """What `roots` need, as far as it is inside, each after its operands."""
    found: dict[Term, None] = {}
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        term, is_leaving = pending.pop()
        if is_leaving:
            found[term] = None
        elif term not in found and is_inside(term):
            pending += [(term, True), *((arg, False) for arg in reversed(term.made.args))]
    return list(found)


def splat(value: Number | Unknown, type: TensorType) -> Term:
    if isinstance(value, Unknown):
        return make("Constant", value.literal(type))
    if not is_inexact(type.dtype):
        low, high = integer_range(type.dtype)
        if not (isinstance(value, int) and low <= value <= high):
            raise Reject
    return make("Constant", Literal.splat(value, type))


def make(name: str, *values: Any) -> Term:
    """A new op. A number in the place of an operand is a splat like the operand beside it."""
    op = OPS[name]
    operands, attrs = values[: len(op.operands)], values[len(op.operands) :]
    if op.is_variadic:
        if not isinstance(operands[-1], tuple):
            raise ShapeError(f"{name} needs a list as `{op.operands[-1].rstrip('.')}`")
        operands = (*operands[:-1], *operands[-1])
    if set(map(type, operands)) - {Term}:
        model = next((x for x in operands[name == "Select" :] if isinstance(x, Term)), None)
        if model is None or not all(isinstance(x, Term | Number | Unknown) for x in operands):
            raise ShapeError(f"{name} needs terms as operands")
        like = model.type.with_shape(()) if name == "Pad" else model.type
        operands = tuple(x if isinstance(x, Term) else splat(x, like) for x in operands)
    types = tuple([x.type for x in operands])
    try:
        return Term(infer(name, types, attrs), name, operands, attrs)
    except Undecided:  # unknown sizes cannot be remembered
        return Term(infer.__wrapped__(name, types, attrs), name, operands, attrs)


# Patterns that stand for many ops, as (operands, attributes). Unary and Binary name their operator first.
VIEWS = {"Unary": (1, 1), "Binary": (2, 1), "Splat": (0, 1)}
Operator = str | tuple[Any, ...]  # an elementwise op's name, with its attributes if it has any


def make_elementwise(operator: Operator, *operands: Any) -> Term:
    name, *attrs = (operator,) if isinstance(operator, str) else operator
    if name not in OPS or len(OPS[name].operands) != len(operands):
        raise ShapeError(f"{name} is no operator of {len(operands)} operands")
    return make(name, *operands, *attrs)


def spellings(
    name: str, args: tuple[int, ...], attrs: tuple[Any, ...]
) -> list[tuple[tuple[int, ...], tuple[Any, ...]]]:
    """A node's operands and attributes, and those of its mirror image if it has another."""
    mirrored = (args[::-1], OPS[name].mirror(attrs)) if name in _SYMMETRIC else (args, attrs)
    return [(args, attrs)] if mirrored == (args, attrs) else [(args, attrs), mirrored]


def table_of_arity(name: str, operands: int) -> str:
    """Where a pattern that lists a variadic op's operands finds its nodes."""
    return f"{name} of {operands}"


def rows_of(
    name: str, args: tuple[int, ...], attrs: tuple[Any, ...]
) -> Iterator[tuple[str, tuple[int, ...], tuple[Any, ...]]]:
    """Each way in which a pattern can see a node: a table, operands and attributes."""
    op = OPS[name]
    if op.is_variadic:
        *fixed, listed = op.grouped(args)
        yield name, tuple(fixed), (listed, *attrs)
        yield table_of_arity(name, len(args)), args, attrs
        return
    for spelling in spellings(name, args, attrs):
        yield name, *spelling
    if op.elementwise and len(args) < 3:
        yield "Unary" if len(args) == 1 else "Binary", args, ((name, *attrs) if attrs else name,)
    if name == "Constant" and attrs[0].is_a_number:
        yield "Splat", (), (attrs[0].first,)
    if name == "ClosedOver" and is_integer(attrs[1].type.dtype):  # XLA computes alike with those, constant or not
        yield "Constant", (), attrs[1:]
