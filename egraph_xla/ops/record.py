"""What a record says of its op, and the table of all records."""

import inspect
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from enum import Flag, auto
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from egraph_xla.ir.dtypes import DTYPES
from egraph_xla.ir.types import TensorType, type_of
from egraph_xla.ops.batching import Attrs, Batching, Splitting
from egraph_xla.ops.services import Choices, Draw, Lanes, Site, Use
from egraph_xla.ops.values import magnitude


class ShapeError(ValueError):
    """An op was given operands or attributes that do not fit."""


class Trait(Flag):
    NONE = 0
    # What it computes.
    ELEMENTWISE = auto()
    SYMMETRIC = auto()  # its two operands may change places, with `mirror` of its attributes
    VIEW = auto()  # its elements are those of its operand, at places that are known
    PICKS = auto()  # its elements are among those of its first operand, as a view's are
    LAYOUT = auto()  # a view with each element once
    CONTRACTION = auto()  # a sum of products, whose last attribute is a precision
    CONTROL = auto()  # a loop, a part of one or a branch, which has no value by itself
    # How it rounds.
    ACCUMULATES = auto()  # in an order that is free
    APPROXIMATE = auto()
    BACKWARD_STABLE = auto()  # its result is right for operands that are a few roundings off
    PRODUCT = auto()  # the standard tier may regroup it
    POWER = auto()  # of its operand or to it
    KEEPS_PAYLOAD = auto()  # of a NaN
    # How XLA runs it.
    KERNEL = auto()  # on its own, storing its result; the others fuse into their users
    LIBRARY = auto()  # a kernel that XLA fuses nothing into
    FUSES_OPERANDS = auto()  # although it is a kernel
    IN_PLACE = auto()
    ALIAS = auto()  # its result is its operand's memory
    DEAR = auto()  # stored, rather than repeated in each fusion that uses it
    STRIDING = auto()  # a fusion that holds it keeps its nested loops
    BRANCHING = auto()  # it chooses a source for each element, which stops a fusion from being vectorised
    GENERATOR = auto()  # it makes much of little, so it is repeated in a loop rather than stored before it
    CHEAP = auto()  # and so is this, if it works on such values alone
    LOCAL = auto()  # each device can compute its share from its own, however the values are sharded


class Summing(NamedTuple):
    """How XLA adds up an op's terms on a CPU, in the worse of the versions seen."""

    kernel: str
    chain: float  # the drift of its sums, as that of so many terms added one after another


class Op:
    """A subclass's docstring is its line in the rule guide.

    Its methods take the operands and then the attributes. An operand marked `...` in the signature stands for any
    number of them, which arrive as one tuple. An op of several results has a tuple type, and a tuple as its value.
    """

    signature = ""  # "operand ... : attribute ..."
    traits = Trait.NONE
    mlir = ""  # the ops that `read` is tried on, if not the StableHLO op of the same name; the first is written
    arrays = ""  # the integer arrays in MLIR that are its first attributes
    reads = ""  # the other MLIR attributes that `read` accounts for; an op with any more is left opaque
    batching: Batching | None = None  # how it gains or loses a batch axis, if it can
    splitting: Splitting | None = None  # or else how it runs on a part of one
    frequency = 1.0  # in random programs
    is_internal = False  # no rule names it, and no random program holds it
    in_c = ""  # the name in C's library of the function that it is
    overwrites = False  # its `compute` starts from its first operand
    records: ClassVar[dict[str, Any]] = {}  # for an attribute with named fields, its NamedTuple

    def __init__(self, name: str = "") -> None:
        self.name, self.summary = name or type(self).__name__, " ".join((type(self).__doc__ or "").split())
        operands, _, attributes = self.signature.partition(":")
        self.operands, self.attributes = tuple(operands.split()), tuple(attributes.split())
        self.is_variadic = operands.strip().endswith("...")
        own = "stablehlo." + re.sub(r"(?<!^)(?=[A-Z])", "_", self.name).lower()
        self.mlir_names = tuple(self.mlir.split()) or (own,)
        self.elementwise = Trait.ELEMENTWISE in self.traits
        self.has_element = type(self).element is not Op.element

    def grouped(self, operands: Sequence[Any]) -> Sequence[Any]:
        """A node's operands as the methods take them."""
        fixed = len(self.operands) - 1
        return (*operands[:fixed], tuple(operands[fixed:])) if self.is_variadic else operands

    def type(self, *args: Any, **kwargs: Any) -> TensorType:
        """The type of the result. Raises ShapeError if there is none."""
        raise NotImplementedError

    def value(self, *args: Any, **kwargs: Any) -> Any:
        """The result in NumPy, which is then rounded to its type."""
        raise NotImplementedError

    def element(self, *args: Any, **kwargs: Any) -> Lanes:
        """Its native form, if that gives any element by itself. This takes a Coder and a place before the rest."""
        raise NotImplementedError

    def compute(self, *args: Any, **kwargs: Any) -> None:
        """Or else one that writes all of them. This takes a Coder and the result before the rest."""
        raise NotImplementedError

    def functions(self, dtype: str) -> tuple[str, ...]:
        """The real functions that the native form of an approximate op calls."""
        return (self.name,)

    def effort(self, *args: Any, **kwargs: Any) -> float:
        """How many elementwise ops on its operands' elements its native form is worth. It takes what `type` does."""
        return 1

    def is_native(self, *args: Any, **kwargs: Any) -> bool:
        """Whether one of those two covers this use. It takes what `type` does."""
        return self.has_element or type(self).compute is not Op.compute

    def work(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        """What it gives XLA to do, by kind. This takes the type of the result before the rest."""
        raise NotImplementedError

    def example(self, draw: Draw, x: Any) -> Any:
        """A random use of the op that builds on the term `x`."""
        raise NotImplementedError

    def operands_for(self, draw: Choices, result: TensorType) -> Use:
        """A use of the op that gives `result`. A proof covers only the uses that this can return."""
        raise NotImplementedError

    def read(self, site: Site) -> int:
        """The node for an MLIR op. Raises Unmodelled if that does not fit."""
        stated = [getattr(site.type, name) for name in self.attributes[len(self.arrays.split()) :]]
        return site.add(self.name, site.args, *map(site.integers, self.arrays.split()), *stated)

    def write(self, *args: Any, **kwargs: Any) -> Any:
        """The op in MLIR. This takes an Emitter before the rest."""
        out, operands, attrs = args[0], args[1 : 1 + len(self.operands)], args[1 + len(self.operands) :]
        return out.create(self.mlir_names[0], operands, **dict(zip(self.arrays.split(), attrs, strict=False)))

    def mirror(self, attrs: Attrs) -> Attrs:
        return attrs

    def strided_work(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        """`work`, in a fusion that keeps its nested loops."""
        return self.work(*args)

    def flops(self, *args: Any, **kwargs: Any) -> int:
        """For reports. It takes what `work` does."""
        return 0

    def summing(self, *args: Any, **kwargs: Any) -> Summing | None:
        """None if it adds in a tree, or not at all."""
        return None

    def size_of_terms(self, operands: Sequence[Any], attrs: Attrs) -> Any:
        """For an op that accumulates, what the error of each element is in proportion to."""
        return self.value(*self.grouped([magnitude(x) for x in operands]), *attrs)


class Reader(NamedTuple):
    read: Callable[[Site], int]
    attributes: frozenset[str]


OPS: dict[str, Op] = {}
READERS: dict[str, list[Reader]] = defaultdict(list)  # by the name of an MLIR op, to try in turn
_Record = TypeVar("_Record", Op, type[Op])


def define(record: _Record) -> _Record:
    op = record() if inspect.isclass(record) else record
    assert isinstance(op, Op)
    OPS[op.name] = op
    for name in op.mlir_names:
        READERS[name].append(Reader(op.read, frozenset(f"{op.arrays} {op.reads}".split())))
    return record


def shorthand(name: str) -> Callable[[Callable[[Site], int]], None]:
    """Reads an MLIR op that is only short for modelled ones."""
    return lambda read: READERS[name].append(Reader(read, frozenset()))


def ops_with(traits: Trait) -> frozenset[str]:
    """The ops that have any of `traits`."""
    return frozenset(name for name, op in OPS.items() if op.traits & traits)


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise ShapeError(complaint)


def require_axes(axes: Sequence[int], rank: int) -> None:
    require(len(set(axes)) == len(axes) and all(0 <= axis < rank for axis in axes), f"bad axes for rank {rank}")


def holds_float(value: Any) -> bool:
    return any(map(holds_float, value)) if isinstance(value, tuple) else isinstance(value, float)


@lru_cache(maxsize=1 << 16)
def infer(op: str, operands: tuple[TensorType, ...], attrs: Attrs) -> TensorType:
    record = OPS[op]
    try:
        require(not holds_float(attrs), "an attribute is not a whole number")
        require(op == "Part" or not any(x.parts for x in operands), "take one `Part` of several results")
        result = record.type(*record.grouped(operands), *attrs)
        for part in result.parts or (result,):
            require(part.dtype in DTYPES, f"unknown element type {part.dtype}")
            require(all(isinstance(size, int) and size >= 0 for size in part.shape), "bad size")
    except (ValueError, TypeError, LookupError, AttributeError, ZeroDivisionError) as error:
        raise ShapeError(f"{op} of {', '.join(map(str, operands))} with {attrs}: {error}") from None
    return result


def evaluate(op: str, operands: Sequence[Any], attrs: Attrs) -> Any:
    result = infer(op, tuple(map(type_of, operands)), attrs)
    types = result.parts or (result,)
    if not any(type.size for type in types):  # NumPy's einsum writes past the end of an empty result
        arrays = [np.empty(type.shape, DTYPES[type.dtype].numpy) for type in types]
    else:
        with np.errstate(all="ignore"):
            value = OPS[op].value(*OPS[op].grouped(operands), *attrs)
            pairs = zip(value if result.parts else [value], types, strict=True)
            arrays = [np.asarray(part).astype(DTYPES[type.dtype].numpy, copy=False) for part, type in pairs]
    return tuple(arrays) if result.parts else arrays[0]
