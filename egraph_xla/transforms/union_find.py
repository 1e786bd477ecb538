"""Disjoint sets. In the user's process, networkx would bring hundreds of modules, `queue` among them."""

from collections.abc import Hashable
from typing import Generic, TypeVar

_T = TypeVar("_T", bound=Hashable)


class UnionFind(Generic[_T]):
    def __init__(self) -> None:
        self._sets: dict[_T, list[_T]] = {}

    def __getitem__(self, item: _T) -> _T:
        """The item that stands for its set."""
        return self._sets.get(item, [item])[0]

    def union(self, *items: _T) -> None:
        largest, *others = sorted((self._sets.setdefault(item, [item]) for item in items), key=len, reverse=True)
        for other in others:
            if self._sets[other[0]] is not largest:
                largest += other
                self._sets.update(dict.fromkeys(other, largest))

    def to_sets(self) -> list[set[_T]]:
        return [set(own) for item, own in self._sets.items() if own[0] == item]
