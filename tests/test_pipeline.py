"""Control flow, ops that are not modelled, and options."""

import json
import os
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import egraph_xla
from tests.support import (
    CHAIN,
    chain,
    command,
    fast_path,
    lower,
    normal,
    ops,
    optimize,
    optimized,
    used_rules,
    write_rule,
)


def loop_body(text):
    return text[text.index("} do {") :]


def test_calls_are_inlined_and_keep_their_names():
    inner = jax.jit(lambda a, b: jnp.tanh(a) @ b)
    result = optimized(lambda a, b, v: inner(a, b) @ v, *CHAIN)
    assert "call" not in re.sub(r"callsite|#loc.*", "", result.stablehlo)
    assert "regroup-products" in used_rules(result.report)
    assert re.search(r'op_name="jit\(<lambda>\)/jit\(<lambda>\)/tanh"', result.hlo)
    assert "test_pipeline.py" in result.stablehlo


def test_a_loop_body_is_optimized():
    result = optimized(
        lambda a, b, v: lax.fori_loop(0, 3, lambda _, s: (jnp.tanh(s[0]), jnp.tanh(s[0] @ b @ s[1])), (a, v)),
        *CHAIN,
        tolerance=1e-2,
    )
    assert "(tensor<256x256xf32>, tensor<256x256xf32>) -> tensor<256x256xf32>" not in fast_path(result.stablehlo)


def test_invariant_work_leaves_the_loop():
    result = optimized(
        lambda a, v: lax.fori_loop(0, 50, lambda _, v: 0.5 * v + jnp.tanh(a).sum(0), v), CHAIN[0], CHAIN[2]
    )
    assert "tanh" in ops(result.stablehlo)
    assert "tanh" not in ops(loop_body(result.stablehlo))


def test_work_on_a_scanned_input_is_batched():
    def scan(w, xs):
        return lax.scan(lambda h, x: (jnp.tanh(h + x @ w), None), jnp.zeros(256), xs)[0]

    result = optimized(scan, normal(256, 256) / 16, normal(40, 256))
    assert "dot_general" not in ops(loop_body(result.stablehlo))


@pytest.mark.parametrize("index", [-1, 0, 1, 7])
def test_branches_are_optimized_and_keep_their_work(index):
    def branching(i, a, b, v):
        return lax.switch(i, [lambda: a @ b @ v, lambda: jnp.sin(a) @ v, lambda: v])

    result = optimized(branching, np.int32(index), *CHAIN)
    assert "regroup-products" in used_rules(result.report)
    assert not {"sine", "dot_general"} & set(ops(result.stablehlo.split("stablehlo.case")[0]))


def test_nested_control_flow_with_a_gradient():
    def nested(a, b, v):
        def step(carry, x):
            inner = lax.cond(
                x > 0, lambda: jnp.tanh(a @ b @ carry / 256), lambda: lax.fori_loop(0, 2, lambda i, c: c * x + i, carry)
            )
            return inner, inner.sum()

        return lax.scan(step, v, jnp.array([1.0, -0.5, 2.0]))[1].sum()

    assert optimized(jax.grad(nested, (0, 2)), *CHAIN, tolerance=1e-3).report.changes


def test_unmodelled_ops_pass_through():
    def mixed(a, b, v):
        w = a @ b @ v
        factor = jnp.linalg.cholesky(a @ a.T + 256 * jnp.eye(256))
        return (
            jnp.fft.rfft(w),
            lax.top_k(w, 3),
            lax.erf(w),
            w.at[jnp.array([1, 1])].mul(2.0),
            jnp.argmax(w),
            factor,
            lax.reduce_precision(v, 5, 4),
        )

    result = optimized(mixed, *CHAIN)
    assert {"fft", "top_k", "erf", "scatter", "custom_call", "reduce_precision"} <= set(ops(result.stablehlo))
    assert "regroup-products" in used_rules(result.report)


def test_effects_and_attributes_survive_in_order():
    calls = "".join(
        f'stablehlo.custom_call @effect{n}(%y) {{has_side_effect = true, backend_config = "{n}"}} : (tensor<2xf32>) -> ()\n'
        for n in (2, 1, 2)
    )
    text = f"""module @m attributes {{my.flag = 3}} {{ func.func @main(%x: tensor<2xf32> {{my.arg}}) -> (tensor<2xf32> {{my.result}}) {{
      %0 = stablehlo.negate %x : tensor<2xf32>
      %y = stablehlo.negate %0 : tensor<2xf32>
      {calls}
      %z = stablehlo.convert %y {{mhlo.sharding = "{{replicated}}"}} : tensor<2xf32>
      return %z : tensor<2xf32> }} }}"""
    output = optimize(text, strict=True).stablehlo
    assert re.findall(r'@effect(\d)\(%arg0\) \{backend_config = "\1"', output) == ["2", "1", "2"]
    assert all(word in output for word in ("my.flag = 3", "my.arg", "my.result", "{replicated}"))
    assert "negate" not in output


def test_empty_tensors():
    optimized(lambda a, b: (a @ b, a.sum(1), jnp.concatenate([a, a.T.T]), jnp.pad(b, 1)), normal(3, 0), normal(0, 4))


def test_a_rule_that_changes_a_shape_is_left_out_and_named(tmp_path):
    path = write_rule(
        tmp_path,
        '(rewrite (DotGeneral x y _ _) y :when ((!= (shape x) (shape y))) :name "fine")\n(rewrite (Tanh x) (Reduce x Add [0]) :name "bad")',
    )
    result = optimize(lower(jnp.tanh, normal(3)), rules=[path])
    assert result.report.fallback is None
    assert "`bad`" in result.report.warnings[0]


def test_rules_switch_by_name_and_by_file():
    for disable in ("regroup-products", "contractions.egg", "standard/*"):
        assert optimized(chain, *CHAIN, disable=disable).report.changes == []
    assert used_rules(optimized(chain, *CHAIN, disable="*", enable=["regroup-products"]).report) == {"regroup-products"}
    with pytest.raises(egraph_xla.RuleError, match="did you mean `regroup-products`"):
        optimize(lower(chain, *CHAIN), disable="regroup-product")


def test_a_users_folder_has_tiers(tmp_path):
    write_rule(tmp_path, '(rewrite (Sine x) x :name "small-angle")', "fast")
    for numerics, count in (("standard", 1), ("fast", 0)):
        result = optimize(lower(jnp.sin, normal(3)), numerics=numerics, rules=[tmp_path / "rules"])
        assert ops(result.stablehlo)["sine"] == count


def test_costs_come_from_a_file(tmp_path):
    costs = tmp_path / "costs.json"
    costs.write_text(json.dumps({"format": 1, "nanoseconds": {"vector_product": 1e6, "reduced": 1e6}}))
    assert optimized(chain, *CHAIN, costs=costs).report.changes == []
    costs.write_text("[]")
    with pytest.raises(egraph_xla.InputError, match=r"costs\.json"):
        optimize(lower(chain, *CHAIN), costs=costs)


def test_output_is_the_same_for_any_hash_seed(tmp_path):
    def model(x, y, w):
        return jax.nn.softmax(((x[:, None] - y) ** 2).sum(-1) @ w @ w.T).sum(0)[:3]

    source = tmp_path / "in.mlir"
    source.write_text(
        lower(jax.grad(lambda *a: model(*a).sum()), normal(200, 3), normal(100, 3), normal(100, 9)).as_text()
    )
    outputs = {command("optimize", source, "--no-tune", env=os.environ | {"PYTHONHASHSEED": n}).stdout for n in "12"}
    assert len(outputs) == 1
    assert "func.func" in outputs.pop()


def test_a_mask_stays_in_the_loop_beside_its_product():
    def function(mask, x):
        return lax.fori_loop(0, 3, lambda _, x: jnp.sin(mask.astype(x.dtype) * x), x)

    text = optimized(function, normal(64) > 0, normal(64), numerics="exact").stablehlo
    assert text.index("stablehlo.while") < text.index("stablehlo.convert")
