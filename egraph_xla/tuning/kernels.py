"""Which tagged op each kernel of a compiled module stands for."""

import re
from collections import Counter, defaultdict, deque
from collections.abc import Container, Iterator
from typing import NamedTuple

TAG = "source_line_"

_COMPUTATION = re.compile(r"(?:ENTRY )?%?([\w.-]+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?([\w.-]+) = .*?\s([a-z][\w-]*)\((.*)")
_HEAVY = ("dot", "convolution", "reduce", "reduce-window", "scatter", "gather", "sort")
_CONTROL_FLOW = ("while", "call", "conditional")
_IDLE = ("parameter", "constant", "broadcast", "bitcast", "tuple", "get-tuple-element")


class _Instruction(NamedTuple):
    opcode: str
    names: list[str]  # of operands and of computations
    tag: int | None
    computation: str


class CompiledModule:
    def __init__(self, text: str) -> None:
        self._instructions: dict[str, _Instruction] = {}
        self._computations: dict[str, list[str]] = defaultdict(list)
        self._users: dict[str, list[str]] = defaultdict(list)
        computation = ""
        for line in text.splitlines():
            if found := _INSTRUCTION.match(line):
                name, opcode, rest = found.groups()
                tag, names = re.search(rf"{TAG}(\d+)", rest), re.findall(r"%([\w.-]+)", rest)
                self._instructions[name] = _Instruction(opcode, names, int(tag[1]) if tag else None, computation)
                self._computations[computation].append(name)
                for used in names:
                    self._users[used].append(name)
            elif found := _COMPUTATION.match(line):
                computation = found[1]

    def __contains__(self, name: str) -> bool:
        return name in self._instructions

    def _inside(self, name: str) -> Iterator[str]:
        for computation in self._instructions[name].names:
            for inner in self._computations.get(computation, ()):
                yield inner
                yield from self._inside(inner)

    def is_kernel(self, name: str, timed: Container[str]) -> bool:
        """A loop's time is its kernels', unless XLA compiled it whole."""
        is_control_flow = self._instructions[name].opcode in _CONTROL_FLOW
        return not (is_control_flow and any(inner in timed for inner in self._inside(name)))

    def _own_tag(self, name: str) -> int | None:
        """A fusion goes by its heavy op, or else by the most of its ops."""
        inner = [self._instructions[own] for own in (name, *self._inside(name))]
        tagged = [own for own in inner if own.tag is not None and own.opcode not in _IDLE]
        votes = Counter(own.tag for own in [own for own in tagged if own.opcode in _HEAVY] or tagged)
        return votes.most_common(1)[0][0] if votes else None

    def tag_of(self, name: str) -> int | None:
        """What XLA added, such as a copy, goes by the nearest op that it serves or reads, or by its loop."""
        pending, seen = deque([name]), {name}
        while pending:
            if (tag := self._own_tag(own := pending.popleft())) is not None:
                return tag
            instruction = self._instructions[own]
            for other in (*self._users[own], *instruction.names, *self._users[instruction.computation]):
                if other in self._instructions and other not in seen:
                    seen.add(other)
                    pending.append(other)
        return None
