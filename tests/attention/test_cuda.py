"""PyTorch's flash kernel together with ours, and what only a real GPU shows."""

import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

from inductor_nt._primitives.attention import flash
from inductor_nt.ops import attention

from .oracle import TOLERANCE, Layout, loop
from .test_kernels import run

CUDA = torch.device("cuda")
LONG = Layout([300, 0, 1, 700, 128, 129, 257], before=5, after=200)


@pytest.mark.targets("cuda")
def test_our_kernels_write_exactly_what_flash_leaves(kernels, monkeypatch):
    queries, keys = Layout([4, 5, 4, 0, 3], before=1, after=1), Layout([6, 6, 7, 2, 0], before=1, after=1)
    q, k, v = (layout.values(1, 16, device=kernels) for layout in (queries, keys, keys))

    def both_passes():
        out = attention(q, k, v, queries.tensors(kernels)[0], key_offsets=keys.tensors(kernels)[0])
        return [out.detach(), *torch.autograd.grad(out, (q, k, v), q.detach())]

    def sevens(**like):
        return lambda *_: ((4, 6), {name: torch.full_like(x, 7) for name, x in like.items()})

    want = both_passes()
    monkeypatch.setattr(flash, "applies", lambda problem: True)
    monkeypatch.setattr(flash, "forward", sevens(out=q, lse=q[..., 0].T.contiguous()))
    monkeypatch.setattr(flash, "backward", sevens(grad_query=q, grad_key=k, grad_value=v))
    for result, layout in zip(want, (queries, queries, keys, keys)):
        result[layout.slices[0]] = 7
    assert_close(both_passes(), want, atol=0, rtol=0)


@pytest.fixture
def flash_calls(monkeypatch):
    """Selects the flash kernel, counts its passes, and leaves NaN in the memory that its results will take."""
    torch.full((1 << 19,), torch.nan, dtype=torch.float16, device=CUDA)
    spy = mock.Mock(wraps=flash._layout)
    monkeypatch.setattr(flash, "_layout", spy)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        yield spy


@pytest.mark.gpu
@pytest.mark.parametrize("hint", [700, 699, 128, 100, 1, 0, 2000])
@pytest.mark.parametrize("is_causal", [False, True])
def test_flash_with_any_hint(flash_calls, hint, is_causal):
    run(CUDA, LONG, heads=(4, 2), widths=(64, 64), dtype=torch.float16, hint=hint, is_causal=is_causal)
    assert flash_calls.call_count == 2


@pytest.mark.gpu
@pytest.mark.parametrize("is_causal", [False, True])
def test_flash_in_cross_attention(flash_calls, is_causal):
    keys = Layout([0, 9, 600, 200, 301, 3, 300], after=3, dtype=torch.int32)
    run(CUDA, LONG, keys, widths=(64, 64), dtype=torch.bfloat16, hint=300, is_causal=is_causal)
    assert flash_calls.call_count == (0 if is_causal else 2)


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_sdpa_kernel_switches_flash_off(flash_calls, compiled):
    def function(x, offsets, backend):
        with sdpa_kernel(backend):
            return attention(x, x, x, offsets, max_seqlen=700)

    torch._dynamo.reset()
    function = torch.compile(function, fullgraph=True) if compiled else function
    x, offsets = LONG.values(2, 64, dtype=torch.float16, device=CUDA), LONG.tensors(CUDA)[0]
    function(x, offsets, SDPBackend.MATH)
    assert flash_calls.call_count == 0
    function(x, offsets, SDPBackend.FLASH_ATTENTION)
    assert flash_calls.call_count == 1


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"max_seqlen": 700}, {"dropout_p": 0.1}], ids=str)
def test_no_host_sync(flash_calls, options):
    x, offsets = LONG.values(2, 64, dtype=torch.float16, device=CUDA), LONG.tensors(CUDA)[0]
    torch.cuda.set_sync_debug_mode("error")
    try:
        attention(x, x, x, offsets, **options).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert x.grad.isfinite().all()


@pytest.mark.gpu
def test_a_cuda_graph_follows_new_offsets(flash_calls):
    first, second = Layout([400, 400, 400]), Layout([900, 0, 299], after=1)
    x, offsets = first.values(2, 64, dtype=torch.float16, device=CUDA).detach(), first.tensors(CUDA)[0]
    attention(x, x, x, offsets, max_seqlen=400)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = attention(x, x, x, offsets, max_seqlen=400)
    offsets.copy_(second.tensors(CUDA)[0])
    graph.replay()
    tolerance = TOLERANCE[x.dtype]
    assert_close(out.cpu().double(), loop(x, x, x, second, second), atol=tolerance, rtol=tolerance)


@pytest.mark.gpu
def test_gradients_are_reproducible():
    x, offsets = LONG.values(2, 64, dtype=torch.float16, device=CUDA), LONG.tensors(CUDA)[0]
    first, *others = (torch.autograd.grad(attention(x, x, x, offsets).sum(), x)[0] for _ in range(5))
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "widths, dtype", [((256, 256), torch.float32), ((512, 512), torch.bfloat16), ((600, 8), torch.float32)]
)
def test_wide_heads(widths, dtype):
    run(CUDA, Layout([70, 3]), heads=(1, 1), widths=widths, dtype=dtype, is_causal=True)


@pytest.mark.gpu
def test_many_sequences_and_more_than_two_billion_elements(whole_gpu):
    """70,000 sequences of 32 rows. The first and the last are compared."""
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 40e9:
        pytest.skip("needs 40 GB of device memory")
    x = torch.randn(70_000 * 32, 16, 64, dtype=torch.float16, device=CUDA, requires_grad=True)
    assert x.numel() > 2**31
    out = attention(x, x, x, torch.arange(70_001, device=CUDA) * 32, max_seqlen=32, is_causal=True)
    (grad,) = torch.autograd.grad(out, x, x.detach())
    for rows in (slice(32), slice(-32, None)):
        part = x.detach()[rows].cpu().double().requires_grad_()
        want = loop(part, part, part, Layout([32]), Layout([32]), is_causal=True)
        expected = [want, *torch.autograd.grad(want, part, part.detach())]
        got = [out[rows].cpu().double(), grad[rows].cpu().double()]
        assert_close(got, expected, atol=TOLERANCE[x.dtype], rtol=TOLERANCE[x.dtype])


@pytest.mark.gpu
@pytest.mark.parametrize(
    "arguments, message",
    [
        ('torch.tensor([0, 900, 500, 5000], device="cuda")', "offsets must not decrease"),
        ('torch.tensor([0, 1000], device="cuda"), attn_mask=x[:999, 0, :1]', "attn_mask is too small"),
    ],
)
def test_bad_input_trips_a_device_assertion(arguments, message):
    program = f"""
import torch, inductor_nt
x = torch.ones(1000, 1, 64, dtype=torch.float16, device="cuda")
inductor_nt.ops.attention(x, x, x, {arguments})
torch.cuda.synchronize()
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode != 0
    assert message in result.stdout + result.stderr
