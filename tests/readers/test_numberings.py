import numpy as np

from egraph_xla.ir.graph import Node
from egraph_xla.ir.types import type_of
from egraph_xla.ops import evaluate
from egraph_xla.ops.services import Unmodelled
from egraph_xla.readers.numberings import numbered, viewed


def test_a_numbering_follows_views_as_an_array_does():
    random, followed = np.random.default_rng(0), 0
    for _ in range(300):
        shape = tuple(map(int, random.choice([1, 2, 3, 4, 6], 3)))
        array, numbering = np.arange(np.prod(shape), dtype=np.int32).reshape(shape), numbered(shape, (0, 1, 2))
        try:
            for op in random.choice(["Transpose", "Reshape", "BroadcastInDim"], 4):
                order = tuple(map(int, random.permutation(array.ndim)))
                sizes = tuple(array.shape[axis] for axis in order)
                spread = (tuple(order.index(axis) + 1 for axis in range(array.ndim)), (2, *sizes))
                attrs = {"Transpose": (order,), "Reshape": (sizes,), "BroadcastInDim": spread}[op]
                before, array = array.shape, evaluate(op, [array], attrs)
                numbering = viewed(numbering, before, Node(op, (), attrs, type_of(array)))
        except Unmodelled:
            continue
        places = np.zeros(1, int)
        for length, step in numbering:
            places = np.add.outer(places, step * np.arange(length)).ravel()
        assert places.tolist() == array.ravel().tolist()
        followed += 1
    assert followed > 200
