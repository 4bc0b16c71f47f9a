"""Sizes past the limits of a grid dim, of float32 addition and of 32-bit indices."""

import pytest
import torch

from inductor_nt import ops


def both(fn):
    torch._dynamo.reset()
    return fn, torch.compile(fn, fullgraph=True)


def test_more_sequences_than_a_grid_dim_has_blocks(device):
    lengths = torch.arange(70_000, device=device) % 4
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    ones = torch.ones(int(offsets[-1]), 2, device=device)

    def counts(v, o):
        last = ops.amax(ops.cumsum(v, o), o).clamp(min=0)
        return ops.sum(v, o), last, ops.to_padded(v, o, 3).flip(1).sum(1), ops.contract(v, v, o)[:, 0]

    for fn in both(counts):
        for result in fn(ones, offsets):
            assert torch.equal(result, lengths[:, None].expand(-1, 2).float())


def test_the_float32_sum_of_ten_million_rows_stays_accurate(device):
    values, offsets = (
        torch.full((10_000_003, 1), 0.1, device=device),
        torch.tensor([0, 3, 10_000_003], device=device),
    )
    for fn in both(ops.sum):
        assert fn(values, offsets)[1].item() == pytest.approx(1e6, rel=1e-5)


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements(whole_gpu):
    rows, width = 2**24 + 8, 128
    offsets = torch.tensor([0, 5, rows - 3, rows], device="cuda")
    values = torch.ones(rows, width, dtype=torch.bfloat16, device="cuda")
    values[-1] = 3

    def ends(v, o):
        doubled = ops.matmul(v, 2 * torch.eye(width, dtype=v.dtype, device=v.device).expand(3, -1, -1), o)
        return ops.sum(v, o, dtype=torch.float32), ops.cumsum(v, o), ops.softmax(v, o), doubled

    sums, scans, weights, doubled = both(ends)[1](values, offsets)
    assert sums[:, -1].tolist() == [5, rows - 8, 5]
    assert scans[-3:, -1].tolist() == [1, 2, 5]
    assert weights[-1, -1].item() == pytest.approx(0.787, abs=0.01)
    assert doubled[-2:, -1].tolist() == [2, 6]
    del scans, weights, doubled

    for fn in both(lambda v, o: ops.to_padded(v, o, 2**23, -1)):
        padded = fn(values, offsets)
        assert padded.numel() > 2**31
        assert padded[2, :4, -1].tolist() == [1, 1, 3, -1]
    for fn in both(lambda p, o: ops.from_padded(p, o, rows)):
        assert fn(padded, offsets)[-4:, -1].tolist() == [0, 1, 1, 3]


@pytest.mark.gpu
@pytest.mark.targets("cuda")
@pytest.mark.parametrize("mode", ["default", "max-autotune-no-cudagraphs"])
def test_a_large_broadcast_is_written_in_larger_blocks(mode, target):
    lengths = torch.tensor([3, 0, 2**17, 70], device="cuda")
    offsets, total = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)), int(lengths.sum())
    dense = torch.randn(4, 130, dtype=torch.bfloat16, device="cuda")
    got = target.compile(lambda d, o: ops.broadcast(d, o, total) * 2, mode=mode)(dense, offsets)
    assert torch.equal(got, dense.repeat_interleave(lengths, 0) * 2)
    assert "min_elem_per_thread=16" in target.sources[0]


@pytest.mark.targets("mps")
def test_metal_leaves_tensors_past_its_limit_to_the_eager_op(target, monkeypatch):
    monkeypatch.setattr("inductor_nt.lowerings.ir.registry.METAL_LIMIT", 20)
    compiled = target.compile(ops.to_padded, dynamic=True)
    values, offsets = torch.ones(5, device=target.device), torch.tensor([0, 2, 5], device=target.device)
    for width, fallbacks in ((9, []), (10, ["inductor_nt.to_padded.default"])):
        assert compiled(values, offsets, width).sum(1).tolist() == [2, 3]
        assert target.fallbacks() == fallbacks
