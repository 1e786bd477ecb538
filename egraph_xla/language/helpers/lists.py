"""Numbers and lists"""

import itertools
import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

from egraph_xla.ir import einsum
from egraph_xla.language.helpers.registry import helper
from egraph_xla.language.terms import Reject

Items = tuple[Any, ...]


def _arithmetic(name: str, function: Callable[[Any, Any], Any], summary: str) -> None:
    def pairwise(a: Any, b: Any) -> Any:
        if isinstance(a, tuple):
            return tuple(map(function, a, b if isinstance(b, tuple) else itertools.repeat(b)))
        return tuple([function(a, item) for item in b]) if isinstance(b, tuple) else function(a, b)

    def apply(a: Any, b: Any, *more: Any) -> Any:
        return reduce(pairwise, more, pairwise(a, b))

    apply.__doc__ = f"{summary}, item by item on lists."
    helper(name)(apply)


def _comparison(name: str, function: Callable[[Any, Any], bool]) -> None:
    def apply(a: Any, b: Any) -> bool:
        return not (isinstance(a, complex) or isinstance(b, complex)) and function(a, b)

    apply.__doc__ = "Compares two numbers."
    helper(name)(apply)


def _divide(a: Any, b: Any) -> Any:
    if not b:
        raise Reject
    return a // b if isinstance(a, int) and isinstance(b, int) else a / b


_arithmetic("+", operator.add, "Sum")
_arithmetic("-", operator.sub, "Difference")
_arithmetic("*", operator.mul, "Product")
_arithmetic("/", _divide, "Quotient, rounded down for integers")
_arithmetic("%", operator.mod, "Remainder")
_arithmetic("min", min, "Minimum")
_arithmetic("max", max, "Maximum")
for _name, _function in (("<", operator.lt), ("<=", operator.le), (">", operator.gt), (">=", operator.ge)):
    _comparison(_name, _function)


@helper("=")
def equal(a: Any, b: Any) -> bool:
    """Equality. As a guard of its own, it binds the new variables in `a`."""
    return bool(a == b)


@helper("!=")
def differ(a: Any, b: Any) -> bool:
    """Inequality."""
    return bool(a != b)


@helper()
def not_(condition: bool) -> bool:
    """Negation."""
    return not condition


@helper()
def require(condition: bool) -> bool:
    """Has no answer unless `condition` holds, so that a function can refuse the match."""
    if not condition:
        raise Reject
    return True


@helper()
def vec_of(*items: Any) -> Items:
    """A list; `[a b]` is short for it."""
    return items


@helper()
def length(items: Items) -> int:
    """The number of items."""
    return len(items)


@helper()
def get(items: Items, at: int) -> Any:
    """One item; -1 is the last."""
    if not -len(items) <= at < len(items):
        raise Reject
    return items[at]


@helper()
def put(items: Items, at: Any, new: Any) -> Items:
    """`items` with `new` at position `at`. Both may be lists."""
    changes = dict(zip(at, new, strict=True)) if isinstance(at, tuple) else {at: new}
    return tuple([changes.get(position, item) for position, item in enumerate(items)])


@helper()
def pick(items: Items, positions: Items) -> Items:
    """The items at `positions`."""
    return tuple([items[at] for at in positions])


@helper()
def drop(items: Items, positions: Items) -> Items:
    """The items that are not at `positions`."""
    return tuple([item for at, item in enumerate(items) if at not in positions])


@helper()
def positions(items: Items, within: Items) -> Items:
    """Where each of `items` is in `within`."""
    if not set(items) <= set(within):
        raise Reject
    return einsum.positions(items, within)


@helper()
def position(item: Any, within: Items) -> int:
    """Where `item` is in `within`."""
    return int(positions((item,), within)[0])


@helper()
def among(items: Items, others: Items) -> Items:
    """The `items` that are in `others`."""
    return einsum.among(items, others)


@helper()
def without(items: Items, others: Items) -> Items:
    """The `items` that are not in `others`."""
    return einsum.without(items, others)


@helper()
def has(items: Items, item: Any) -> bool:
    """Whether `item` is in `items`."""
    return item in items


@helper()
def join(*lists: Items) -> Items:
    """The lists one after another."""
    return tuple(itertools.chain(*lists))


@helper()
def distinct(items: Items) -> Items:
    """The first of each item."""
    return tuple(dict.fromkeys(items))


@helper()
def sorted_(items: Items) -> Items:
    """The items in ascending order."""
    return tuple(sorted(items))


@helper()
def range_(count: int) -> Items:
    """0 to `count` - 1."""
    return tuple(range(count))


@helper()
def repeat(item: Any, count: int) -> Items:
    """`count` copies of `item`."""
    return (item,) * count


@helper()
def zip_(*lists: Items) -> Items:
    """The first items together, the second items together, and so on."""
    return tuple(zip(*lists, strict=True))


@helper()
def where(conditions: Items) -> Items:
    """The positions of the true items."""
    return tuple([at for at, condition in enumerate(conditions) if condition])


@helper()
def all_(conditions: Items) -> bool:
    """Whether every item is true."""
    return all(conditions)


@helper()
def total(numbers: Items) -> Any:
    """The sum of a list."""
    return sum(numbers)


@helper()
def product(numbers: Items) -> Any:
    """The product of a list."""
    return math.prod(numbers)


@helper()
def largest(numbers: Items) -> Any:
    """The maximum of a list, or 0."""
    return max(numbers, default=0)


@helper()
def grid(sizes: Items) -> Items:
    """Every index into an array of shape `sizes`, in row-major order."""
    return tuple(itertools.product(*map(range, sizes)))


@helper()
def join_all(lists: Items) -> Items:
    """A list of lists as one list."""
    return join(*lists)
