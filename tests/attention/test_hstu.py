"""examples/hstu.py, run as a user would."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

EXAMPLE = Path(__file__).parents[2] / "examples" / "hstu.py"


def test_it_matches_the_padded_formula(device):
    hstu = runpy.run_path(EXAMPLE)
    model = hstu["Recommender"](16, 2, 2).to(device)
    assert hstu["check_against_padded"](model, model, hstu["draw_batch"](5, 64, device)) < 1e-4


@pytest.mark.full
def test_it_learns_compiles_once_and_takes_less_memory(device, monkeypatch, capsys):
    torch._dynamo.reset()
    arguments = [
        "--steps",
        "200",
        "--longest",
        "128",
        "--width",
        "32",
        "--layers",
        "1",
        "--eager-padded",
        "--device",
    ]
    monkeypatch.setattr(sys, "argv", ["hstu", *arguments, device.type])
    with torch._dynamo.config.patch(error_on_recompile=True):
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    output = capsys.readouterr().out
    losses, (jagged, padded) = (
        list(map(float, re.findall(x, output))) for x in (r"loss (\S+)\n", r"(\S+) MB")
    )
    assert losses[0] > 0.6 and losses[-1] < 0.3
    assert jagged < padded / 4
