"""Benchmarks and their records."""

import csv
import io
import re

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import egraph_xla
from egraph_xla.benchmarks import records
from egraph_xla.benchmarks.bench import Measurement
from egraph_xla.benchmarks.reading import read_records
from egraph_xla.tuning import timing
from tests.support import assert_close, chain, lower, normal, ops, optimize, run

LARGE = (normal(768, 768), normal(768, 768), normal(768))


def test_bench_measures_everything_apart():
    measured = egraph_xla.bench(lower(chain, *LARGE), inputs=LARGE, rounds=7, seconds=0.2, tune=False, numerics="fast")
    assert measured.status == "ok"
    assert measured.speedup_low <= measured.speedup <= measured.speedup_high
    assert 0 < measured.float64_error_after < 1e-5
    assert measured.peak_bytes_after < measured.peak_bytes_before
    assert None not in measured.to_dict().values()


def test_bench_never_counts_a_fallback_or_a_wrong_result():
    source, quick = lower(jnp.sin, normal(9)), {"rounds": 3, "seconds": 0.01}
    assert egraph_xla.bench(source, against=lower(jnp.cos, normal(9)), **quick).status == "wrong"
    with pytest.raises(egraph_xla.InputError, match=r"argument 0 is float32\[8\]"):
        egraph_xla.bench(source, inputs=[normal(8)])
    fallen = Measurement("a", "fallback", speedup=9.0).to_dict()
    assert "geometric mean 2.00x" in records.as_table([fallen, Measurement("b", "ok", speedup=2.0).to_dict()])


def test_interval_covers_the_median():
    random = np.random.default_rng(0)
    intervals = [timing.ratio(2 * random.lognormal(0, 0.3, 15), random.lognormal(0, 0.3, 15)) for _ in range(400)]
    assert 0.94 <= np.mean([low <= 2 <= high for _, low, high in intervals]) < 1


@pytest.mark.parametrize("write", [records.as_csv, records.as_json])
def test_records_read_back_and_names_stay_text(tmp_path, write):
    stored = [Measurement('=cmd(),"x"\n', "ok", "-1", 2.0, 1.9, 2.1, versions={"jax": "1"}).to_dict()]
    (tmp_path / "out").write_text(write(stored))
    assert read_records(tmp_path / "out") == stored
    assert '\n"=' not in records.as_csv(stored)


STORED = [
    Measurement("a.mlir", "ok", "", 2.125, 1.5, 2.5, 0.04, 3.9e-05, peak_bytes_before=111360, device="X, 2").to_dict(),
    Measurement("modèle.mlir", detail="line 3; no").to_dict(),
]


def saved_again(separator=",", cell=str, before="", after=""):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows(
        map(cell, row) for row in csv.reader(io.StringIO(records.as_csv(STORED)))
    )
    return before + text.getvalue() + after


def with_commas(cell):
    return cell.replace(".", ",").upper() if cell[:1].isdigit() else cell


@pytest.mark.parametrize(
    "text",
    [
        saved_again(";", with_commas, before="sep=;\n"),
        saved_again("\t", after="\t\t\n\n"),
        saved_again(before="Timings of May,,\n,,\n"),
        saved_again(cell=lambda cell: {"111360": "1.1136E+05", "speedup_low": "Speedup Low"}.get(cell, cell)),
        saved_again().replace("\r\n", "\r"),
    ],
)
def test_timings_that_a_spreadsheet_saved_read_like_the_original(text, tmp_path):
    (tmp_path / "t.csv").write_text(text, "utf-8-sig", newline="")
    assert read_records(tmp_path / "t.csv") == STORED


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("2.125", '"2,125"', "line 2: speedup is '2,125'"),
        ("111360", "111.360", "line 2: peak_bytes_before is '111.360'"),
        ("0.04", "4%", "line 2: noise is '4%'"),
        ("2.125", "", "speedup of a.mlir is None"),
        (",failed", ",", "line 3: a measurement lacks its name or its status"),
        ("status", "state", 'no row has the columns "name" and "status"'),
    ],
)
def test_timings_that_could_be_misread_are_refused(old, new, cause, tmp_path):
    (tmp_path / "t.csv").write_text(saved_again().replace(old, new))
    with pytest.raises(egraph_xla.InputError, match=f"t.csv: .*{re.escape(cause)}"):
        read_records(tmp_path / "t.csv")


def test_a_column_of_the_users_is_written_back(tmp_path):
    (tmp_path / "t.csv").write_text(records.as_csv([STORED[0] | {"=Notes": "on battery"}, STORED[1]]))
    text = records.as_csv(read_records(tmp_path / "t.csv"))
    assert ",'=Notes\r" in text and ",on battery\r" in text


def test_only_a_real_loss_is_a_regression():
    def at(low, high):
        return [Measurement("a", "ok", "", (low + high) / 2, low, high).to_dict()]

    assert list(records.regressions(at(1.9, 2.1), at(1.6, 1.95))) == []
    assert "fell from 2.00x to 1.50x" in next(records.regressions(at(1.9, 2.1), at(1.4, 1.6)))


def test_gpu_costs_keep_what_the_libraries_do_well():
    def convolve(x, w):
        return lax.conv_general_dilated(
            x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"), feature_group_count=96
        )

    x, w = normal(8, 56, 56, 96), normal(7, 7, 1, 96)
    texts = {target: optimize(lower(convolve, x, w), target=target).stablehlo for target in ("cpu", "gpu")}
    assert {target: ops(text)["convolution"] for target, text in texts.items()} == {"cpu": 0, "gpu": 1}
    assert_close(run(texts["cpu"], x, w), run(texts["gpu"], x, w))
