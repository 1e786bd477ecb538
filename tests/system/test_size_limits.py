"""Files that are far too large are refused before they are read."""

import zipfile
from pathlib import Path

import numpy as np
import pytest

from egraph_xla import Error
from egraph_xla.benchmarks.reading import read_records
from tests.support import optimize

PROGRAM = "func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> { return %x : tensor<2xf32> }"
READERS = {
    "4 MiB": lambda path: optimize(PROGRAM, rules=path),
    "1 MiB": lambda path: optimize(PROGRAM, costs=path),
    "64 MiB": read_records,
    "16 GiB": lambda path: optimize(PROGRAM, inputs=path),
    "4 GiB": optimize,
}


@pytest.mark.parametrize("limit", READERS)
def test_the_message_names_the_file_and_the_limit(limit, tmp_path):
    with (path := tmp_path / "huge").open("wb") as sparse:
        sparse.truncate(17 << 30)
    with pytest.raises(Error, match=f"huge: larger than the limit of {limit}"):
        READERS[limit](path)


@pytest.mark.parametrize("limit", list(READERS)[:4])
def test_a_file_without_an_end(limit):
    with pytest.raises(Error, match=r"/dev/zero: (larger than the limit|not a file written by numpy)"):
        READERS[limit](Path("/dev/zero"))


def test_inputs_are_held_against_the_program_before_they_are_unpacked(tmp_path):
    with zipfile.ZipFile(tmp_path / "x.npz", "w") as archive, archive.open("arr_0.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "<f4", "fortran_order": False, "shape": (1 << 40,)})
    with pytest.raises(Error, match=r"x.npz: argument 0 is float32\[1099511627776\]"):
        optimize(PROGRAM, inputs=tmp_path / "x.npz")
