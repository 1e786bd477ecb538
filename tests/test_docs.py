"""The examples in the manual run. Those of the rule guide are in test_rules.py."""

import re
import shlex

import pytest

from egraph_xla.cli.main import main
from egraph_xla.errors import Error
from egraph_xla.tuning import tuner
from experiments.recipes import recipes, run_recipe
from tests.support import CHAIN, ROOT, chain, command, lower


@pytest.fixture
def no_device(monkeypatch):
    """The cost model then decides, so what an example prints does not rest on a timing."""

    def describe(target):
        raise Error(f"there is no {target}")

    monkeypatch.setattr(tuner, "describe", describe)


@pytest.mark.parametrize("page", ["README.md", "docs/usage.md", "docs/numerics.md", "docs/locking.md"])
def test_python_examples(page, tmp_path, monkeypatch, no_device):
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
    (tmp_path / "train.py").write_text("import jax")
    lines = re.findall(r"^egraph-xla (.*)", (ROOT / page).read_text(), re.M)
    assert lines
    for words in (shlex.split(line, comments=True) for line in lines):
        assert (command(*words).returncode if words[0] == "run" else main(words)) == 0


@pytest.mark.parametrize("library", ["Flax", "Equinox"])
def test_recipes_of_light_libraries(library):
    pytest.importorskip({"Flax": "flax.nnx", "Equinox": "equinox"}[library], exc_type=ImportError)
    untimed = recipes()[library].replace("install(", "install(tune=False, ")
    plain, ours = (run_recipe(untimed, optimized).result for optimized in (False, True))
    assert ours == pytest.approx(plain, rel=1e-4)


@pytest.mark.parametrize(
    "page", [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "rules/README.md"], ids=lambda own: own.name
)
def test_links_lead_somewhere(page):
    def anchors(path):
        return {
            re.sub(r"[^\w -]", "", own).lower().replace(" ", "-")
            for own in re.findall("^#+ (.*)", path.read_text(), re.M)
        }

    for file, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (file, anchor)
