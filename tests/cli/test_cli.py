import errno
import io
import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

from egraph_xla.cli.main import main
from tests.support import CHAIN, assert_close, chain, command, lower, run, write_rule


@pytest.fixture
def source(tmp_path):
    (tmp_path / "chain.mlir").write_text(lower(chain, *CHAIN).as_text())
    return tmp_path / "chain.mlir"


def cli(*args):
    return main([str(arg) for arg in args])


def test_optimize_writes_the_program_and_the_report(source, tmp_path):
    assert cli("optimize", source, "-o", tmp_path / "out.mlir", "--report", tmp_path / "report.json", "--no-tune") == 0
    assert_close(run((tmp_path / "out.mlir").read_text(), *CHAIN), chain(*CHAIN))
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["fallback"], report["stop_reason"], report["changes"][0]["source"]) == (
        None,
        "saturated",
        "chain.mlir:3",
    )


@pytest.mark.parametrize(
    ("name", "start"),
    [("a.hlo", b"HloModule"), ("a.mlirbc", b"ML\xefR"), ("a.hlo.gz", b"\x1f\x8b"), ("a.txt", b"module")],
)
def test_the_suffix_picks_the_format(source, tmp_path, name, start):
    assert cli("optimize", source, "-o", tmp_path / name, "--no-tune") == 0
    assert (tmp_path / name).read_bytes().startswith(start)


def test_standard_input_and_output(source, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(source.read_bytes())))
    assert cli("optimize", "-", "--format", "hlo", "--no-tune") == 0
    assert capsys.readouterr().out.startswith("HloModule")


def test_bad_input_shows_no_traceback_and_keeps_the_output(tmp_path):
    (tmp_path / "out.mlir").write_text("precious")
    done = command("optimize", tmp_path / "missing.mlir", "-o", tmp_path / "out.mlir")
    assert (done.returncode, done.stderr) == (
        1,
        f"egraph-xla: error: {tmp_path / 'missing.mlir'}: No such file or directory\n",
    )
    assert (tmp_path / "out.mlir").read_text() == "precious"


def test_a_full_disk_keeps_the_output(source, tmp_path, monkeypatch, capsys):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "out.mlir").write_text("precious")
    monkeypatch.setattr(os, "fsync", full)
    assert cli("optimize", source, "-o", tmp_path / "out.mlir", "--no-tune") == 1
    assert "out.mlir: cannot be written: No space left" in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["chain.mlir", "out.mlir"]
    assert (tmp_path / "out.mlir").read_text() == "precious"


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
@pytest.mark.parametrize("format", ["stablehlo", "bytecode"])
def test_a_disk_that_fills_while_mlir_prints_is_a_plain_error(tmp_path, capsys, format):
    table = np.arange(50_000, dtype=np.float32)
    (tmp_path / "large.mlir").write_text(lower(lambda x: x * table, table).as_text())
    assert cli("optimize", tmp_path / "large.mlir", "-o", "/dev/full", "--format", format, "--no-tune") == 1
    assert "/dev/full: cannot be written: No space left" in capsys.readouterr().err


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_no_process_is_left_behind(ending):
    line = [sys.executable, "-m", "egraph_xla", "optimize", "-"]
    with subprocess.Popen(
        line,
        stdin=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as process:
        while not (children := psutil.Process(process.pid).children()):
            time.sleep(0.05)
        time.sleep(0.5)
        process.send_signal(ending)
        process.wait(60)
        assert b"Traceback" not in process.stderr.read()
    for _ in range(600):
        if all(not child.is_running() or child.status() == psutil.STATUS_ZOMBIE for child in children):
            return
        time.sleep(0.1)
    pytest.fail("the worker outlived its parent")


def test_a_sweep_goes_past_a_broken_program_and_resumes(source, tmp_path, capsys):
    np.savez(tmp_path / "inputs.npz", *CHAIN)
    broken, output = tmp_path / "broken.mlir", tmp_path / "out.json"
    broken.write_text("module {")
    line = ["bench", broken, source, "-o", output, "--resume", "--seconds", "0.05", "--inputs", tmp_path / "inputs.npz"]
    assert cli(*line) == 1
    first = json.loads(output.read_text())["measurements"]
    assert [record["status"] for record in first] == ["failed", "ok"]
    broken.write_text(source.read_text())
    assert cli(*line) == 0
    second = json.loads(output.read_text())["measurements"]
    assert (second[0]["status"], second[1]) == ("ok", first[1])
    (tmp_path / "baseline.json").write_text(
        json.dumps({"measurements": [first[1] | {"speedup": 1e4, "speedup_low": 1e4}]})
    )
    assert cli(*line, "--baseline", tmp_path / "baseline.json") == 1
    assert "regression" in capsys.readouterr().err


def test_explain(source, tmp_path, capsys):
    assert cli("explain", source, "--html", tmp_path / "page.html", "--no-tune", "--profile", "--all") == 0
    said = capsys.readouterr().out
    assert all(part in said for part in ("time goes, measured", "chain.mlir:3", "regroup-products", "never matched"))
    assert (tmp_path / "page.html").read_text().startswith("<!doctype html>")


def test_rules_list_and_check(tmp_path, capsys):
    path = write_rule(tmp_path, '; fires: (Abs x:f32[2])\n(rewrite (Abs x) x :name "drop-abs")')
    assert cli("rules", "list", path, "--disable", "convert.egg") == 0
    states = {line.split()[0]: line.split()[1:3] for line in capsys.readouterr().out.splitlines()}
    assert [states[name] for name in ("drop-abs", "convert-chain", "log-of-exp")] == [
        ["exact", "on"],
        ["exact", "off"],
        ["fast", "off"],
    ]
    assert cli("rules", "check", path.parent.parent) == 1
    assert "counterexample to `drop-abs`" in capsys.readouterr().out
