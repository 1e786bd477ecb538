"""The examples in the manual run. Those of the rule guide are in test_rules.py."""

import re
import shlex

import pytest

from egraph_xla.cli.main import main
from tests.support import CHAIN, ROOT, chain, lower


@pytest.mark.parametrize("page", ["README.md", "docs/usage.md", "docs/numerics.md"])
def test_python_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks, names = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S), {}
    assert blocks
    for block in blocks:
        exec(block, names)


@pytest.mark.parametrize("page", ["README.md", "docs/usage.md"])
def test_commands(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    for name in ("model.hlo", "models/model.hlo"):
        (tmp_path / name).write_text(lower(chain, *CHAIN).as_text("hlo"))
    lines = re.findall(r"^egraph-xla (.*)", (ROOT / page).read_text(), re.M)
    assert lines
    assert [main(shlex.split(line, comments=True)) for line in lines] == [0] * len(lines)
