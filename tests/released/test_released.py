"""Each release has a folder here with its surface, and with files as it wrote or read them."""

import json
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import egraph_xla
from egraph_xla.benchmarks.reading import read_records
from egraph_xla.costs.constants import read_constants
from egraph_xla.search.settings import make_settings
from egraph_xla.testing import assert_optimized
from tests.released.surface import surface
from tests.support import CHAIN, ROOT, chain, lower, normal

pytestmark = pytest.mark.parametrize(
    "release", [path.parent for path in Path(__file__).parent.glob("*/surface.json")], ids=lambda path: path.name
)
DELETED_RULES = set(re.findall(r"The rule `([\w-]+)` is gone", (ROOT / "CHANGELOG.md").read_text()))
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16"]


def recoded(path, encoding, folder):
    (folder / path.name).write_text(path.read_text(), encoding)
    return folder / path.name


def test_nothing_has_left_the_surface(release):
    now = surface()
    for topic, then in json.loads((release / "surface.json").read_text()).items():
        assert [item for item in then if item not in (*now[topic], *DELETED_RULES)] == [], topic
        positional = [item for item in then if "POSITIONAL" in item]
        assert now[topic][: len(positional)] == positional, topic


def test_every_rule_and_rule_file_can_still_be_named(release):
    stored = json.loads((release / "surface.json").read_text())
    stored["rules"] = [name for name in stored["rules"] if name not in DELETED_RULES]
    names = stored["rules"] + stored["rule files"]
    assert {rule.name for rule in make_settings(disable="*", enable=names).rules()} >= set(stored["rules"])
    assert {rule.name for rule in make_settings("fast", disable=names).rules()}.isdisjoint(stored["rules"])


def test_its_rule_file_passes_the_checks(release):
    count = (release / "rules.egg").read_text().count(":name")
    assert [check.problems() for check in egraph_xla.rule_checks(release / "rules.egg")] == [[]] * count


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_its_rule_file_still_rewrites(release, encoding, tmp_path):
    def function(x, y):
        return jnp.cbrt(x).max(2), jnp.floor(jnp.ceil(y))

    rules = recoded(release / "rules.egg", encoding, tmp_path)
    assert_optimized(
        function, normal(64, 1, 512), normal(9), rules=rules, fired=["root-after-extremum", "floor-of-whole"]
    )


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_its_costs_are_used_whole(release, encoding, tmp_path):
    stored, path = json.loads((release / "costs.json").read_text()), recoded(release / "costs.json", encoding, tmp_path)
    assert read_constants("gpu", path).items() >= stored["nanoseconds"].items()
    large = [jax.ShapeDtypeStruct((4096,) * own.ndim, own.dtype) for own in CHAIN]
    assert egraph_xla.optimize(lower(chain, *large), costs=path, strict=True, tune=False).report.changes


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_its_timings_open_whole(release, encoding, tmp_path):
    (stored,) = json.loads((release / "timings.json").read_text())["measurements"]
    (from_json,), (from_csv,) = (
        read_records(recoded(path, encoding, tmp_path)) for path in sorted(release.glob("timings.*"))[::-1]
    )
    assert from_json.items() >= stored.items()
    assert {name: type(from_csv[name]) for name in stored} == {name: type(value) for name, value in stored.items()}


def test_its_report_opens_whole(release):
    text = (release / "report.json").read_text()
    assert json.loads(egraph_xla.Report.from_json(text).to_json()).items() >= json.loads(text).items()
