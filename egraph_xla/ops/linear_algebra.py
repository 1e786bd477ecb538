"""Factorizations and solves. The last two axes hold a matrix, and `library` says whose kernel runs it."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from egraph_xla.ir import einsum
from egraph_xla.ir.types import Array, Literal, TensorType
from egraph_xla.ops.batching import OfMatrices
from egraph_xla.ops.libraries import (
    CALL_ATTRIBUTES,
    CUSOLVER,
    LAPACK,
    LETTERS,
    LIBRARIES,
    STABLEHLO,
    target_of,
    write_call,
)
from egraph_xla.ops.record import OPS, Op, Trait, define, require
from egraph_xla.ops.services import (
    At,
    Choices,
    Coder,
    Draw,
    Elements,
    Emitter,
    Lanes,
    Site,
    Unmodelled,
    Use,
    Value,
    need,
)
from egraph_xla.ops.work import VECTOR, Work, lanes

TRIANGLES = ("lower", "upper", "unit lower", "unit upper")
_LARGEST_UNROLLED, _LARGEST_NATIVE = 7, 24  # rows of a matrix in a kernel; LAPACK is faster beyond


def _require_square(a: TensorType, library: str) -> None:
    require(a.dtype in LETTERS and library in LIBRARIES, "no library has it")
    require(a.rank >= 2 and a.shape[-1] == a.shape[-2], "needs square matrices")


def library_work(a: TensorType, multiply_adds: float, moved: TensorType, calls: int = 1) -> Work:
    """`multiply_adds` are for each element of `a`. XLA copies what is `moved` to column-major order, and back."""
    return {
        "solver_launch": calls,
        "solver_matrix": calls * math.prod(a.shape[:-2]),
        "solver_element": calls * lanes(a),
        "solver_multiply_add": lanes(a) * multiply_adds * (2 if a.dtype.startswith("c") else 1),
        "transposed": 2 * moved.size * (moved.shape[-1] > 1),
    }


def _solving_work(a: TensorType, multiply_adds: float, b: TensorType, calls: int = 1) -> Work:
    """A solve only reads its matrix, and long rows in vectors."""
    work = library_work(a, multiply_adds, b, calls)
    return work | {"solver_element": work["solver_element"] * min(1, max(1 / VECTOR, VECTOR / max(1, a.shape[-1])))}


def well_conditioned(draw: Draw, dtype: str, shape: tuple[int, ...]) -> Any:
    """Matrices with a dominant, positive diagonal."""
    require(dtype in LETTERS, "no library has it")
    noise = draw.make("Convert", draw.make("Sine", draw.input(TensorType("f32", shape))), dtype)
    rows, columns = (draw.make("Iota", "s32", shape, len(shape) - back) for back in (2, 1))
    return draw.make("Select", draw.make("Compare", rows, columns, "EQ"), 2 * shape[-1], noise)


def _mask(out: Emitter, shape: tuple[int, ...], direction: str) -> Value:
    rows, columns = (out.emit("Iota", [], "s32", shape, len(shape) - back) for back in (2, 1))
    return out.emit("Compare", [rows, columns], direction)


class _InALibrary(Op):
    traits, frequency = Trait.KERNEL | Trait.LIBRARY | Trait.BACKWARD_STABLE, 0.05
    splitting = OfMatrices()

    def is_native(self, a: TensorType, *_: Any) -> bool:
        return a.dtype in ("f32", "f64") and a.shape[-1] <= _LARGEST_NATIVE

    def read(self, site: Site) -> int:
        raise Unmodelled  # it spans several ops, which `readers/factorizations.py` recognises


def _over(element: Lanes, pivot: Lanes) -> Lanes:
    """Below an infinite pivot the library leaves zeros."""
    return abs(pivot).equals(math.inf).select(0, element / pivot)


@define
class Cholesky(_InALibrary):
    """The lower factor, from the lower triangle of `a`. That triangle is NaN if `a` is not positive definite."""

    signature = "a : library"

    def type(self, a: TensorType, library: str) -> TensorType:
        _require_square(a, library)
        return a

    def value(self, a: Array, library: str) -> Array:
        factor, fails = np.zeros(a.shape, a.dtype), np.zeros(a.shape[:-2], bool)
        for j in range(a.shape[-1]):
            column = a[..., j]
            for k in range(j):
                column = column - factor[..., k] * factor[..., j, k, None].conj()
            pivot = column[..., j, None].real
            fails |= ~(pivot[..., 0] > 0)
            factor[..., j] = np.where(np.isinf(pivot), 0, column / np.sqrt(pivot))
            factor[..., j, j] = np.sqrt(pivot[..., 0])
        return np.tril(np.where(fails[..., None, None], np.nan, factor))

    def compute(self, code: Coder, out: Elements, a: Elements, library: str) -> None:
        n, zero = a.shape[-1], code.constant(0, a.dtype)
        is_unrolled = n <= _LARGEST_UNROLLED

        def factor(at: At) -> None:
            def remainder(i: Any, j: Any) -> Lanes:
                total = code.variable(a[(*at, i, j)])
                for k in code.steps(0, j, is_unrolled):
                    total.set((-out[(*at, i, k)]).multiply_add(out[(*at, j, k)], total.get()))
                return total.get()

            is_definite = code.variable(code.constant(1, "pred"))
            for j in code.steps(0, n, is_unrolled):
                is_definite.set(is_definite.get() & ((pivot := remainder(j, j)) > 0))
                out[(*at, j, j)] = root = pivot.intrinsic("sqrt")
                for i in code.steps(j + 1, n, is_unrolled):
                    out[(*at, i, j)], out[(*at, j, i)] = _over(remainder(i, j), root), zero

            def spoil() -> None:
                for i in code.steps(0, n, is_unrolled=False):
                    for j in code.steps(0, i + 1, is_unrolled=False):
                        out[(*at, i, j)] = succeeded.select(out[(*at, i, j)], math.nan)

            succeeded = is_definite.get()
            code.when((~succeeded).any(), spoil)

        code.each(a.shape[:-2], factor)

    def work(self, result: TensorType, a: TensorType, library: str) -> Work:
        return library_work(a, a.shape[-1] / 6, a)

    def flops(self, result: TensorType, a: TensorType, library: str) -> int:
        return a.size * a.shape[-1] // 3

    def write(self, out: Emitter, a: Value, library: str) -> Value:
        type = out.type
        nan, zero = (out.emit("Constant", [], Literal.splat(value, type)) for value in (math.nan, 0))
        if library == STABLEHLO:
            factor = out.create("stablehlo.cholesky", [a], lower=True)
        else:
            status = TensorType("s32", type.shape[:-2])
            config = "uplo = 76 : ui8" if library == LAPACK else "lower = true"
            factor, info = write_call(out, target_of("potrf", type.dtype, library), [a], [type, status], config, 2)
            is_done = out.emit("Compare", [info, out.emit("Constant", [], Literal.splat(0, status))], "EQ")
            spread = out.emit("BroadcastInDim", [is_done], tuple(range(status.rank)), type.shape)
            factor = out.emit("Select", [spread, factor, nan])
        return out.emit("Select", [_mask(out, type.shape, "GE"), factor, zero])

    def example(self, draw: Draw, x: Any) -> Any:
        return draw.make(self.name, well_conditioned(draw, x.type.dtype, (*x.type.shape, *x.type.shape[-1:])), LAPACK)

    def operands_for(self, draw: Choices, result: TensorType) -> Use:
        return [result], (draw.choice(LIBRARIES),)


@define
class Lu(_InALibrary):
    """Three results, by partial pivoting: both factors in one matrix, the row that each step swapped with, and the
    row of `a` that each of theirs stands for."""

    signature = "a : library"

    def type(self, a: TensorType, library: str) -> TensorType:
        _require_square(a, library)
        require(library != STABLEHLO, "StableHLO has no such op")
        return TensorType.of_parts(a, *[TensorType("s32", a.shape[:-1])] * 2)

    def value(self, a: Array, library: str) -> tuple[Array, ...]:
        count = a.shape[-1]
        rows = a.reshape(-1, count, count).copy()
        each, swaps = np.arange(len(rows)), np.zeros(rows.shape[:2], int)
        order = swaps + np.arange(count)
        for k in range(count):
            sizes = abs(rows[:, k:, k].real) + abs(rows[:, k:, k].imag)
            sizes[:, 1:][np.isnan(sizes[:, 1:])] = -1
            swaps[:, k] = pivot = k + sizes.argmax(1)
            for own in (rows, order):
                own[each, k], own[each, pivot] = own[each, pivot], own[each, k]
            rows[:, k + 1 :, k] /= np.where(rows[:, k, k, None] == 0, 1, rows[:, k, k, None])
            rows[np.isinf(rows[:, k, k]), k + 1 :, k] = 0  # as the library leaves them
            rows[:, k + 1 :, k + 1 :] -= rows[:, k + 1 :, k, None] * rows[:, k, None, k + 1 :]
        return rows.reshape(a.shape), swaps.reshape(a.shape[:-1]), order.reshape(a.shape[:-1])

    def compute(self, code: Coder, outs: Sequence[Elements], a: Elements, library: str) -> None:
        (rows, swaps, order), n = outs, a.shape[-1]
        is_unrolled = n <= _LARGEST_UNROLLED
        code.fill(rows, a)
        code.fill(order, code.computed(order.type, lambda at: code.number(at[-1], "s32")))

        def swap_in_the_largest(at: At, k: Any) -> None:
            largest, place = code.variable(abs(rows[(*at, k, k)])), code.variable(code.number(k, "s32"))
            for i in code.steps(k + 1, n, is_unrolled):
                is_larger = (size := abs(rows[(*at, i, k)])) > largest.get()
                largest.set(is_larger.select(size, largest.get()))
                place.set(is_larger.select(code.number(i, "s32"), place.get()))
            swaps[(*at, k)], other = place.get(), code.position(place.get(), n - 1)
            order[(*at, k)], order[(*at, other)] = order[(*at, other)], order[(*at, k)]
            for j in code.steps(0, n, is_unrolled):
                rows[(*at, k, j)], rows[(*at, other, j)] = rows[(*at, other, j)], rows[(*at, k, j)]

        def factor(at: At) -> None:
            for k in code.steps(0, n, is_unrolled):
                swap_in_the_largest(at, k)
                pivot = rows[(*at, k, k)]
                for i in code.steps(k + 1, n, is_unrolled):
                    rows[(*at, i, k)] = ratio = _over(rows[(*at, i, k)], pivot.equals(0).select(1, pivot))
                    for j in code.steps(k + 1, n, is_unrolled):
                        rows[(*at, i, j)] = (-ratio).multiply_add(rows[(*at, k, j)], rows[(*at, i, j)])

        code.each(a.shape[:-2], factor)

    def work(self, result: TensorType, a: TensorType, library: str) -> Work:
        return library_work(a, a.shape[-1] / 3, a, calls=2)  # the permutation takes as long as a call

    def flops(self, result: TensorType, a: TensorType, library: str) -> int:
        return 2 * a.size * a.shape[-1] // 3

    def write(self, out: Emitter, a: Value, library: str) -> Value:
        matrix, vector, _ = out.type.parts
        results = [matrix, vector, TensorType("s32", matrix.shape[:-2])]
        factors, from_one, _ = write_call(out, target_of("getrf", matrix.dtype, library), [a], results, "", 2)
        swaps = out.emit("Subtract", [from_one, out.emit("Constant", [], Literal.splat(1, vector))])
        if library == CUSOLVER:
            return factors, swaps, *write_call(out, "cu_lu_pivots_to_permutation", [swaps], [vector], "", 1)
        return factors, swaps, _write_permutation(out, swaps, vector)

    def example(self, draw: Draw, x: Any) -> Any:
        a = well_conditioned(draw, x.type.dtype, (*x.type.shape[1:], *[draw.random.randint(2, 5)] * 2))
        turned = draw.make("Reverse", a, (a.type.rank - 2,))
        return draw.make("Part", draw.make(self.name, turned, LAPACK), draw.random.randrange(3))

    def operands_for(self, draw: Choices, result: TensorType) -> Use:
        require(result.parts, "it has several results")
        return [result.parts[0]], (draw.choice([LAPACK, CUSOLVER]),)


def _write_permutation(out: Emitter, swaps: Value, type: TensorType) -> Value:
    axis, batch = type.rank - 1, range(type.rank - 1)
    spec = einsum.spec_of(range(type.rank), batch, batch)

    def swap(step: Value, order: Value) -> list[Value]:
        other, own = (
            out.emit("Reshape", [out.emit("DynamicSlice", [x, step], axis, 1)], type.shape[:-1]) for x in (swaps, order)
        )
        taken = out.emit("Reshape", [out.emit("Gather", [order, other], spec)], (*type.shape[:-1], 1))
        order = out.emit("DynamicUpdateSlice", [order, taken, step], axis)
        return [out.emit("Scatter", [order, other, own], spec, "Set", False, True)]

    return out.loop(out.scalar(type.shape[-1], "s32"), [out.emit("Iota", [], "s32", type.shape, axis)], swap)[0]


def _substituted(a: Array, b: Array, triangle: str, transposed: bool) -> Array:
    a, x, is_forward = a.swapaxes(-1, -2) if transposed else a, b.copy(), ("lower" in triangle) != transposed
    for i in range(a.shape[-1])[:: 1 if is_forward else -1]:
        if "unit" not in triangle:
            x[..., i, :] /= a[..., i, i, None]
        later = slice(i + 1, None) if is_forward else slice(i)
        x[..., later, :] -= a[..., later, i, None] * x[..., None, i, :]
    return x


def _substitute(
    code: Coder,
    a: Elements,
    out: Elements,
    place: Callable[[Any], At],
    b: Callable[[Any], Lanes],
    triangle: str,
    transposed: bool,
) -> None:
    """`_substituted` for one column. `place` gives where a row lies in `out`, and `b` its right side."""
    n, batch, is_forward = a.shape[-1], place(0)[:-2], ("lower" in triangle) != transposed
    for done in code.steps(0, n, n <= _LARGEST_UNROLLED):
        i = done if is_forward else n - 1 - done
        row = code.variable(b(i))
        for earlier in code.steps(0, done, n <= _LARGEST_UNROLLED):
            j = earlier if is_forward else n - 1 - earlier
            row.set((-a[(*batch, j, i) if transposed else (*batch, i, j)]).multiply_add(out[place(j)], row.get()))
        out[place(i)] = row.get() if "unit" in triangle else row.get() / a[(*batch, i, i)]


@define
class TriangularSolve(_InALibrary):
    """The `x` with `t x = b`, or unless `left` with `x t = b`. `t` is the `triangle` of `a`, "lower", "upper", "unit
    lower" or "unit upper", and is `transposed` or not."""

    signature = "a b : triangle transposed left library"
    mlir = "stablehlo.triangular_solve stablehlo.custom_call"
    reads = f"left_side lower unit_diagonal transpose_a {CALL_ATTRIBUTES}"

    def type(self, a: TensorType, b: TensorType, triangle: str, transposed: bool, left: bool, library: str) -> Any:
        _require_square(a, library)
        require(triangle in TRIANGLES and {transposed, left} <= {False, True}, "no such system")
        require(a.with_shape(a.shape[:-1]) == b.with_shape((*b.shape[:-2], b.shape[-1 - left])), "`b` does not fit")
        return b

    def value(self, a: Array, b: Array, triangle: str, transposed: bool, left: bool, library: str) -> Array:
        if left:
            return _substituted(a, b, triangle, transposed)
        return _substituted(a, b.swapaxes(-1, -2), triangle, not transposed).swapaxes(-1, -2)

    def compute(self, code: Coder, out: Elements, a: Elements, b: Elements, *how: Any) -> None:
        triangle, transposed, left, _ = how

        def solve(at: At) -> None:
            def place(i: Any) -> At:
                return (*at[:-1], i, at[-1]) if left else (*at, i)

            _substitute(code, a, out, place, lambda i: b[place(i)], triangle, transposed == left)

        code.each((*b.shape[:-2], b.shape[-1 if left else -2]), solve)

    def work(self, result: TensorType, a: TensorType, b: TensorType, *_: Any) -> Work:
        return _solving_work(a, b.size / max(1, a.size) * a.shape[-1] / 2, b)

    def flops(self, result: TensorType, a: TensorType, *_: Any) -> int:
        return result.size * a.shape[-1]

    def read(self, site: Site) -> int:
        if site.name == "stablehlo.triangular_solve":
            lower, unit, left = (bool(site.integer(name)) for name in ("lower", "unit_diagonal", "left_side"))
            turn, library = site.words("transpose_a")[0][0], STABLEHLO
        else:
            need(site.matrix_routine() == target_of("trsm", site.type.dtype, LAPACK) and len(site.args) == 2)
            flags = {name: chr(int(code)) for name, code in re.findall(r"(\w+) = (\d+)", site.call_config())}
            need(flags.keys() == {"uplo", "diag", "side", "trans_x"})
            lower, unit, left = flags["uplo"] == "L", flags["diag"] == "U", flags["side"] == "L"
            turn, library = flags["trans_x"], LAPACK
        need(turn in "NT" or site.type.dtype.startswith("f"))  # an adjoint stays opaque
        return site.add(self.name, site.args, TRIANGLES[2 * unit + (not lower)], turn != "N", left, library)

    def write(self, out: Emitter, a: Value, b: Value, triangle: str, transposed: bool, left: bool, library: str) -> Any:
        lower, unit = "lower" in triangle, "unit" in triangle
        if library != LAPACK:
            turn = f"#stablehlo<transpose {'TRANSPOSE' if transposed else 'NO_TRANSPOSE'}>"
            return out.create(
                self.mlir_names[0], [a, b], left_side=bool(left), lower=lower, unit_diagonal=unit, transpose_a=turn
            )
        flags = {"diag": "NU"[unit], "side": "RL"[left], "trans_x": "NT"[transposed], "uplo": "UL"[lower]}
        config = ", ".join(f"{name} = {ord(letter)} : ui8" for name, letter in flags.items())
        return write_call(out, target_of("trsm", out.type.dtype, LAPACK), [a, b], [out.type], config, 2)[0]

    def example(self, draw: Draw, x: Any) -> Any:
        require(x.type.rank >= 2, "needs matrices")
        left = draw.one_in(2)
        a = well_conditioned(draw, x.type.dtype, (*x.type.shape[:-2], *[x.type.shape[-1 - left]] * 2))
        return draw.make(self.name, a, x, draw.random.choice(TRIANGLES), draw.one_in(2), left, LAPACK)

    def operands_for(self, draw: Choices, result: TensorType) -> Use:
        require(result.rank >= 2, "needs matrices")
        triangle, transposed, left = draw.choice(TRIANGLES), draw.choice([False, True]), draw.choice([True, False])
        a = result.with_shape((*result.shape[:-2], *[result.shape[-1 - left]] * 2))
        return [a, result], (triangle, transposed, left, draw.choice(LIBRARIES))


@define
class LuSolve(_InALibrary):
    """The `x` with `a x = b`, where `a` may be `transposed`, from the first and the last result of its `Lu`. With an
    identity as `b` it is the inverse."""

    signature = "factors order b : transposed library"

    def type(self, factors: TensorType, order: TensorType, b: TensorType, transposed: bool, library: str) -> Any:
        require(order == TensorType("s32", factors.shape[:-1]), "the order does not fit")
        return OPS["TriangularSolve"].type(factors, b, "upper", transposed, True, library)

    def value(self, factors: Array, order: Array, b: Array, transposed: bool, library: str) -> Array:
        if transposed:
            x = _substituted(factors, _substituted(factors, b, "upper", True), "unit lower", True)
            return np.take_along_axis(x, np.argsort(order, kind="stable")[..., None], -2)
        b = np.take_along_axis(b, order.clip(0, order.shape[-1] - 1)[..., None], -2)
        return _substituted(factors, _substituted(factors, b, "unit lower", False), "upper", False)

    def compute(self, code: Coder, out: Elements, factors: Elements, order: Elements, b: Elements, *how: Any) -> None:
        n, transposed = order.shape[-1], how[0]
        x, inverse = code.array(out.type) if transposed else out, code.array(TensorType("s32", order.shape))
        if transposed:
            OPS["ArgSort"].compute(code, inverse, order, len(order.shape) - 1)

        def solve(at: At) -> None:
            def place(i: Any) -> At:
                return (*at[:-1], i, at[-1])

            def permuted(i: Any) -> At:
                return place(code.position(order[(*at[:-1], i)], n - 1))

            first, second = ("upper", "unit lower") if transposed else ("unit lower", "upper")
            _substitute(
                code, factors, x, place, lambda i: b[place(i) if transposed else permuted(i)], first, transposed
            )
            _substitute(code, factors, x, place, lambda i: x[place(i)], second, transposed)
            for i in code.steps(0, n, n <= _LARGEST_UNROLLED) if transposed else ():
                out[place(i)] = x[place(code.position(inverse[(*at[:-1], i)], n - 1))]

        code.each((*b.shape[:-2], b.shape[-1]), solve)

    def work(self, result: TensorType, factors: TensorType, order: TensorType, b: TensorType, *_: Any) -> Work:
        return _solving_work(factors, b.shape[-1], b, calls=2) | {"looked_up": order.size}

    def flops(self, result: TensorType, factors: TensorType, *_: Any) -> int:
        return 2 * result.size * factors.shape[-1]

    def write(self, out: Emitter, factors: Value, order: Value, b: Value, transposed: bool, library: str) -> Value:
        *batch, row, column = range(out.type.rank)
        spec = einsum.spec_of((*batch, -1, column), (*batch, row), (*batch, row, column))
        x = b if transposed else out.emit("Gather", [b, order], spec)
        for triangle in ("upper", "unit lower") if transposed else ("unit lower", "upper"):
            x = out.emit("TriangularSolve", [factors, x], triangle, transposed, True, library)
        return out.emit("Gather", [x, out.emit("ArgSort", [order], row)], spec) if transposed else x

    def example(self, draw: Draw, x: Any) -> Any:
        require(x.type.rank >= 2 and x.type.shape[-2] > 1, "needs matrices")
        a = well_conditioned(draw, x.type.dtype, (*x.type.shape[:-1], x.type.shape[-2]))
        lu = draw.make("Lu", draw.make("Reverse", a, (a.type.rank - 2,)), LAPACK)
        return draw.make(self.name, draw.make("Part", lu, 0), draw.make("Part", lu, 2), x, draw.one_in(2), LAPACK)

    def operands_for(self, draw: Choices, result: TensorType) -> Use:
        require(result.rank >= 2, "needs matrices")
        factors, order = result.with_shape((*result.shape[:-1], result.shape[-2])), TensorType("s32", result.shape[:-1])
        return [factors, order, result], (draw.choice([False, True]), draw.choice([LAPACK, CUSOLVER]))
