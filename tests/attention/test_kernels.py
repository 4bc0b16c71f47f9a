"""Each back end against the loop, on plain tensors."""

import contextlib

import pytest
import torch
from harness import DeviceAssertion, is_present

from inductor_nt._primitives.attention import attention, dropout, plan

from .oracle import Layout, assert_same, loop

# The interpreter would run the same code for an absent XPU as for an absent CUDA device.
pytestmark = pytest.mark.targets("cpu", "cuda", "mps", *(["xpu"] if is_present("xpu") else []))

LONG = [70, 0, 1, 131, 64, 5, 5]


def run(device, queries, keys=None, heads=(2, 2), widths=(16, 16), dtype=torch.float32, hint=None, **options):
    layout = queries if keys is None else keys
    query = queries.values(heads[0], widths[0], dtype=dtype, device=device)
    key, value = (layout.values(heads[1], width, dtype=dtype, device=device) for width in widths)
    offsets, lengths = queries.tensors(device)
    key_offsets, key_lengths = (None, None) if keys is None else keys.tensors(device)
    state = torch.get_device_module(device).get_rng_state() if device.type != "cpu" else torch.get_rng_state()
    got = attention(
        query, key, value, offsets, lengths=lengths, key_offsets=key_offsets, key_lengths=key_lengths,
        max_seqlen=hint, key_max_seqlen=hint, **options,
    )  # fmt: skip
    if p := options.pop("dropout_p", 0):
        (torch if device.type == "cpu" else torch.get_device_module(device)).set_rng_state(state)
        seed = dropout.new_seed(device).cpu()
        options["kept"] = lambda rows, count: dropout.weights(
            seed, p, torch.arange(rows.start, rows.stop)[None], heads[0], count, torch.float64
        )[0]
    assert got.dtype == dtype
    grad_out = queries.values(heads[0], widths[1], dtype=dtype, device=device)
    assert_same(got, loop(query, key, value, queries, layout, **options), [query, key, value], grad_out)


CASES = {
    "plain": {"queries": Layout(LONG)},
    "causal": {"queries": Layout(LONG), "is_causal": True},
    "short": {"queries": Layout([3, 0, 0, 8, 1, 3, 17, 2], dtype=torch.int32), "is_causal": True},
    "rows outside": {"queries": Layout([40, 9, 0, 66], before=70, after=67)},
    "holes": {"queries": Layout([40, 9, 0, 66], before=3, gap=30, after=1), "is_causal": True},
    "cross": {"queries": Layout([70, 0, 3, 9, 9]), "keys": Layout([5, 4, 0, 130, 130], 2, 1, 2, torch.int32)},
    "causal cross": {
        "queries": Layout([70, 4, 3, 0], gap=2),
        "keys": Layout([5, 140, 0, 3]),
        "is_causal": True,
    },
    "grouped heads": {"queries": Layout([70, 3]), "heads": (6, 2), "is_causal": True},
    "one key head": {"queries": Layout([20, 3]), "keys": Layout([4, 40]), "heads": (3, 1)},
    "few queries": {"queries": Layout([1, 1, 20]), "keys": Layout([150, 3, 70])},
    "few keys": {"queries": Layout([150, 3, 70]), "keys": Layout([1, 1, 20])},
    "odd widths": {"queries": Layout([70, 3, 3]), "widths": (5, 19), "is_causal": True},
    "width 1": {"queries": Layout([7, 3]), "heads": (1, 1), "widths": (1, 1)},
    "wide": {"queries": Layout([40, 3]), "heads": (1, 1), "widths": (200, 200)},
    "scale": {"queries": Layout([70, 3]), "scale": 0.7, "is_causal": True},
    "negative scale": {"queries": Layout([70, 3]), "scale": -0.3, "is_causal": True},
    "zero scale": {"queries": Layout([70, 3]), "scale": 0.0, "is_causal": True},
    "dropout": {"queries": Layout([70, 3, 3], before=2, gap=1), "dropout_p": 0.3, "is_causal": True},
    "cross dropout": {"queries": Layout([70, 3]), "keys": Layout([4, 80]), "heads": (4, 2), "dropout_p": 0.5},
    "all dropped": {"queries": Layout([7, 3]), "dropout_p": 1.0},
    "no sequences": {"queries": Layout([], after=4)},
    "no rows": {"queries": Layout([0, 0])},
    "only empty sequences": {"queries": Layout([0, 0], before=2, after=2)},
    "no keys": {"queries": Layout([3, 2]), "keys": Layout([0, 0])},
    "no queries": {"queries": Layout([0, 0]), "keys": Layout([3, 2])},
}


@pytest.mark.parametrize("case", CASES)
def test_matches_the_loop(kernels, case):
    run(kernels, **CASES[case])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("case", ["causal cross", "cross dropout"])
def test_dtypes(target, kernels, case, dtype):
    if not target.has_dtype(dtype):
        pytest.skip(f"{target.name} has no {dtype}")
    run(kernels, dtype=dtype, **CASES[case])


@pytest.mark.targets("cpu")
@pytest.mark.parametrize("causal", [False, True])
def test_blocks_of_scores(kernels, causal):
    """Long enough, and many enough, for the products to be cut along queries and along sequences."""
    run(kernels, Layout([700, 700, *[60] * 80]), dropout_p=0.2, is_causal=causal)


@pytest.mark.targets("cpu")
def test_a_group_larger_than_one_batch(kernels, monkeypatch):
    monkeypatch.setattr(
        "inductor_nt._primitives.attention.aten._ELEMENTS_PER_THREAD", 400 // torch.get_num_threads()
    )
    run(kernels, Layout([3, 2] * 9, gap=1), Layout([4, 1] * 9), is_causal=True)


def test_large_scores_do_not_overflow(kernels):
    layout = Layout([70, 3])
    query, key = (torch.randint(-9, 9, (73, 1, 16), device=kernels).float() for _ in range(2))
    value = layout.values(1, 16, device=kernels)
    got = attention(query, key, value, layout.tensors(kernels)[0], scale=1.0)
    largest = float((query[:70, 0] @ key[:70, 0].T).max())
    assert largest > 200  # exp overflows float32 from 89.
    # Rounding a score by one unit in its last place changes its weight by this factor.
    tolerance = largest * torch.finfo(torch.float32).eps
    assert_same(got, loop(query, key, value, layout, layout, scale=1.0), [value], tolerance=tolerance)


@pytest.mark.parametrize("order", ["packed", "heads first", "width first", "expanded"])
def test_strided_inputs(kernels, order):
    layout = Layout([20, 3, 9])
    leaf = layout.values(3, 2, 16, device=kernels)
    arranged = {
        "packed": leaf,
        "heads first": leaf.transpose(0, 2).contiguous().transpose(0, 2),
        "width first": leaf.transpose(0, 3).contiguous().transpose(0, 3),
        "expanded": leaf[:, :, :1].expand(-1, -1, 2, -1),
    }[order]
    offsets = layout.tensors(kernels)[0].repeat_interleave(2)[::2]
    got = attention(*arranged.unbind(1), offsets)
    want = loop(*arranged.unbind(1), layout, layout)
    grad_out = torch.ones((), device=kernels).expand_as(got)  # What `sum` passes back.
    assert_same(got, want, [arranged], grad_out)


def test_nan_stays_in_its_sequence(kernels):
    layout = Layout([5, 5, 5])
    x = layout.values(2, 16, device=kernels).detach()
    x[7] = torch.nan
    x.requires_grad_()
    out = attention(x, x, x, layout.tensors(kernels)[0])
    for result in (out, *torch.autograd.grad(out.sum(), x)):
        assert result.isnan().flatten(1).any(1).tolist() == [False] * 5 + [True] * 5 + [False] * 5


BAD_BOUNDS = [
    ([0, 30, 20, 40], None),
    ([-90, 3, 9, 40], None),
    ([0, 3, 9, 200], None),
    ([2**40, -(2**40), 2**33, 5], None),
    ([0, 3, 9, 40], [3, 6, 900]),
    ([0, 3, 9, 40], [-2, 6, 1]),
]


def bad_problems(device):
    good = torch.tensor([0, 3, 9, 40], device=device), None
    for offsets, lengths in BAD_BOUNDS:
        bad = torch.tensor(offsets, device=device), lengths and torch.tensor(lengths, device=device)
        for layout in [bad, (*good, *bad), (*bad, *good)]:
            yield dict(zip(("offsets", "lengths", "key_offsets", "key_lengths"), layout))


def test_bad_offsets_are_reported(target, kernels):
    if kernels.type != "cpu":
        pytest.skip("a device assertion ends the process; test_cuda.py trips one in another")
    x = torch.randn(40, 1, 16)
    for layout in bad_problems(kernels):
        with pytest.raises(RuntimeError, match=r"inductor_nt: (offsets|lengths)"):
            attention(x, x, x, **layout)


@pytest.mark.targets("cuda", "mps")
def test_bad_offsets_stay_in_bounds(target, kernels, monkeypatch):
    """An assertion need not stop later kernels. The emulators reject any access outside a tensor."""
    monkeypatch.setattr(plan, "check_offsets", lambda *_: None)
    x = torch.randn(40, 1, 16, device=kernels, requires_grad=True)
    before = x.detach().clone()
    for layout in bad_problems(kernels):
        # The Metal kernels report them too, once they have run.
        with contextlib.suppress(DeviceAssertion):
            attention(x, x, x, **layout, is_causal=True).sum().backward()
    assert torch.equal(x, before)
