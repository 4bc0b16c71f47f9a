"""What is compiled, and how often."""

import copy
import io
import math
import random
import sys
import time

import pytest
import torch
from torch import nn
from torch._dynamo.backends.debugging import aot_eager

import inductor_nt
from inductor_nt._unpad.emit import progress
from inductor_nt._unpad.emit.compiler import Compiled, Compiler

from . import zoo
from .oracle import Pair, cases, make_mask
from .test_rules import FREE_OF_PADDING, D, Model


class Counting:
    """A back end that notes how many attentions each graph holds."""

    def __init__(self, inner=lambda graph, inputs: graph.forward):
        self.inner, self.attentions = inner, []

    def __call__(self, graph, inputs):
        nodes = [node for part in graph.modules() for node in part.graph.nodes]
        self.attentions.append(sum(getattr(node.target, "__name__", "") == "attend" for node in nodes))
        return self.inner(graph, inputs)


def with_lora(model):
    import peft

    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, config)


def checkpointed(model):
    model.config.use_cache = False
    model.gradient_checkpointing_enable()
    return model.train()


def decoder(family="llama", **changes):
    return zoo.build(family, "ForCausalLM", **{"num_hidden_layers": 4} | changes)


ALTERNATING = ["sliding_attention", "sliding_attention", "full_attention"] * 2
# A model, and how many kinds of layer it has.
STACKS = {
    "encoder": (lambda: zoo.build("bert", "ForMaskedLM", num_hidden_layers=6), 1),
    "KV cache": (decoder, 1),
    "LoRA": (lambda: with_lora(decoder()), 1),
    "checkpoints": (lambda: checkpointed(decoder()), 1),
    "alternating": (lambda: decoder("gemma3_text", num_hidden_layers=6, layer_types=ALTERNATING), 2),
}


@pytest.mark.parametrize("name", cases(STACKS, ["KV cache"]))
def test_each_kind_of_layer_is_compiled_once(name):
    (build, kinds), backend, inputs = STACKS[name], Counting(aot_eager), zoo.batch("right", "ForCausalLM")
    assert Pair(build(), backend=backend).check((), inputs, zoo.real(inputs["attention_mask"])) == (1, [])
    assert sum(backend.attentions) == kinds


@pytest.mark.full
@pytest.mark.parametrize("name", ["encoder", "checkpoints", "alternating"])
def test_layers_under_inductor(name, device):
    pair = Pair(STACKS[name][0]().to(device), tolerance=2e-3, backend="inductor")
    for side, lengths in (("right", (3, 11, 6)), ("right", (9, 2, 17, 17))):
        inputs = {key: x.to(device) for key, x in zoo.batch(side, "ForCausalLM", lengths=lengths).items()}
        assert pair.check((), inputs, zoo.real(inputs["attention_mask"])) == (1, [])


@pytest.mark.targets("cuda")
@pytest.mark.parametrize("name", cases(["window", "learnt bias", "token loss"], ["window"]))
def test_the_checks_compile_for_a_gpu(name, target, monkeypatch):
    monkeypatch.setattr(Compiler, "check", lambda self, piece: Compiled(piece, target.backend(), False))
    monkeypatch.setattr(Compiler, "compiles_checks", lambda self, traced: True)
    pair = Pair(Model(FREE_OF_PADDING[name]).to(target.device))
    for side in ("right", "gaps"):
        mask = make_mask(side).to(target.device)
        inputs = torch.randn(*mask.shape, D, device=target.device), mask
        assert pair.check(inputs, {}, lambda y, mask=mask: y[mask.bool()] if y.dim() else y) == (1, [])
    assert target.fallbacks() == []


@pytest.mark.full
@pytest.mark.targets("cuda")
@pytest.mark.parametrize("family", ["llama", "mistral", "bloom", "bert"])
def test_the_look_for_prefixes_compiles_for_a_gpu(family, target, monkeypatch):
    monkeypatch.setattr(Compiler, "check", lambda self, piece: Compiled(piece, target.backend(), False))
    monkeypatch.setattr(Compiler, "compiles_checks", lambda self, traced: True)
    pair, mask = Pair(zoo.build(family).to(target.device)), make_mask("right", (14, 14, 9, 14, 12))
    ids = torch.randint(3, 99, (14,)).repeat(5, 1)
    ids[4, 7] += 1
    inputs = {"input_ids": ids.to(target.device), "attention_mask": mask.to(target.device)}
    assert pair.check((), inputs, zoo.real(inputs["attention_mask"])) == (1, [])
    assert pair.last_call.rows().computed == (35 if family == "bert" else 19)


@pytest.mark.targets("cuda")
def test_the_gradient_of_a_norm_is_compiled_for_any_number_of_rows(target, monkeypatch):
    found, stock, mask = [], Compiled._compile, make_mask("right").to(target.device)
    monkeypatch.setattr(
        Compiled, "_compile", lambda *args: (found.append((args[0], stock(*args))), found[-1][1])[1]
    )
    layers = nn.Sequential(nn.Linear(D, 256), nn.LayerNorm(256)).to(target.device)
    model = inductor_nt.unpad(lambda x, attention_mask: layers(x), backend=target.backend())
    with torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
        model(torch.randn(*mask.shape, D, device=target.device), mask)
    ((compiled, (holds, _)),) = (one for one in found if one[0].backend)
    assert holds(*(50_000 if x.meta["key"][0] == "total" else 300 for x in compiled.integers))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
def test_a_graph_that_is_retained(backend, device):
    layers = nn.Sequential(nn.Linear(D, D), nn.Tanh(), nn.Linear(D, D)).to(device)
    mask = make_mask("right").to(device)
    x, found = torch.randn(*mask.shape, D, device=device), []
    for model in (
        lambda x, mask: layers(x),
        inductor_nt.unpad(lambda x, mask: layers(x), "mask", backend=backend),
    ):
        loss = model(x, mask)[mask.bool()].square().sum()
        found.append([torch.autograd.grad(loss, layers[0].weight, retain_graph=True) for _ in range(2)])
    torch.testing.assert_close(found[1], found[0])


def test_frozen_layers_that_share_a_graph_give_no_history():
    layers, mask = (
        nn.ModuleList(nn.Sequential(*(nn.Linear(D, D) for _ in range(20))) for _ in range(5)),
        make_mask("right"),
    )
    layers.requires_grad_(False)[2].requires_grad_()

    def model(x, attention_mask):
        return [x := layer(x).tanh() * attention_mask[..., None] for layer in layers]

    x = torch.randn(*mask.shape, D)
    got, want = inductor_nt.unpad(model, backend=Counting())(x, mask), model(x, mask)
    assert [h.requires_grad for h in got] == [h.requires_grad for h in want]
    torch.testing.assert_close(
        *(torch.autograd.grad(hs[-1].sum(), layers[2][0].weight) for hs in (got, want))
    )


def varied_masks(count):
    rng = random.Random(0)
    for number in range(count):
        width, fill = rng.randint(2, 40), rng.choice([0.1, 0.5, 1.0])
        lengths = [rng.randint(max(int(width * fill), 1), width) for _ in range(rng.randint(2, 9))]
        yield make_mask("right", lengths if number else (3, 5, 2), width if number else None)


@pytest.mark.parametrize("stays_padded", [False, True])
@pytest.mark.filterwarnings("ignore:inductor_nt.unpad")
def test_hundreds_of_varied_batches_compile_once(stays_padded):
    def rest(m, h, mask):
        h = FREE_OF_PADDING["window"](m, h, mask)
        return h.mean(1) if stays_padded else h

    backend = Counting(aot_eager)
    model = inductor_nt.unpad(Model(rest), backend=backend)
    for mask in varied_masks(300):
        model(torch.randn(*mask.shape, D), mask)
    assert len(backend.attentions) == 1


def test_a_float_that_changes_compiles_once_more():
    layer, backend, mask = nn.Linear(D, D), Counting(aot_eager), make_mask("right")
    x = torch.randn(*mask.shape, D)

    def model(x, attention_mask, t):
        return (layer(x * t) / (1 + 2 * t) - t).clamp(max=t) * attention_mask[..., None] + attention_mask[
            ..., None
        ] * t

    unpadded = inductor_nt.unpad(model, backend=backend)
    for t in (1.5, 2.5, 0.25, -3.0, 7.0):
        torch.testing.assert_close(unpadded(x, mask, t), model(x, mask, t))
    assert len(backend.attentions) == 2


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:inductor_nt.unpad")
def test_a_float_that_changes_may_choose_a_branch():
    layer, mask = nn.Linear(D, D), make_mask("right")
    x = torch.randn(*mask.shape, D)

    def model(x, attention_mask):
        return layer(x * 2 if layer.rate > 0.5 else x) * attention_mask[..., None]

    unpadded = inductor_nt.unpad(model, backend="eager")
    for layer.rate in (0.1, 0.2, 0.9, 0.3):
        torch.testing.assert_close(unpadded(x, mask), model(x, mask))


ARITHMETIC = {
    "division": lambda size: 1 / size + size / 9,
    "rounding": lambda size: int(size * 0.5) + math.ceil(size / 4) + size * 0.3 // 1 + round(size * 0.3),
    "functions": lambda size: math.cos(size) + math.tanh(size * 0.1) + round(size * 0.37, 1),
}


@pytest.mark.parametrize("name", cases(ARITHMETIC, ["division"]))
def test_a_model_may_compute_with_its_length(name):
    layer = nn.Linear(D, D)

    def model(x, attention_mask):
        return layer(x) * ARITHMETIC[name](x.shape[1]) * attention_mask[..., None]

    unpadded = inductor_nt.unpad(model, backend="eager" if name == "division" else "aot_eager")
    for mask in (make_mask("right", width=width) for width in (11, 17)):
        x = torch.randn(*mask.shape, D)
        torch.testing.assert_close(unpadded(x, mask), model(x, mask))


def test_reaching_the_recompile_limit_is_told():
    layer, mask = nn.Linear(D, D), make_mask("right")
    unpadded = inductor_nt.unpad(lambda x, attention_mask, name: layer(x) * len(name), backend="eager")
    with torch._dynamo.config.patch(recompile_limit=2), pytest.warns(UserWarning, match="recompile_limit"):
        for name in ("a", "bb", "ccc"):
            unpadded(torch.randn(*mask.shape, D), mask, name)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_long_compilation_says_so_on_a_terminal(is_terminal, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "PATIENCE", 0)
    backend = Counting(lambda graph, inputs: (time.sleep(0.2), graph.forward)[1])
    model, mask = (
        inductor_nt.unpad(copy.deepcopy(Model(FREE_OF_PADDING["mean"])), backend=backend),
        make_mask("left"),
    )
    for _ in range(2):
        model(torch.randn(*mask.shape, D), mask)
    assert stream.getvalue().count("compiling the model") == is_terminal


def with_frozen_embeddings(hook):
    model = decoder(num_hidden_layers=1, use_cache=False)
    model.get_input_embeddings().requires_grad_(False).register_forward_hook(hook)
    return model


def test_asking_for_a_gradient_inside_the_model_breaks_no_graph():
    model = with_frozen_embeddings(lambda module, args, output: output.requires_grad_())
    backend, inputs = Counting(), zoo.batch("right", "ForCausalLM")
    assert Pair(model, backend=backend).check((), inputs, zoo.real(inputs["attention_mask"])) == (1, [])
    assert len(backend.attentions) == 1


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:inductor_nt.unpad")
def test_a_tensor_that_asks_for_a_gradient_and_is_kept_gets_it():
    kept, inputs = [], zoo.batch("right", "ForCausalLM")
    model = with_frozen_embeddings(lambda module, args, output: output.requires_grad_())
    model.get_input_embeddings().register_forward_hook(lambda module, args, output: kept.append(output))
    for one in (model, inductor_nt.unpad(copy.deepcopy(model), backend="eager")):
        one(**inputs).loss.backward()
    torch.testing.assert_close(kept[1].grad, kept[0].grad)


@pytest.mark.full
@pytest.mark.parametrize("first", [0, 1])
def test_an_integer_that_is_first_0_or_1(first):
    linear, mask, x = nn.Linear(D, D), make_mask("right"), torch.randn(5, 11, D)
    ours = inductor_nt.unpad(lambda x, attention_mask, step: linear(x) * step, backend="aot_eager")
    for step in range(first, 4):
        torch.testing.assert_close(ours(x, mask, step)[mask.bool()], linear(x)[mask.bool()] * step)
