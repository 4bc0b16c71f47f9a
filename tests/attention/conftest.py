"""Run the attention kernels of an absent device on CPU tensors."""

import pytest
import torch

from inductor_nt._kernels.choice import eager_launcher
from inductor_nt._primitives.attention import choice


@pytest.fixture
def kernels(target, monkeypatch):
    """The device to put tensors on, so that eager attention runs the kernels of `target`."""
    if target.emulated:
        launcher = emulate_metal(monkeypatch) if target.name == "mps" else emulate_triton(monkeypatch)
        monkeypatch.setattr(choice, "_launcher", lambda device: launcher)
    if target.device.type == "cpu":  # A row that no kernel writes then shows.
        monkeypatch.setattr(torch.Tensor, "new_empty", _poisoned, raising=False)
    return target.device


def _poisoned(like, *size, **options):
    x = torch._C.TensorBase.new_empty(like, *size, **options)
    return x.fill_(torch.nan) if x.is_floating_point() else x


def emulate_triton(monkeypatch):
    from harness.triton_jit import interpret_launches

    interpret_launches(monkeypatch)
    return eager_launcher("triton")


def emulate_metal(monkeypatch):
    from harness.metal import compile_shader

    monkeypatch.setattr("inductor_nt._kernels.eager_metal.compile_shader", compile_shader)
    return eager_launcher("metal")
