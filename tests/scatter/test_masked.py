"""masked_scatter without an ATen fallback."""

import pytest
import torch

from .compare import check_all


def in_place(x, mask, s):
    x.masked_scatter_(mask, s.to(x.dtype))


def rows_mask(rows, *true):
    mask = torch.zeros(rows, 1, dtype=torch.bool)
    mask[list(true)] = True
    return mask


@pytest.mark.quick("cpu")
def test_masks(target):
    def expanded(x, mask, s):
        in_place(x[1], mask.unsqueeze(-1).expand_as(x[1]), s)

    def functional(x, mask, s):
        return x.masked_scatter(mask, s.to(x.dtype)).float()

    x, s = torch.randn(40, 70), torch.randn(4, 70).bfloat16()
    cases = {
        "elements": (in_place, x, torch.rand(40, 70) < 0.5, torch.randn(70, 40).half().t()),
        "two levels of counts": (in_place, torch.zeros(17001), torch.rand(17001) < 0.9, torch.arange(17001)),
        "columns": (in_place, x, torch.rand(70) < 0.05, torch.randn(2800)),
        "rows": (in_place, x, rows_mask(40, 0, 31, 32, 39), s),
        "rows left over": (in_place, x, rows_mask(40, 7, 33), s),
        "no row": (in_place, x, rows_mask(40), s),
        "rows of a view": (expanded, torch.randn(2, 5, 8, 70), rows_mask(40, 9, 38).view(5, 8), s),
        "0-d": (in_place, torch.zeros(()), torch.tensor(True), s),
        "no source": (in_place, x, rows_mask(40), torch.zeros(0)),
        "functional": (functional, x[0].half(), torch.rand(3, 70) < 0.5, x),
    }
    check_all(target, cases)
    assert target.fallbacks() == []
    assert max(allocation.numel for allocation in target.allocations()) < x.numel()


@pytest.mark.quick("mps")
def test_dynamic_shapes(target):
    compiled = target.compile(in_place, dynamic=True)
    for rows, width, count in ((40, 70, 3), (100, 65, 70), (33, 3, 9)):
        x, s = torch.randn(rows, width), torch.randn(count, width).half()
        mask = rows_mask(rows, *torch.randperm(rows)[: count - 1].tolist())
        actual = x.to(target.device, copy=True)
        compiled(actual, mask.to(target.device), s.to(target.device))
        assert torch.equal(actual.cpu(), x.masked_scatter(mask, s.float()))
    assert len(target.sources) == 1


@pytest.mark.targets("cpu")
def test_too_short_a_source_raises_and_writes_nothing(target):
    x = torch.zeros(40, 70)
    with pytest.raises(RuntimeError, match="fewer elements than the mask"):
        target.compile(in_place)(x, rows_mask(40, 1, 2, 3), torch.ones(3 * 70 - 1))
    assert not x.any()
