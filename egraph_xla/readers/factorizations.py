"""Recognises JAX's factorizations, solves and spectra, in the calls and the ops around them."""

import numpy as np

from egraph_xla.ir import einsum
from egraph_xla.ir.dtypes import integer_range, is_integer, preserves_values
from egraph_xla.ir.types import TensorType
from egraph_xla.ops import Trait, ops_with
from egraph_xla.ops.gathers import indexed_axis
from egraph_xla.ops.libraries import CUSOLVER, LAPACK, STABLEHLO, target_of
from egraph_xla.ops.services import need
from egraph_xla.readers.calls import call_config, matrix_routine, pure_target
from egraph_xla.readers.idioms import Formula, Idioms, Loop
from egraph_xla.readers.numberings import Numbering, numbered, viewed

_REARRANGING = ops_with(Trait.LAYOUT) | {"BroadcastInDim"}


def _library(graph: Idioms, result: int, position: int, routine: str) -> str:
    """The library whose `routine` gives a node as this one of its results."""
    target, (a, *others) = matrix_routine(graph.source(result, position)), graph.operands(result) or (result,)
    library = LAPACK if target.startswith(LAPACK) else CUSOLVER
    need(target == target_of(routine, graph.nodes[a].type.dtype, library) and not others)
    return library


def _tested_status(graph: Idioms, index: int, direction: str, position: int, rank: int = 2) -> int:
    """What a select compares with 0, for each matrix, to give NaN where that fails."""
    node = graph.nodes[index]
    need(graph.number(node.args[2]) != graph.number(node.args[2]))
    mask, steps = node.args[0], list[int]()
    while graph.nodes[mask].op in _REARRANGING:
        mask, steps = graph.nodes[mask].args[0], [mask, *steps]
    test, batch = graph.nodes[mask], tuple(range(node.type.rank - rank))
    need((test.op, test.attrs) == ("Compare", (direction,)) and graph.number(test.args[1]) == 0)
    need(graph.source(test.args[0], position) is not None and test.type.shape == node.type.shape[:-rank])
    need(_follows(graph, numbered(test.type.shape, batch), steps, numbered(node.type.shape, batch)))
    return test.args[0]


def _counts_along(graph: Idioms, index: int, axis: int) -> bool:
    """Whether each element of an integer is its position along `axis`."""
    node = graph.nodes[index]
    if node.op == "Constant":
        literal, size = node.attrs[0], node.type.shape[axis]
        return (size == 1 or not literal.is_splat) and bool((np.moveaxis(literal.array, axis, -1) == range(size)).all())
    if node.op == "Iota":
        fits = is_integer(node.type.dtype) and node.type.shape[axis] - 1 <= integer_range(node.type.dtype)[1]
        return fits and node.attrs[2] == axis
    if node.op == "BroadcastInDim" and axis in node.attrs[0]:
        x, own = node.args[0], node.attrs[0].index(axis)
        return graph.nodes[x].type.shape[own] == node.type.shape[axis] and _counts_along(graph, x, own)
    is_same = node.op == "Add" and graph.number(node.args[1]) == 0
    is_same |= node.op == "Convert" and preserves_values(graph.nodes[node.args[0]].type.dtype, node.type.dtype)
    return is_same and _counts_along(graph, node.args[0], axis)


def _is_lower_triangle(graph: Idioms, index: int) -> bool:
    node = graph.nodes[index]
    rows, columns = node.type.rank - 2, node.type.rank - 1
    if node.op == "Constant":
        literal, size = node.attrs[0], node.type.shape[-1]
        return (size == 1 or not literal.is_splat) and bool((literal.array == np.tri(size, dtype=bool)).all())
    if node.op == "BroadcastInDim" and node.attrs[0][-2:] == (rows, columns):
        return graph.nodes[node.args[0]].type.shape[-2:] == node.type.shape[-2:] and _is_lower_triangle(
            graph, node.args[0]
        )
    need(node.op == "Compare" and node.attrs[0] in ("GE", "LE") and is_integer(graph.nodes[node.args[0]].type.dtype))
    larger, smaller = node.args if node.attrs[0] == "GE" else node.args[::-1]
    return _counts_along(graph, larger, rows) and _counts_along(graph, smaller, columns)


def _spectrum(graph: Idioms, index: int, op: str, routine: str, status_at: int, setting: str) -> int:
    """Only where nothing reads the vectors, which would otherwise take a second call."""
    values, status = graph.nodes[index].args[1], _tested_status(graph, index, "EQ", status_at, rank=1)
    call = graph.source(values, 1)
    need(call == graph.source(status, status_at) and _library(graph, values, 1, routine) == LAPACK)
    need(setting in call_config(call))
    return graph.unless_needed_anyway(graph.add(op, graph.operands(values), like=values), index, values)


def eigenvalues(graph: Idioms, index: int) -> int:
    return _spectrum(graph, index, "Eigenvalues", "syevd", 2, "uplo = 76")


def singular_values(graph: Idioms, index: int) -> int:
    return _spectrum(graph, index, "SingularValues", "gesdd", 4, "mode = 78")


def cholesky(graph: Idioms, index: int) -> int:
    """A library leaves the upper triangle open, so the select that clears it belongs to the factorization."""
    mask, factor, zero = graph.nodes[index].args
    need(repr(graph.number(zero)) == "0")
    if graph.nodes[factor].op == "Select":
        status, factor = _tested_status(graph, factor, "EQ", 1), graph.nodes[factor].args[1]
        library = _library(graph, factor, 0, "potrf")
        need(graph.source(status, 1) == graph.source(factor, 0))
        need(any(word in call_config(graph.source(factor, 0)) for word in ("uplo = 76", "lower = true")))
    else:
        source, library = graph.source(factor, 0), STABLEHLO
        need(source.name == "stablehlo.cholesky" and list(source.attributes) == ["lower"])
        need(source.attributes["lower"].value)
    need(_is_lower_triangle(graph, mask))
    return graph.add("Cholesky", graph.operands(factor), library, like=factor)


def _part_of_lu(graph: Idioms, result: int, position: int) -> int:
    library = _library(graph, result, position, "getrf")
    return graph.add("Part", [graph.add("Lu", graph.operands(result), library, like=result)], position, like=result)


def lu_factors(graph: Idioms, index: int) -> int:
    return _part_of_lu(graph, index, 0)


def checked_lu_factors(graph: Idioms, index: int) -> int:
    """JAX tests the status, which is negative only for an illegal call."""
    factors = graph.nodes[index].args[1]
    _library(graph, status := _tested_status(graph, index, "GE", 2), 2, "getrf")
    need(_is_part_of_lu(graph, factors, 0) and graph.nodes[graph.nodes[factors].args[0]].args == graph.operands(status))
    return factors


def lu_swaps(graph: Idioms, index: int) -> int:
    from_one, one = graph.nodes[index].args
    need(graph.number(one) == 1)
    return _part_of_lu(graph, from_one, 1)


def _is_part_of_lu(graph: Idioms, index: int, position: int) -> bool:
    node = graph.nodes[index]
    return (node.op, node.attrs) == ("Part", (position,)) and graph.nodes[node.args[0]].op == "Lu"


def lu_order(graph: Idioms, index: int) -> int:
    """The swaps, applied in turn to 0, 1, 2, ...: by a kernel on a GPU, and by a loop on a CPU."""
    type, position = graph.nodes[index].type, graph.nodes[index].attrs[1]
    if pure_target(graph.source(index, position)) == "cu_lu_pivots_to_permutation":
        swaps = graph.plain(graph.operands(index)[0])
    else:
        loop, found = graph.loop(index), set[int]()
        order, swap = ("carry", position), ("read", "swaps", "step")
        written = ("write", ("write", order, "step", ("read", order, swap)), swap, ("read", order, "step"))
        need(type.rank and _accesses(graph, loop, loop.yields[position], type, found) == written and len(found) == 1)
        need(loop.trips == type.shape[-1] and _counts_along(graph, loop.starts[position], type.rank - 1))
        (swaps,) = found
    need(_is_part_of_lu(graph, swaps, 1) and graph.nodes[swaps].type == type)
    return graph.add("Part", graph.nodes[swaps].args, 2, like=swaps)


def _accesses(graph: Idioms, loop: Loop, index: int, rows: TensorType, swaps: set[int], depth: int = 5) -> Formula:
    """A node as reads and writes of one element in each of the `rows`. It adds the `swaps` that it meets."""
    node = graph.nodes[index := graph.index(index)]
    if (at := graph.carry(loop, index)) is not None:
        steps = graph.formula(loop.yields[at], {index: "own"}) if not node.type.shape else None
        return "step" if (graph.number(loop.starts[at]), steps) == (0, ("Add", "own", 1)) else ("carry", at)
    if _is_part_of_lu(graph, index, 1):
        swaps.add(index)
        return "swaps"
    need(depth and node.args and graph.nodes[node.args[0]].type == rows)
    if node.op in ("DynamicSlice", "DynamicUpdateSlice"):
        x, *update, start = node.args
        need(graph.nodes[update[0] if update else index].type.shape == (*rows.shape[:-1], 1))
        args = (x, start, *update)
    else:
        need(node.op in ("Gather", "ScatterEach") or (node.op == "Scatter" and node.attrs[1] == "Set"))
        own, places, elements = einsum.parse(node.attrs[0])
        need(elements == own[:-1] and places in ((), elements))
        args = node.args
    return ("write" if args[2:] else "read", *(_accesses(graph, loop, arg, rows, swaps, depth - 1) for arg in args))


def _behind_rearranging(graph: Idioms, index: int) -> tuple[int, list[int]]:
    """The node whose elements `index` has in another order, and the steps from there."""
    steps = []
    while (node := graph.nodes[index]).op in _REARRANGING and graph.nodes[node.args[0]].type.size == node.type.size:
        steps.append(index)
        index = node.args[0]
    return index, steps[::-1]


def _rearranged(graph: Idioms, x: int, steps: list[int]) -> int:
    for step in steps:
        x = graph.add(graph.nodes[step].op, [x], *graph.nodes[step].attrs, like=step)
    return x


def _follows(graph: Idioms, before: Numbering, steps: list[int], after: Numbering) -> bool:
    for view in (graph.nodes[step] for step in steps):
        before = viewed(before, graph.nodes[view.args[0]].type.shape, view)
    return before == after


def _both_triangles(graph: Idioms, index: int, transposed: bool) -> tuple[int, int, str]:
    """The factors, the right side and the library, of a solve with both triangles of an LU factorization."""
    second = graph.nodes[index]
    need(second.op == "TriangularSolve" and _is_part_of_lu(graph, graph.plain(second.args[0]), 0))
    behind, steps = _behind_rearranging(graph, second.args[1])
    first = graph.nodes[behind]
    need(first.op == second.op and first.args[0] == second.args[0] and first.type == second.type)
    triangles = ("upper", "unit lower") if transposed else ("unit lower", "upper")
    need([own.attrs[:3] for own in (first, second)] == [(triangle, transposed, True) for triangle in triangles])
    each = numbered(first.type.shape, tuple(range(first.type.rank)))
    need(_follows(graph, each, steps, each))
    return first.args[0], first.args[1], graph.nodes[graph.nodes[graph.plain(first.args[0])].args[0]].attrs[0]


def _is_order_of(graph: Idioms, order: int, factors: int) -> bool:
    lu = graph.nodes[graph.plain(factors)].args
    return _is_part_of_lu(graph, order, 2) and graph.nodes[order].args == lu


def _with_rows(spec: str) -> einsum.Labels:
    """The labels of a gather's operand, with the last of its indices for the indexed one."""
    xs, places, out = einsum.parse(spec)
    need(places)
    return tuple(label if label in out else places[-1] for label in xs)


def lu_solve(graph: Idioms, index: int) -> int:
    """Rows gathered in the order of the factorization, however JAX lays them out for that, and then two solves."""
    factors, permuted, library = _both_triangles(graph, index, transposed=False)
    behind, steps = _behind_rearranging(graph, permuted)
    gather, type = graph.nodes[behind], graph.nodes[index].type
    need(gather.op == "Gather" and graph.nodes[gather.args[1]].type.shape == type.shape[:-1])
    need(_is_order_of(graph, order := graph.index(gather.args[1]), factors))
    (xs, places, out), axis = einsum.parse(gather.attrs[0]), indexed_axis(gather.attrs[0])
    need(places[-1] not in xs and graph.nodes[gather.args[0]].type.shape[axis] == type.shape[-2])
    rows = numbered(gather.type.shape, einsum.positions(places, out))
    need(_follows(graph, rows, steps, numbered(type.shape, tuple(range(type.rank - 1)))))
    unmoved = einsum.positions(_with_rows(gather.attrs[0]), out)
    b = _rearranged(graph, graph.add("BroadcastInDim", gather.args[:1], unmoved, gather.type.shape, like=behind), steps)
    return graph.add("LuSolve", [factors, order, b], False, library, like=index)


def transposed_lu_solve(graph: Idioms, index: int) -> int:
    """Two solves, and then their rows gathered in the inverse of that order."""
    gather = graph.nodes[index]
    behind, steps = _behind_rearranging(graph, gather.args[0])
    factors, b, library = _both_triangles(graph, behind, transposed=True)
    inverse, type = graph.nodes[graph.index(gather.args[1])], graph.nodes[behind].type
    need(inverse.op == "ArgSort" and inverse.attrs[0] == type.rank - 2)
    need(_is_order_of(graph, order := graph.plain(inverse.args[0]), factors))
    (_, places, out), labels = einsum.parse(gather.attrs[0]), _with_rows(gather.attrs[0])
    need(inverse.type.shape == graph.nodes[gather.args[1]].type.shape == type.shape[:-1])
    need(sorted(labels) == sorted(out))
    rows = numbered(graph.nodes[gather.args[0]].type.shape, einsum.positions(places, labels))
    need(_follows(graph, numbered(type.shape, tuple(range(type.rank - 1))), steps, rows))
    x = _rearranged(graph, graph.add("LuSolve", [factors, order, b], True, library, like=behind), steps)
    return graph.add("Transpose", [x], einsum.positions(out, labels), like=index)
