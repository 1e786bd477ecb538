"""Eigenvalues and singular values of real matrices, without their vectors."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from egraph_xla.ir.types import Array, Literal, TensorType
from egraph_xla.ops.libraries import LAPACK, target_of, write_call
from egraph_xla.ops.linear_algebra import library_work, well_conditioned
from egraph_xla.ops.record import Op, Trait, define, require
from egraph_xla.ops.services import Choices, Draw, Emitter, Use, Value
from egraph_xla.ops.work import Work

_ITERATING = 8  # times the time of a factorization, for each small matrix


class _Spectrum(Op):
    signature, traits, frequency = "a", Trait.KERNEL | Trait.LIBRARY | Trait.ACCUMULATES, 0.05

    def _read_part(self, a: Array) -> Array:
        return a

    def _of_finite(self, a: Array) -> Array:
        raise NotImplementedError

    def _call(self, out: Emitter, a: Value, status: TensorType) -> tuple[Value, ...]:
        """Its second result holds the values, and its last the status."""
        raise NotImplementedError

    def type(self, a: TensorType) -> TensorType:
        require(a.dtype in ("f32", "f64") and a.rank >= 2, "needs real matrices")
        return a.with_shape((*a.shape[:-2], min(a.shape[-2:])))

    def value(self, a: Array) -> Array:
        is_finite = np.asarray(np.isfinite(read := self._read_part(a)).all((-2, -1)))[..., None]
        return np.where(is_finite, self._of_finite(np.where(is_finite[..., None], read, 0).astype(float)), np.nan)

    def size_of_terms(self, operands: Sequence[Array], attrs: tuple[Any, ...]) -> Array:
        return np.asarray(abs(self._read_part(operands[0]).astype(float)).sum((-2, -1))[..., None])

    def is_native(self, a: TensorType, *_: Any) -> bool:
        return False

    def work(self, result: TensorType, a: TensorType) -> Work:
        work = library_work(a, 4 * result.shape[-1], a)
        return work | {kind: _ITERATING * work[kind] for kind in ("solver_matrix", "solver_element")}

    def flops(self, result: TensorType, a: TensorType) -> int:
        return 4 * a.size * result.shape[-1] // 3

    def write(self, out: Emitter, a: Value) -> Value:
        type, status = out.type, TensorType("s32", out.type.shape[:-1])
        _, values, *_, info = self._call(out, a, status)
        is_done = out.emit("Compare", [info, out.emit("Constant", [], Literal.splat(0, status))], "EQ")
        spread = out.emit("BroadcastInDim", [is_done], tuple(range(status.rank)), type.shape)
        return out.emit("Select", [spread, values, out.emit("Constant", [], Literal.splat(math.nan, type))])

    def example(self, draw: Draw, x: Any) -> Any:
        return draw.make(self.name, well_conditioned(draw, x.type.dtype, (*x.type.shape, *x.type.shape[-1:])))

    def operands_for(self, draw: Choices, result: TensorType) -> Use:
        return [result.with_shape((*result.shape, *result.shape[-1:]))], ()


@define
class Eigenvalues(_Spectrum):
    """Those of the real symmetric matrices with the lower triangle of `a`, in ascending order, by LAPACK."""

    def type(self, a: TensorType) -> TensorType:
        require(len(set(a.shape[-2:])) == 1, "needs square matrices")
        return super().type(a)

    def _read_part(self, a: Array) -> Array:
        return np.tril(a)

    def _of_finite(self, a: Array) -> Array:
        return np.linalg.eigvalsh(a)

    def _call(self, out: Emitter, a: Value, status: TensorType) -> tuple[Value, ...]:
        results, config = [out.type_of(a), out.type, status], "mode = 86 : ui8, uplo = 76 : ui8"
        return write_call(out, target_of("syevd", out.type.dtype, LAPACK), [a], results, config, 2)


@define
class SingularValues(_Spectrum):
    """Those of the real matrices `a`, in descending order, by LAPACK."""

    def _of_finite(self, a: Array) -> Array:
        return np.asarray(np.linalg.svd(a, compute_uv=False))

    def _call(self, out: Emitter, a: Value, status: TensorType) -> tuple[Value, ...]:
        given = out.type_of(a)
        vectors = (given.with_shape((*status.shape, size, size)) for size in given.shape[-2:])
        results = [given, out.type, *vectors, status]
        return write_call(out, target_of("gesdd", given.dtype, LAPACK), [a], results, "mode = 78 : ui8", 2)

    def operands_for(self, draw: Choices, result: TensorType) -> Use:
        require(result.rank, "its result has an axis")
        *batch, count = result.shape
        sides = draw.choice([(count, count), (count + 1, count), (count, count + 1)])
        return [result.with_shape((*batch, *sides))], ()
