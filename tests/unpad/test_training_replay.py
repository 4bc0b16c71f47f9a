"""Small training steps run their layers as two CUDA graphs, and give the padded model's gradients."""

import copy
import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import inductor_nt
from inductor_nt._unpad.emit import recording, training
from inductor_nt._unpad.emit.compiler import Compiled

from . import test_compiling, test_sharing, zoo
from .oracle import assert_alike, cases, make_mask

pytestmark = pytest.mark.targets("cpu", "cuda")
full = pytest.mark.full
MODELS = {name: test_compiling.STACKS[name][0] for name in ("encoder", "KV cache", "LoRA", "checkpoints")}
MODELS["tied layers"] = lambda: zoo.build("albert", "ForMaskedLM", num_hidden_layers=5)
LENGTHS = [(3, 11, 6), (9, 4, 8), (2, 17, 4), (5, 5, 12), (30, 20, 9), (3, 11, 6), (29, 21, 9), (9, 4, 8)]


class Twins:
    def __init__(self, model, device):
        self.padded, self.device = model.to(device), device
        backend = "inductor" if device.type == "cuda" else "aot_eager"
        self.ours = inductor_nt.unpad(copy.deepcopy(model), backend=backend)

    def batch(self, lengths=LENGTHS[0]):
        return self.moved(zoo.batch("right", "ForCausalLM", lengths=lengths))

    def moved(self, inputs):
        return {name: x.to(self.device) for name, x in inputs.items()}

    def step(self, function, tolerance=2e-3):
        """Both models do this, and then learn from it. Their results and gradients must agree."""
        found = []
        for model in (self.ours, self.padded):
            model.zero_grad()
            found.append(
                [function(model), *(0 * x if x.grad is None else x.grad for x in model.parameters())]
            )
        assert_alike(*found, tolerance)
        with torch.no_grad():
            for ours, theirs in zip(self.ours.parameters(), self.padded.parameters()):
                if theirs.grad is not None:
                    ours.copy_(theirs.sub_(theirs.grad, alpha=0.01))

    def warmed(self, replays):
        for _ in range(3):
            self.step(learning(self.batch()))
        assert len(replays) == 2
        replays.clear()
        return self


def learning(*batches):
    def step(model):
        loss = sum(model(**batch).loss for batch in batches)
        loss.backward()
        return loss

    return step


@pytest.fixture
def twins(device, replays):
    return Twins(test_compiling.decoder(use_cache=False), device).warmed(replays)


@pytest.mark.parametrize("name", cases(MODELS, ["encoder"]))
def test_steps_give_the_padded_gradients(name, device, replays):
    twins = Twins(MODELS[name](), device)
    for lengths in LENGTHS:
        twins.step(learning(twins.batch(lengths)))
    assert len(replays) >= 8


def test_shared_prefixes(device, replays):
    twins = Twins(test_compiling.decoder("qwen3", use_cache=False), device)
    for seed in (0, 1, 0, 1, 2, 0):
        twins.step(learning(batch := twins.moved(test_sharing.padded(test_sharing.tree(seed)))))
    assert len(replays) >= 6
    assert inductor_nt.explain(twins.ours, **batch).rows.computed < batch["attention_mask"].sum()


@full
def test_experts(device, replays):
    """A GPU has a grouped product only in bfloat16, in which rounding would choose other experts than all."""
    sizes = {
        "num_experts": 4,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 16,
        "num_key_value_heads": 2,
    }
    twins = Twins(test_compiling.decoder("qwen3_moe", initializer_range=0.05, **sizes).bfloat16(), device)
    for lengths in LENGTHS[:5]:
        twins.step(learning(twins.batch(lengths)), 5e-2)
    assert replays


def test_calls_that_overlap_or_come_twice(twins, replays):
    twins.step(learning(twins.batch(), twins.batch(), twins.batch()))
    assert len(replays) == 2

    def twice(model, first=twins.batch(), second=twins.batch()):  # noqa: B008
        loss = model(**first).loss
        loss.backward(retain_graph=True)
        other = model(**second).loss
        (2 * loss).backward()
        other.backward()
        model(**first)  # It never gets a backward pass.
        return learning(second)(model) + loss

    twins.step(twice)
    assert len(replays) == 2 + 2  # After `retain_graph`, no more.


def scaled(model):
    """No version counter sees it."""
    model.layers[2][3].weight.data.mul_(1.5)


def test_a_write_between_two_backward_passes_leaves_what_was_stored(device, replays):
    twins, loss_of = Twins(Stack(torch.tanh), device), stack_loss(device)

    def step(model):
        loss = loss_of(model)
        for is_last in (False, False, True):
            model.zero_grad()
            loss.backward(retain_graph=not is_last)
            scaled(model)
        return loss

    for each in [stack_step(device)] * 2 + [step]:
        twins.step(each)
    assert len(replays) == 2


@full
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_layer_that_is_frozen_for_one_of_two_backward_passes(mode, twins, replays):
    batch = twins.batch()

    def step(model):
        loss = model(**batch).loss
        model.model.layers[1].requires_grad_(False)
        with mode():
            loss.backward(retain_graph=True)
        model.model.layers[1].requires_grad_(True)
        with mode():
            loss.backward()
        return loss

    twins.step(step)
    assert len(replays) == 2


@full
def test_layers_never_run_again_on_other_weights(device, replays):
    twins, loss_of = Twins(Stack(torch.tanh), device), stack_loss(device)

    def step(model):
        loss = loss_of(model)
        scaled(model)
        loss.backward(retain_graph=True)
        if model is twins.ours:
            with pytest.raises(RuntimeError, match="has changed since the forward pass"):
                torch.autograd.grad(loss, model.layers[2][3].weight)
        return loss

    for each in [stack_step(device)] * 2 + [step]:
        twins.step(each)


@full
def test_hooks_run_once_and_gradients_last(twins, replays):
    weight, seen = twins.ours.model.layers[1].mlp.up_proj.weight, []
    weight.register_hook(lambda grad: seen.append((grad, grad.clone())))
    for lengths in LENGTHS:
        twins.step(learning(twins.batch(lengths)))
        weight.grad = None
    assert replays and len(seen) == len(LENGTHS) and all(torch.equal(*pair) for pair in seen)


@full
def test_a_loss_on_one_layer_and_then_on_another(device, replays):
    twins = Twins(zoo.build("bert", num_hidden_layers=5, output_hidden_states=True), device)
    batch = twins.moved(zoo.batch("right"))
    twins.ours.encoder.layer[4].output.dense.weight.register_hook(lambda grad: grad * 1)

    def step(model):
        loss = model(**batch).hidden_states[layer][batch["attention_mask"].bool()].sin().sum()
        loss.backward()
        return loss

    for layer in [2] * 5 + [4] * 3:  # noqa: B007
        twins.step(step)
    assert len(replays) >= 6


@full
def test_padding_that_is_read_after_a_replay(device, replays, monkeypatch):
    """The packed graph runs again to see that no weight has changed, and so it must have the same rows."""
    twins, rows, run = Twins(zoo.build("bert", num_hidden_layers=5), device), [], Compiled.run
    batch = twins.moved(zoo.batch("right"))
    for _ in range(2):
        summed(twins.ours(**batch).pooler_output)
    hidden = twins.ours(**batch).last_hidden_state
    assert replays

    def noted(compiled, args):
        rows.extend(x for node, x in zip(compiled.integers, args) if node.meta["key"] == ("total", 0))
        return run(compiled, args)

    monkeypatch.setattr(Compiled, "run", noted)
    with pytest.warns(UserWarning, match="padded positions of an output are read"):
        twins.step(lambda model: summed(hidden if model is twins.ours else model(**batch).last_hidden_state))
    assert rows.count(32) >= 3


def summed(hidden):
    (loss := hidden.sin().mean()).backward()
    return loss


@full
def test_weights_that_move_or_change_too_early(twins, replays):
    for model in (twins.ours, twins.padded):
        weight = model.model.layers[1].mlp.up_proj.weight
        weight.data = weight.data * 2
    for _ in range(3):
        twins.step(learning(twins.batch()))
    assert len(replays) == 4
    loss = twins.ours(**twins.batch()).loss
    with torch.no_grad():
        twins.ours.model.layers[1].mlp.up_proj.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@full
def test_a_second_derivative_is_not_lost(twins):
    weights = list(twins.ours.model.layers[1].parameters())
    with pytest.raises(RuntimeError, match=r"double backward|create_graph|second"):
        grads = torch.autograd.grad(twins.ours(**twins.batch()).loss, weights, create_graph=True)
        sum(grad.square().sum() for grad in grads).backward()


@full
def test_autocast(device, replays):
    twins = Twins(test_compiling.decoder(use_cache=False, initializer_range=0.05), device)

    def step(model):
        with torch.autocast(device.type, torch.bfloat16):
            loss = model(**batch).loss
        loss.backward(retain_graph=lengths == LENGTHS[3])
        if lengths == LENGTHS[3]:
            loss.backward()
        return loss

    for lengths in LENGTHS[:4]:
        batch = twins.batch(lengths)
        twins.step(step, 5e-2)
    assert len(replays) == 4


class Stack(nn.Module):
    """Attention leaves zeros in spare rows, and `middle` then meets them."""

    def __init__(self, middle):
        super().__init__()
        self.middle, self.shift = middle, nn.Buffer(torch.ones(16))
        self.layers = nn.ModuleList(nn.ModuleList(nn.Linear(16, 16) for _ in range(6)) for _ in range(8))

    def forward(self, x, attention_mask):
        for *heads, up, down, last in self.layers:
            heads = (one(x).unflatten(2, (2, 8)).transpose(1, 2) for one in heads)
            y = F.scaled_dot_product_attention(*heads, attention_mask.bool()[:, None, None])
            x = x + last(down(up(self.middle(y.transpose(1, 2).flatten(2)) + self.shift).tanh()).tanh())
        return x


def stack_loss(device):
    mask = make_mask("right").to(device)
    x = torch.randn(*mask.shape, 16, device=device)
    return lambda model: model(x, mask)[mask.bool()].square().mean()


def stack_step(device, between=lambda model: None):
    loss_of = stack_loss(device)

    def step(model):
        loss = loss_of(model)
        with torch.no_grad():
            between(model)
        loss.backward()
        return loss

    return step


# Each with whether it is finite at zero.
MIDDLES = {
    "a norm": (lambda y: y * (y.square().mean(2, keepdim=True) + 1e-6).rsqrt() / 2, True),
    "a norm with no eps": (lambda y: y * y.square().mean(2, keepdim=True).rsqrt(), False),
    "a negative eps": (lambda y: y / (y.abs().sum(2, keepdim=True) + -1e-30), False),
    "layer_norm with no eps": (lambda y: F.layer_norm(y, [16], eps=0.0), False),
    "a root": (lambda y: y.abs() ** 0.5, False),
    "a logarithm": (lambda y: (y * y).log().tanh(), False),
    "an op of which nothing is known": (lambda y: torch.atan2(y, y.abs()), False),
}


@pytest.mark.parametrize("name", cases(MIDDLES, ["a norm with no eps"]))
def test_only_layers_that_are_finite_on_spare_rows_are_replayed(name, device, replays):
    twins = Twins(Stack(MIDDLES[name][0]), device)
    for _ in range(4):
        twins.step(stack_step(device), 2e-2)
    assert bool(replays) == MIDDLES[name][1]


@full
def test_what_the_backward_pass_does_not_read_may_change_before_it(device, replays):
    twins = Twins(Stack(torch.tanh), device)
    for _ in range(4):
        twins.step(stack_step(device, lambda model: (model.shift.mul_(0.5), model.layers[2][3].bias.add_(1))))
    assert len(replays) == 4


@full
def test_a_weight_that_moves_between_the_passes(device, replays):
    def move(model):
        weight = model.layers[2][3].weight
        weight.data = weight.data.clone()

    twins = Twins(Stack(torch.tanh), device)
    for step in [stack_step(device)] * 2 + [stack_step(device, move)]:
        twins.step(step)
    assert len(replays) == 1


@full
def test_a_batch_that_needs_too_much_memory_frees_the_pool(twins, replays, monkeypatch):
    gc.collect()
    pools = len(training._POOLS)
    monkeypatch.setattr(training.TrainingReplay, "_size", lambda self, rows: (rows > 40) << 40)
    for lengths in LENGTHS[4:]:
        twins.step(learning(twins.batch(lengths)))
    assert not replays and len(training._POOLS) == pools - 1


@full
def test_a_device_that_is_nearly_full_gets_no_pool(device, replays, monkeypatch):
    monkeypatch.setattr(recording, "memory", lambda device: (1000, 1 << 32))
    twins = Twins(MODELS["encoder"](), device)
    for _ in range(4):
        twins.step(learning(twins.batch()))
    assert not replays


@full
def test_the_memory_for_graphs_can_be_set(device, replays, monkeypatch):
    monkeypatch.setenv("INDUCTOR_NT_GRAPH_GB", "0")
    twins = Twins(MODELS["encoder"](), device)
    for _ in range(4):
        twins.step(learning(twins.batch()))
    assert not replays
    monkeypatch.setenv("INDUCTOR_NT_GRAPH_GB", "8 GB")
    with pytest.raises(ValueError, match="a number of gigabytes, but is '8 GB'"):
        twins.ours(**twins.moved(zoo.batch("right")))


@full
def test_anomaly_mode_sees_each_layer(twins, replays):
    with torch.autograd.set_detect_anomaly(True):
        twins.step(learning(twins.batch()))
    assert not replays


@full
def test_deterministic_algorithms_get_no_spare_rows(twins, replays):
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        for _ in range(4):
            twins.step(learning(twins.batch()))
    finally:
        torch.use_deterministic_algorithms(False)
    assert not replays
