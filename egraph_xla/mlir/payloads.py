"""Keeps huge constants out of MLIR's parser and printer, which hold five copies of the one at hand.

A constant's digits are cut from the text before it is parsed, and spliced into what is printed.
"""

import binascii
import os
import re
from collections.abc import Iterator

from egraph_xla.mlir.attributes import tensor_type

Payloads = dict[bytes, bytes]  # from the attribute that stands in for a constant to its data

_FEWEST_DIGITS = 1 << 26
_CHUNK_BYTES = 1 << 22
_START = re.compile(rb'stablehlo\.constant (dense<"0x)')
_END = re.compile(rb'(">) : (tensor<[\w<>]+>)')
_STAND_IN = re.compile(rb"(dense_resource<payload_\w+>)")


def cut_out(text: bytes) -> tuple[bytes, Payloads]:
    """The text without its huge constants. One that looks wrong is left for MLIR to judge."""
    payloads: Payloads = {}
    kept, position, view = [], 0, memoryview(text)
    for start in _START.finditer(text):
        end = _END.match(text, text.find(b'"', start.end()))
        digits = view[start.end() : end.start() if end else 0]
        if not end or len(digits) < _FEWEST_DIGITS or len(digits) != 2 * tensor_type(end[2].decode()).nbytes:
            continue
        stand_in = f"dense_resource<payload_{os.urandom(8).hex()}>".encode()
        try:
            payloads[stand_in] = binascii.unhexlify(digits)
        except binascii.Error:
            continue
        kept += [text[position : start.start(1)], stand_in]
        position = end.end(1)
    return b"".join([*kept, text[position:]]), payloads


def spliced(text: bytes, payloads: Payloads) -> Iterator[bytes]:
    """The text with its constants put back, piece by piece."""
    for piece in _STAND_IN.split(text):
        if piece not in payloads:
            yield piece
            continue
        data = payloads[piece]
        yield b'dense<"0x'
        for start in range(0, len(data), _CHUNK_BYTES):
            yield binascii.hexlify(data[start : start + _CHUNK_BYTES]).upper()
        yield b'">'
