"""Run the attention kernels of an absent device on CPU tensors."""

import functools

import pytest
import torch

from inductor_nt._primitives.attention import primitive


@pytest.fixture
def kernels(target, monkeypatch):
    """The device to put tensors on, so that attention runs the kernels of `target`."""
    if target.emulated:
        backend = emulate_metal(monkeypatch) if target.name == "mps" else emulate_triton(monkeypatch)
        monkeypatch.setattr(primitive, "_backend", lambda *_: backend)
    # Deterministic mode fills new tensors with NaN, so a row that no kernel writes shows.
    if target.device.type == "cpu":
        torch.use_deterministic_algorithms(True)
    yield target.device
    torch.use_deterministic_algorithms(False)


def emulate_triton(monkeypatch):
    from harness.triton_jit import interpret_launches

    from inductor_nt._primitives.attention import tiled

    interpret_launches(monkeypatch)
    return tiled


def emulate_metal(monkeypatch):
    from harness.metal import shaders_on_cpu

    from inductor_nt._primitives.attention import metal

    build = metal._compile.__wrapped__

    @functools.cache
    def build_with_shim(definitions):
        with shaders_on_cpu():
            return build(definitions)

    monkeypatch.setattr(metal, "_compile", build_with_shim)
    return metal
