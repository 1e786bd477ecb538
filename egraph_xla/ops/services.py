"""What a record is handed in order to read, write or draw its op. That is how it needs no MLIR of its own."""

from collections.abc import Callable, Iterator, Sequence
from random import Random
from typing import Any, NamedTuple, Protocol

from egraph_xla.ir.graph import Node
from egraph_xla.ir.types import Literal, Number, Shape, TensorType

Value = Any  # of MLIR
# In a kernel of our own. `lowering/native/` has their classes.
Lanes = Any  # one element, or a vector of them, with StableHLO's operators
Index = Any  # a position on one axis, for each lane; it takes sums, and products with numbers
At = Sequence[Index]
Elements = Any  # an array with a `dtype` and a `shape`, which an At reads or writes


class Unmodelled(Exception):
    """An MLIR op does not fit a record."""


def need(condition: object) -> None:
    if not condition:
        raise Unmodelled


class Site(Protocol):
    """An MLIR op being read."""

    name: str
    args: Sequence[int]  # the nodes of its operands
    type: TensorType  # of its last result

    def add(self, name: str, args: Sequence[int], *attrs: Any) -> int: ...

    def node(self, index: int) -> Node: ...

    def type_of(self, index: int) -> TensorType: ...

    def is_scalar(self, index: int, value: Number) -> bool:
        """Whether a node is this constant, to the bit."""

    def spread(self, index: int) -> int:
        """A scalar operand at the shape of the result."""

    def is_used(self, result: int) -> bool: ...

    def constant(self, largest: int) -> Literal:
        """The value of a constant op, if it has no more elements than this, or is a splat, indices or sparse."""

    def integer(self, name: str, default: int | None = None) -> int: ...

    def integers(self, name: str, default: Shape = ()) -> Shape: ...

    def words(self, name: str) -> tuple[str, ...]:
        """The values of an enum attribute or of a list of them, or none if it is absent."""

    def text(self, name: str) -> str: ...

    def matrix_routine(self) -> str:
        """What a custom call calls, if that is a library's routine on matrices, without effects."""

    def pure_routine(self) -> str:
        """The same for any routine."""

    def has_library_layouts(self, rank: int) -> bool:
        """Whether a custom call has its arrays of this rank column-major, and all others row-major."""

    def call_config(self) -> str: ...

    def padding(self, rank: int) -> tuple[Shape, Shape]: ...

    def numbers(self, kind: str, name: str) -> Any:
        """An attribute as the StableHLO class `kind`."""

    def formula(self, region: int) -> str:
        """A region as an expression in its arguments $0, $1, ..., if it holds nothing else."""


def counts_along(site: Site, index: int, axis: int) -> bool:
    """Whether a node is an iota along `axis`. From HLO or under `vmap`, one arrives as a broadcast."""
    node = site.node(index)
    if node.op == "BroadcastInDim" and axis in node.attrs[0]:
        own = node.attrs[0].index(axis)
        return site.type_of(node.args[0]).shape[own] == node.type.shape[axis] and counts_along(site, node.args[0], own)
    return node.op == "Iota" and node.attrs[2] == axis


class Region(NamedTuple):
    dtypes: Sequence[str]  # of its scalar arguments
    body: Callable[..., Sequence[Value]]


class Emitter(Protocol):
    """Writes MLIR at the current insertion point."""

    target: str

    @property
    def type(self) -> TensorType:
        """That of the node being written."""

    def create(
        self,
        name: str,
        operands: Sequence[Value],
        type: TensorType | None = None,
        regions: Sequence[Region] = (),
        **attributes: Any,
    ) -> Value:
        """One MLIR op, by default of the node's type. An attribute that is a string is parsed."""

    def emit(self, op: str, operands: Sequence[Value], *attrs: Any) -> Value:
        """Another modelled op."""

    def loop(self, trips: Value, starts: Sequence[Value], body: Callable[..., Sequence[Value]]) -> Sequence[Value]:
        """The carries at the end. `body` takes the number of the step, and then the carries."""

    def branch(
        self, holds: Value, values: Sequence[Value], otherwise: Callable[[], Sequence[Value]]
    ) -> tuple[Value, ...]:
        """`values` if the pred `holds`. Only if not does what `otherwise` writes run."""

    def argument(self, position: int) -> Value:
        """One of the function's own."""

    def scalar(self, value: Number, dtype: str) -> Value: ...

    def constant(self, literal: Literal) -> Value: ...

    def stored(self, value: Value) -> Value:
        """The value behind a barrier to fusion, where the target needs one."""

    def type_of(self, value: Value) -> TensorType: ...

    def padding(self, low: Shape, high: Shape) -> Any: ...

    def numbers(self, kind: str, *values: Any) -> Any:
        """An attribute of the StableHLO class `kind`."""


class Coder(Protocol):
    """Writes the instructions of a kernel of our own."""

    def constant(self, value: Number, dtype: str) -> Lanes: ...

    def table(self, literal: Literal) -> Elements: ...

    def computed(self, type: TensorType, element: Callable[[At], Lanes]) -> Elements: ...

    def array(self, type: TensorType) -> Elements:
        """A temporary."""

    def variable(self, start: Lanes, width: int = 0) -> Any:
        """With `get` and `set`, it outlasts one of the `steps`. By default it has as many lanes as `each` has."""

    def function(self, op: str, *operands: Lanes) -> Lanes:
        """An elementary function."""

    def number(self, index: Index, dtype: str) -> Lanes: ...

    def position(self, value: Lanes, last: int) -> Index:
        """An integer, clamped to between 0 and `last`."""

    def is_within(self, value: Lanes, last: int) -> Lanes: ...

    def split(self, at: At, axis: int, seam: int, below: Callable[[At], Lanes], above: Callable[[At], Lanes]) -> Lanes:
        """`below` where the index on `axis` is less than `seam`, else `above`. Each is asked only on its own side."""

    def when(self, condition: Lanes, then: Callable[[], None]) -> None:
        """The condition has one lane."""

    def steps(self, start: Index, stop: Index, is_unrolled: bool) -> Iterator[Index]:
        """A loop whose trips run in order."""

    def each(self, shape: Shape, body: Callable[[At], None], is_closed: bool = False) -> None:
        """A loop nest whose trips are independent, and so may run in the lanes of a vector.

        One that `is_closed` is outside all `steps`, and uses no Lanes or Index from before it. It may run in threads.
        """

    def fill(self, out: Elements, source: Elements, is_closed: bool = False) -> None: ...

    def fold(
        self,
        out: Elements,
        shape: Shape,
        over: Shape,
        term: Callable[[At], Any],
        accumulator: Callable[[int], Any],
        is_closed: bool = False,
    ) -> None:
        """Reduces the axes `over` of the terms. `accumulator` is given the length of the longest chain."""


class Draw(Protocol):
    """Makes the terms of a random program. A draw that does not fit raises, and is skipped."""

    random: Random

    def make(self, op: str, *values: Any) -> Any: ...

    def input(self, type: TensorType) -> Any: ...

    def operand(self, type: TensorType) -> Any:
        """Something of this type: a constant, a view of a new input, a mask, or a value from before."""

    def splat(self, value: Number, type: TensorType) -> Any: ...

    def mask(self, shape: Shape) -> Any:
        """A comparison of indices with an iota."""

    def dtype(self, *kinds: str) -> str: ...

    def size(self) -> int: ...

    def axis(self, x: Any) -> int: ...

    def axes(self, rank: int, least: int = 0) -> Shape: ...

    def amounts(self, count: int, *choices: int) -> Shape: ...

    def shuffled(self, items: Sequence[Any]) -> tuple[Any, ...]: ...

    def one_in(self, count: int) -> bool: ...


Use = tuple[Sequence[TensorType], tuple[Any, ...]]  # the types of an op's operands, and its attributes


class Choices(Protocol):
    """Picks what is open about a use of an op: at random in a check, and in every way in a proof."""

    most_rank: int

    def choice(self, options: Sequence[Any]) -> Any: ...

    def arrangement(self, items: Sequence[Any], count: int | None = None) -> tuple[Any, ...]:
        """`count` of the items, or any number of them, in any order."""

    def element_type(self, options: Sequence[str]) -> str: ...

    def index_dtype(self) -> str: ...

    def size(self) -> int: ...

    def integer(self, low: int | None, high: int | None = None) -> int:
        """Both bounds are included."""

    def factors(self, size: int) -> Shape:
        """A shape of so many elements."""
