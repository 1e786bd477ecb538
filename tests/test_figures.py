"""`make figures`, with made-up records in place of its timings."""

import os
import re
import sys
from pathlib import Path

import numpy as np

from experiments import calls, peer
from experiments.figures import plan
from experiments.figures.__main__ import PAGES, measured
from experiments.figures.tables import Tables
from tests.support import chain, lower, normal

RECORD = {"status": "ok", "speedup": 2.0, "first_calls": [1, 4], "jax": "1.2", "machine": "a", "vector_bits": 256}
RECORD |= {"failing": 1, "failed": 0, "calls": 9, "call": 1, "ops": 7, "warm": 0, "GB": 1, "error": 2}
RECORD |= {"name": "sin", "dtype": "float32"}


def step_that_needs(path):
    return {"process": os.getpid(), "text": Path(path).read_text()}


def test_a_run_keeps_what_was_measured_and_repeats_what_crashed(tmp_path):
    steps = [plan.Step(("own", name), step_that_needs, (str(tmp_path / name),)) for name in "ab"]
    (tmp_path / "a").write_text("first")
    before = measured(steps, {"own": sys.executable}, tmp_path)
    (tmp_path / "b").write_text("second")
    after = measured(steps, {"own": sys.executable}, tmp_path)
    assert (before["own/b"]["status"], after["own/b"]["text"], after["own/a"]) == ("failed", "second", before["own/a"])


def test_the_plan_fills_every_table_and_nothing_else(tmp_path):
    for name in (*plan.ORDINARY, "stepping"):
        (tmp_path / name).mkdir()
        (tmp_path / name / f"one_of_{name}.mlir").touch()
    records = {
        "/".join(key): RECORD | {"seconds": [[6, 3]] * 2 if "job" in key[1] else 5} for key, *_ in plan.steps(tmp_path)
    }
    records[f"oldest/{peer.NAME}/models/one_of_models"] = {"status": "differs"}
    pages = [(page.read_text(), Tables(records).written_into(page.read_text())) for page in PAGES]
    for before, after in pages:
        assert re.split("<!-- figures.*?end -->", before, flags=re.S) == re.split(
            "<!-- figures.*?end -->", after, flags=re.S
        )
        assert "-->\n<!--" not in after and "| 2.00x | 2.00x | 2.00x |" in after
    assert "| one_of_models | 2.00x | differs |" in after and "2.00x (2 of 3)" in after


def test_a_stored_program_becomes_a_function_with_its_values():
    args = normal(5, 4), normal(4, 3), normal(3)
    (found,) = calls.CONTENDERS["tune=False"](lower(chain, *args).as_text())(*args)
    np.testing.assert_allclose(found, chain(*args), rtol=1e-5)
