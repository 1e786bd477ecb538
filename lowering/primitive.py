"""A JAX primitive that calls a jaxpr, and hands the function that it lowers to a rewriter.

Under `jax.jit` it costs nothing per call, and JAX's transformations pass through it, so the gradient of an
optimized function is optimized too.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import ad, batching, mlir, partial_eval
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func

from egraph_xla.mlir import xla

xla.hide_from_tracebacks(__file__)


class Rewriter(Protocol):
    def rewrite(self, function: Any, context: Any, operands: Sequence[Any]) -> Any:
        """A function in the same module to call in place of `function`."""

    def skip(self, context: Any, reason: str) -> None: ...


def call(rewriter: Rewriter, function: Callable[..., Any], *args: Any, order: Sequence[Any] = ()) -> Any:
    """`function(*args)` as one use of the primitive. Values that it closes over become operands, in `order`."""
    traced, result_shape = jax.make_jaxpr(function, return_shape=True)(*args)
    ranks = {id(value): rank for rank, value in enumerate(order)}
    closed_over = sorted(range(len(traced.consts)), key=lambda at: ranks.get(id(traced.consts[at]), len(ranks)))

    def opened(*flat: Any) -> Any:
        given = dict(zip(closed_over, flat, strict=False))
        return jax.core.eval_jaxpr(traced.jaxpr, [given[at] for at in sorted(given)], *flat[len(closed_over) :])

    operands = [*(traced.consts[at] for at in closed_over), *jax.tree.leaves(args)]
    jaxpr = jax.make_jaxpr(opened)(*operands) if closed_over else traced
    return jax.tree.unflatten(
        jax.tree.structure(result_shape), _PRIMITIVE.bind(*operands, call_jaxpr=jaxpr, rewriter=rewriter)
    )


def _where(mask: Sequence[bool], items: Sequence[Any]) -> list[Any]:
    return [item for keep, item in zip(mask, items, strict=True) if keep]


def _merged(mask: Sequence[bool], picked: Sequence[Any], rest: Sequence[Any]) -> list[Any]:
    remaining = iter(picked)
    return [next(remaining) if keep else other for keep, other in zip(mask, rest, strict=True)]


def _lower(context: Any, *operands: Any, call_jaxpr: Any, rewriter: Rewriter, **_: Any) -> Any:
    lower_body = mlir.lower_fun(core.jaxpr_as_fun(call_jaxpr), multiple_results=True)
    if context.dim_var_values:
        rewriter.skip(context.module_context, "it has symbolic shapes or is lowered for several platforms")
        return lower_body(context, *operands)
    effects, module = list(context.tokens_in.effects()), context.module_context
    # Constants are copied in, so that rules can see them.
    varies = [not (isinstance(x, ir.OpResult) and x.owner.operation.name == "stablehlo.constant") for x in operands]
    inputs = [*map(context.tokens_in.get, effects), *_where(varies, operands)]
    input_types = [value.type for value in inputs]
    function = func.FuncOp("egraph_xla", (input_types, []), visibility="private", ip=module.ip)
    module.symbol_table.insert(function)
    block = function.add_entry_block()
    with ir.InsertionPoint(block):
        inner = context.replace(
            tokens_in=mlir.TokenSet(dict(zip(effects, block.arguments, strict=False))), tokens_out=None
        )
        copies = [x if flag else x.owner.operation.clone().result for flag, x in zip(varies, operands, strict=True)]
        results = lower_body(inner, *_merged(varies, list(block.arguments)[len(effects) :], copies))
        outputs = [*(inner.tokens_out.get(effect) for effect in effects), *results]
        func.ReturnOp(outputs)
    output_types = [value.type for value in outputs]
    function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(input_types, output_types))
    callee = rewriter.rewrite(function.operation, module, inputs)
    returned = list(func.CallOp(output_types, callee.attributes["sym_name"].value, inputs).results)
    if effects:
        context.set_tokens_out(mlir.TokenSet(dict(zip(effects, returned, strict=False))))
    return returned[len(effects) :]


def _run_eagerly(*operands: Any, call_jaxpr: Any, rewriter: Any) -> Any:
    if jax.config.jax_disable_jit:
        return core.jaxpr_as_fun(call_jaxpr)(*operands)
    return _jitted(call_jaxpr, rewriter)(*operands)


@functools.lru_cache(maxsize=256)
def _jitted(jaxpr: Any, rewriter: Rewriter) -> Any:
    return jax.jit(functools.partial(_PRIMITIVE.bind, call_jaxpr=jaxpr, rewriter=rewriter))


def _differentiate(primals: Sequence[Any], tangents: Sequence[Any], *, call_jaxpr: Any, rewriter: Rewriter) -> Any:
    """One call for the values and residuals, and a linear one for the tangents, which can be transposed."""
    varies = [not isinstance(tangent, ad.Zero) for tangent in tangents]
    has_tangent = [jax.numpy.issubdtype(aval.dtype, np.inexact) for aval in call_jaxpr.out_avals]

    def forward(*values: Any) -> Any:
        def of_varying(*varying: Any) -> Any:
            results = core.jaxpr_as_fun(call_jaxpr)(*_merged(varies, varying, values))
            return _where(has_tangent, results), results

        _, linear, results = jax.linearize(of_varying, *_where(varies, values), has_aux=True)
        return results, linear

    results, linear = call(rewriter, forward, *primals)
    pushed = call(rewriter, lambda linear, *inputs: linear(*inputs), linear, *_where(varies, tangents))
    return results, _merged(has_tangent, pushed, [ad.Zero(aval.to_tangent_aval()) for aval in call_jaxpr.out_avals])


def _transpose(cotangents: Sequence[Any], *operands: Any, call_jaxpr: Any, rewriter: Rewriter) -> Any:
    linear = [ad.is_undefined_primal(operand) for operand in operands]
    known = [not flag for flag in linear]

    def backward(residuals: Sequence[Any], cotangents: Sequence[Any]) -> Any:
        filled = _merged(known, residuals, operands)
        avals = [operand.aval for operand in _where(linear, operands)]
        return jax.linear_transpose(lambda *x: core.jaxpr_as_fun(call_jaxpr)(*_merged(linear, x, filled)), *avals)(
            cotangents
        )

    pulled = call(rewriter, backward, _where(known, operands), [ad.instantiate_zeros(c) for c in cotangents])
    return _merged(linear, pulled, [None] * len(operands))


def _batch(axis: Any, operands: Sequence[Any], dims: Sequence[Any], *, call_jaxpr: Any, rewriter: Rewriter) -> Any:
    batched, result_dims = xla.batch_jaxpr(call_jaxpr, axis, dims)
    return _PRIMITIVE.bind(*operands, call_jaxpr=batched, rewriter=rewriter), result_dims


def _drop_unused(used: list[bool], equation: Any) -> Any:
    if not any(used) and not equation.effects:
        return [False] * len(equation.invars), None
    whole = equation.params["call_jaxpr"]
    pruned, used_constants, used_inputs = partial_eval.dce_jaxpr_consts(whole.jaxpr, used)
    return used_inputs, equation.replace(
        invars=_where(used_inputs, equation.invars),
        outvars=_where(used, equation.outvars),
        params=equation.params | {"call_jaxpr": core.ClosedJaxpr(pruned, _where(used_constants, whole.consts))},
        effects=pruned.effects,
    )


def _define_primitive() -> Any:
    """From 0.11.2 JAX supplies the transformation rules of a call."""
    if hasattr(core, "create_call_primitive"):
        return core.create_call_primitive("egraph_xla")
    primitive = core.Primitive("egraph_xla")
    primitive.multiple_results = True
    primitive.def_impl(_run_eagerly)
    primitive.def_effectful_abstract_eval(lambda *_, call_jaxpr, rewriter: (call_jaxpr.out_avals, call_jaxpr.effects))
    ad.primitive_jvps[primitive] = _differentiate
    ad.primitive_transposes[primitive] = _transpose
    batching.fancy_primitive_batchers[primitive] = _batch
    partial_eval.dce_rules[primitive] = _drop_unused
    return primitive


_PRIMITIVE = _define_primitive()
xla.register_uncached_lowering(_PRIMITIVE, _lower)
