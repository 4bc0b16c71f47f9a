"""A few of torch's own samples. `python -m jagged.opinfo` runs them all."""

import pytest

from . import opinfo


@pytest.mark.parametrize(
    "name, check",
    [
        ("mean", "forward"),
        ("amax", "backward"),
        ("narrow", "forward"),
        ("nn.functional.rms_norm", "compiled"),
    ],
)
def test_what_passes_in_stock_passes_with_the_plugin(name, check):
    counts, regressions = opinfo.compare(name, check)
    assert regressions == []
    assert counts["ours"] >= counts["stock"] > 0
