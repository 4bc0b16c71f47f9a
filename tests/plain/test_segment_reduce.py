"""``torch.segment_reduce`` under ``torch.compile``."""

import math

import pytest
import torch

from .compare import check, declined, stock_calls, trained

LENGTHS = torch.tensor([3, 0, 4, 2, 3, 1, 0])
OFFSETS = torch.tensor([1, 3, 3, 7, 9, 12], dtype=torch.int32)  # The first and last rows are in no segment.


def hard_values():
    """Ties, zeros, NaN and infinities, alone and together in a segment."""
    nan, inf = math.nan, math.inf
    columns = [
        [1, 1, -1, 0, 2, 0, 2, -inf, -inf, 0.5, 0.5, 0.5, 3],
        [nan, 2, nan, 0, nan, 3, 1, inf, 2, 0, 4, -2, nan],
        [-2, -2, 0.5, inf, 0, 2, 1, 0.25, 0.25, 3, 2, 1, 0],
    ]
    return torch.tensor(columns).T.contiguous().requires_grad_()


def reduction(reduce, by, **options):
    return lambda x, layout: torch.segment_reduce(x, reduce, **{by: layout}, **options)


@pytest.mark.parametrize(
    "forms",
    [
        [("lengths", None), ("offsets", 0.5)],
        pytest.param([("offsets", None), ("lengths", -2), ("lengths", math.nan)], marks=pytest.mark.full),
    ],
    ids=["some", "others"],
)
@pytest.mark.quick("cpu", "cuda")
def test_meaning_is_kept(forms, target):
    cases = {
        f"{reduce}, {by}, {initial}": (
            reduction(reduce, by, initial=initial),
            hard_values(),
            LENGTHS if by == "lengths" else OFFSETS,
        )
        for reduce in ("sum", "mean", "prod", "max", "amin")
        for by, initial in forms
    }
    check(target, cases)
    assert stock_calls(target) == [] and target.host_syncs() == []


@pytest.mark.full
def test_ranks_strides_and_half_precision(target):
    cases = {
        "1-D": (reduction("min", "lengths"), trained(13, dtype=torch.bfloat16), LENGTHS.int()),
        "3-D": (
            reduction("mean", "offsets", initial=0),
            trained(13, 2, 5, dtype=torch.half),
            OFFSETS,
        ),
        "transposed": (lambda x, o: reduction("max", "offsets")(x.T, o), trained(4, 13), OFFSETS),
        "unsafe": (reduction("sum", "lengths", unsafe=True), trained(20, 2), LENGTHS),
        "both": (
            lambda x, o, n: torch.segment_reduce(x, "sum", offsets=o, lengths=n),
            trained(13),
            OFFSETS,
            LENGTHS[:5],
        ),
    }
    check(target, cases, tolerance=1e-2)
    assert stock_calls(target) == []


@pytest.mark.quick("cpu")
def test_producers_and_consumers_fuse_at_any_size(target):
    def pool(x, y, offsets):
        return torch.segment_reduce(x.sigmoid() * y, "mean", offsets=offsets, initial=0).tanh()

    run = None
    for total, batch in [(700, 5), (901, 7)]:
        offsets = torch.randint(total, (batch + 1,)).sort().values
        cases = {"pool": (pool, torch.randn(total, 16), torch.randn(total, 16), offsets)}
        run = check(target, cases, run, dynamic=True)
    assert len(target.sources) == 1 and target.fallbacks() == []
    assert max(buffer.numel for buffer in target.allocations()) < 700


@pytest.mark.targets("cpu", "cuda")
@pytest.mark.quick("cpu")
def test_bad_lengths_raise(target):
    if target.device.type != "cpu":
        pytest.skip("a device assertion would end this process's use of the GPU")
    run = target.compile(reduction("sum", "lengths"))
    for lengths in ([2, 1], [2, 3], [5, -1]):
        with pytest.raises(RuntimeError, match="lengths must not be negative, and must add up"):
            run(torch.ones(4, 2), torch.tensor(lengths))
    assert run(torch.ones(4, 2), torch.tensor([1, 3])).tolist() == [[1, 1], [3, 3]]


@pytest.mark.targets("cpu")
def test_other_forms_stay_on_stock(target):
    cases = {
        "axis 1": (reduction("sum", "lengths", axis=1), trained(2, 4), torch.tensor([[1, 3], [4, 0]])),
        "no data": (reduction("max", "lengths"), torch.ones(0, 2), torch.tensor([0, 0])),
    }
    with declined() as reasons:
        check(target, cases)
    assert set(reasons) == {"its segments are not along axis 0", "data is empty"}
    with pytest.raises(RuntimeError, match="not implemented for 'Long'"):
        target.compile(reduction("sum", "lengths"))(torch.arange(13), LENGTHS)
