"""Tokens that are sorted by expert run packed, unless one token's result depends on the others."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import inductor_nt

from . import zoo
from .oracle import Pair, cases, make_mask
from .test_rules import D, Model, run

EXPERTS, CHOICES = 4, 2


class Experts(Model):
    def __init__(self, unsort, capacity=None):
        super().__init__(None)
        self.router, self.weights = nn.Linear(D, EXPERTS), nn.Parameter(torch.randn(EXPERTS, D, D))
        self.biases, self.unsort, self.capacity = nn.Parameter(torch.randn(EXPERTS, D)), unsort, capacity

    def forward(self, x, attention_mask):
        tokens = self.first(x).flatten(0, 1)
        gates, choices = self.router(tokens).softmax(-1).topk(CHOICES)
        experts, order = choices.flatten().sort(stable=True)
        ends = experts.float().histc(EXPERTS, 0, EXPERTS - 1).cumsum(0, dtype=torch.int32)
        rows = torch.ops.transformers.grouped_mm_fallback(tokens[order // CHOICES], self.weights, ends)
        rows = (rows + self.biases[experts]).tanh() * gates.flatten()[order].unsqueeze(-1)
        if self.capacity:
            rows = rows * (ends[experts] - torch.arange(len(rows)) <= self.capacity)[:, None]
        return self.second(self.unsort(rows, order).view(*x.shape[:2], CHOICES, D).sum(2))


def by_assignment(rows, order):
    inverse = torch.empty_like(order)
    inverse[order] = torch.arange(len(order))
    return rows[inverse]


UNSORTS = {
    "argsort": lambda rows, order: rows[order.argsort()],
    "assignment": by_assignment,
    "index_copy": lambda rows, order: torch.empty_like(rows).index_copy_(0, order, rows),
}


@pytest.fixture(autouse=True)
def grouped_product():
    import transformers.integrations.moe  # noqa: F401  It defines the op, for any device and dtype.


@pytest.mark.parametrize("name", UNSORTS)
def test_experts_run_packed(name):
    pair = Pair(Experts(UNSORTS[name]))
    for side in ("right", "gaps"):
        assert run(None, side, pair) == (1, [])


def test_routing_with_a_capacity_stays_exact():
    assert run(None, "right", Pair(Experts(UNSORTS["argsort"], capacity=9))).share < 1


def zeros():
    return torch.zeros(EXPERTS)


# From each token's choices and whether it is real, to the tokens of each expert.
COUNTS = {
    "scatter_add": lambda choices, real: zeros().scatter_add_(
        0, choices.flatten(), real.repeat_interleave(CHOICES)
    ),
    "index_add": lambda choices, real: zeros().index_add_(
        0, choices.flatten(), real.repeat_interleave(CHOICES)
    ),
    "one_hot": lambda choices, real: (F.one_hot(choices, EXPERTS) * real[:, None, None]).sum((0, 1)),
}


def balancing(count, weigh):
    def rest(m, h, mask):
        gates, real = m.second(h).flatten(0, 1)[:, :EXPERTS].softmax(-1), mask.flatten().float()
        return (count(gates.topk(CHOICES).indices, weigh(real)) * (gates * real[:, None]).sum(0)).sum()

    return rest


@pytest.mark.parametrize("name", cases(COUNTS, ["scatter_add"]))
def test_a_balancing_loss_runs_packed_if_it_counts_no_padding(name):
    for side in ("right", "gaps"):
        assert run(balancing(COUNTS[name], lambda real: real), side) == (1, [])
    assert run(balancing(COUNTS[name], lambda real: real.roll(1)), "right").share < 1


@pytest.mark.full
@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "gpt_oss", "olmoe"])
def test_the_balancing_loss_of_transformers(family):
    pair = Pair(zoo.build(family, "ForCausalLM", output_router_logits=True, num_key_value_heads=2))
    found = pair.check((), zoo.batch("right", "ForCausalLM"), lambda output: (output.loss, output.aux_loss))
    assert found == (1, [])


@pytest.mark.full
def test_under_inductor():
    assert run(None, "left", Pair(Experts(by_assignment), backend="inductor")) == (1, [])


def test_the_copies_of_tokens_are_not_stored():
    ours, mask = inductor_nt.unpad(Experts(UNSORTS["argsort"]), backend="aot_eager"), make_mask("right")
    x, stored = torch.randn(*mask.shape, D), []
    with torch.autograd.graph.saved_tensors_hooks(lambda y: stored.append(y) or y, lambda y: y):
        ours(x, mask)
    tokens = ours.first(x)[mask.bool()]
    copies = [y for y in stored if y.shape == (CHOICES * len(tokens), D)]
    assert copies and not any((y[0] - tokens).abs().amax(1).min() < 1e-5 for y in copies)
