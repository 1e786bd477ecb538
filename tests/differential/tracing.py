"""A random term as a JAX function, inside control flow and under a gradient."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax._src.lax.linalg import lu_solve

from egraph_xla.checking.oracle import accumulates
from egraph_xla.ir import einsum
from egraph_xla.ir.dtypes import DTYPES, float_info, is_inexact
from egraph_xla.ops import OPS
from egraph_xla.ops.reduction import initial_value

LAX_NAMES = {
    "Subtract": "sub", "Multiply": "mul", "Divide": "div", "Remainder": "rem", "Power": "pow", "Negate": "neg",
    "Maximum": "max", "Minimum": "min", "And": "bitwise_and", "Or": "bitwise_or", "Xor": "bitwise_xor",
    "Not": "bitwise_not", "Exponential": "exp", "ExponentialMinusOne": "expm1", "LogPlusOne": "log1p", "Sine": "sin",
    "Cosine": "cos", "RoundNearestAfz": "round", "Reverse": "rev",
}  # fmt: skip


def in_lax(op):
    return getattr(lax, LAX_NAMES.get(op) or OPS[op].mlir_names[0].split(".")[1])


def gather(x, indices, xs, index_labels, result):
    for label in einsum.among(xs, index_labels):
        rest = [einsum.without(labels, [label]) for labels in (xs, index_labels, result)]
        axes = [labels.index(label) for labels in (xs, index_labels, result)]
        return jax.vmap(lambda *pair, rest=rest: gather(*pair, *rest), tuple(axes[:2]), axes[2])(x, indices)
    axis = xs.index(*einsum.without(xs, result))
    produced = (*xs[:axis], *index_labels, *xs[axis + 1 :])
    return jnp.take(x, indices, axis, mode="clip").transpose(einsum.positions(result, produced))


def scatter_add(x, indices, updates, spec):
    _, (label,), own = einsum.parse(spec)
    return x + jax.ops.segment_sum(jnp.moveaxis(updates, own.index(label), 0), indices, len(x))


def scatter_each(x, indices, updates, spec):
    axis = spec.index(*einsum.without(*einsum.parse(spec)[::2]))
    write = jax.vmap(lambda row, at, new: row.at[at].set(new, mode="drop", wrap_negative_indices=False))
    return jnp.moveaxis(write(jnp.moveaxis(x, axis, 1), indices, updates), 1, axis)


SCATTERS = {"Set": "set", "Add": "add", "Multiply": "multiply", "Maximum": "max", "Minimum": "min"}


def scatter(x, indices, updates, spec, combiner, *_):
    _, (label,), own = einsum.parse(spec)
    rows = jnp.moveaxis(updates, own.index(label), 0)
    return getattr(x.at[indices], SCATTERS[combiner])(rows, mode="drop", wrap_negative_indices=False)


def gather_blocks(x, starts, blocks, sizes):
    return lax.gather(x, starts, lax.GatherDimensionNumbers(blocks[0], blocks[1], blocks[4]), sizes, mode="clip")


def scatter_blocks(x, starts, updates, blocks, combiner, *_):
    function = {"Set": lax.scatter, "Add": lax.scatter_add, "Maximum": lax.scatter_max}[combiner]
    return function(x, starts, updates, lax.ScatterDimensionNumbers(blocks[0], blocks[1], blocks[4]), mode="drop")


def triangular_solve(a, b, triangle, transposed, left, _):
    flags = {"lower": "lower" in triangle, "unit_diagonal": "unit" in triangle}
    return lax.linalg.triangular_solve(a, b, left_side=left, transpose_a=transposed, **flags)


def search_sorted(table, queries, _, direction):
    return jnp.searchsorted(table, queries, "left" if direction == "LE" else "right").astype(np.int32)


def convolution(x, w, layout, window, groups, _):
    strides, low, high, spread, gaps = window
    numbers = tuple(map("".join, einsum.parse(layout.translate(str.maketrans("bfio", "NCIO")))))
    return lax.conv_general_dilated(x, w, strides, list(zip(low, high, strict=True)), spread, gaps, numbers, *groups)


TRANSLATIONS = {
    "Constant": lambda literal: jnp.asarray(literal.array),
    "Iota": lambda dtype, shape, axis: lax.broadcasted_iota(DTYPES[dtype].numpy, shape, axis),
    "BroadcastInDim": lambda x, axes, shape: lax.broadcast_in_dim(x.transpose(np.argsort(axes)), shape, sorted(axes)),
    "Concatenate": lambda x, y, axis: lax.concatenate([x, y], axis),
    "Pad": lambda x, fill, *amounts: lax.pad(x, fill, list(zip(*amounts, strict=True))),
    "Convert": lambda x, dtype: x.astype(DTYPES[dtype].numpy),
    "BitcastConvert": lambda x, dtype: lax.bitcast_convert_type(x, DTYPES[dtype].numpy),
    "Compare": lambda x, y, direction: getattr(lax, direction.lower())(x, y),
    "RoundNearestEven": jnp.rint,
    "Reduce": lambda x, combiner, axes: lax.reduce(x, initial_value(combiner, x), in_lax(combiner), axes),
    "ReduceWindow": lambda x, combiner, sizes, strides, *padding: lax.reduce_window(
        x, initial_value(combiner, x), in_lax(combiner), sizes, strides, list(zip(*padding, strict=True))
    ),
    "DotGeneral": lambda x, y, spec, precision: jnp.einsum(spec, x, y, precision=precision.lower()),
    "Convolution": convolution,
    "Gather": lambda x, indices, spec: gather(x, indices, *einsum.parse(spec)),
    "ScatterAdd": scatter_add,
    "ScatterEach": scatter_each,
    "Scatter": scatter,
    "GatherBlocks": gather_blocks,
    "ScatterBlocks": scatter_blocks,
    "DynamicUpdateBlock": lambda x, update, starts: lax.dynamic_update_slice(x, update, starts),
    "Cholesky": lambda a, _: lax.linalg.cholesky(a, symmetrize_input=False),
    "Lu": lambda a, _: lax.linalg.lu(a),
    "LuSolve": lambda factors, order, b, transposed, _: lu_solve(factors, order, b, int(transposed)),
    "TriangularSolve": triangular_solve,
    "SearchSorted": search_sorted,
    "DynamicSlice": lambda x, start, axis, size: lax.dynamic_slice_in_dim(x, start, size, axis),
    "DynamicUpdateSlice": lax.dynamic_update_slice_in_dim,
    "Sort": jnp.sort,
    "ArgSort": lambda x, axis: jnp.argsort(x, axis, dtype=np.int32),
    "SortByKeys": lambda arrays, count, axis, stable: lax.sort(tuple(arrays), axis, stable, count),
    "Eigenvalues": lambda a: lax.linalg.eigh(a, symmetrize_input=False)[1],
    "SingularValues": lambda a: lax.linalg.svd(a, compute_uv=False),
    "SortBy": lambda keys, values, axis, stable: lax.sort((keys, *values), axis, stable),
    "Part": lambda results, position: results[position],
    "ArgMax": lambda x, axis, dtype: lax.argmax(x, axis, DTYPES[dtype].numpy),
    "ArgMin": lambda x, axis, dtype: lax.argmin(x, axis, DTYPES[dtype].numpy),
    "Fft": lambda x, transform, lengths: lax.fft(x, transform.lower(), lengths),
    "WideDot": lambda x, y, spec, dtype, _: jnp.einsum(spec, x, y, preferred_element_type=DTYPES[dtype].numpy),
    "GatherPoints": lambda x, points: x[tuple(points[..., axis].clip(0, n - 1) for axis, n in enumerate(x.shape))],
}


def as_function(case, noise=None):
    """With `noise`, each float that is read or computed is off by a few ulp, and a zero sum has either sign."""

    def perturbed(x, term):
        if noise is None or not is_inexact(term.type.dtype):
            return x
        errors = noise.uniform(-3, 3, term.type.shape)
        x = x * np.asarray(1 + float(float_info(term.type.dtype).eps) * errors).astype(x.dtype)
        # Unlike a choice between two zeros, this keeps the gradient.
        return jnp.where(errors < 0, -(0 - x), x + 0) if term.op and accumulates(term) else x

    def function(*arguments):
        values = {term: perturbed(x, term) for term, x in zip(case.inputs.values(), arguments, strict=True)}
        for part in case.root.new_parts(set()):
            translation = TRANSLATIONS.get(part.op) or in_lax(part.op)
            values[part] = perturbed(
                translation(*OPS[part.op].grouped([values[arg] for arg in part.args]), *part.attrs), part
            )
        return values[case.root]

    return function


def scanned(function, step, x, *others):
    def body(total, row):
        result = function(row, *others)
        return (total + result if result.dtype != bool else total | result), result

    first = jnp.zeros_like(jax.eval_shape(function, x, *others))
    total, results = lax.scan(body, first, jnp.stack([x, jnp.flip(x), jnp.roll(x, step)]))
    return jnp.concatenate([total[None], results])


def looped(function, step, x, *others):
    first = jnp.zeros_like(jax.eval_shape(function, x, *others))
    return lax.fori_loop(0, step + 1, lambda _, state: (jnp.flip(state[0]), function(state[0], *others)), (x, first))[1]


def branched(function, step, x, *others):
    return lax.switch(step, [lambda: function(jnp.flip(x), *others), lambda: function(x, *others)])


def straight(function, _, *arguments):
    return function(*arguments)


def with_gradient(function, *arguments):
    """The value, then the gradient of a weighted sum of it for each inexact argument."""
    result, pull = jax.vjp(function, *arguments)
    weights = (np.arange(result.size).reshape(result.shape) % 3 + 1).astype(result.dtype)
    return [result, *(gradient for gradient in pull(weights) if gradient.dtype != jax.dtypes.float0)]
