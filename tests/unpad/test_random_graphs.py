"""Seeded random programs in which B, S and the width may all be equal, so that no size tells the dims apart."""

import random

import pytest
import torch
import torch.nn.functional as F
from harness.marks import full_but
from torch import nn

from .oracle import Pair

W = 4


def attend(x, y, mask):
    return F.scaled_dot_product_attention(x[:, None], y[:, None], y[:, None], mask.bool()[:, None, None])[
        :, 0
    ]


def assigned(x, index, y):
    x = x * 1
    x[index] = y
    return x


def added(x, index, y):
    x = x * 1
    x[index] += y
    return x


def seen_by_a_view(x, y):
    x = x * 1
    view = x[..., :2]
    x[..., 1:] = y[..., :-1]
    return x + view.repeat(1, 1, 2)


def seen_by_its_base(x, y):
    x = x * 1
    part = x[..., 1:]
    part[..., 0].add_(y[..., 0])
    return x * part[..., :1]


def written_twice(x, y):
    x = x * 1
    part = x[..., :2].add_(1)
    x[..., 0] = y[..., 1]
    return x + part.repeat(1, 1, 2)


def expanded(x, y):
    x = (x[..., :1] * 1).expand(x.shape)
    x[..., 0] = y[..., 1]
    return x * 1


ALL = slice(None)
WRITES = [
    lambda m, x, y, mask: assigned(x, (..., slice(1, None, 2)), y[..., :2]),
    lambda m, x, y, mask: assigned(x, (ALL, ALL, 0), mask),
    lambda m, x, y, mask: assigned(x.mT, (ALL, 2), y[..., 0]).mT,
    lambda m, x, y, mask: assigned(x, (..., slice(2)), m.positions[: x.shape[1], :2]),
    lambda m, x, y, mask: added(x, (..., -1), y[..., 0]),
    lambda m, x, y, mask: assigned(x, (ALL, 0), y[:, -1]),
    lambda m, x, y, mask: assigned(x, (ALL, -1, slice(2)), 2.0),
    lambda m, x, y, mask: assigned(x, 0, y[1]),
    lambda m, x, y, mask: added(x, (ALL, slice(1, None)), y[:, :-1]),
    lambda m, x, y, mask: x * assigned(mask, (ALL, 0), 1)[..., None],
    lambda m, x, y, mask: seen_by_a_view(x, y),
    lambda m, x, y, mask: seen_by_its_base(x, y),
    lambda m, x, y, mask: written_twice(x, y),
    lambda m, x, y, mask: expanded(x.detach(), y.detach()) + x,
]
# Each maps (B, S, W) tensors to one. These keep padding out of real positions.
TIDY = [
    lambda m, x, y, mask: m.linear(x),
    lambda m, x, y, mask: m.linear(x.reshape(-1, W)).view(x.shape),
    lambda m, x, y, mask: m.linear(x.transpose(0, 1)).transpose(0, 1),
    lambda m, x, y, mask: F.layer_norm(x + y, (W,)),
    lambda m, x, y, mask: x * y.sigmoid(),
    lambda m, x, y, mask: x * mask[..., None],
    lambda m, x, y, mask: torch.where(mask[..., None] > 0, x, 0.5),
    lambda m, x, y, mask: torch.cat([x.chunk(2, -1)[1], y[..., :2]], -1),
    lambda m, x, y, mask: x.softmax(-1) + y.amax(2, keepdim=True),
    lambda m, x, y, mask: attend(x, y, mask),
    lambda m, x, y, mask: (x @ y.mT + (mask[:, None] - 1) * 1e9).softmax(-1) @ y,
    lambda m, x, y, mask: x + (y * mask[..., None]).sum(1, keepdim=True) / 4,
    lambda m, x, y, mask: x + m.positions[: x.shape[1]],
    lambda m, x, y, mask: x @ (y.mT * mask[:, None] @ y) / 4,
]
# These may not.
MIXING = [
    lambda m, x, y, mask: x + y.mean(1, keepdim=True),
    lambda m, x, y, mask: x + y.mean(0),
    lambda m, x, y, mask: x + y[:, :1],
    lambda m, x, y, mask: x * y[:, -1:],
    lambda m, x, y, mask: x.softmax(1),
    lambda m, x, y, mask: x.flip(1),
    lambda m, x, y, mask: x + F.pad(y, (0, 0, 1, 0))[:, :-1],
    lambda m, x, y, mask: torch.cat([x[:, 1:], y[:, :1]], 1),
    lambda m, x, y, mask: (x @ y.mT).softmax(-1) @ y,
    lambda m, x, y, mask: attend(x, y, mask.roll(1, 0)),
    lambda m, x, y, mask: x.mT.reshape(x.shape),
    lambda m, x, y, mask: x[torch.arange(len(x)).flip(0)],
    lambda m, x, y, mask: x * (1 - mask[..., None]) + y.cumsum(1),
]
# These need S = W, and S = B.
SWAPS = {
    "width": [
        lambda m, x, y, mask: m.linear(x.mT).mT,
        lambda m, x, y, mask: x + y.mT,
        lambda m, x, y, mask: x * mask[:, None],
        lambda m, x, y, mask: x @ y,
    ],
    "batch": [
        lambda m, x, y, mask: x + y.transpose(0, 1),
        lambda m, x, y, mask: x * mask.T[..., None],
        lambda m, x, y, mask: attend(x.transpose(0, 1), y, mask).transpose(0, 1),
        lambda m, x, y, mask: x + (y * mask[..., None]).sum(1),
    ],
}
HEADS = [
    lambda x, mask: (x * mask[..., None]).sum(1),
    lambda x, mask: x.masked_fill(mask[..., None] == 0, -9).amax(1),
    lambda x, mask: x[:, 0],
    lambda x, mask: x.sum(1),
    lambda x, mask: F.cross_entropy(x.mT, mask.where(mask > 0, -100)),
    lambda x, mask: F.cross_entropy(
        x[:, :-1].flatten(0, 1), mask.where(mask > 0, -100)[:, 1:].flatten(), reduction="sum"
    ),
]


class Program(nn.Module):
    def __init__(self, rng, equal, more=()):
        super().__init__()
        self.linear, self.positions = nn.Linear(W, W), nn.Parameter(torch.randn(8, W))
        risky = MIXING + [step for name in equal for step in 2 * SWAPS[name]]
        self.steps = [
            (rng.choice(risky if rng.random() < 0.25 else [*TIDY, *more]), rng.randrange(count))
            for count in range(1, rng.randint(3, 7))
        ]
        self.head = rng.choice(HEADS)

    def forward(self, x, attention_mask):
        values = [self.linear(x)]
        for step, other in self.steps:
            values.append(step(self, values[-1], values[other], attention_mask))
        return values[-1], self.head(values[-1], attention_mask)


def check(seed, more=()):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    equal, shape = rng.choice(
        [(["width", "batch"], (4, 4)), (["width"], (3, 4)), (["batch"], (5, 5)), ([], (3, 6))]
    )
    pair = Pair(Program(rng, equal, more).double(), tolerance=1e-8, dynamic=rng.random() < 0.5)
    outcomes = []
    for is_right_padded in (True, False):
        mask = torch.rand(shape) < 0.6
        mask[:, rng.randrange(shape[1])] = True
        mask = mask.long().sort(descending=True).values if is_right_padded else mask.long()
        x = torch.randn(*shape, W, dtype=torch.double, requires_grad=True)
        outcomes.append(pair.check((x, mask), {}, lambda out, mask=mask: (out[0][mask.bool()], out[1])))
    assert not any("failed" in reason for outcome in outcomes for reason in outcome.reasons)
    return outcomes[0].share


def test_some_programs():
    shares = [check(seed) for seed in range(6)]
    assert min(shares) < 1 == max(shares)


def pool(x, mask):
    return (x * mask[..., None]).sum(1)


def gated(m, x, mask):
    gates = m.linear(pool(x, mask))
    return gates, pool(x * gates[..., None], mask)


POOLED = {
    "linear": lambda m, x, mask: pool(m.linear(x) + m.linear(x).mT, mask),
    "input": lambda m, x, mask: pool(x + x.mT, mask),
    "matmul": lambda m, x, mask: pool((y := x @ m.linear.weight) @ y, mask),
    "cat": lambda m, x, mask: pool((y := torch.cat([x[..., 2:], x[..., :2]], -1)) * y.mT, mask),
    "attention": lambda m, x, mask: pool(attend(x, x, mask) @ x, mask),
    "first": lambda m, x, mask: (x * mask[..., None] + x.mT)[:, 0],
    "gates": gated,
}


@pytest.mark.parametrize("name", POOLED)
def test_pooled_features_keep_their_gradient_where_the_width_meets_the_length(name):
    class Pooling(Program):
        def forward(self, x, attention_mask):
            return POOLED[name](self, x, attention_mask)

    mask = torch.tensor([[1, 1, 0, 0], [1, 0, 0, 0], [1, 1, 1, 1]])
    x = torch.randn(3, W, W, requires_grad=True)
    outcome = Pair(Pooling(random.Random(0), [])).check((x, mask), {}, lambda out: out)
    assert not any("failed" in reason for reason in outcome.reasons)


@pytest.mark.full
@pytest.mark.parametrize("seed", range(6, 200))
def test_many_programs(seed):
    check(seed)


@pytest.mark.parametrize("seed", full_but(range(100), 0, 1, 2))
def test_programs_that_assign(seed):
    check(seed, 2 * WRITES)
