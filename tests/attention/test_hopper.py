"""Hopper's own kernels. No interpreter runs them, so without that GPU they are only built."""

import itertools
import operator
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from inductor_nt._kernels.choice import eager_launcher
from inductor_nt._primitives.attention import choice
from inductor_nt._primitives.attention.hopper import choice as hopper
from inductor_nt.ops import attention

from .oracle import TOLERANCE, Layout, assert_same, loop
from .test_kernels import run

pytest.importorskip("triton")
CUDA = torch.device("cuda")
LONG = Layout([300, 0, 1, 700, 128, 129, 64, 257], before=5, after=200)
HOLES = Layout([300, 0, 65, 513], before=140, gap=150, after=1, dtype=torch.int32)
KEYS = Layout([0, 9, 600, 200], gap=3)


@pytest.fixture
def passes(monkeypatch):
    """Calls of any size take the kernels, whose passes this counts. Their results' memory holds NaN beforehand."""
    if (kernels := hopper.kernels(CUDA)) is None:
        pytest.skip("needs a Hopper GPU")
    torch.full((1 << 19,), torch.nan, dtype=torch.float16, device=CUDA)
    seen = []  # A mock would keep the tensors, which a CUDA graph's recording forbids.
    spy = SimpleNamespace(
        forward=lambda *args: seen.append("forward") or kernels.forward(*args),
        backward=lambda *args: seen.append("backward") or kernels.backward(*args),
    )
    monkeypatch.setattr(hopper, "kernels", lambda device: spy)
    monkeypatch.setattr(hopper, "LEAST_LENGTH", 0)
    monkeypatch.setattr(hopper, "LEAST_WORK", 0)
    return lambda: (seen.count("forward"), seen.count("backward"))


CASES = {
    "full": {"queries": LONG},
    "causal": {"queries": LONG, "is_causal": True, "heads": (8, 2), "dtype": torch.bfloat16},
    "window with holes": {"queries": HOLES, "window": (150, 30), "widths": (80, 80), "heads": (3, 1)},
    "cross, aligned at the end": {
        "queries": HOLES,
        "keys": KEYS,
        "is_causal": True,
        "align": "end",
        "widths": (96, 96),
    },
    "more tiles than processors": {"queries": Layout([3, 140, 0, 70] * 40), "widths": (72, 72)},
}


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_matches_the_loop(passes, case):
    run(CUDA, **{"widths": (128, 128), "dtype": torch.float16, **CASES[case]})
    assert passes() == (1, 1)


@pytest.mark.gpu
def test_compiled_with_strided_inputs_and_a_gradient_for_the_lse(passes):
    def function(x, offsets):
        return attention(*x.unbind(1), offsets, return_lse=True)

    torch._dynamo.reset()
    x = LONG.values(3, 2, 128, dtype=torch.float16, device=CUDA)
    with torch.compiler.config.patch(force_disable_caches=True):  # The choice is in no key.
        got = torch.compile(function, fullgraph=True)(x, LONG.tensors(CUDA)[0])
        assert_same(got, loop(*x.unbind(1), LONG, LONG, return_lse=True), [x])
    assert passes() == (1, 1)


@pytest.mark.gpu
def test_reduce_overhead_records_them(passes):
    torch._dynamo.reset()
    function = torch.compile(lambda x, offsets: attention(*x.unbind(1), offsets), mode="reduce-overhead")
    x, offsets = LONG.values(3, 2, 128, dtype=torch.float16, device=CUDA), LONG.tensors(CUDA)[0]
    with torch.compiler.config.patch(force_disable_caches=True):
        for _ in range(4):
            torch.compiler.cudagraph_mark_step_begin()
            assert_same(function(x, offsets), loop(*x.unbind(1), LONG, LONG), [x])
    assert all(0 < count < 4 for count in passes())


@pytest.mark.gpu
def test_what_the_copy_engine_cannot_read_takes_the_portable_kernels(passes):
    x = LONG.values(3, 2, 129, dtype=torch.float16, device=CUDA)
    rows = x[..., 1:].unbind(1)
    assert_same(attention(*rows, LONG.tensors(CUDA)[0]), loop(*rows, LONG, LONG), [x])
    assert passes() == (0, 0)


@pytest.mark.gpu
def test_gradients_are_reproducible_and_need_no_sync(passes):
    layout = Layout([1500, 900, 2000] * 8)
    x, offsets = layout.values(2, 128, dtype=torch.float16, device=CUDA), layout.tensors(CUDA)[0]
    torch.cuda.set_sync_debug_mode("error")
    try:
        first, *others = [torch.autograd.grad(attention(x, x, x, offsets), x, x)[0] for _ in range(20)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(torch.equal(first, other) for other in others)
    assert passes() == (20, 20)


@pytest.mark.gpu
def test_a_cuda_graph_follows_new_offsets(passes):
    first, second = Layout([400, 400, 400]), Layout([900, 0, 299], after=1)
    x, offsets = first.values(2, 128, dtype=torch.float16, device=CUDA).detach(), first.tensors(CUDA)[0]
    attention(x, x, x, offsets)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = attention(x, x, x, offsets)
    for layout in (second, first):
        offsets.copy_(layout.tensors(CUDA)[0])
        graph.replay()
        tolerance = TOLERANCE[x.dtype]
        assert_close(out.cpu().double(), loop(x, x, x, layout, layout), atol=tolerance, rtol=tolerance)
    assert passes() == (2, 0)


@pytest.mark.parametrize(
    "length, width, dtype, options, is_taken",
    [
        (4096, 128, torch.bfloat16, {"is_causal": True}, True),
        (4096, 72, torch.float16, {"window": (1023, 0)}, True),
        (128, 128, torch.bfloat16, {}, False),
        (4096, 128, torch.bfloat16, {"window": (127, 0)}, False),
        (4096, 64, torch.bfloat16, {}, False),
        (4096, 100, torch.bfloat16, {}, False),
        (4096, 256, torch.bfloat16, {}, False),
        (4096, 128, torch.float32, {}, False),
        (4096, 128, torch.bfloat16, {"dropout_p": 0.1}, False),
        (4096, 128, torch.bfloat16, {"scale": -1.0}, False),
        (4096, 128, torch.bfloat16, {"mask_mod": lambda b, h, i, j: j != i}, False),
    ],
)
def test_which_calls_take_them(monkeypatch, length, width, dtype, options, is_taken):
    kernels, portable = mock.Mock(), mock.Mock()
    x = torch.empty(2**16, 16, width, dtype=dtype)
    kernels.forward.return_value = portable.forward.return_value = x.new_empty(1), x.new_empty(1)
    monkeypatch.setattr(hopper, "kernels", lambda device: kernels)
    monkeypatch.setattr(choice, "_plan", lambda: portable)
    monkeypatch.setattr(choice, "_launcher", lambda device: eager_launcher("triton"))
    attention(x, x, x, torch.arange(0, len(x) + 1, length), **options)
    assert (kernels.forward.called, portable.forward.called) == (is_taken, not is_taken)


def test_a_descriptor_reaches_the_wanted_rows_only():
    from inductor_nt._kernels.eager_gluon import _END, describe

    x, height = torch.empty(9, 3, 2, 8, dtype=torch.float16)[:, 1], 4
    found = describe(x, (height, 64))
    for row, count, head in itertools.product(range(6), range(height + 1), range(2)):
        # Past the end of a dim, the copy engine gives zeros.
        places = [(_END, row + count, head, i, 0) for i in range(_END - count, found.shape[3])]
        steps = [sum(map(operator.mul, place, found.strides)) for place in places]
        addresses = [(found.base.data_ptr() + step * x.itemsize) % 2**64 for step in steps]
        assert addresses == [part.data_ptr() for part in x[row : row + count, head]]
