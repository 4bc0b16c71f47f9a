"""A Python loop over experts runs on rows, unless it reads how many tokens an expert has."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from . import zoo
from .oracle import Pair, cases
from .test_rules import D, Model, run, written_out

EXPERTS, CHOICES = 3, 2


@pytest.fixture(autouse=True)
def fresh_frames():
    torch._dynamo.reset_code_caches()


class Expert(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(D, 2 * D), nn.Linear(D, D, bias=False)

    def forward(self, x):
        gate, up = self.up(x).chunk(2, -1)
        return self.down(F.silu(gate) * up)


class Mixture(Model):
    def __init__(self, loop, is_deep=False):
        super().__init__(None)
        self.router, self.experts = nn.Linear(D, EXPERTS), nn.ModuleList(Expert() for _ in range(EXPERTS))
        self.loop, self.is_deep = loop, is_deep

    def forward(self, x, attention_mask):
        h = self.first(x)
        if self.is_deep:
            h = h + written_out(self, self.mixed(h), attention_mask)
        return self.second(self.mixed(h))

    def mixed(self, h):
        return h + self.loop(self.experts, h, *self.router(h).softmax(-1).topk(CHOICES))


def by_index_add(experts, h, gates, chosen, change=lambda y: y):
    x, gates = h.view(-1, D), gates.view(-1, CHOICES)
    out, flags = torch.zeros_like(x), F.one_hot(chosen.view(-1, CHOICES), EXPERTS).permute(2, 1, 0)
    for number, expert in enumerate(experts):
        choice, token = torch.where(flags[number])
        y = expert(x[None, token].reshape(-1, D)) * gates[token, choice, None]
        out.index_add_(0, token, change(y).to(x.dtype))
    return out.view_as(h)


def by_sum_in_place(experts, h, gates, chosen):
    out = torch.zeros_like(h)
    for number, expert in enumerate(experts):
        row, column, choice = (chosen == number).nonzero(as_tuple=True)
        out[row, column] += gates[row, column, choice, None] * expert(h[row, column])
    return out


def by_repeated_tokens(experts, h, gates, chosen):
    x, chosen = h.flatten(0, 1).repeat_interleave(CHOICES, 0), chosen.flatten()
    out = torch.empty_like(x)
    for number, expert in enumerate(experts):
        out[chosen == number] = expert(x[chosen == number])
    return (out.view(*gates.shape, D) * gates[..., None]).sum(2)


def by_index_select(experts, h, gates, chosen):
    x = h.flatten(0, 1)
    out = x.new_zeros(x.shape)
    for number, expert in enumerate(experts):
        token = (chosen[..., 0].flatten() == number).nonzero().squeeze(1)
        out = out.index_copy(0, token, expert(x.index_select(0, token)))
    return out.view_as(h) * gates[..., :1]


def by_sequence(experts, h, gates, chosen):
    out, kinds = torch.zeros_like(h), torch.arange(len(h)) % EXPERTS
    for number, expert in enumerate(experts):
        out[kinds == number] = expert(h[kinds == number])
    return out * gates[..., :1]


LOOPS = {
    loop.__name__: loop
    for loop in (by_index_add, by_sum_in_place, by_repeated_tokens, by_index_select, by_sequence)
}


@pytest.mark.parametrize("name", cases(LOOPS, ["by_index_add"]))
def test_a_loop_runs_on_rows(name):
    pair = Pair(Mixture(LOOPS[name]))
    for side in ("right", "gaps"):
        assert run(None, side, pair) == (1, [])


@pytest.mark.full
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_layers_compile_and_an_expert_may_get_no_token(backend, device):
    model = Mixture(by_index_add, is_deep=True).to(device)
    pair = Pair(model, backend=backend)
    assert run(None, "left", pair) == (1, [])
    for one in (pair.padded, pair.ours):
        one.router.bias.data[0] = -100
    assert run(None, "left", pair, lengths=(7, 2, 3)) == (1, [])


@pytest.mark.full
def test_padded_positions_can_still_be_read():
    pair, x = Pair(Mixture(by_index_add)), torch.randn(2, 5, D)
    pair.check((x, torch.arange(5) < torch.tensor([[2], [4]])), {}, lambda y: y.mean(1), may_read=True)
    assert pair.last_call.packed_share() == 1


def with_a_capacity(experts, h, gates, chosen):
    x = h.flatten(0, 1)
    out = torch.zeros_like(x)
    for number, expert in enumerate(experts):
        token = (chosen[..., 0].flatten() == number).nonzero()[:9, 0]
        out.index_add_(0, token, expert(x[token]))
    return out.view_as(h)


def if_any(experts, h, gates, chosen):
    out = torch.zeros_like(h)
    for number, expert in enumerate(experts):
        row, column, _ = torch.where(chosen == number)
        if row.numel() > 0:
            out[row, column] += expert(h[row, column])
    return out


def by_position(experts, h, gates, chosen):
    x = h.flatten(0, 1)
    out = torch.zeros_like(x)
    for number, expert in enumerate(experts):
        token, _ = torch.where(chosen.flatten(0, 1) == number)
        out.index_add_(0, token, expert(x[token]) * token[:, None] / 50)
    return out.view_as(h)


READERS = {
    "a capacity": with_a_capacity,
    "a branch": if_any,
    "the index as a number": by_position,
    "the count": lambda *given: by_index_add(*given, lambda y: y / y.shape[0]),
    "a mean": lambda *given: by_index_add(*given, lambda y: y - y.mean(0)),
    "a scan": lambda *given: by_index_add(*given, lambda y: y.cumsum(0)),
    "a transpose": lambda *given: by_index_add(*given, lambda y: y.t().reshape(-1, D)),
}


@pytest.mark.parametrize("name", cases(READERS, ["a capacity"]))
def test_a_loop_that_reads_across_its_tokens_stays_exact(name):
    pair = Pair(Mixture(READERS[name]))
    for _ in range(2):
        share, reasons = run(None, "right", pair)
    assert 0 < share < 1 and "padded positions are read after a graph break" in reasons


@pytest.mark.full
def test_an_expert_for_whole_sequences_that_mixes_positions():
    def loop(experts, *given):
        return by_sequence(
            [lambda x, one=one: one(x) - one(x).mean(1, keepdim=True) for one in experts], *given
        )

    share, reasons = run(None, "right", Pair(Mixture(loop)))
    assert 0 < share < 1 and reasons == ["a loop over experts reads across positions, padded ones included"]


def with_its_column(experts, h, gates, chosen):
    out = torch.zeros_like(h)
    for number, expert in enumerate(experts):
        row, column, _ = torch.where(chosen == number)
        out[row, column] += expert(h[row, column] - h[:, column].mean(0))
    return out


def with_its_step(experts, h, gates, chosen):
    h = h.transpose(0, 1)
    out = torch.zeros_like(h)
    for number, expert in enumerate(experts):
        step, row, _ = torch.where(chosen.transpose(0, 1) == number)
        out[step, row] += expert(h[step, row] - h[step].mean(1))
    return out.transpose(0, 1)


@pytest.mark.full
@pytest.mark.parametrize("loop", [with_its_column, with_its_step])
def test_a_turn_that_reads_other_sequences(loop):
    run(None, "right", Pair(Mixture(loop)))


@pytest.mark.full
def test_an_expert_for_whole_sequences_that_names_a_fixed_width():
    def loop(experts, *given):
        return by_sequence(
            [lambda x, one=one: one(x)[..., :1].expand(-1, x.shape[1], D) for one in experts], *given
        )

    run(None, "right", Pair(Mixture(loop), dynamic=False))


class Centred(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        for feature in range(2):
            picked = x[x[..., feature] > 0]
            x = x - picked.view_as(picked).mean(0)
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient


@pytest.mark.full
def test_such_a_size_inside_a_custom_function():
    assert run(lambda m, h, mask: Centred.apply(h), "right").reasons


def each_sequence(read):
    return lambda m, h, mask: m.second(torch.stack([read(x[keep.bool()]) for x, keep in zip(h, mask)]))


@pytest.mark.full
@pytest.mark.parametrize(
    "read",
    [lambda x: x.mean(0), lambda x: x[-1], lambda x: x[len(x) // 2], lambda x: sum(x), lambda x: x.max(0)[0]],
)
def test_a_loop_over_sequences_breaks_the_graph_as_before(read):
    pair = Pair(Model(each_sequence(read)))
    reasons = run(None, "right", pair).reasons
    assert len(pair.last_call.plans) > 1 and not [one for one in reasons if "depends on the data" in one]


@pytest.mark.full
def test_the_eager_experts_of_transformers_stay_exact():
    model = zoo.build("mixtral", "ForCausalLM", num_local_experts=3, num_key_value_heads=2)
    model.set_experts_implementation("eager")
    pair = Pair(model)
    pair.check((), zoo.batch("right", "ForCausalLM"), lambda out: out.loss)
    share, reasons = pair.check((), zoo.batch("right", "ForCausalLM"), lambda out: out.loss)
    assert 0 < share < 1 and "padded positions are read after a graph break" in reasons
