"""Custom functions that are given a guarded tensor, and work in buffers of their own."""

import warnings

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from .oracle import assert_alike, gradients
from .test_reads import READ, batch, pair
from .test_rules import D

WEIGHT = torch.nn.Parameter(torch.randn(7, D, generator=torch.Generator().manual_seed(0)))


def nothing(*args):
    pass


class Chunked(torch.autograd.Function):
    """The log of the sum of each row's exponentiated logits, a few rows at a time. The last two may meddle."""

    runs = 0

    @staticmethod
    def forward(ctx, h, weight, forward, backward):
        Chunked.runs += 1
        out, buffer = h.new_empty(len(h)), torch.empty(9, len(weight))
        for start in range(0, len(h), 8):
            rows = h[start : start + 8]
            tile = buffer[: len(rows)]
            torch.mm(rows, weight.t(), out=tile)
            out[start : start + 8] = tile.exp_().sum(1).log()
        forward(out, h)
        ctx.save_for_backward(h, weight, out)
        ctx.meddle = backward
        return out

    @staticmethod
    def backward(ctx, grad):
        h, weight, out = ctx.saved_tensors
        tile = torch.zeros(len(h), len(weight)).addmm_(h, weight.t())
        tile.sub_(out[:, None]).exp_().mul_(grad[:, None])
        ctx.meddle(tile, h)
        return tile @ weight, torch.zeros_like(weight).addmm_(tile.t(), h), None, None


def through_numpy(x, h):
    x.numpy()[:] = x.numpy()[::-1].copy()


def through_another_dtype(x, h):
    x.copy_(x.view(torch.int32).flip(0).view(torch.float32))


def at_random(x, h):
    x.add_(torch.rand(x.shape) * 0).copy_(x.roll(1, 0))


def into_an_outer_tensor(x, h):
    OUTER.copy_(x.sum())
    x.add_(OUTER)


OUTER = torch.zeros(())
KEEP_ROWS_APART = {
    "nothing": nothing,
    "scale": lambda x, h: x.mul_(h.detach().tanh()[:, :1].view(-1, *[1] * (x.dim() - 1))),
    "flip twice": lambda x, h: x.copy_(x.flip(0).clone().flip(0)),
}
MIX_ROWS = {
    "mean": lambda x, h: x.sub_(x.mean() + h.mean()),
    "count": lambda x, h: x.add_((h > 0.1).sum() / 100),
    "item": lambda x, h: x.add_((x + h[:, :1].sum()).max().item()),
    "shift": lambda x, h: x[1:].add_(x[:-1].clone()),
    "sort": lambda x, h: x.copy_(x[h[:, 0].argsort(stable=True)]),
    "numpy": through_numpy,
    "dtype": through_another_dtype,
    "random": at_random,
    "outer": into_an_outer_tensor,
}


def results(model, inputs, forward=nothing, backward=nothing, masks=True):
    out = Chunked.apply(model(*inputs).flatten(0, 1), WEIGHT, forward, backward)
    out = out.masked_fill(inputs[1].flatten() == 0, 0).sum() if masks else out + 0
    return [out, *gradients(model, [WEIGHT], [out])]


def reads(side="right", **how):
    """The warnings, once the results are known to be the padded model's."""
    (model, ours), inputs = pair(), batch(side)
    want, Chunked.runs = results(model, inputs, **how), 0
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_alike(results(ours, inputs, **how), want, 1e-4)
    assert Chunked.runs == 1
    return [one for one in caught if READ in str(one.message)]


def test_a_backward_pass_in_inference_mode():
    found, inputs = [], batch("right")
    for model in pair():
        out = Chunked.apply(model(*inputs).flatten(0, 1), WEIGHT, nothing, nothing)
        loss = out.masked_fill(inputs[1].flatten() == 0, 0).sum()
        with torch.inference_mode():
            found.append(torch.autograd.grad(loss, WEIGHT))
    assert_alike(found[1], found[0], 1e-4)


@pytest.mark.parametrize("name", KEEP_ROWS_APART)
def test_a_function_that_keeps_rows_apart_reads_no_padding(name):
    assert not reads("gaps", forward=KEEP_ROWS_APART[name], backward=KEEP_ROWS_APART[name])


@pytest.mark.parametrize("name", MIX_ROWS)
def test_a_function_that_mixes_rows_gets_the_padded_values(name):
    assert len(reads(forward=MIX_ROWS[name])) == 1


@pytest.mark.parametrize("name", ["mean", "count", "item", "sort"])
def test_so_does_a_gradient_that_mixes_rows(name):
    assert len(reads(backward=MIX_ROWS[name])) == 1


def test_padded_positions_of_its_result_can_be_read():
    assert len(reads(masks=False)) == 1


def test_but_not_after_its_weight_has_changed():
    (_, ours), inputs, weight = pair(), batch(), WEIGHT.detach().clone()
    out = Chunked.apply(ours(*inputs).flatten(0, 1), weight, nothing, nothing)
    weight.data.mul_(2)
    assert out[inputs[1].flatten().bool()].isfinite().all()
    with pytest.raises(RuntimeError, match="has changed"), pytest.warns(UserWarning, match=READ):
        out.tolist()


def test_a_gradient_can_pass_through_padded_positions_of_a_later_op():
    (model, ours), inputs = pair(), batch()

    def read(one):
        out = (Chunked.apply(one(*inputs).flatten(0, 1), WEIGHT, nothing, nothing) * 2).mean()
        return [out, *gradients(one, [WEIGHT], [out])]

    with pytest.warns(UserWarning, match=READ):
        assert_alike(read(ours), read(model), 1e-4)


def test_no_chunk_outlives_its_use():
    memories = []

    def chunks(out, h):
        for _ in range(3):
            tile = torch.zeros(len(h), len(WEIGHT)).addmm_(h, WEIGHT.T).exp()
            with torch._C.DisableTorchFunction():
                memories.append(StorageWeakRef(tile.held.untyped_storage()))
        assert [memory.expired() for memory in memories] == [True, True, False]

    Chunked.apply(pair()[1](*batch()).flatten(0, 1), WEIGHT, chunks, nothing)
    assert memories
