import shutil
import subprocess
import sys
import zipfile

from tests.support import CHAIN, ROOT, chain, lower


def test_the_wheel_is_whole_and_works_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in ("egraph_xla", "rules", "lowering"):
        shutil.copytree(ROOT / name, source / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    expected = {
        f"egraph_xla/{path.relative_to(source)}".replace("egraph_xla/egraph_xla", "egraph_xla")
        for path in source.glob("*/**/*")
        if path.is_file()
    }
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation"], cwd=source, check=True, capture_output=True
    )
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info" not in name} == expected
        wheel.extractall(site)
    script = "import sys, egraph_xla as e; print(e.__file__, e.optimize(sys.stdin.read(), strict=True, tune=False).report.changes[0].rules)"
    done = subprocess.run(
        [sys.executable, "-c", script],
        input=lower(chain, *CHAIN).as_text(),
        cwd=site,
        text=True,
        capture_output=True,
        check=True,
    )
    assert done.stdout == f"{site / 'egraph_xla/__init__.py'} ['regroup-products']\n"
