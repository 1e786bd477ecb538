"""Runs ordinary code on unknown integers. Where it could go two ways, it is run again for the other."""

from collections.abc import Iterator, Sequence
from typing import Any, NoReturn, TypeVar

from egraph_xla.ir.dtypes import integer_range, is_inexact
from egraph_xla.ir.types import Literal, TensorType
from egraph_xla.language.terms import Reject, Undecided, Unknown
from egraph_xla.proving import polynomials, solver
from egraph_xla.proving.polynomials import Frozen, Polynomial
from egraph_xla.proving.solver import Constraint

T = TypeVar("T")


def all_paths() -> Iterator["Path"]:
    """Between them they cover every outcome of the code that is run on each, which must depend on nothing else."""
    trail: list[list[Any]] = []  # for each decision, the outcomes still to follow, the current one first
    while True:
        yield Path(trail)
        while trail and len(trail[-1]) == 1:
            trail.pop()
        if not trail:
            return
        del trail[-1][0]


class Path:
    """One way through, and what it says of the unknowns."""

    def __init__(self, trail: list[list[Any]]) -> None:
        self._trail, self._step, self._count = trail, 0, 0
        self._solved: dict[int, Polynomial] = {}
        self._quotients: list[tuple[Any, Any, Any]] = []  # each after its dividend and divisor
        self.constraints: list[Constraint] = []

    def _next(self) -> Any:
        self._step += 1
        return self._trail[self._step - 1][0]

    def choose(self, options: Sequence[T]) -> T:
        if not options:
            raise Reject
        if self._step == len(self._trail):
            self._trail.append(list(range(len(options))))
        chosen: T = options[self._next()]
        return chosen

    def integer(self, low: Any = None, high: Any = None) -> Any:
        """A new unknown. Raises Reject if there is none within the bounds."""
        if low is not None and high is not None and not low <= high:
            raise Reject
        self._count += 1
        found = Integer(self, {(self._count,): 1})
        if low is not None:
            self._add(Constraint(">=", self.resolved(found - low)))
        if high is not None:
            self._add(Constraint(">=", self.resolved(high - found)))
        return found

    def resolved(self, value: Any) -> Polynomial:
        """Without the variables that equations have given in terms of others."""
        return polynomials.substituted(_polynomial(value), self._solved)

    def key(self, value: Any) -> Frozen:
        return polynomials.frozen(self.resolved(value))

    def holds(self, relation: solver.Relation, value: Any) -> bool:
        claim = Constraint(relation, self.resolved(value))
        if (truth := claim.truth()) is not None:
            return truth
        if self._step == len(self._trail):
            ways = [way for way in (True, False) if solver.may_hold(claim if way else claim.negation, self.constraints)]
            self._trail.append([(way, len(ways) > 1) for way in ways] or [(None, False)])
        outcome, is_news = self._next()
        if outcome is None:  # an earlier question was too hard, and this path does not exist
            raise Reject
        if is_news or (outcome and relation == "="):
            self._add(claim if outcome else claim.negation)
        return bool(outcome)

    def implies_zero(self, value: Any) -> bool:
        """Whether the path shows that, without splitting."""
        claim = Constraint("distinct", self.resolved(value))
        return not (solver.may_hold(claim, self.constraints) if claim.truth() is None else claim.truth())

    def assume_zero(self, value: Any) -> None:
        self._add(Constraint("=", self.resolved(value)))

    def _add(self, constraint: Constraint) -> None:
        self.constraints.append(constraint)
        if constraint.relation == "=" and (found := polynomials.solved(constraint.polynomial)):
            new = dict([found])
            self._solved = {own: polynomials.substituted(p, new) for own, p in self._solved.items()} | new
            self.constraints = [Constraint(how, polynomials.substituted(p, new)) for how, p in self.constraints]
        if any(own.truth() is False for own in self.constraints):
            raise Reject
        self.constraints = [own for own in self.constraints if own.truth() is None]

    def wrap(self, p: Polynomial) -> Any:
        value = polynomials.as_constant(p)
        return Integer(self, p) if value is None else value

    def quotient(self, dividend: Any, divisor: Any) -> Any:
        """Rounded down."""
        if not divisor > 0:
            raise Undecided("it divides by what may not be positive")
        whole, rest = polynomials.divided(self.resolved(dividend), self.resolved(divisor))
        left, step = self.wrap(rest), self.wrap(self.resolved(divisor))
        if not (isinstance(left, Integer) or isinstance(step, Integer)):
            return self.wrap(whole) + left // step
        key = self.key(left), self.key(step)
        more = next((own for *pair, own in self._quotients if tuple(map(self.key, pair)) == key), None)
        if more is None:
            self._quotients.append((left, step, more := self.integer()))
            for gap in (left - more * step, (more + 1) * step - 1 - left):
                self._add(Constraint(">=", self.resolved(gap)))
            if self.implies_zero(more):
                self.assume_zero(more)
        return self.wrap(self.resolved(self.wrap(whole) + more))


def _polynomial(value: Any) -> Polynomial:
    if isinstance(value, Integer):
        return value.polynomial
    if not isinstance(value, int):
        raise Undecided("it mixes a size or an integer that may be any with another kind of value")
    return polynomials.constant(value)


def _give_up(*_: Any, **__: Any) -> NoReturn:
    raise Undecided("it needs the very value of a size or a constant, as unrolling does")


class Open(Unknown):
    """What a subclass does not define ends the proof. A TypeError would be taken for an ill-typed term."""

    _undecided: Any = _give_up
    __index__ = __int__ = __float__ = __complex__ = __array__ = __bool__ = __getattr__ = __round__ = _undecided
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = __abs__ = __pow__ = __rpow__ = _undecided
    __floordiv__ = __rfloordiv__ = __truediv__ = __rtruediv__ = __mod__ = __rmod__ = _undecided
    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = __hash__ = _undecided

    def __repr__(self) -> str:
        return "?"


class Integer(Open):
    def __init__(self, path: Path, polynomial: Polynomial) -> None:
        self.path, self.polynomial = path, polynomial

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int

    def __add__(self, other: Any) -> Any:
        return NotImplemented if isinstance(other, tuple) else self._sum(self, other, 1)

    def __sub__(self, other: Any) -> Any:
        return self._sum(self, other, -1)

    def __rsub__(self, other: Any) -> Any:
        return self._sum(other, self, -1)

    def __neg__(self) -> Any:
        return 0 - self

    def _sum(self, a: Any, b: Any, sign: int) -> Any:
        return self.path.wrap(polynomials.plus(_polynomial(a), _polynomial(b), sign))

    def __mul__(self, other: Any) -> Any:
        return self.path.wrap(polynomials.times(self.polynomial, _polynomial(other)))

    __radd__, __rmul__ = __add__, __mul__

    def __floordiv__(self, other: Any) -> Any:
        return self.path.quotient(self, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return self.path.quotient(other, self)

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self

    def __eq__(self, other: Any) -> bool:
        return not isinstance(other, str | tuple) and self.path.holds("=", self - other)

    def __ne__(self, other: Any) -> bool:
        return not self == other

    __hash__ = Unknown.__hash__

    def __bool__(self) -> bool:
        return self != 0

    def __ge__(self, other: Any) -> bool:
        return self.path.holds(">=", self - other)

    def __le__(self, other: Any) -> bool:
        return self.path.holds(">=", other - self)

    def __gt__(self, other: Any) -> bool:
        return not self <= other

    def __lt__(self, other: Any) -> bool:
        return not self >= other

    def literal(self, type: TensorType) -> Literal:
        if is_inexact(type.dtype):
            raise Undecided("it makes a float of a size or an integer that may be any")
        low, high = integer_range(type.dtype)
        if not low <= self <= high:
            raise Reject
        return Literal(type, self)  # type: ignore[arg-type]

    def exact_log2(self) -> int:
        if self > 1 << 64:
            raise Undecided("it takes the logarithm of a size")
        power = self.path.choose(range(65))
        if self != 1 << power:
            raise Reject
        return power
