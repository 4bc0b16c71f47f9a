"""A loss outside the model takes its logits a few rows at a time, and none are stored."""

import copy
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import inductor_nt
from inductor_nt._unpad.emit import chunks

from . import decoder, zoo
from .oracle import assert_alike, cases, gradients

pytestmark = pytest.mark.filterwarnings("error:inductor_nt.unpad")
CLASSES, CHUNK = 8192, 8


@pytest.fixture(autouse=True)
def small_chunks(device, monkeypatch):
    monkeypatch.setitem(chunks.LOGITS, device.type, 2 * CHUNK * CLASSES)


@pytest.fixture
def models(device):
    padded = decoder.Decoder(after=lambda m, x, labels: m.head(x), classes=CLASSES).to(device)
    return padded, inductor_nt.unpad(copy.deepcopy(padded), backend="eager")


@pytest.fixture
def inputs(device):
    return {name: x.to(device) for name, x in decoder.batch().items()}


class Widest(TorchDispatchMode):
    """The most rows of logits that any op has made."""

    rows = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if (
            type(result) is torch.Tensor
            and not result.is_meta
            and CLASSES in result.shape
            and decoder.D not in result.shape
        ):
            self.rows = max(self.rows, result.untyped_storage().nbytes() // result.itemsize // CLASSES)
        return result


def shifted(logits, ids, mask):
    return logits[:, :-1], ids[:, 1:], mask[:, 1:] * mask[:, :-1]


def labels(ids, mask):
    return ids.masked_fill(mask == 0, -100)


def picked(logits, ids):
    return logits.gather(-1, ids[..., None]).squeeze(-1)


def entropy(logits):
    logs = logits.log_softmax(-1)
    return -(logs.exp() * logs).sum(-1)


def in_place(logits, ids, mask):
    logits = logits.float() * 1
    logits /= 0.7
    return picked(logits, ids) * mask


WEIGHTS = torch.linspace(0.5, 2, CLASSES)
LOSSES = {
    "mean": lambda x, ids, mask: F.cross_entropy(
        x.contiguous().view(-1, CLASSES), labels(ids, mask).flatten()
    ),
    "by token": lambda x, ids, mask: (
        F.cross_entropy(x.flatten(0, 1), ids.flatten(), reduction="none") * mask.flatten()
    ),
    "transposed": lambda x, ids, mask: F.cross_entropy(x.transpose(1, 2), labels(ids, mask), reduction="sum"),
    "weighted": lambda x, ids, mask: F.cross_entropy(
        x.mT, labels(ids, mask), WEIGHTS.to(x.device), label_smoothing=0.1
    ),
    "nll": lambda x, ids, mask: F.nll_loss(x.log_softmax(2).flatten(0, 1), labels(ids, mask).flatten()),
    "log-probabilities": lambda x, ids, mask: (picked((x.double() / 0.7).log_softmax(-1), ids) * mask).sum(1),
    "logsumexp": lambda x, ids, mask: (picked(x, ids) - x.logsumexp(-1)) * mask,
    "row by row": lambda x, ids, mask: [picked(a.log_softmax(-1), b) * c for a, b, c in zip(x, ids, mask)],
    "masked first": lambda x, ids, mask: F.cross_entropy(x[mask.bool()], ids[mask.bool()]),
    "entropy": lambda x, ids, mask: entropy(x) * mask,
    "half detached": lambda x, ids, mask: (x.softmax(-1).detach() * x).sum(-1) * mask,
    "accuracy": lambda x, ids, mask: ((x.argmax(-1) * mask).float(), picked(x, ids) * mask),
    "top two": lambda x, ids, mask: x.gather(2, torch.stack([ids, ids + 1], 2)) * mask[..., None],
}


def results(model, inputs, function):
    found = tree_leaves(function(*shifted(model(**inputs), inputs["ids"], inputs["attention_mask"])))
    return [*found, *(gradients(model, [], found) if torch.is_grad_enabled() else ())]


@pytest.mark.parametrize("name", cases(LOSSES, ["mean", "by token", "log-probabilities", "entropy"]))
def test_a_loss_outside_the_model_stores_no_logits(name, models, inputs):
    want = results(models[0], inputs, LOSSES[name])
    assert_alike(results(models[1], inputs, LOSSES[name]), want, 1e-4)
    logits, widest = models[1](**inputs), Widest()
    with widest:
        found = tree_leaves(LOSSES[name](*shifted(logits, inputs["ids"], inputs["attention_mask"])))
        gradients(models[1], [], found)
    assert 0 < widest.rows <= CHUNK


def test_a_backward_pass_in_inference_mode(models, inputs):
    for model in models:
        loss = LOSSES["mean"](*shifted(model(**inputs), inputs["ids"], inputs["attention_mask"]))
        with torch.inference_mode():
            loss.backward()
    want, got = ([x.grad for x in model.parameters() if x.grad is not None] for model in models)
    assert_alike(got, want, 1e-4)


@pytest.mark.full
def test_batched_gradients_of_logits_that_are_read_twice(models, inputs):
    def rows(model):
        found = LOSSES["logsumexp"](*shifted(model(**inputs), inputs["ids"], inputs["attention_mask"])).sum(1)
        seeds = torch.eye(len(found), device=found.device)
        return torch.autograd.grad(found, model.head.weight, seeds, is_grads_batched=True)

    assert_alike(rows(models[1]), rows(models[0]), 1e-4)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, grad: -grad)


def hooked(x, ids, mask):
    loss = LOSSES["mean"](x, ids, mask)
    x.register_hook(lambda grad: grad * 3)
    return loss


def by_logits(x, ids, mask):
    loss = LOSSES["mean"](x, ids, mask)
    return loss, torch.autograd.grad(loss, x, retain_graph=True)[0] * 100


def written(x, ids, mask):
    x[:, :, 3] = 5.0
    return picked(x, ids) * mask


def without_gradient(x, ids, mask):
    with torch.no_grad():
        old = x / 2
    return (picked(x, ids) - picked(old, ids)) * mask


def new_leaf(x, ids, mask):
    leaf = x.detach().requires_grad_()
    LOSSES["mean"](leaf, ids, mask).backward()
    return leaf.grad * 100, picked(x, ids) * mask


def piece_by_piece(x, ids, mask):
    leaf = x.detach().requires_grad_()
    for piece in zip(*(y[:, 1:].split(7, 1) for y in (leaf, ids, mask))):
        LOSSES["mean"](*piece).backward()
    return leaf.grad * 100, picked(x, ids) * mask


def twice_through_a_view(x, ids, mask):
    view = x.float()[:, 1:]
    losses = [LOSSES[name](view, ids[:, 1:], mask[:, 1:]) for name in ("mean", "nll")]
    return [torch.autograd.grad(loss, x)[0] * 100 for loss in losses], picked(x, ids) * mask


def read_after_a_checkpoint(x, ids, mask):
    loss = checkpoint(lambda x: LOSSES["mean"](x * 2, ids, mask), x, use_reentrant=False)
    return loss, x[mask.bool()].sin().mean()


def made_contiguous(x, ids, mask):
    copies = (
        x.mT.clone(memory_format=torch.contiguous_format),
        x.mT.to(torch.double, memory_format=torch.contiguous_format),
    )
    return [torch.tensor(y.stride()) for y in copies], picked(x, ids) * mask


def by_temperature(x, ids, mask):
    with forward_ad.dual_level():
        temperature = forward_ad.make_dual(torch.tensor(2.0), torch.tensor(1.0))
        loss = LOSSES["mean"](x.detach() / temperature, ids, mask)
        return forward_ad.unpack_dual(loss).tangent * 100, picked(x, ids) * mask


OTHERS = {
    "a tangent": by_temperature,
    "piece by piece": piece_by_piece,
    "twice through a view": twice_through_a_view,
    "a read after a checkpoint": read_after_a_checkpoint,
    "a memory format": made_contiguous,
    "a late hook": hooked,
    "their own gradient": by_logits,
    "a custom function": lambda x, ids, mask: LOSSES["mean"](Reversed.apply(x), ids, mask),
    "a new leaf": new_leaf,
    "a write": written,
    "in place": in_place,
    "without gradient": without_gradient,
    "all of them": lambda x, ids, mask: x.double().sin() * mask[..., None],
    "a few classes": lambda x, ids, mask: x[..., :5].softmax(-1) * mask[..., None],
    "along positions": lambda x, ids, mask: picked(x.log_softmax(1), ids) * mask,
    "padding": lambda x, ids, mask: picked(x.log_softmax(-1), ids).mean(),
    "labels on padding": lambda x, ids, mask: F.cross_entropy(x.mT, ids),
    "no labels": lambda x, ids, mask: F.cross_entropy(x.mT, labels(ids, mask * 0), reduction="sum"),
}


@pytest.mark.parametrize("name", cases(OTHERS, ["a late hook", "padding"]))
def test_any_other_use_is_exact(name, models, inputs):
    want = results(models[0], inputs, OTHERS[name])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _ in range(2):
            assert_alike(results(models[1], inputs, OTHERS[name]), want, 1e-4)


def frozen_head(m, x, labels):
    with torch.no_grad():
        return m.head(x)


HEADS = {
    "detached": lambda m, x, labels: m.head(x).detach(),
    "without gradient": frozen_head,
    "detached operands": lambda m, x, labels: F.linear(x.detach(), m.head.weight.detach()),
    "beside their loss": lambda m, x, labels: (decoder.loss(y := m.head(x), labels), y.detach())[::-1],
}


@pytest.mark.full
@pytest.mark.parametrize("name", HEADS)
def test_logits_that_the_model_detaches_want_no_gradient(name, inputs, device):
    padded, found = decoder.Decoder(after=HEADS[name], classes=CLASSES).to(device), []
    for model in (padded, inductor_nt.unpad(copy.deepcopy(padded), backend="eager")):
        logits = tree_leaves(model(**inputs))[0]
        loss = LOSSES["mean"](logits, inputs["ids"], inputs["attention_mask"])
        assert not logits.requires_grad and not loss.requires_grad
        found.append([loss])
    assert_alike(found[1], found[0], 1e-4)


@pytest.mark.full
def test_a_gradient_of_the_gradient(models, inputs):
    def penalised(model):
        loss = LOSSES["mean"](*shifted(model(**inputs), inputs["ids"], inputs["attention_mask"]))
        (gradient,) = torch.autograd.grad(loss, model.head.weight, create_graph=True)
        return torch.autograd.grad(gradient.square().sum() * 1e4, model.head.weight)

    assert_alike(penalised(models[1]), penalised(models[0]), 1e-3)


@pytest.mark.full
def test_logits_outlive_the_step(models, inputs):
    found = []
    for model in models:
        given = shifted(model(**inputs), inputs["ids"], inputs["attention_mask"])
        LOSSES["mean"](*given).backward()
        torch.optim.AdamW(model.parameters(), 0.1, fused=True).step()
        found.append([LOSSES["entropy"](*given), given[0][given[2].bool()] + 0])
    assert_alike(found[1], found[0], 1e-4)


@pytest.mark.full
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("autocast", [False, True])
def test_the_kept_logits_of_a_decoder(mode, autocast, device):
    padded = zoo.build("gemma2", "ForCausalLM", vocab_size=CLASSES, use_cache=False).to(device)
    inputs = {name: x.to(device) for name, x in zoo.batch("left", "", lengths=(30, 25, 28, 19)).items()}
    found = []
    for model in (padded, inductor_nt.unpad(copy.deepcopy(padded), backend="aot_eager")):
        with mode(), torch.autocast(device.type, torch.bfloat16, autocast):
            logits = model(**inputs, logits_to_keep=17).logits[:, :-1]
            loss = F.cross_entropy(logits.flatten(0, 1), inputs["input_ids"][:, -16:].flatten())
        found.append([loss, *(gradients(model, [], [loss]) if loss.requires_grad else ())])
    assert found[0][0].dtype == found[1][0].dtype
    assert_alike(found[1], found[0], 0.1 if autocast else 1e-4)


def test_a_loss_that_is_kept_holds_no_copy_of_the_head(models, inputs):
    logits = models[1](**inputs)
    head = weakref.ref(logits.state.form.recipe.head)
    loss = LOSSES["log-probabilities"](*shifted(logits, inputs["ids"], inputs["attention_mask"])).sum()
    del logits
    loss.backward()
    assert head() is None
