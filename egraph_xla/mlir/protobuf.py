"""Just enough of the protobuf wire format to unwrap and edit XLA's dumps, for which jaxlib has no classes."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from egraph_xla.ir.dtypes import DTYPES
from egraph_xla.ir.types import Array

Fields = dict[int, list[int | bytes]]

# xla.PrimitiveType, with the field of LiteralProto that holds such elements and whether they are varints there.
_LITERALS = {
    1: ("pred", 2, True), 2: ("s8", 15, False), 3: ("s16", 17, False), 4: ("s32", 4, True), 5: ("s64", 5, True),
    6: ("u8", 3, False), 7: ("u16", 16, False), 8: ("u32", 6, True), 9: ("u64", 7, True), 10: ("f16", 11, False),
    11: ("f32", 8, False), 12: ("f64", 9, False), 15: ("c64", 12, False), 16: ("bf16", 13, False),
    18: ("c128", 18, False), 19: ("f8e5m2", 19, False), 20: ("f8e4m3fn", 20, False), 21: ("s4", 21, False),
    22: ("u4", 22, False),
}  # fmt: skip
_TUPLE = 13


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << (7 * count)
        if byte < 0x80:
            return value, at + count + 1
    raise ValueError("a number is cut short")


def varints(values: list[int | bytes]) -> list[int]:
    """A repeated integer field, packed or not."""
    numbers = []
    for value in values:
        at = 0
        if isinstance(value, int):
            numbers.append(value)
        while isinstance(value, bytes) and at < len(value):
            number, at = _varint(value, at)
            numbers.append(number)
    return numbers


def _scanned(data: bytes) -> Iterator[tuple[int, int | bytes, int]]:
    """Each field's number and value, and where it ends."""
    at = 0
    while at < len(data):
        tag, at = _varint(data, at)
        number, wire_type = divmod(tag, 8)
        if not number or wire_type not in (0, 1, 2, 5):
            raise ValueError("a field has a bad tag")
        amount, start = _varint(data, at) if wire_type in (0, 2) else (8 if wire_type == 1 else 4, at)
        at = start + amount if wire_type else start
        if at > len(data):
            raise ValueError("a field is cut short")
        yield number, data[start:at] if wire_type else amount, at


def fields(data: bytes) -> Fields:
    """The top level of a message. Raises ValueError if `data` is none."""
    found: Fields = {}
    for number, value, _ in _scanned(data):
        found.setdefault(number, []).append(value)
    return found


def encoded_varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + encoded_varint(value >> 7)


def field(number: int, payload: bytes) -> bytes:
    return encoded_varint(number << 3 | 2) + encoded_varint(len(payload)) + payload


def edited(data: bytes, wanted: int, edit: Callable[[int, bytes], bytes]) -> bytes:
    """The message with `edit` applied to the position and the content of each message in the field `wanted`."""
    parts, start, positions = [], 0, itertools.count()
    for number, value, end in _scanned(data):
        is_wanted = number == wanted and isinstance(value, bytes)
        parts.append(field(number, edit(next(positions), bytes(value))) if is_wanted else data[start:end])
        start = end
    return b"".join(parts)


def messages(message: Fields, number: int) -> list[bytes]:
    return [value for value in message.get(number, []) if isinstance(value, bytes)]


def unwrap_module(data: bytes) -> tuple[bytes, list[Array] | None]:
    """The HloModuleProto in an HloModuleProto, HloProto or HloSnapshot, and a snapshot's arguments."""
    layers = [(data, fields(data))]
    while not (messages(layers[-1][1], 3) and messages(layers[-1][1], 4) and _is_name(layers[-1][1])):
        inner = messages(layers[-1][1], 1)
        if not inner or len(layers) == 3:
            raise ValueError("it holds no HLO module")
        layers.append((inner[0], fields(inner[0])))
    if len(layers) < 3:
        return layers[-1][0], None
    return layers[-1][0], [array for literal in messages(layers[0][1], 2) for array in _arrays(literal)]


def _is_name(message: Fields) -> bool:
    """A module starts with its name, where a wrapper starts with another message."""
    return not any(byte < 0x20 for name in messages(message, 1) for byte in name[:1])


def _arrays(data: bytes, depth: int = 0) -> list[Array]:
    literal = fields(data)
    shape = fields(b"".join(messages(literal, 1)))
    element_type = next(iter(varints(shape.get(2, []))), 0)
    if element_type == _TUPLE and depth < 32:
        return [array for part in messages(literal, 10) for array in _arrays(part, depth + 1)]
    if element_type not in _LITERALS:
        raise ValueError(f"an argument has the unsupported element type {element_type}")
    dtype, holder, as_varints = _LITERALS[element_type]
    if as_varints:
        flat = np.array([n % 2**64 for n in varints(literal.get(holder, []))], np.uint64).astype(DTYPES[dtype].numpy)
    else:
        flat = np.frombuffer(b"".join(messages(literal, holder)), DTYPES[dtype].numpy)
    sizes = varints(shape.get(3, []))
    major_first = varints(fields(b"".join(messages(shape, 5))).get(1, []))[::-1] or list(range(len(sizes)))
    if sorted(major_first) != list(range(len(sizes))) or max(sizes, default=0) >= 2**62:
        raise ValueError("an argument has a bad shape")
    return [flat.reshape([sizes[axis] for axis in major_first]).transpose(np.argsort(major_first))]
