"""A guarded tensor is a tensor: writes, views, gradients and lifetimes behave as a plain one's do."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from .oracle import assert_alike, gradients
from .test_reads import HEAD, Flipped, batch, pair
from .test_rules import D, written_out

pytestmark = pytest.mark.filterwarnings("ignore:inductor_nt.unpad")


def linear(m, h, mask):
    return m.second(h)


def write_then_custom_function(run, mask):
    h = run()
    h[:, 0] = 0
    return Flipped.apply(h)


def write_to_a_gradient(run, mask):
    h = run()
    h.register_hook(lambda grad: (grad.__setitem__((slice(None), 0), 0), grad.mul_(2))[1])
    return h[mask.bool()]


def hook_after_a_write(run, mask):
    h = run() + 1
    h[:, 0].mul_(2)
    h.register_hook(lambda grad: grad * 3)
    return h[mask.bool()]


def gradient_of_a_view(run, mask):
    view = run()[:, :-1]
    return torch.autograd.grad(view[:, 0].sin().sum(), view)[0]


def gradient_through_a_checkpoint(run, mask):
    h = run()
    return torch.autograd.grad(checkpoint(torch.sin, h, use_reentrant=False)[mask.bool()].sum(), h)[0]


def write_through_data_is_not_counted(run, mask):
    h = run() + 1
    view, square = h[:, 1:], h[:, 0].square()
    view.register_hook(lambda grad: grad * 3)
    h.data[..., 0].mul_(2)
    return torch.cat([view[:, 0, 1:], square[:, 1:]])


def retained_across_writes(run, mask):
    h = run() + 1
    h[mask.bool()].sum().backward(inputs=[h], retain_graph=True)
    h.mul_(2)
    h[:, 0].mul_(2)
    h[mask.bool()].sin().sum().backward(retain_graph=True)
    return h.grad


def detached_in_place(run, mask):
    h = run() + 1
    view = h[:, 1:]
    h.retain_grad()
    h.detach_()
    view[:, 0].sin().sum().backward(retain_graph=True)
    assert not (h * 2).requires_grad
    return h.grad


def write_through_numpy(run, mask):
    h = run().detach()
    h[0, :2].numpy()[:] = 7
    return (h * mask[..., None]).sum(1)


def set_data(run, mask):
    h = run()
    h.data = h.data * 2
    return h.square()


def as_a_leaf(run, mask):
    leaf = run().detach().requires_grad_()
    for _ in range(2):
        HEAD(leaf)[mask.bool()].sum().backward(inputs=[leaf])
    return torch.tensor(leaf.grad.clamp_(max=0.1).tolist())


def running_statistics(run, mask):
    norm = nn.InstanceNorm1d(D, track_running_stats=True)
    return norm(run().mT)[:, 0, 0] + norm.running_mean.sum()


def write_then_an_op_that_returns_its_input(run, mask):
    h = run().masked_fill(mask[..., None] == 0, 0) + 1
    h[0].mul_(2)
    same = h.contiguous()
    also = F.dropout(h, training=False)
    h.mul_(3)
    return same.sin() + also


def write_after_a_graph_returned_its_input(run, mask):
    h = run() * 1
    same, mean = torch.compile(lambda x: (x.contiguous(), x.mean(1, keepdim=True)), backend="aot_eager")(h)
    h.mul_(3)
    return same.sin() + mean


def write_in_a_graph(run, mask):
    h = run() * 1
    first = h[:, 0]
    torch.compile(lambda x: x.mul_(3).sum(), backend="aot_eager")(h)
    return h.sin() + first[:, None]


def backward_from_a_guarded_tensor(run, mask):
    h = checkpoint(torch.sin, run(), use_reentrant=False)
    leaf = torch.ones(D, requires_grad=True)
    scaled = checkpoint(lambda x: (x * leaf).sin(), h, use_reentrant=False)
    return torch.autograd.grad(scaled, leaf, mask[..., None].expand(h.shape).float())[0]


def read_inside_a_checkpoint(run, mask):
    return checkpoint(run, use_reentrant=False).mean(1)


def read_after_a_checkpointed_head(run, mask):
    h = run()
    return checkpoint(lambda: HEAD(h).tanh(), use_reentrant=False)[:, 0].sum() + h.mean()


def several_at_once(run, mask):
    h = run().detach()
    torch._foreach_add_([h], 1.0)
    return h


def under_a_transform(run, mask):
    h = run().detach()
    return torch.func.grad(lambda w: (h * w).sum())(torch.ones(D))


PROGRAMS = [
    write_then_custom_function,
    write_to_a_gradient,
    hook_after_a_write,
    gradient_of_a_view,
    gradient_through_a_checkpoint,
    write_through_data_is_not_counted,
    retained_across_writes,
    detached_in_place,
    write_through_numpy,
    set_data,
    as_a_leaf,
    running_statistics,
    write_then_an_op_that_returns_its_input,
    write_after_a_graph_returned_its_input,
    write_in_a_graph,
    backward_from_a_guarded_tensor,
    read_inside_a_checkpoint,
    read_after_a_checkpointed_head,
    several_at_once,
    under_a_transform,
]


@pytest.mark.parametrize("program", PROGRAMS)
def test_like_a_plain_tensor(program):
    models, inputs = pair(linear), batch()
    want, got = ([program(lambda model=model: model(*inputs), inputs[1])] for model in models)
    assert_alike(got, want, 1e-4)
    if want[0].requires_grad:
        assert_alike(gradients(models[1], [], got), gradients(models[0], [], want), 1e-4)


def test_a_read_after_eager_dropout_has_the_same_draw():
    ids, mask = batch()
    dropped = F.dropout(pair(linear)[1](ids, mask), 0.5)
    real = dropped[mask.bool()]
    assert torch.equal(torch.tensor(dropped.tolist())[mask.bool()], real)


def test_masking_in_place_after_a_step_is_no_read():
    (_, ours), (ids, mask) = pair(linear), batch()
    h = ours(ids, mask).detach()
    want = (h * mask[..., None]).sum(1)
    nn.init.zeros_(ours.second.weight)
    h *= mask[..., None]
    torch.testing.assert_close(h.sum(1), want)


def test_a_buffer_that_the_model_updates_after_a_break():
    def rest(m, h, mask):
        h = m.second(h) * m.norm.running_var
        torch._dynamo.graph_break()
        m.norm.running_var.add_(1)
        return h

    models, inputs = pair(rest), batch()
    torch.testing.assert_close(*(model(*inputs).mean(1) for model in models))


def test_what_cannot_take_a_guarded_tensor_says_so():
    h = pair(linear)[1](*batch()).detach()
    with pytest.raises(RuntimeError, match='padding="computed"'):
        torch.zeros(1).data = h
    with pytest.raises(RuntimeError, match='padding="computed"'):
        torch.jit.trace(HEAD, h)


def test_nothing_large_outlives_its_use():
    (_, ours), (ids, mask) = pair(written_out), batch()
    saved = []

    def pack(x):
        saved.append(weakref.ref(x := x.detach()))
        return x

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        kept = ours(ids, mask).detach()
    assert saved and not any(x() is not None for x in saved)
    loss = (ours(ids, mask)[..., :1] * torch.randn(*mask.shape, 997))[mask.bool()].sum()
    loss.backward()
    gc.collect()
    assert not [
        x for x in gc.get_objects() if type(x) is torch.Tensor and x.is_cpu and x.shape[-1:] == (997,)
    ]
    assert kept.shape == (*mask.shape, D)


@pytest.mark.parametrize("padding", ["exact", "zeros"])
def test_a_write_under_a_profiler_that_records_shapes(padding):
    (model, ours), (ids, mask) = pair(padding=padding), batch()

    def results(one):
        h = one(ids, mask)
        first = h[1]
        first.mul_(2)
        h[:, 0] += 1
        found = [(Flipped.apply(h) if padding == "exact" else h)[:, :2], first[:2] * 1]
        return [*found, *gradients(one, [], found)]

    ours(ids, mask)
    with torch.profiler.profile(record_shapes=True):
        got = results(ours)
    assert_alike(got, results(model), 1e-4)
