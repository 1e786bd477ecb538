"""Finding the change that hurt, and avoiding it by its line."""

import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src import compiler

import egraph_xla
from egraph_xla.locking.bisection import fewest_failing
from tests.support import command, jit, normal, used_rules, write_rule

X = normal(64)
FALSE_RULE = '(rewrite (Cbrt x) x :name "false-root")'


@pytest.fixture
def model(tmp_path):
    """Thirty changes, one on each line. That of line 19 is by the false rule."""
    lines = [f"    -(-x[{at}:])," if at != 15 else "    jnp.cbrt(x)," for at in range(30)]
    source = "\n".join(["import jax.numpy as jnp", "def f(x):", "  return [", *lines, "  ]\n"])
    (path := tmp_path / "model.py").write_text(source)
    return path


@pytest.mark.parametrize("culprits", [{0}, {29}, {7}, {3, 20}, {0, 1, 29}])
def test_it_finds_exactly_the_changes_that_fail_together(culprits):
    runs = []
    assert fewest_failing(range(30), lambda own: runs.append(1) or culprits <= set(own)) == sorted(culprits)
    assert len(runs) <= 1 + 6 * len(culprits)


def test_one_false_rule_among_thirty_changes(model, tmp_path, monkeypatch, capsys):
    function, rules = runpy.run_path(model)["f"], write_rule(tmp_path, FALSE_RULE)
    fast, x, compiles = jit(function, rules=rules, donate_argnums=0), jnp.asarray(X), []
    fast(x.copy())
    original = compiler.backend_compile_and_load
    monkeypatch.setattr(compiler, "backend_compile_and_load", lambda *a, **k: compiles.append(1) or original(*a, **k))
    found = egraph_xla.bisect(fast, x, good=lambda result: np.testing.assert_allclose(result[15], np.cbrt(X), 1e-5))
    assert [(own.source, own.rules) for own in found.changes] == [("model.py:19", ["false-root"])]
    assert (found.among, found.runs <= 12, len(compiles) <= 12, x.is_deleted()) == (30, True, True, False)
    assert "disable=['model.py:19']" in capsys.readouterr().out
    mended = jit(function, rules=rules, disable=found.disable)
    np.testing.assert_allclose(mended(X)[15], np.cbrt(X), 1e-5)
    report = mended.reports[0]
    assert (len(report.changes), [(own.source, own.verdict) for own in report.declined]) == (
        29,
        [("model.py:19", "disabled")],
    )


def test_it_says_when_no_change_is_to_blame():
    assert egraph_xla.bisect(lambda x: x * 1, X, good=lambda _: True, tune=False).changes == []
    with pytest.raises(egraph_xla.Error, match="under plain JAX too"):
        egraph_xla.bisect(lambda x: x * 1, X, good=lambda _: False, tune=False)


def test_the_command_bisects_a_script(tmp_path):
    (script := tmp_path / "job.py").write_text(
        "import jax, jax.numpy as jnp\n"
        "root = jax.jit(lambda x: jnp.cbrt(jnp.tanh(x @ x)))\n"
        "assert root(jnp.full((300, 300), 0.01))[0, 0] > 0.3"
    )
    done = command("bisect", "--no-tune", "--rules", write_rule(tmp_path, FALSE_RULE), script)
    assert (done.returncode, "false-root" in done.stdout, "--disable job.py:2" in done.stdout) == (0, True, True)


@pytest.mark.parametrize(
    ("name", "changed"),
    [("lines.py:2", {5}), ("lines.py:4", {5}), ("lines.py:5", {2}), ("lines.py", set()), ("other/lines.py", {2, 5})],
)
def test_a_line_covers_what_it_calls_and_a_file_all_its_lines(tmp_path, name, changed):
    source = "def twice(x):\n  return -(-x)\ndef f(x, y):\n  first = twice(x)\n  return first, -(-y)"
    (path := tmp_path / "lines.py").write_text(source)
    (fast := jit(runpy.run_path(path)["f"], disable=name))(X, X)
    assert {own.source for own in fast.reports[0].changes} == {f"lines.py:{line}" for line in changed}


def test_a_line_is_kept_from_transforms_and_kernels_too(tmp_path):
    source = "from jax import lax\ndef f(x):\n  return lax.fori_loop(0, 999, lambda i, x: x * x[::-1] + x.sum(), x)"
    (path := tmp_path / "loop.py").write_text(source)
    function, x = runpy.run_path(path)["f"], np.arange(7)
    for disable in ((), "loop.py:3"):
        fast = jit(function, disable=disable)
        np.testing.assert_array_equal(fast(x), jax.jit(function)(x))
        assert ("native" in used_rules(*fast.reports)) == (not disable)


def test_a_rule_without_a_name_still_goes_by_its_line(tmp_path):
    rules = write_rule(tmp_path, "(rewrite (Cbrt x) x)")
    np.testing.assert_allclose(jit(jnp.cbrt, rules=rules, disable="mine.egg:1")(X), np.cbrt(X), 1e-5)
