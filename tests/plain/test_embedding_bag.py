"""``F.embedding_bag`` under ``torch.compile``."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from .compare import check, declined, stock_calls, trained

# Bags: with repeats, empty, all of row 2, starting with row 2, of one entry, empty at the end.
IDS = torch.tensor([4, 0, 4, 1, 2, 2, 2, 3, 0, 5, 1, 3])
STARTS = torch.tensor([0, 4, 4, 6, 11, 12])
OFFSETS = F.pad(STARTS, (0, 1), value=12)


def bag(mode, **options):
    def call(table, ids, offsets=None, weights=None):
        return F.embedding_bag(ids, table, offsets, mode=mode, per_sample_weights=weights, **options)

    return call


def hard_table():
    """Ties between rows, a NaN that comes first in one bag and later in another, and columns of -inf."""
    nan, inf = math.nan, math.inf
    columns = [[1, 1, 7, 1, 1, 0, 9], [2, 5, 1, nan, nan, 0, 9], [-inf, -inf, nan, -inf, -inf, nan, 9]]
    return torch.tensor(columns).T.contiguous().requires_grad_()


@pytest.mark.quick("cpu", "cuda")
def test_meaning_is_kept(target):
    cases = {
        "sum": (bag("sum"), trained(7, 3), IDS, STARTS),
        "mean, padding": (bag("mean", padding_idx=2, include_last_offset=True), hard_table(), IDS, OFFSETS),
        "weights, padding": (bag("sum", padding_idx=-5), hard_table(), IDS.int(), STARTS.int(), trained(12)),
        "max, padding": (bag("max", padding_idx=2), hard_table(), IDS, STARTS),
    }
    check(target, cases)
    assert stock_calls(target) == [] and target.host_syncs() == []


@pytest.mark.full
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("training", [True, False], ids=["training", "inference"])
def test_more_forms(training, dtype, target):
    def table():
        return trained(7, 20, dtype=dtype).requires_grad_(training)

    weights = trained(12, dtype=dtype).requires_grad_(training)
    cases = {
        "max": (bag("max", include_last_offset=True), hard_table().requires_grad_(training), IDS, OFFSETS),
        "mean": (bag("mean"), table(), IDS, STARTS.int()),
        "2-D": (lambda t, ids, w: bag("sum")(t, ids, None, w), table(), IDS.view(3, 4), weights.view(3, 4)),
        "frozen table": (bag("sum"), table().detach(), IDS, STARTS, weights),
        "computed table": (lambda t, *x: bag("max")(t.T * 2, *x), table()[:, :6], IDS, STARTS),
        "one bag": (bag("mean"), table(), IDS, STARTS[:1]),
        "checkpoint": (
            lambda *x: checkpoint(bag("sum"), *x, use_reentrant=False),
            table(),
            IDS,
            STARTS,
            weights,
        ),
    }
    check(target, cases, tolerance=1e-5 if dtype == torch.float32 else 2e-2)
    assert stock_calls(target) == []


@pytest.mark.quick("cpu")
@pytest.mark.parametrize("mode", ["sum", pytest.param("max", marks=pytest.mark.full)])
def test_the_gathered_rows_are_never_stored(mode, target):
    """The table is larger than they are, so the partitioner would rather save them than it.

    Its width takes every size of block that the C++ kernel has.
    """

    def pool(table, *others):
        return bag(mode, padding_idx=0)(table, *others).relu()

    run = None
    for total, batch in [(600, 5), (701, 9)]:
        starts = F.pad(torch.randint(total, (batch,)).sort().values, (1, 0))
        given = (
            trained(1500, 251),
            torch.randint(40, (total,)),
            starts,
            trained(total) if mode == "sum" else None,
        )
        run = check(target, {"pool": (pool, *given)}, run, tolerance=1e-4, dynamic=True)
    assert len(target.sources) == 2 and stock_calls(target) == []
    assert [x for x in target.allocations() if 20 * 701 < x.numel != 1500 * 251] == []


@pytest.mark.targets("cpu")
def test_entries_after_the_last_offset_are_left_out(target):
    """Whatever they hold. ATen's kernels disagree here, and one writes garbage into the gradient."""
    table, weights, ids = (
        trained(3, 2),
        torch.tensor([2, 3, math.nan], requires_grad=True),
        torch.tensor([1, 2, 99]),
    )
    result = target.compile(bag("sum", include_last_offset=True))(table, ids, torch.tensor([0, 2]), weights)
    result.sum().backward()
    torch.testing.assert_close(result[0], 2 * table[1] + 3 * table[2])
    assert table.grad[:, 0].tolist() == [0, 2, 3] and weights.grad[2] == 0


@pytest.mark.targets("cpu", "cuda")
@pytest.mark.quick("cpu")
def test_bad_input_raises(target):
    if target.device.type != "cpu":
        pytest.skip("a device assertion would end this process's use of the GPU")
    run = target.compile(bag("sum"))
    for ids, starts, message in [
        ([0, 7, 1], [0, 1, 2], "an index is negative, or not below"),
        ([0, 1, -1], [0, 1, 2], "an index is negative, or not below"),
        ([0, 1, 2], [1, 1, 2], r"offsets\[0\] has to be 0"),
        ([0, 1, 2], [0, 2, 1], "offsets must not decrease"),
        ([0, 1, 2], [0, 1, 4], "pass the end of the values"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            run(torch.ones(7, 2), torch.tensor(ids), torch.tensor(starts))


@pytest.mark.targets("cpu")
def test_other_forms_stay_on_stock(target):
    def with_counts(table, ids, starts):
        return torch.embedding_bag(table, ids, starts, mode=1)[2]

    cases = {
        "by frequency": (bag("sum", scale_grad_by_freq=True), trained(7, 3), IDS, STARTS),
        "other results": (with_counts, trained(7, 3), IDS, STARTS),
        "no ids": (bag("mean"), torch.ones(7, 3), IDS[:0], STARTS[:1]),
        "sparse, but frozen": (bag("sum", sparse=True), torch.randn(7, 3), IDS, STARTS),
    }
    with declined() as reasons:
        check(target, cases)
    assert {reason.split()[-1] for reason in reasons} >= {"scale_grad_by_freq", "gradient", "empty"}
    assert len([name for name in stock_calls(target) if "backward" not in name]) == 3
