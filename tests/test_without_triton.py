"""A Mac has no Triton. The suite must still collect there, and run its CPU part."""

import os
import re
import subprocess
import sys

import pytest

SAMPLE = "test_check and (in_eager or compiled and attention) or test_a_dense_graph and cuda"


@pytest.mark.parametrize(
    "chosen",
    [SAMPLE, pytest.param("not test_without_triton", marks=pytest.mark.full)],
    ids=["sample", "all"],
)
def test_the_cpu_part_runs(chosen, tmp_path, pytestconfig):
    # For the processes that the tests start, too.
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['triton'] = None\n")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-rfEs", "--quick", "--targets", "cpu", "-k", chosen],
        capture_output=True,
        text=True,
        cwd=pytestconfig.rootpath,
        env=os.environ | {"PYTHONPATH": path},
    )
    assert result.returncode == 0, result.stdout[-5000:] + result.stderr[-2000:]
    assert re.search(r"SKIPPED.*needs Triton", result.stdout)
    assert re.search(r"\d+ passed", result.stdout)
    assert "not run: cuda, xpu, mps" in result.stdout
