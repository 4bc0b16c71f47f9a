"""Only the rows that reach a result are computed at the end of a model, and no logits are stored."""

import contextlib
import copy
import functools

import pytest
import torch
import torch.nn.functional as F

import inductor_nt
from inductor_nt._unpad.emit import chunks

from . import decoder, zoo
from .decoder import loss
from .oracle import Pair, assert_alike, cases, gradients
from .training import counted

pytestmark = pytest.mark.filterwarnings("error:inductor_nt.unpad")
FULL = {"lengths": (24,) * 4}  # So that all that is saved is saved by demand.
WIDE = {"vocab_size": 8192, "tie_word_embeddings": True}


def few_labels(head, side="right", **shape):
    inputs = zoo.batch(side, head, **shape)
    inputs["labels"][torch.rand(inputs["labels"].shape) > 0.25] = -100
    return inputs


def both(model, **options):
    return model, inductor_nt.unpad(copy.deepcopy(model), **{"backend": "eager"} | options)


def work_left(models, inputs):
    def step(model):
        model.zero_grad()
        total = model(**inputs).loss
        total.backward()
        return [total, *(weight.grad for weight in model.parameters() if weight.grad is not None)]

    for _ in range(2):  # A classifier notes its kind of problem in its first call, which compiles again.
        step(models[1])
    (want, padded), (got, ours) = (counted(lambda model=model: step(model)) for model in models)
    assert_alike(got, want, 1e-4)
    return ours / padded


@pytest.mark.parametrize("family", cases(["bert", "llama"], ["bert"]))
def test_a_classifier_computes_one_position_after_its_last_attention(family):
    models = both(zoo.build(family, "ForSequenceClassification", intermediate_size=4096))
    assert work_left(models, zoo.batch("right", "ForSequenceClassification", **FULL)) < 0.35


@pytest.mark.parametrize("side", cases(["left", "gaps"], []))
@pytest.mark.parametrize("family", ["bert", "llama"])
def test_every_node_of_a_classifier(family, side):
    pair, inputs = (
        Pair(zoo.build(family, "ForSequenceClassification")),
        zoo.batch(side, "ForSequenceClassification"),
    )
    assert pair.check((), inputs, lambda output: (output.loss, output.logits)) == (1, [])


HEADS = {
    "causal": ("llama", "ForCausalLM"),
    "masked": ("bert", "ForMaskedLM"),
    "capped": ("gemma2", "ForCausalLM"),
}


@pytest.mark.parametrize("name", cases(HEADS, ["causal"]))
def test_a_head_runs_on_labelled_rows_and_stores_no_logits(name, monkeypatch):
    monkeypatch.setitem(chunks.LOGITS, "cpu", 8 * 8192)
    models, inputs = both(zoo.build(*HEADS[name], **WIDE)), few_labels(HEADS[name][1], **FULL)
    assert work_left(models, inputs) < 0.35
    with torch.profiler.profile(record_shapes=True) as profile:
        models[1](**inputs).loss.backward()
    products = [event.input_shapes for event in profile.events() if event.name in ("aten::mm", "aten::addmm")]
    assert (
        max(
            rows
            for shapes in products
            for rows, *rest in filter(None, shapes)
            if rest == [8192] and rows != 32
        )
        <= 8
    )


@pytest.mark.parametrize("labelled", cases([0, 1], []))
def test_few_labels(labelled):
    inputs = zoo.batch("right", "ForCausalLM")
    inputs["labels"][:] = -100
    inputs["labels"][1, 4 : 4 + labelled] = 7
    inputs["num_items_in_batch"] = torch.tensor(3)
    assert Pair(zoo.build("llama", "ForCausalLM", **WIDE)).check((), inputs, lambda output: output.loss) == (
        1,
        [],
    )


@pytest.mark.full
def test_a_program_that_forbids_hooks_on_saved_tensors():
    models, inputs = both(zoo.build("llama", "ForCausalLM", **WIDE)), few_labels("ForCausalLM")

    def check(read):
        with torch.autograd.graph.disable_saved_tensors_hooks("no hooks"):
            want, got = (torch.autograd.grad(read(one(**inputs)), [*one.parameters()]) for one in models)
        assert_alike(got, want, 1e-4)

    check(lambda output: output.loss)
    with pytest.warns(UserWarning, match="padded positions of an output are read"):
        check(lambda output: output.logits.square().mean())


def test_logits_can_be_read_after_the_step():
    models, inputs = both(zoo.build("llama", "ForCausalLM")), few_labels("ForCausalLM")
    found = []
    for model in models:
        output = model(**inputs)
        logits = output.logits.double().clone()
        output.loss.backward()
        torch.optim.AdamW(model.parameters(), 0.1, fused=True).step()
        found.append(logits[inputs["attention_mask"].bool()])
    assert_alike(found[1:], found[:1], 1e-4)


@pytest.mark.parametrize("reads_padding", cases([False, True], [False]))
@pytest.mark.full
def test_logits_give_their_gradients_and_are_then_computed_with_the_loss(reads_padding):
    models, inputs = both(zoo.build("llama", "ForCausalLM")), few_labels("ForCausalLM")

    def results(model):
        output = model(**inputs)
        logits = output.logits.double()
        found = [output.loss, logits.sin() if reads_padding else logits[inputs["attention_mask"].bool()]]
        return [*found, *gradients(model, [], found)]

    with pytest.warns(UserWarning, match="are read") if reads_padding else contextlib.nullcontext():
        for _ in range(2):
            assert_alike(results(models[1]), results(models[0]), 1e-4)
    assert counted(functools.partial(models[1](**inputs).logits.sum, -1))[1] == 0


@pytest.mark.full
@pytest.mark.parametrize("autocast", [False, True])
def test_chunks_under_inductor(device, autocast, monkeypatch):
    monkeypatch.setattr(chunks, "LOGITS", {device.type: 5 * 8192})
    model = zoo.build("llama", "ForCausalLM", num_hidden_layers=3, **WIDE, initializer_range=0.05).to(device)
    pair = Pair(model, tolerance=0.1 if autocast else 2e-3, backend="inductor")
    for lengths in ((3, 11, 6), (9, 2, 17, 17)):
        inputs = {key: x.to(device) for key, x in zoo.batch("right", "ForCausalLM", lengths=lengths).items()}
        with torch.autocast(device.type, torch.bfloat16, autocast):
            assert pair.check((), inputs, lambda output: output.loss) == (1, [])


def with_a_metric(m, x, labels):
    with torch.no_grad():
        metric = loss(m.head(x), labels)
    return loss(m.head(m.other(x)), labels), metric


LOSSES = {
    "bias by position": lambda m, x, labels: loss(m.head(x) + m.by_position[: x.shape[1]], labels),
    "a metric": with_a_metric,
    "detached": lambda m, x, labels: loss(m.head(x).detach() / m.other.bias[0].exp(), labels),
    "clipped gradient": lambda m, x, labels: loss(decoder.Clipped.apply(m.head(x)), labels),
    "smoothed": lambda m, x, labels: F.cross_entropy(
        m.head(x).mT, labels, reduction="sum", label_smoothing=0.1
    ),
}


@pytest.mark.parametrize("name", cases(LOSSES, ["a metric"]))
def test_other_heads(name, monkeypatch):
    monkeypatch.setitem(chunks.LOGITS, "cpu", 8 * 8192)
    pair = Pair(decoder.Decoder(after=LOSSES[name], classes=8192))
    assert pair.check((), decoder.batch(), lambda output: output) == (1, [])


def test_a_mean_of_no_labels_has_gradients_of_zero():
    _, ours = both(decoder.Decoder(after=lambda m, x, labels: loss(m.head(x), labels), classes=8192))
    total = ours(**decoder.batch(labels=torch.full((5, 20), -100)))
    total.backward()
    assert total.isnan()
    assert not any(weight.grad.any() for weight in ours.parameters() if weight.grad is not None)


def with_logits(m, x, labels):
    logits = m.head(x)
    return loss(logits, labels), logits


@pytest.mark.parametrize("of_logits", cases([False, True], [False]))
def test_a_gradient_of_the_gradient(of_logits):
    inputs = decoder.batch()

    def penalised(model):
        total, logits = model(**inputs)
        total = logits[inputs["attention_mask"].bool()].square().mean() if of_logits else total
        (gradient,) = torch.autograd.grad(total, model.head.weight, create_graph=True)
        return torch.autograd.grad(gradient.square().sum() * 1e4, model.head.weight)

    want, got = map(penalised, both(decoder.Decoder(after=with_logits, classes=8192)))
    assert_alike(got, want, 1e-3)


def test_to_print_cast_or_clone_logits_changes_no_later_call():
    (_, ours), inputs = both(decoder.Decoder(after=with_logits, classes=8192)), decoder.batch()
    ours(**inputs)
    before = counted(lambda: ours(**inputs))[1]
    assert "tensor" in repr(ours(**inputs)[1].double().clone())
    assert counted(lambda: ours(**inputs))[1] == before
