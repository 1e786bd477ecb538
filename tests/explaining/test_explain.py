import json
import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import egraph_xla
from egraph_xla.tuning.kernels import CompiledModule
from tests.support import CHAIN, chain, jit, lower, normal, optimize, used_rules, write_rule


def test_a_change_names_the_users_line_and_the_saving():
    line = chain.__code__.co_firstlineno + 1
    for function in (chain, jax.jit(chain), jit(chain)):
        text = str(egraph_xla.explain(function, *CHAIN))  # whether or not a timing lets the change be made
        assert f"support.py:{line}: regroup a chain of products, 33.7 MFLOP to 661 kFLOP" in text


def test_a_jitted_function_is_explained_with_its_own_options():
    assert egraph_xla.explain(jit(chain, numerics="exact"), *CHAIN).report.changes == []


def test_every_rule_has_a_status_and_a_reason(tmp_path):
    rules = """
    (rewrite (DotGeneral x y s p) (Negate (DotGeneral (Negate x) y s p)) :when ((= (rank y) 1)) :name "dearer" :ruleset late)
    (rewrite (DotGeneral x y s p) (DotGeneral x y s p) :when ((is-integer x)) :name "guarded")"""
    report = egraph_xla.explain(lower(chain, *CHAIN), rules=[write_rule(tmp_path, rules)], tune=False).report
    found = {rule.name: rule for rule in report.rules}
    statuses = [found[name].status for name in ("regroup-products", "dearer", "guarded", "add-zero")]
    assert statuses == ["used", "lost on cost", "never matched", "never matched"]
    assert "(is-integer x) refused" in found["guarded"].detail


def test_printed_terms_paste_into_a_rule(tmp_path):
    source = lower(lambda a, v: (a * 2).T.sum(0) + v, CHAIN[0], CHAIN[2])
    pattern = re.findall(r"\(let \S+ (.*)\) ;", egraph_xla.explain(source).terms)[-1]
    leaf = re.findall(r"arg\d", pattern)[-1]
    path = write_rule(tmp_path, f'(rewrite {pattern} {leaf} :name "pasted")')
    assert "pasted" in used_rules(optimize(source, rules=[path]).report)


def test_names_stay_text_in_the_page(tmp_path):
    source = tmp_path / "<img src=x onerror=alert(1)>.mlir"
    source.write_text(lower(chain, *CHAIN).as_text(debug_info=True).replace("support.py", "<script>.py"))
    page = egraph_xla.explain(source, tune=False).html
    assert "<img" not in page
    assert page.count("<script") == 2
    assert "innerHTML" not in page
    assert not re.search(r"(?:src|href)=\"|https?:", page)
    data = json.loads(re.search(r'application/json">(.*?)</script>', page, re.S)[1])
    assert data["changes"][0].startswith("<script>.py:")
    changed = [[node["op"] for node in data[side] if node["change"] == 0] for side in ("before", "after")]
    assert [names.count("DotGeneral") for names in changed] == [2, 2]


def layers(a, b, v, points):
    regrouped = a @ b @ v
    product = b @ a
    distances = ((points[:, None] - points) ** 2).sum(-1)
    factor = lax.linalg.eigh(a, symmetrize_input=False)[0]
    looped = lax.fori_loop(0, 500, lambda _, x: jnp.tanh(a @ x), v)
    return regrouped, product, distances, factor, looped


LAYERS = (normal(512, 512), normal(512, 512), normal(512), normal(512, 128))


def row_of(text, offset):
    (row,) = re.findall(rf"^\d+% .* test_explain.py:{layers.__code__.co_firstlineno + offset} .*", text, re.M)
    return row


def test_each_hot_spot_says_what_was_done_or_why_not():
    explanation = egraph_xla.explain(layers, *LAYERS, tune=False)
    text = str(explanation)
    assert text.startswith("layers: predicted")
    assert "done: regroup a chain of products" in row_of(text, 1)
    assert "near the machine's peak" in row_of(text, 2)
    assert "never matched" not in text
    assert len(text.splitlines()) < 25 < explanation.details.count("never matched")
    assert 'needs numerics="standard"' in row_of(
        str(egraph_xla.explain(layers, *LAYERS, tune=False, numerics="exact")), 1
    )


def test_a_profile_gives_each_kernel_a_line():
    found = egraph_xla.explain(layers, *LAYERS, tune=False, profile=True)._hot_spots
    spots = {int(s.source.split(":")[1]) - layers.__code__.co_firstlineno: s for s in found.spots if ":" in s.source}
    assert (found.failure, found.assigned) == ("", pytest.approx(1))
    assert all(spots[offset].seconds_after > 0 for offset in range(1, 6))
    assert "opaque to rules: stablehlo.custom_call" in spots[4].note


def test_a_program_with_effects_is_not_run_for_a_profile():
    seen = []
    explanation = egraph_xla.explain(lambda x: (jax.debug.callback(seen.append, x), x @ x)[1], CHAIN[0], profile=True)
    assert ("predicted (it could not be run: it has callbacks" in str(explanation), seen) == (True, [])


def test_kernels_go_by_their_heavy_op_and_copies_by_their_user():
    module = CompiledModule("""
%fused (p: f32[4]) -> f32[] {
  %p = f32[4]{0} parameter(0)
  %sum = f32[] reduce(%p, %p), dimensions={0}, metadata={op_name="source_line_1"}
  ROOT %log = f32[] log(%sum), metadata={op_name="source_line_2"}
}
ENTRY %main (x: f32[4]) -> f32[] {
  %x = f32[4]{0} parameter(0)
  %copy = f32[4]{0} copy(%x)
  %lost = f32[4]{0} iota(), iota_dimension=0
  ROOT %fusion = f32[] fusion(%copy), kind=kLoop, calls=%fused, metadata={op_name="source_line_2"}
}""")
    assert [module.tag_of(name) for name in ("fusion", "copy", "lost")] == [1, 1, None]


def test_a_keyword_is_the_functions_own_if_it_has_one_of_that_name():
    def function(a, b, *, target, **more):
        return a @ b @ target + more["inputs"]

    explanation = egraph_xla.explain(
        function, *CHAIN[:2], target=CHAIN[2], inputs=CHAIN[2], numerics="fast", tune=False
    )
    assert (explanation.report.numerics, "regroup-products" in used_rules(explanation.report)) == ("fast", True)


def test_a_transformed_function_does_not_inherit_options():
    gradient = jax.grad(jit(lambda v: v.sum(), numerics="exact"))
    assert egraph_xla.explain(gradient, CHAIN[2]).report.numerics == "standard"


def test_a_function_is_timed_with_its_arguments_and_names_stay_text_in_a_notebook():
    def function(a, b, v):
        return a @ b @ v

    function.__name__ = "<b>bold"
    timed = egraph_xla.bench(function, *CHAIN, seconds=0.05, tune=False, numerics="fast")
    assert (timed.status, timed.report.numerics) == ("ok", "fast")
    assert egraph_xla.bench(function, *CHAIN, against=lambda a, b, v: b @ a @ v, seconds=0.05).status == "wrong"
    for shown in (timed, timed.report, egraph_xla.explain(function, *CHAIN, tune=False)):
        html = shown._repr_html_()
        assert ("&lt;b&gt;bold" in html, "<b>" in html, "<table" in html) == (True, False, True)
