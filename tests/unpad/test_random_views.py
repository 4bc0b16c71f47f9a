"""Random views of a guarded tensor, with hooks, writes and reads in any order, beside the same on a plain one."""

import os
import random

import pytest
import torch
from torch import nn

import inductor_nt
from inductor_nt._unpad.run.outputs import Lessons

from .oracle import make_mask

COUNT, FIRST = int(os.environ.get("INDUCTOR_NT_PROGRAMS", 150)), int(os.environ.get("INDUCTOR_NT_SEED", 0))
VIEWS = [
    lambda x: x[:, 1:],
    lambda x: x[:, :-1],
    lambda x: x[1:],
    lambda x: x[..., 1:],
    lambda x: x.mT.mT,
    lambda x: x[:, None].squeeze(1),
    lambda x: x.view_as(x),
]
# Of a tensor and its mask. These two leave the padding unread.
MASKED = [lambda x, mask: (x * mask).sum(1), lambda x, mask: x[mask.bool()]]
READS = [*MASKED * 3, lambda x, mask: x[:, 0], lambda x, mask: x[0, :1], lambda x, mask: x.mean(1)]
WRITES = [
    lambda x: x.mul_(2),
    lambda x: x[:, 0].add_(1),
    lambda x: x[..., 0].zero_(),
    lambda x: x.detach().mul_(2),
    lambda x: x.data.add_(1),
]


def program(h, mask, seed):
    rng, found, retained = random.Random(seed), [], []
    views = [(h, mask[..., None].expand(h.shape))]
    for _ in range(rng.randint(3, 9)):
        (x, own), kind = rng.choice(views[-3:]), rng.random()
        if kind < 0.35 and min(x.shape) > 1:
            view = rng.choice(VIEWS)
            views.append((view(x), view(own)))
        elif kind < 0.5:
            x.register_hook(rng.choice([lambda grad: grad * 3, lambda grad: grad + 1]))
        elif kind < 0.58:
            x.retain_grad()
            retained.append(x)
        elif kind < 0.65:
            rng.choice(WRITES)(x)
            # Torch renews a view's history when it is next asked for, and crashes if it is a hook that asks.
            assert all(view.grad_fn for view, _ in views)
        else:
            found.append(rng.choice(READS)(x, own).clone())
    found += [rng.choice(READS)(*one).clone() for one in views[-1:]]
    total = sum(x.sin().sum() for x in found)
    if rng.random() < 0.3:
        return [*found, *torch.autograd.grad(total, [x for x, _ in views], allow_unused=True)]
    total.backward()
    return [*found, *(x.grad for x in retained)]


@pytest.mark.filterwarnings("ignore:inductor_nt.unpad")
def test_programs(monkeypatch):
    monkeypatch.setattr(Lessons, "in_force", lambda self: {})  # So that every call skips its padding.
    layer, mask = nn.Linear(3, 4).double(), make_mask("right")
    x = torch.randn(*mask.shape, 3, dtype=torch.double)

    def model(x, attention_mask):
        return layer(x) + 1

    ours = inductor_nt.unpad(model, backend="eager")
    for seed in range(FIRST, FIRST + COUNT):
        results = []
        for one in (model, ours):
            layer.zero_grad()
            results.append([*program(one(x, mask), mask, seed), layer.weight.grad])
        torch.testing.assert_close(results[1], results[0], msg=lambda text, seed=seed: f"seed {seed}: {text}")


def hook_first(x, penalty):
    x.register_hook(lambda grad: grad * 3)
    return penalty().backward()


def retained_later(x, penalty):
    total = penalty()
    x.retain_grad()
    total.backward()
    return x.grad


ASKING = {
    "a hook": hook_first,
    "retain_grad": retained_later,
    "autograd.grad": lambda x, penalty: torch.autograd.grad(penalty(), x),
    "nobody": lambda x, penalty: penalty().backward(),
}


@pytest.mark.parametrize("asking", ASKING)
@pytest.mark.parametrize(
    "op", [torch.sin, torch.tanh, lambda x: x.softmax(-1)], ids=["sin", "tanh", "softmax"]
)
def test_a_gradient_of_second_order_is_whole_or_refused(op, asking):
    layer, mask = nn.Linear(3, 4).double(), make_mask("right")
    x = torch.randn(*mask.shape, 3, dtype=torch.double)

    def model(x, attention_mask):
        return layer(x)

    def run(one):
        layer.zero_grad()
        y = op(one(x, mask))

        def penalty():
            total = y[mask.bool()].pow(3).sum()
            return torch.autograd.grad(total, layer.weight, create_graph=True)[0].square().sum()

        return ASKING[asking](y, penalty), layer.weight.grad

    ours = inductor_nt.unpad(model, backend="eager")
    if op is torch.sin or asking == "nobody":
        torch.testing.assert_close(run(ours), run(model))
    else:
        with pytest.raises(RuntimeError, match="a gradient of a gradient cannot reach"):
            run(ours)
    torch.testing.assert_close(run(inductor_nt.unpad(model, backend="eager", padding="computed")), run(model))
