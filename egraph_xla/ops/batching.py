"""How an op gains or loses an axis along which it does the same at each place. Its record has the rule."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from egraph_xla.ir import einsum
from egraph_xla.ir.types import Shape

Attrs = tuple[Any, ...]
FIRST, LAST = 0, -1
# The role of an attribute: an axis or the axes of the first operand, or a list with each axis's length.
AXIS, AXES, LENGTHS = "axis", "axes", "lengths"


class Unbatched(NamedTuple):
    """What an op does at each place of one axis of its result."""

    axes: tuple[int | None, ...]  # where each operand has that axis, if it does
    attrs: Attrs


class NewAxis(NamedTuple):
    length: int
    place: int  # FIRST or LAST, in each value that has it

    def added(self, items: Sequence[Any], item: Any) -> Attrs:
        return (item, *items) if self.place == FIRST else (*items, item)

    def shifted(self, axes: Sequence[int]) -> Shape:
        return tuple(axis + (self.place == FIRST) for axis in axes)

    def with_axes(self, axes: Sequence[int], rank: int) -> Shape:
        """Some axes of a value of this rank, and the new one."""
        return self.added(self.shifted(axes), 0 if self.place == FIRST else rank)


def dropped(items: Sequence[Any], at: int) -> Attrs:
    return (*items[:at], *items[at + 1 :])


def lowered(axes: Sequence[int], gone: int) -> Shape:
    return tuple(axis - (axis > gone) for axis in axes if axis != gone)


class Batching:
    """As it stands, that of an elementwise op."""

    scalar: int | None = None  # an operand that never has the axis
    spreads = True  # whether all the others must have it

    def fits(self, result: Shape, x: Shape) -> bool:
        return True

    def unbatch(self, result: Shape, operands: Sequence[Shape], attrs: Attrs, axis: int) -> Unbatched | None:
        """None unless the places of `axis` are computed apart, and alike."""
        return Unbatched((axis,) * len(operands), attrs)

    def batch(self, new: NewAxis, varies: Sequence[bool], attrs: Attrs) -> Attrs:
        """Its attributes, once the operands that vary have the new axis."""
        return attrs


class SameShape(Batching):
    def fits(self, result: Shape, x: Shape) -> bool:
        return result == x


class ByLabels(Batching):
    """For an op whose first attribute is a spec."""

    spreads = False

    def unbatch(self, result: Shape, operands: Sequence[Shape], attrs: Attrs, axis: int) -> Unbatched:
        *own, out = einsum.parse(attrs[0])
        axes = tuple(labels.index(out[axis]) if out[axis] in labels else None for labels in own)
        return Unbatched(axes, (einsum.spec_of(*(einsum.without(ls, [out[axis]]) for ls in (*own, out))), *attrs[1:]))

    def batch(self, new: NewAxis, varies: Sequence[bool], attrs: Attrs) -> Attrs:
        *own, out = einsum.parse(attrs[0])
        left, right = (new.added(labels, 0) if has else labels for labels, has in zip(own, varies, strict=True))
        return einsum.spec_of(left, right, new.added(out, 0)), *attrs[1:]


class ByRoles(Batching):
    """Each attribute has a role, or None. A number stands for a list that has it for each axis that is left alone."""

    def __init__(self, *roles: Any, scalar: int | None = None, reduces: bool = False) -> None:
        self._roles, self.scalar, self._reduces = roles, scalar, reduces

    def unbatch(self, result: Shape, operands: Sequence[Shape], attrs: Attrs, axis: int) -> Unbatched | None:
        x, pairs = operands[0], list(zip(self._roles, attrs, strict=True))
        named = [own for role, attr in pairs if role in (AXIS, AXES) for own in (attr if role == AXES else [attr])]
        source = einsum.without(range(len(x)), named)[axis] if self._reduces else axis
        if source in named or x[source] != result[axis]:
            return None
        found = []
        for role, attr in pairs:
            if role in (AXIS, AXES):
                attr = lowered(attr, source) if role == AXES else lowered([attr], source)[0]
            elif role is not None:
                if attr[source] != (x[source] if role == LENGTHS else role):
                    return None
                attr = dropped(attr, source)
            found.append(attr)
        return Unbatched(tuple(None if at == self.scalar else source for at in range(len(operands))), tuple(found))

    def batch(self, new: NewAxis, varies: Sequence[bool], attrs: Attrs) -> Attrs:
        def moved(role: Any, attr: Any) -> Any:
            if role in (AXIS, AXES):
                return new.shifted(attr) if role == AXES else new.shifted([attr])[0]
            return attr if role is None else new.added(attr, new.length if role == LENGTHS else role)

        return tuple(moved(role, attr) for role, attr in zip(self._roles, attrs, strict=True))


class Splitting:
    """How an op with no `Batching` runs on a part of one axis, which stays where it is."""

    def axes(self, result: Shape, operands: Sequence[Shape], attrs: Attrs, axis: int) -> tuple[int | None, ...] | None:
        """Where each operand has that axis of the result. None unless its places are computed apart."""
        raise NotImplementedError

    def fitted(self, operands: Sequence[Shape], attrs: Attrs) -> Attrs:
        """Its attributes, for the operands of a part."""
        return attrs


class OfMatrices(Splitting):
    def axes(self, result: Shape, operands: Sequence[Shape], attrs: Attrs, axis: int) -> tuple[int | None, ...] | None:
        return (axis,) * len(operands) if axis < len(operands[0]) - 2 else None


class OfUpdates(Splitting):
    """For a scatter whose first attribute is a spec."""

    def axes(self, result: Shape, operands: Sequence[Shape], attrs: Attrs, axis: int) -> tuple[int | None, ...] | None:
        sides = einsum.parse(attrs[0])
        found = tuple(own.index(sides[0][axis]) if sides[0][axis] in own else None for own in sides)
        return None if found[2] is None else found
