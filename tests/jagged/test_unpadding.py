"""Padding that is written by hand, and only undone again, costs nothing."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from inductor_nt import ops

from .batches import Form, assert_matches, exact

aten = torch.ops.aten
FORM = Form(sizes=(3, 0, 40, 1, 5), max_seqlen=40)


def pad(values, offsets, width=40, fill=0.0):
    return aten._jagged_to_padded_dense_forward(values, [offsets], [width], fill)


def unpad(padded, offsets):
    return aten._padded_dense_to_jagged_forward(padded, [offsets], FORM.total)


def with_njt(x, y, q, o):
    padded = FORM.njt(x, o, None).to_padded_tensor(0.0)
    return ops.from_padded(padded.tanh() * padded.tanh().exp(), o, x.shape[0]), (padded * q).sum(1)


REMOVED = {
    "njt": with_njt,
    "pointwise": lambda x, y, q, o: unpad((pad(x, o) * pad(y, o, fill=2.0) + q).sigmoid() * q[0, 0], o),
    "cut": lambda x, y, q, o: (unpad(pad(x, o, 30).exp(), o), pad(y, o, 30).sum(1)),
    "views": lambda x, y, q, o: unpad(
        pad(x, o).view(5, 40, 2, 3).transpose(2, 3).exp() * pad(y[:, 0], o)[..., None, None], o
    ),
    "amax": lambda x, y, q, o: (
        pad(x, o, fill=-torch.inf).amax(1),
        pad(y, o, fill=0.5).amin((1, 2), keepdim=True),
    ),
    "memory format": lambda x, y, q, o: (
        pad(x, o).view(5, 40, 2, 3).contiguous(memory_format=torch.channels_last).sum(1),
        pad(y, o).sum(1),
    ),
    "padding that counts": lambda x, y, q, o: (
        (pad(x, o, fill=1.0).exp() * q).sum((1, 2)),
        pad(y, o).mean(1, keepdim=True),
    ),
}
KEPT = {
    "other offsets": lambda x, y, q, o: unpad(pad(x, o).exp(), o.clamp(max=20)),
    "mixes positions": lambda x, y, q, o: unpad(pad(x, o).cumsum(1), o),
    "dense at padded positions": lambda x, y, q, o: (
        pad(x, o) + torch.arange(40.0, device=x.device)[:, None]
    ).sum(1),
    "over the batch": lambda x, y, q, o: pad(x, o).exp().sum(0),
}


def check(fn, target, **options):
    tensors = [FORM.values(), FORM.values(), torch.randn(5, 1, 6)]
    tensors = [tensor.to(target.device).requires_grad_() for tensor in tensors]
    references, offsets = [exact(tensor) for tensor in tensors], FORM.layout()[0]
    got = tree_leaves(target.compile(fn, **options)(*tensors, offsets.to(target.device)))
    want = tree_leaves(fn(*references, offsets))  # Eager mode really pads.
    seeds = [torch.randn_like(result) for result in got]
    got += torch.autograd.grad(got, tensors, seeds, allow_unused=True, materialize_grads=True)
    want += torch.autograd.grad(
        want, references, [exact(seed) for seed in seeds], allow_unused=True, materialize_grads=True
    )
    for pair in zip(got, want, strict=True):
        assert_matches(*pair)


def reads_padded_positions(target):
    return "to_padded" in "".join(
        line for source in target.sources for line in source.splitlines() if "async_compile." in line
    )


@pytest.mark.targets("cpu")
@pytest.mark.parametrize("name", REMOVED)
def test_removed(name, target):
    check(REMOVED[name], target)
    assert max(buffer.numel for buffer in target.allocations()) <= FORM.total * 6
    assert not reads_padded_positions(target)


@pytest.mark.targets("cpu")
def test_integers_are_not_divided_by_zeros_that_the_padded_form_lacks(target):
    def fn(x, offsets, divisor):
        cut, full = pad(x, offsets, 2), pad(x, offsets, 1)
        quotient = aten._padded_dense_to_jagged_forward(cut // divisor % divisor, [offsets], 8)
        return quotient, (cut // divisor).sum(1), (100 // full).sum(1)

    inputs = (
        torch.arange(10, 42).view(8, 4),
        torch.tensor([0, 3, 4, 8]),
        torch.tensor([2, 3, 4]).view(3, 1, 1),
    )
    torch.testing.assert_close(target.compile(fn)(*inputs), fn(*inputs))
    assert not reads_padded_positions(target)


@pytest.mark.targets("cuda")
def test_removed_with_dynamic_sizes(target):
    check(with_njt, target, dynamic=True)
    assert not reads_padded_positions(target)


@pytest.mark.targets("cpu")
@pytest.mark.parametrize("name", KEPT)
def test_kept_where_it_matters(name, target):
    check(KEPT[name], target)
    assert reads_padded_positions(target)
