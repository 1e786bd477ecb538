"""The helper for pytest, `diff`, and reports that say what is so."""

import json
from dataclasses import replace
from functools import partial

import jax.numpy as jnp
import pytest

import egraph_xla
from egraph_xla.cli.main import main
from egraph_xla.testing import assert_optimized
from tests.support import CHAIN, chain, jit, lower, normal, optimize, used_rules, write_rule

LARGE = normal(400, 400), normal(400, 400), normal(400)


def test_the_helper_passes_and_gives_the_report():
    fast = egraph_xla.jit(lambda power, *args: chain(*args) ** power, static_argnums=0)
    report = assert_optimized(fast, 2, *LARGE, fired="regroup-products")
    assert (report.tuning, fast.reports) == (None, [])


@pytest.mark.filterwarnings("ignore:egraph_xla")
@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"fired": "half-power"}, "`half-power` did not fire: never matched"),
        ({"fired": "regroup-products", "disable": "support.py"}, "did not fire: disabled at support.py:"),
        ({"fired": "no-such"}, "unknown or off"),
        ({"time_limit": 1e-6}, "it fell back: .*time limit"),
        ({"expected": chain(*LARGE) * 1.01}, r"result differs in \d+ of 400 places; at \[\d+\] it is"),
    ],
)
def test_the_helper_says_why_it_fails(options, why):
    with pytest.raises(AssertionError, match=why):
        assert_optimized(chain, *LARGE, **options)


def test_the_helper_catches_a_false_rule(tmp_path):
    rules = write_rule(tmp_path, '(rewrite (Cbrt x) x :name "false-root")')
    with pytest.raises(AssertionError, match=r"(?s)result\['root'\] differs.*test_regressions.py:\d+.*false-root"):
        assert_optimized(jit(lambda x: {"root": jnp.cbrt(x)}, rules=rules), normal(9))


def diff(capsys, *files):
    return main(["diff", *map(str, files)]), capsys.readouterr()


def test_diff_fails_only_where_a_report_lost_a_change(tmp_path, capsys):
    report = optimize(lower(chain, *LARGE)).report
    moved = replace(report, changes=[replace(own, source="moved.py:1") for own in report.changes])
    files = [tmp_path / f"{name}.json" for name in ("old", "moved", "lost")]
    for path, own in zip(files, (report, moved, optimize(lower(chain, *LARGE), numerics="exact").report), strict=True):
        path.write_text(own.to_json())
    assert [diff(capsys, *pair)[0] for pair in (files[:2], files[::-2])] == [0, 0]
    status, printed = diff(capsys, *files[::2])
    assert (status, "lost regroup-products at support.py:" in printed.out) == (1, True)
    summaries = [
        {"format": 1, "programs": [{"function": "f", "shapes": [], "report": own}]} for own in (report.to_dict(), None)
    ]
    for path, summary in zip(files, summaries, strict=False):
        path.write_text(json.dumps(summary))
    assert diff(capsys, *files[:2])[0] == 1
    assert "lost.json: it is a report, but" in diff(capsys, *files[::2])[1].err


def test_diff_holds_an_edited_function_against_its_old_entry(lock, tmp_path, capsys):
    jit(lambda a, b, v: a @ b @ v, lock=lock)(*LARGE)
    (old := tmp_path / "old.lock").write_text(lock.read_text())
    jit(lambda a, b, v: a @ b @ v + 1, lock=lock)(*LARGE)
    assert diff(capsys, old, lock)[0] == 0
    jit(lambda a, b, v: jnp.tanh(a @ b) @ v, lock=lock)(*LARGE)
    assert diff(capsys, old, lock)[0] == 1
    lock.write_text("{\n<<<<<<< HEAD")
    assert "egraph.lock: not a report or a lock file: line 2 has a merge conflict" in diff(capsys, old, lock)[1].err


def test_explain_describes_the_program_that_runs(monkeypatch):
    monkeypatch.setenv("EGRAPH_XLA_CACHE_BYTES", "0")
    fast = egraph_xla.jit(partial(chain))
    fast(*LARGE)
    with monkeypatch.context() as patched:
        patched.setattr("egraph_xla.pipeline.tune", lambda _: pytest.fail("it was decided afresh"))
        explanation = egraph_xla.explain(fast, *LARGE)
    assert explanation.report is fast.reports[0]
    assert all(own.rules[0] in explanation.details for own in fast.reports[0].changes)


def test_explain_says_that_a_program_is_not_hot_yet():
    assert "until it is hot" in str(egraph_xla.explain(jit(partial(chain), when="hot"), *CHAIN))


def test_a_change_that_saves_nothing_is_not_listed():
    def pull(phase, coupling):
        return (coupling * jnp.sin(phase[None, :] - phase[:, None])).sum(1)

    assert optimize(lower(pull, normal(512), normal(512, 512)), disable="functions").report.changes == []


def test_what_xla_does_itself_counts_as_unchanged():
    program = lower(lambda x: jnp.tanh(x.T.T * 1), normal(300, 200))
    assert used_rules(optimize(program).report)
    report = egraph_xla.optimize(program).report
    assert (report.changes, {own.verdict for own in report.declined}) == ([], {"same program"})
    assert "unchanged" in report._repr_html_()
