"""Records as MessagePack. Unlike a pickle, it can only build the records that its reader lists."""

import dataclasses
from typing import Any

import msgpack


class Codec:
    """For NamedTuples and dataclasses that hold each other, plain values, tuples, lists and dictionaries.

    A tuple or a record is stored as a list that starts with the number of its type.
    """

    def __init__(self, *records: type) -> None:
        self._types: tuple[type, ...] = (tuple, *records)
        self._tags = {own: msgpack.ExtType(number, b"") for number, own in enumerate(self._types)}

    def pack(self, value: Any) -> bytes:
        """Equal values give equal bytes."""
        packed: bytes = msgpack.packb(value, default=self._tagged, strict_types=True)
        return packed

    def unpack(self, data: bytes) -> Any:
        return msgpack.unpackb(data, list_hook=self._untagged)

    def _tagged(self, value: Any) -> Any:
        if type(value) not in self._tags:
            return _plain(value)
        fields = value if isinstance(value, tuple) else (getattr(value, own.name) for own in dataclasses.fields(value))
        return [self._tags[type(value)], *fields]

    def _untagged(self, items: list[Any]) -> Any:
        if not (items and isinstance(items[0], msgpack.ExtType)):
            return items
        tag, *fields = items
        return self._types[tag.code](*fields) if tag.code else tuple(fields)


def _plain(value: Any) -> Any:
    """A symbol of a rule, a Counter or a NumPy number, as the built-in type that it equals."""
    kind: Any
    for kind in (str, float, dict):
        if isinstance(value, kind):
            return kind(value)
    if hasattr(value, "__index__"):
        return int(value)
    raise TypeError(f"{type(value).__name__} cannot be stored")
