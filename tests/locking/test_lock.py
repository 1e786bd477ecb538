"""Lock files. A `partial` makes a function that JAX has not compiled yet, as a later run would."""

import json
import re
import runpy
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import egraph_xla
from egraph_xla import LockError
from egraph_xla.locking.files import add_entry, read_lock, write_lock
from egraph_xla.system.worker import WorkerFailure
from tests.support import CHAIN, assert_close, chain, command, jit, lower, normal, optimize, used_rules

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
LARGE = normal(400, 400), normal(400, 400), normal(400)


def bits(result):
    return [np.asarray(own).tobytes() for own in jax.tree.leaves(result)]


def training_step(w, x):
    def loss(w):
        last = lax.scan(lambda h, row: (jnp.tanh(w @ w @ h + row) / 4, None), x[0], x)[0]
        return jnp.sum(jnp.sin(last) ** 2)

    return w - jax.grad(loss)(w) / 8


def test_a_later_run_repeats_whatever_the_timings_chose(lock, later_run):
    args = normal(48, 48) / 8, normal(30, 48)
    first = egraph_xla.jit(partial(training_step), lock=lock)
    expected, text = bits(first(*args)), lock.read_bytes()
    later_run()
    second = egraph_xla.jit(partial(training_step), lock=lock, frozen=True, when="hot")
    assert (bits(second(*args)), lock.read_bytes()) == (expected, text)
    (report,) = second.reports
    assert (report.decided_by, report.tuning, report.decisions) == ("lock", None, first.reports[0].decisions)
    assert_close(second(*args), jax.jit(training_step)(*args))


def test_it_holds_no_weights_and_no_paths_and_serves_other_weights(lock, tmp_path, later_run):
    def model(weights):
        return lambda a, v: a @ weights @ v

    (rules := tmp_path / "mine.egg").write_text('(rewrite (Cbrt x) (Cbrt x) :name "idle")')
    options = {"lock": lock, "rules": rules, "disable": [f"{tmp_path}/other.py:3"]}
    jit(model(LARGE[1]), **options)(LARGE[0], LARGE[2])
    (entry,) = json.loads(text := lock.read_text())["entries"]
    assert [(own["name"], own["source"][:13]) for own in entry["changes"]] == [("regroup-products", "test_lock.py:")]
    assert len(text) < 1500
    assert "/" not in text
    later_run()
    assert_close(jit(model(LARGE[0]), frozen=True, **options)(*LARGE[::2]), LARGE[0] @ LARGE[0] @ LARGE[2])


def test_an_entry_survives_moved_lines_but_not_an_edit(lock, tmp_path):
    def run(source, **options):
        (path := tmp_path / "model.py").write_text(source)
        (fast := jit(runpy.run_path(path)["f"], lock=lock, **options))(*LARGE)
        return [own.source for own in fast.reports[0].changes]

    assert run("def f(a, b, v): return a @ b @ v") == ["model.py:1"]
    assert run("\n\ndef f(a, b, v):\n  return a @ b @ v", frozen=True) == ["model.py:4"]
    with pytest.raises(LockError, match=r"egraph.lock: f\(2\*f32\[400,400\] f32\[400\]\): its entry is stale: .* code"):
        run("def f(a, b, v): return a @ b @ v + 1", frozen=True)
    run("def f(a, b, v): return a @ b @ v + 1")
    assert len(read_lock(lock)) == 2


def test_frozen_names_the_function_and_the_cause_and_writes_nothing(lock):
    with pytest.raises(LockError, match=r"chain\(.*missing: there is no such file"):
        jit(partial(chain), lock=lock, frozen=True)(*LARGE)
    assert not lock.exists()
    jit(partial(chain), lock=lock)(*LARGE)
    text = lock.read_bytes()
    for args, options, cause in ((CHAIN, {}, "other arguments"), (LARGE, {"numerics": "fast"}, 'options .*"fast"')):
        with pytest.raises(LockError, match=rf"chain\(.*{cause}"):
            jit(partial(chain), lock=lock, frozen=True, **options)(*args)
    too_slow = mock.patch("egraph_xla.tuning.task.run_search", side_effect=WorkerFailure("time limit"))
    with pytest.raises(LockError, match="could not be replayed: time limit"), too_slow:
        jit(partial(chain), lock=lock, frozen=True)(*LARGE)
    assert lock.read_bytes() == text
    with pytest.raises(ValueError, match="frozen needs a lock"):
        jit(chain, frozen=True)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"regroup-products"', '"gone"', "`gone` at .* no longer applies"),
        ('"result": "', '"result": "0', "another program"),
    ],
)
def test_an_entry_that_cannot_be_repeated_is_stale(lock, old, new, cause):
    expected = optimize(lower(chain, *LARGE), lock=lock).stablehlo
    lock.write_text((text := lock.read_text()).replace(old, new))
    with pytest.raises(LockError, match=cause):
        optimize(lower(chain, *LARGE), lock=lock, frozen=True)
    again = optimize(lower(chain, *LARGE), lock=lock)
    assert re.search(cause, again.report.warnings[0])
    assert (again.report.decisions["result"] in lock.read_text(), len(lock.read_text())) == (True, len(text))
    assert again.stablehlo.count("dot_general") == expected.count("dot_general")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{\n<<<<<<< HEAD\n "format": 1\n=======\n>>>>>>> theirs\n}', r"lock:2: .* conflict"),
        ('{"format": 1, "entries": [', "damaged"),
        ('{"format": 1, "entries": [{"function": "f"}]}', "it lacks 'arguments'"),
        ('{"format": 2, "entries": []}', "format 2 is newer"),
        ('{"format": 1, "entries": {}}', "damaged"),
        ("[1]", "damaged"),
        ("\udcff", "damaged"),
    ],
)
def test_a_damaged_file_is_an_error_and_stays(lock, text, cause):
    lock.write_bytes(data := text.encode(errors="surrogateescape"))
    with pytest.raises(LockError, match=cause):
        jit(partial(chain), lock=lock)(*CHAIN)
    assert lock.read_bytes() == data


def test_a_file_as_an_editor_saves_it_still_decides(lock):
    optimize(lower(chain, *LARGE), lock=lock)
    entries, text = read_lock(lock), lock.read_text()
    for encoding in ("utf-8-sig", "utf-16"):
        lock.write_text(json.dumps(json.loads(text), indent=4, sort_keys=True), encoding, newline="\r\n")
        assert read_lock(lock) == entries


def test_processes_add_to_one_file_and_the_first_entry_stands(lock):
    optimize(lower(chain, *LARGE), lock=lock)
    (entry,) = read_lock(lock).values()
    others = [replace(entry, subject=replace(entry.subject, program=str(at))) for at in range(40)]
    with ProcessPoolExecutor(3, get_context("spawn")) as processes:
        list(processes.map(partial(add_entry, lock, stale=None), others))
    assert add_entry(lock, entry.as_written(), None) == entry
    write_lock(ordered := lock.with_name("ordered"), [*others[::-1], entry])
    assert lock.read_text() == ordered.read_text()


def test_a_lock_covers_the_functions_within(lock):
    inner = jit(partial(chain), numerics="fast", when="hot")
    jit(lambda *args: inner(*args) + 1, lock=lock)(*LARGE)
    assert sorted(own.function for own in read_lock(lock)) == ["<lambda>", "chain"]
    assert "regroup-products" in used_rules(*inner.reports)


def test_run_locks_a_whole_script(lock, tmp_path):
    (script := tmp_path / "job.py").write_text(
        "import sys, jax, numpy as np, egraph_xla\n"
        "a = np.random.default_rng(0).random((int(sys.argv[1]),) * 2, 'f4')\n"
        "print(jax.jit(lambda a: a @ a @ a[0])(a).sum(), egraph_xla.jit(abs, tune=False)(a).sum())"
    )
    first = command("run", "--no-tune", "--lock", lock, script, 400)
    second = command("run", "--lock", lock, "--frozen", script, 400)
    assert (first.returncode, second.returncode, second.stdout) == (0, 0, first.stdout)
    assert sorted(own.function for own in read_lock(lock)) == ["<lambda>", "abs"]
    assert command("run", "--frozen", script).returncode == 2
    lock.write_text("<<<<<<< HEAD")
    refused = command("run", "--lock", lock, script)
    assert (refused.returncode, refused.stderr.count("\n"), "conflict" in refused.stderr) == (1, 1, True)
