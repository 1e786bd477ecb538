import json
import os
import re
import signal
import subprocess
import sys

import pytest

from tests.support import command

TRAINING = """
import os, sys
assert "jax" not in sys.modules and "numpy" not in sys.modules
os.environ["JAX_ENABLE_X64"] = "1"
import jax, jax.numpy as jnp, neighbour
a = jnp.ones((400, 400))
result = jax.jit(neighbour.chain)(a, a[0])
print(result.dtype, result[0], sys.argv[1:], input(), __name__)
sys.exit(7)
"""


@pytest.mark.parametrize("start", [["train.py"], ["-m", "train"]])
def test_a_script_is_optimized_and_keeps_its_arguments_streams_and_status(start, tmp_path):
    (tmp_path / "train.py").write_text(TRAINING)
    (tmp_path / "neighbour.py").write_text("def chain(a, v): return a @ a @ v")
    own = ["--numerics", "-m", "x", "--", "-h"]
    done = command("run", "--no-tune", *start, *own, cwd=tmp_path, input="typed\n")
    assert (done.returncode, done.stdout) == (7, f"float64 160000.0 {own} typed __main__\n"), done.stderr
    assert "1 optimized" in done.stderr
    assert re.search("chain .* predicted", done.stderr)


INQUIRY = """
import atexit, multiprocessing, os, pickle, sys, traceback, __main__

class State:
    pass

def in_a_child():
    print(__name__, sys.argv, flush=True)

if __name__ == "__main__":
    os.chdir("..")
    print(sorted(globals()), __file__, __spec__ and __spec__.name, type(__loader__), vars(__main__) is globals())
    print(sys.argv, sys.path, sys.flags, sys.excepthook, len(traceback.extract_stack()), os.environ.get("PYTHONPATH"))
    print(sorted(os.environ), getattr(sys.modules.get("sitecustomize"), "BANNER", None), flush=True)
    multiprocessing.set_start_method("spawn")
    (child := multiprocessing.Process(target=in_a_child)).start()
    child.join()
    atexit.register(lambda: print(pickle.dumps(State())))
    sys.exit("a message")
"""


@pytest.mark.parametrize("start", [["train.py"], ["-m", "train"]])
def test_a_script_cannot_tell_it_from_python(start, tmp_path):
    (tmp_path / "train.py").write_text(INQUIRY)
    (tmp_path / "sitecustomize.py").write_text("BANNER = 1")
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)} if "-m" in start else None
    plain, ours = (
        subprocess.run(
            [sys.executable, "-O", *way, *start, "x"], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        for way in ([], ["-m", "egraph_xla", "run"])
    )
    assert plain.stderr == "a message\n"
    assert (ours.returncode, ours.stdout, ours.stderr.partition("egraph-xla: programs")[0]) == (
        1,
        plain.stdout,
        plain.stderr,
    )


def test_an_error_prints_as_under_python(tmp_path):
    (script := tmp_path / "bad.py").write_text("def fail():\n    open('nowhere')\nfail()")
    plain = subprocess.run([sys.executable, script], capture_output=True, text=True, check=False)
    done = command("run", script)
    assert (done.returncode, done.stderr.partition("egraph-xla: programs")[0]) == (1, plain.stderr)


@pytest.mark.parametrize(
    ("handling", "number", "status"),
    [
        ("", signal.SIGINT, -signal.SIGINT),
        ("", signal.SIGTERM, -signal.SIGTERM),
        ("signal.signal(signal.SIGTERM, lambda *_: exit(3))", signal.SIGTERM, 3),
        ("import atexit, os; atexit.register(os._exit, 4)", signal.SIGINT, 4),
    ],
)
def test_signals_reach_the_script(handling, number, status, tmp_path):
    (script := tmp_path / "wait.py").write_text(f"import signal\n{handling}\nsignal.raise_signal({number.value})")
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # a child would inherit an ignored signal
    done = command("run", script)
    signal.signal(signal.SIGINT, earlier)
    assert done.returncode == status


@pytest.mark.parametrize(
    ("line", "said"),
    [
        (["absent.py"], "absent.py: No such file"),
        ([], "name a script"),
        (["--disable", "nonesuch", "x"], "nonesuch"),
        (["--report", ".", "x"], "cannot be written"),
    ],
)
def test_a_mistake_is_one_line(line, said):
    done = command("run", *line)
    assert (done.returncode != 0, said in done.stderr, done.stderr.count("\n")) == (True, True, 1)


SERVING = """
import jax, numpy as np
def project(a, v): return a @ a @ v
for size in (400, 500):
    for _ in range(7):
        jax.jit(project)(np.ones((size, size), "f4"), np.ones(size, "f4"))
"""


@pytest.mark.parametrize(("flags", "state"), [([], "not hot"), (["--when", "first-call", "--no-tune"], "optimized")])
def test_the_summary_tells_programs_apart_and_ends_with_the_balance(flags, state, tmp_path):
    (tmp_path / "serve.py").write_text(SERVING)
    done = command("run", *flags, "--report", "out/run.json", "serve.py", cwd=tmp_path)
    assert f"2 {state}" in done.stderr
    assert re.search(r"project +serve.py:3 +f32\[500,500\] f32\[500\] +7 ", done.stderr)
    assert re.search(r"saved 0.0 s: a loss of [\d.]+ s\n$", done.stderr)
    data = json.loads((tmp_path / "out" / "run.json").read_text())
    assert [(own["shapes"][1], own["calls"], own["state"]) for own in data["programs"]] == [
        ("f32[400]", 7, state),
        ("f32[500]", 7, state),
    ]
    assert data["seconds_spent"] == sum(own["seconds_spent"] for own in data["programs"]) > 0
