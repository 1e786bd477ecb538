"""HLO's `control-predecessors`, which StableHLO lacks. Between effects they travel as frontend attributes."""

from collections import defaultdict

from egraph_xla.mlir import protobuf

WARNING = "StableHLO has no control-predecessors: only HLO output keeps them, and only those that order effects"

# Fields of HloModuleProto, HloComputationProto and HloInstructionProto.
_COMPUTATIONS, _INSTRUCTIONS = 3, 2
_OPCODE, _ID, _OPERANDS, _PREDECESSORS, _HAS_SIDE_EFFECT, _FRONTEND_ATTRIBUTES = 2, 35, 36, 37, 65, 68
_NAME, _AFTER = b"egraph_xla_effect", b"egraph_xla_after"
_EFFECTS = (
    *(b"custom-call", b"infeed", b"outfeed", b"send", b"recv", b"rng", b"async-", b"all-", b"collective-"),
    *(b"reduce-scatter", b"ragged-all-to-all", b"call", b"while", b"conditional"),
)


def _instructions(computation: bytes) -> dict[int, protobuf.Fields]:
    found = map(protobuf.fields, protobuf.messages(protobuf.fields(computation), _INSTRUCTIONS))
    return {_id_of(instruction): instruction for instruction in found}


def _id_of(instruction: protobuf.Fields) -> int:
    return _ids(instruction, _ID)[0] if _ID in instruction else 0


def _ids(instruction: protobuf.Fields, field: int) -> list[int]:
    """Newer versions of XLA put the computation in an id's upper half, though not in every field."""
    return [id & 0xFFFFFFFF for id in protobuf.varints(instruction.get(field, []))]


def _text(message: protobuf.Fields, field: int) -> bytes:
    return b"".join(protobuf.messages(message, field))


def _opcode(instruction: protobuf.Fields) -> bytes:
    return _text(instruction, _OPCODE)


def marked(module: bytes) -> tuple[bytes, bool]:
    """The module with its order of effects in attributes, and whether it had any order of its own."""
    has_order = False

    def mark(number: int, computation: bytes) -> bytes:
        nonlocal has_order
        instructions = _instructions(computation)
        if not any(_PREDECESSORS in instruction for instruction in instructions.values()):
            return computation
        # XLA orders the copies that it inserts, and does so again when it compiles.
        has_order |= any(
            b"copy" not in (_opcode(instruction), _opcode(instructions[earlier]))
            for instruction in instructions.values()
            for earlier in _ids(instruction, _PREDECESSORS)
        )
        after = _ordered_effects(instructions)
        involved = {*after, *(earlier for own in after.values() for earlier in own)}
        unused = involved - {id for user in instructions.values() for id in _ids(user, _OPERANDS)}

        def with_marks(_: int, instruction: bytes) -> bytes:
            id = _id_of(protobuf.fields(instruction))
            names = b" ".join(b"%d.%d" % (number, earlier) for earlier in sorted(after.get(id, ())))
            marks = {_NAME: b"%d.%d" % (number, id), _AFTER: names}
            if id in unused and _opcode(instructions[id]) == b"custom-call":  # only its order kept it alive
                instruction += protobuf.encoded_varint(_HAS_SIDE_EFFECT << 3) + protobuf.encoded_varint(True)
            return instruction + _attributes_field(marks) if id in involved else instruction

        return protobuf.edited(computation, _INSTRUCTIONS, with_marks)

    return protobuf.edited(module, _COMPUTATIONS, mark), has_order


def _ordered_effects(instructions: dict[int, protobuf.Fields]) -> dict[int, set[int]]:
    """For each effect, those that it waits for along a path with a control edge on it. Operands come first."""
    behind: dict[int, set[int]] = defaultdict(set)  # the nearest effects along any path
    ordered: dict[int, set[int]] = defaultdict(set)  # those along a path with a control edge
    found: dict[int, set[int]] = {}
    for id, instruction in instructions.items():
        operands = _ids(instruction, _OPERANDS)
        waits_for = set[int]().union(
            *(behind[earlier] for earlier in _ids(instruction, _PREDECESSORS)), *(ordered[x] for x in operands)
        )
        if _opcode(instruction).startswith(_EFFECTS):
            behind[id] = {id}
            found |= {id: waits_for} if waits_for else {}
        else:
            behind[id], ordered[id] = waits_for.union(*(behind[x] for x in operands)), waits_for
    return found


def _attributes_field(attributes: dict[bytes, bytes]) -> bytes:
    """Added to a message that has this field already, the two are merged."""
    entries = (protobuf.field(1, key) + protobuf.field(2, value) for key, value in attributes.items())
    return protobuf.field(_FRONTEND_ATTRIBUTES, b"".join(protobuf.field(1, entry) for entry in entries))


def restored(module: bytes) -> bytes:
    """The module with the attributes of `marked` as control-predecessors again."""

    def restore(_: int, computation: bytes) -> bytes:
        if _NAME not in computation:
            return computation
        found = protobuf.messages(protobuf.fields(computation), _INSTRUCTIONS)
        # The exporter numbers ops in the order that it was given, but lists them by their uses.
        found.sort(key=lambda data: _id_of(protobuf.fields(data)))
        seen: dict[bytes, list[int]] = defaultdict(list)
        return protobuf.edited(computation, _INSTRUCTIONS, lambda at, _: _with_predecessors(found[at], seen))

    return protobuf.edited(module, _COMPUTATIONS, restore) if _NAME in module else module


def _with_predecessors(data: bytes, seen: dict[bytes, list[int]]) -> bytes:
    if _NAME not in data:
        return data
    instruction = protobuf.fields(data)
    entries = protobuf.messages(protobuf.fields(_text(instruction, _FRONTEND_ATTRIBUTES)), 1)
    attributes = {_text(entry, 1): _text(entry, 2) for entry in map(protobuf.fields, entries)}
    name, after = attributes.pop(_NAME, b""), attributes.pop(_AFTER, b"")
    data = protobuf.edited(data, _FRONTEND_ATTRIBUTES, lambda *_: b"") + _attributes_field(attributes)
    if not _opcode(instruction).startswith(_EFFECTS):  # the exporter also marks the tuples around an op
        return data
    earlier = [id for other in after.split() for id in seen[other]]
    seen[name] += protobuf.varints(instruction.get(_ID, [0]))
    return data + protobuf.field(_PREDECESSORS, b"".join(map(protobuf.encoded_varint, earlier)))
