"""A call that a checkpoint or a cached loss runs again takes the course that it took, whatever came between."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import inductor_nt
from inductor_nt._unpad.emit import recording
from inductor_nt._unpad.emit.compiler import Compiler
from inductor_nt._unpad.guard import eager

from . import decoder
from .oracle import make_mask

pytestmark = pytest.mark.filterwarnings("ignore:inductor_nt.unpad")


def saved(function, *args):
    return checkpoint(function, *args, use_reentrant=False)


def assert_same_gradients(model, loss_of):
    found = []
    for one in (inductor_nt.unpad(copy.deepcopy(model), backend="eager"), model):
        found.append(torch.autograd.grad(loss_of(one), list(one.parameters()), materialize_grads=True))
    torch.testing.assert_close(*found)


READS = {
    "of a mask that is made inside": lambda run: saved(run).mean(),
    "between two calls on one batch": lambda run: saved(run).mean() + saved(run).square().mean(),
    "between two calls in one checkpoint": lambda run: saved(lambda: run().mean() * run().mean()),
    "in nested checkpoints": lambda run: saved(lambda: saved(run).tanh().mean() + run().mean()),
    "between two checkpoints of one output": lambda run: (
        saved(torch.tanh, h := run())[:, 0].sum() + h.mean() + saved(torch.tanh, h).mean()
    ),
    "of views in a checkpoint": lambda run: saved(
        lambda h: torch.cat([h[:, 1:], h[:, :1]], 1).mul(h).mean(), run()
    ),
    "in the second of two checkpoints of one output": lambda run: (
        saved(torch.tanh, h := run())[:, 0].sum() + saved(lambda: h.tanh() * h.mean()).mean()
    ),
}


@pytest.mark.parametrize("name", READS)
def test_a_read_of_padding(name):
    model, ids = decoder.Decoder(after=lambda m, x, labels: m.other(x)).double(), decoder.batch()["ids"]
    assert_same_gradients(model, lambda one: READS[name](lambda: one(ids, ids != 0, None)))


@pytest.mark.parametrize("reads_padding", [False, True])
def test_a_head_in_a_selective_checkpoint(reads_padding):
    model, batch = decoder.Decoder(after=lambda m, x, labels: m.other(x)).double(), decoder.batch()
    products = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]
    eager._traced.clear()

    def loss_of(one):
        def head(h):
            h = one.head(h).tanh()
            pooled = h.mean(1) if reads_padding else (h * batch["attention_mask"][..., None]).sum(1)
            return F.linear(pooled, one.head.weight.T).sin().sum()

        contexts = lambda: create_selective_checkpoint_contexts(products)  # noqa: E731
        return checkpoint(head, one(**batch), use_reentrant=False, context_fn=contexts)

    assert_same_gradients(model, loss_of)


def shifted_loss(m, x, labels):
    return decoder.loss(m.head(x)[:, :-1], labels[:, 1:])


def left_padded():
    """Their labels ask for no padded position, for one in each row, for all, and for one again."""
    mask = make_mask("left")
    ids = torch.randint(1, 50, mask.shape) * mask
    return [(ids, mask, ids.where(mask.cumsum(1) > skipped, -100)) for skipped in (1, 0, -1, 0)]


@pytest.mark.parametrize("count", [2, 4])
def test_batches_that_keep_other_padded_positions(count):
    model, batches = decoder.Decoder(after=shifted_loss).double(), left_padded()[:count]
    assert_same_gradients(model, lambda one: sum(saved(one, *batch) for batch in batches))


def test_a_seed_gives_the_same_dropout_after_other_batches():
    model = decoder.Decoder(before=lambda m, x, extra: F.dropout(x), after=shifted_loss)
    model, batches, found = inductor_nt.unpad(model, backend="eager"), left_padded(), []
    for batch in batches * 2:
        torch.manual_seed(0)
        found.append(model(*batch))
    assert found[:4] == found[4:]


def seeding(graph, inputs):
    """As Inductor on a GPU, it moves the generator once for each run of a graph."""
    return lambda *args: (torch.rand(()), graph(*args))[1]


def test_a_seed_gives_the_same_dropout_with_and_without_gradients(monkeypatch):
    monkeypatch.setattr(recording, "DEVICES", {"cpu"})
    monkeypatch.setattr(Compiler, "may_replay", True)
    parts, mask = (
        [nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8)],
        make_mask("right"),
    )
    layers = [nn.Sequential(*copy.deepcopy(parts), *copy.deepcopy(parts), nn.Dropout()) for _ in range(3)]

    def model(x, attention_mask):
        for layer in layers:
            x = x + layer(x)
        return (x * attention_mask[..., None]).sum(1)

    model, x, found = inductor_nt.unpad(model, backend=seeding), torch.randn(*mask.shape, 8), []
    for has_grad in (False, True):
        torch.manual_seed(0)
        with torch.set_grad_enabled(has_grad):
            found.append(model(x, mask))
    torch.testing.assert_close(*found)
