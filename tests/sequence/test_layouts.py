"""Offsets from lengths and from ids."""

import itertools

import pytest
import torch
from harness.marks import full_but

from inductor_nt import _primitives, ops


def layouts(values, lengths, ascending, ids):
    return (
        ops.offsets_from_lengths(lengths, dtype=torch.int32),
        ops.offsets_from_ids(ascending, 5),
        ops.offsets_from_ids(ascending),
        *ops.group_by(values, ids, 4),
    )


def assert_layouts(run, device):
    values = torch.arange(6.0, device=device, requires_grad=True)
    numbers = [2, 0, 3], [-1, 0, 0, 2, 2, 2], [2, 0, -1, 2, 0, 3]
    results = run(values, *(torch.tensor(x, dtype=torch.int32, device=device) for x in numbers))
    order = [2, 1, 4, 0, 3, 5]
    wanted = [[0, 2, 2, 5], [1, 3, 3, 6, 6, 6], [1, 3, 3, 6], order, [1, 3, 3, 5, 6], order]
    assert [result.tolist() for result in results] == wanted
    assert results[0].dtype == torch.int32
    results[3].backward(results[3].detach())
    assert values.grad.tolist() == values.tolist()


def test_eager(device):
    assert_layouts(layouts, device)


@pytest.mark.full
def test_compiled(target):
    assert_layouts(target.compile(layouts), target.device)


def test_no_rows():
    none = torch.zeros(0, dtype=torch.int64)
    assert ops.offsets_from_ids(none).tolist() == ops.offsets_from_lengths(none).tolist() == [0]
    assert ops.group_by(none, none, 2)[1].tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda ids: ops.offsets_from_ids(ids), "must not decrease; group_by"),
        (lambda ids: ops.group_by(ids, ids, 2), "below the number of sequences"),
        (lambda ids: ops.group_by(ids[1:], ids), "ids for 2 rows, but got 3"),
        (lambda ids: ops.offsets_from_lengths(ids.float()), "int32 or int64"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        call(torch.tensor([0, 2, 1]))


@pytest.mark.quick("cpu", "cuda")
@pytest.mark.parametrize("traced", full_but([5, 9000], 9000))
def test_running_totals_of_any_number_of_lengths(traced, target):
    run = target.compile(lambda lengths: ops.offsets_from_lengths(lengths * 3), dynamic=True)
    for count in (traced, 2, 2048, 4100 if target.emulated else 700_000):
        lengths = torch.randint(2**20, (count,), dtype=torch.int32)
        assert run(lengths.to(target.device)).tolist() == [0, *itertools.accumulate((lengths * 3).tolist())]


@pytest.mark.quick("cpu")
@pytest.mark.parametrize("dtype", full_but([torch.int32, torch.int64], torch.int64), ids=str)
def test_positions_from_starts(dtype, target):
    run = target.compile(lambda starts, rows: _primitives.row_positions(starts + 2, len(rows)), dynamic=True)
    for count, longest in ((7, 40), (2, 3), (300, 2), (150, 9) if target.emulated else (70_000, 20)):
        lengths = torch.randint(longest, (count,))
        starts = (lengths.cumsum(0) - lengths).to(target.device, dtype)
        want = torch.cat([torch.zeros(2), *map(torch.arange, lengths)]).to(dtype)
        got = run(starts, want.to(target.device))
        assert got.dtype == dtype and torch.equal(got.cpu(), want)
    if target.name == "cpu":
        for starts in ([-3, 0, 1], [0, 5, 4], [0, 1, 90]):
            with pytest.raises(RuntimeError, match="offsets must not decrease or leave the range"):
                run(torch.tensor(starts, dtype=dtype), torch.ones(20, dtype=dtype))
