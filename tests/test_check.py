"""``python -m inductor_nt check``, and that the suite notices a broken lowering on every target."""

import pytest
import torch
from harness import disabled, is_present

from inductor_nt import _primitives
from inductor_nt.__main__ import main
from inductor_nt._check import compare, report
from inductor_nt._check.cases import CASES

BY_NAME = {case.name: case for case in CASES}


@pytest.mark.parametrize("name", BY_NAME)
def test_case_in_eager(name, device):
    compare.eager(BY_NAME[name], device)


@pytest.mark.quick("cpu", "cuda", "xpu", "mps")
@pytest.mark.parametrize("name", BY_NAME)
def test_case_compiled(name, target):
    compare.compiled(BY_NAME[name], target.device, target.compile)
    assert all("attention" in op for op in target.fallbacks())


@pytest.fixture
def lowerings():
    import torch._inductor.compile_fx  # Installs the plugin's.

    return torch._inductor.lowering.lowerings


@pytest.mark.quick("mps")
def test_a_broken_pointwise_lowering_fails(target, lowerings, monkeypatch):
    lower = lowerings[_primitives.to_padded]
    monkeypatch.setitem(lowerings, _primitives.to_padded, lambda *args: lower(*args[:-1], False))
    with pytest.raises(AssertionError, match="the result is wrong"):
        compare.compiled(BY_NAME["pad bool"], target.device, target.compile)


@pytest.mark.quick("cuda")
def test_a_broken_segment_kernel_fails(target, lowerings, monkeypatch):
    lower = lowerings[_primitives.segment_cumsum]
    monkeypatch.setitem(lowerings, _primitives.segment_cumsum, lambda *args: lower(*args[:-1], False))
    with pytest.raises(AssertionError, match="the gradient of input 0 is wrong"):
        compare.compiled(BY_NAME["cumsum"], target.device, target.compile)


@pytest.mark.targets("cpu")
def test_a_declined_op_fails(target, lowerings, monkeypatch):
    from inductor_nt.lowerings.codegen import launcher

    monkeypatch.delitem(launcher._LANGUAGES, "cpu")
    with pytest.raises(AssertionError, match=r"no kernel was generated for inductor_nt\.segment_cumsum"):
        compare.compiled(BY_NAME["cumsum"], target.device, target.compile)


def test_report_and_exit_status(device, monkeypatch, capsys):
    good = BY_NAME["pad bool"]
    monkeypatch.setattr(report, "CASES", [good])
    assert main(["check", "--device", str(device)]) == 0
    printed = capsys.readouterr().out
    assert torch.__version__ in printed
    assert "| pad bool | pass     | pass     |" in printed

    wrong = good._replace(name="wrong", reference=lambda values: ~good.reference(values))
    raises = good._replace(name="raises", program=lambda offsets, values: values.view(7))
    monkeypatch.setattr(report, "CASES", [wrong, raises, good])
    assert main(["check", "--device", str(device)]) == 1
    printed = capsys.readouterr().out
    assert "| wrong    | FAIL     | FAIL     |" in printed
    assert "is invalid for input of size" in printed
    assert "FAILED: 4 of 6 checks." in printed


def test_a_disabled_plugin_fails(capsys):
    with disabled():
        assert main(["check", "--device", "cpu"]) == 1
    assert "switched off" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("gpu", "is not a device"),
        ("meta", "no kernels for meta"),
        ("cuda:99", "finds no device cuda:99"),
        ("xpu" if is_present("mps") else "mps", "finds no device"),
    ],
)
def test_bad_device(text, complaint, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["check", "--device", text])
    assert complaint in capsys.readouterr().err
