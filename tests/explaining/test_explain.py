import json
import re

import jax

import egraph_xla
from tests.support import CHAIN, chain, jit, lower, optimize, used_rules, write_rule


def test_a_change_names_the_users_line_and_the_saving():
    line = chain.__code__.co_firstlineno + 1
    for function in (chain, jax.jit(chain), jit(chain)):
        text = str(egraph_xla.explain(function, *CHAIN))  # whether or not a timing lets the change be made
        assert f"support.py:{line}: regroup a chain of products, 1.8 MFLOP to 37.5 kFLOP" in text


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
    page = egraph_xla.explain(source).html
    assert "<img" not in page
    assert page.count("<script") == 2
    assert "innerHTML" not in page
    assert not re.search(r"(?:src|href)=\"|https?:", page)
    data = json.loads(re.search(r'application/json">(.*?)</script>', page, re.S)[1])
    assert data["changes"][0].startswith("<script>.py:")
    changed = [[node["op"] for node in data[side] if node["change"] == 0] for side in ("before", "after")]
    assert [names.count("DotGeneral") for names in changed] == [2, 2]
