"""An op with an axis more or less, against the op's own NumPy value."""

from random import Random

import numpy as np
import pytest

from egraph_xla.checking import values
from egraph_xla.checking.programs import random_case
from egraph_xla.ir.graph import PARAMETER, ROOT, Node
from egraph_xla.ops import OPS, evaluate
from egraph_xla.ops.batching import FIRST, LAST
from egraph_xla.transforms.batching import Batcher, can_batch, unbatch
from egraph_xla.transforms.editor import Editor
from tests.support import assert_close

NAMES = ["Add", "Select", "Compare", "Convert", *(op.name for op in OPS.values() if op.batching and not op.elementwise)]
LENGTH = 3


def uses(name):
    """Nodes of the op, each with its operands' types."""
    draw = Random(0)
    for _ in range(60):
        for term in random_case(draw, ("f32", "s32", "u8"), [OPS[name]]).root.new_parts(set()):
            if term.op == name and 0 < term.type.size < 500:
                yield Node(name, (), term.attrs, term.type), [arg.type for arg in term.args]


def drawn(types, seed):
    return values.draw(types, values.MODERATE[0], np.random.default_rng(seed))


@pytest.mark.parametrize("name", NAMES)
def test_an_unbatched_op_is_the_op_at_one_place(name):
    unbatched = [
        (*use, axis, own) for use in uses(name) for axis in range(use[0].type.rank) if (own := unbatch(*use, axis))
    ]
    assert unbatched
    for node, types, axis, (axes, attrs) in unbatched:
        arrays, at = drawn(types, axis), node.type.shape[axis] // 2
        parts = [x if own is None else np.asarray(x.take(at, own)) for x, own in zip(arrays, axes, strict=True)]
        assert_close(evaluate(name, parts, attrs), evaluate(name, arrays, node.attrs).take(at, axis))


@pytest.mark.parametrize("place", [FIRST, LAST])
@pytest.mark.parametrize("name", NAMES)
def test_a_batched_op_is_the_op_at_each_place(name, place):
    draw = Random(1)
    cases = [(node, types, [draw.random() < 0.7 for _ in types]) for node, types in uses(name)]
    cases = [case for case in cases if can_batch(*case)]
    assert cases
    for node, types, varies in cases:
        rows = [drawn(types, seed) for seed in range(LENGTH)]
        rows = [[row[at] if own else rows[0][at] for at, own in enumerate(varies)] for row in rows]
        known = [np.stack([row[at] for row in rows], place) if own else rows[0][at] for at, own in enumerate(varies)]
        editor = Editor(())
        for at, (type, array) in enumerate(zip(types, known, strict=True)):
            editor.add(Node(PARAMETER, (), (ROOT, at), type.with_shape(array.shape)))
        result = Batcher(editor, LENGTH, place).make(name, range(len(types)), varies, node.attrs)
        for own in editor.nodes[len(types) :]:
            known.append(evaluate(own.op, [known[arg] for arg in own.args], own.attrs))
        assert_close(known[result], np.stack([evaluate(name, row, node.attrs) for row in rows], place))
