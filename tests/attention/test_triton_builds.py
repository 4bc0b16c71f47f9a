"""The Triton kernels compile for real GPUs, and fit them, which the interpreter does not show."""

import logging

import pytest
import torch

from inductor_nt._kernels import limits
from inductor_nt._kernels.choice import eager_launcher
from inductor_nt._primitives.attention import attention, choice, tilings

from .oracle import Layout
from .variants import Case, compare

pytest.importorskip("triton")
full = pytest.mark.full
TABLE = torch.zeros(2, 9, dtype=torch.bfloat16, requires_grad=True)
MODS = {
    "score_mod": lambda score, b, h, i, j: score + TABLE[h, (i - j).clamp(-4, 4) + 4],
    "mask_mod": lambda b, h, i, j: j // 7 <= i // 7,
}


@pytest.mark.parametrize(
    "capability, dtype, width, layout, options",
    [
        (90, torch.float32, 5, Layout([3], gap=1, dtype=torch.int32), {"dropout_p": 0.1}),
        pytest.param(90, torch.bfloat16, 64, Layout([200]), {"is_causal": True}, marks=full),
        pytest.param(90, torch.bfloat16, 128, Layout([2000]), MODS, marks=full),
        pytest.param(90, torch.float64, 16, Layout([3]), {}, marks=full),
        pytest.param(86, torch.float16, 128, Layout([2000]), MODS, marks=full),
        pytest.param(86, torch.float16, 512, Layout([200]), {}, marks=full),
        pytest.param(75, torch.float16, 256, Layout([200]), {}, marks=full),
    ],
)
def test_kernels_compile_and_fit(monkeypatch, capability, dtype, width, layout, options):
    """Each is compiled with the arguments of a real launch."""
    from harness.triton_jit import compile_launches

    built, device = compile_launches(monkeypatch, capability), limits.LIMITS[f"sm_{capability}"]
    monkeypatch.setattr(choice, "_launcher", lambda device: eager_launcher("triton"))
    monkeypatch.setattr(limits, "limits_of", lambda _: device)
    query, key = layout.values(2, width, dtype=dtype), layout.values(1, width, dtype=dtype)
    offsets, lengths = layout.tensors("cpu")
    attention(query, key, key, offsets, lengths=lengths, **options).sum().backward()

    assert list(built) == [f"inductor_nt_{name}" for name in ("row_ids", *tilings.KERNELS)]
    for name, kernel in built.items():
        assert kernel.metadata.shared <= device.shared_bytes
        assert ("__assertfail" in kernel.asm["ptx"]) == name.endswith("row_ids")
        assert ("tt.atomic" in kernel.asm["ttir"]) == (options is MODS and name.endswith("queries"))
        if dtype != torch.float64:
            assert "f64" not in kernel.asm["ttir"]  # Some XPUs have no float64.


@pytest.mark.targets("cuda")
def test_a_head_that_would_fit_only_forward_takes_the_aten_form(kernels, monkeypatch):
    small, launched = limits.LIMITS["sm_75"], []
    tilings.choose("forward", tilings.Shape(256, 4, 20, 20, False), small._replace(shared_bytes=60_000))
    monkeypatch.setattr(limits, "limits_of", lambda _: small._replace(shared_bytes=60_000))
    monkeypatch.setattr(type(eager_launcher("triton")), "__call__", lambda _, kernel: launched.append(kernel))
    compare(Case(Layout([20]), heads=(1, 1), widths=(256, 256)), ["causal"], kernels)
    assert launched == []


@pytest.mark.targets("cuda")
def test_a_fallback_says_why(target, caplog):
    with caplog.at_level(logging.INFO, "inductor_nt"):
        compare(Case(Layout([5]), heads=(1, 1), widths=(600, 8)), [], target.device, target.compile)
    assert "heads 600 wide do not fit" in caplog.text
