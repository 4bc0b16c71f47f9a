"""The Triton kernels compile for real GPUs, which the interpreter does not show."""

import re
from pathlib import Path

import pytest
import torch
from harness.triton_jit import compile_launches

from inductor_nt._primitives.attention import attention, primitive, tiled, tilings, triton_kernels

from .oracle import Layout

# Compute capability -> the shared memory that one block may use.
SHARED_BYTES = {86: 99 * 1024, 90: 227 * 1024}


def build(monkeypatch, capability, dtype, width, layout, **options):
    """Compile, with the arguments of a real launch, each kernel that a forward and backward pass starts."""
    built = compile_launches(monkeypatch, capability)
    monkeypatch.setattr(primitive, "_backend", lambda *_: tiled)
    monkeypatch.setattr(tilings, "nvidia_capability", lambda device: divmod(capability, 10))
    query, key = layout.values(2, width, dtype=dtype), layout.values(1, width, dtype=dtype)
    offsets, lengths = layout.tensors("cpu")
    attention(query, key, key, offsets, lengths=lengths, **options).sum().backward()
    return built


@pytest.mark.parametrize(
    "capability, dtype, width, layout, options",
    [
        (90, torch.bfloat16, 64, Layout([200]), {"is_causal": True}),
        (90, torch.float32, 5, Layout([3], gap=1, dtype=torch.int32), {"dropout_p": 0.1}),
        (90, torch.float64, 16, Layout([3]), {}),
        (86, torch.float16, 512, Layout([200]), {}),
    ],
)
def test_kernels_compile_and_fit(monkeypatch, capability, dtype, width, layout, options):
    built = build(monkeypatch, capability, dtype, width, layout, **options)
    assert list(built) == ["check", "forward", "backward_queries", "backward_keys"]
    for name, kernel in built.items():
        assert kernel.metadata.shared <= SHARED_BYTES[capability]
        assert ("__assertfail" in kernel.asm["ptx"]) == (name == "check")
        assert "atom." not in kernel.asm["ptx"]
        if dtype != torch.float64:
            assert "f64" not in kernel.asm["ttir"]  # Some XPUs have no float64.


def test_kernels_are_not_tied_to_nvidia():
    source = Path(triton_kernels.__file__).read_text()
    assert not re.search(r"inline_asm|libdevice|tl\.extra|warp", source)
