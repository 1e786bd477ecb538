import re
from unittest import mock

import pytest

import egraph_xla
from egraph_xla.checking import truth
from egraph_xla.checking.audit import audit
from egraph_xla.language import library
from egraph_xla.language.reference import reference
from tests.support import ROOT, write_rule


@pytest.mark.parametrize("check", egraph_xla.rule_checks(), ids=str)
def test_built_in_rule(check):
    with mock.patch.multiple(
        truth, _MOST_CASES=16, _CASES_PER_FILE=80, _FEWEST_CASES=6
    ):  # `rules check` draws far more
        check()


def test_audit_finds_nothing():
    batches = list(audit(library.select("fast", keeps_checks=True), 100))
    assert [finding for batch in batches for finding in batch.findings.values()] == []
    assert sum(batch.claims for batch in batches) > 1000


@pytest.mark.parametrize("right", ["(Add y x)", "(Reshape (Subtract x y) [(size x) 1])"])
def test_audit_names_a_false_rule(tmp_path, right):
    path = write_rule(tmp_path, f'(rewrite (Subtract x y) {right} :name "planted")')
    rules = library.select("exact", library.read_texts([path]))
    assert any("counterexample to `planted`" in batch.findings.get("planted", "") for batch in audit(rules, 50))


def test_reference_in_the_guide_is_current():
    guide = (ROOT / "rules/README.md").read_text()
    assert guide.endswith(reference()), "run `make docs`"


def test_worked_examples_of_the_guide(tmp_path, monkeypatch):
    guide = (ROOT / "rules/README.md").read_text()
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_rules/exact").mkdir(parents=True)
    for name, text in re.findall(r"`(my_rules/\S+\.egg)`:\n\n```lisp\n(.*?)```", guide, re.S):
        (tmp_path / name).write_text(text)
    assert [check.problems() for check in egraph_xla.rule_checks("my_rules")] == [[], []]
    names = {}
    for block in re.findall(r"```python\n(.*?)```", guide, re.S):
        exec(block, names)
