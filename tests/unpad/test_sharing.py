"""Positions whose inputs agree all the way back are computed once, and only those."""

import random

import pytest
import torch
from torch._dynamo.backends.debugging import aot_eager

import inductor_nt

from . import decoder, zoo
from .oracle import Pair, cases
from .test_compiling import Counting, checkpointed


def padded(rows, side="right", labels=True):
    width = max(map(len, rows))
    ids = torch.tensor([[*row, *[1] * (width - len(row))] for row in rows])
    mask = (torch.arange(width) < torch.tensor(list(map(len, rows)))[:, None]).long()
    if side == "left":
        ids, mask = (
            torch.stack([x.roll(width - len(row)) for x, row in zip(both, rows)]) for both in (ids, mask)
        )
    inputs = {"input_ids": ids, "attention_mask": mask}
    if side == "left":
        inputs["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
    return inputs | ({"labels": ids.where(mask.cumsum(1) * mask > 1, -100)} if labels else {})


def tree(seed=0):
    """A system prompt, two questions, and answers to each, in any order. Some rows end early, and two are the same."""
    draw = random.Random(seed)

    def text(least, most):
        return [draw.randrange(3, 100) for _ in range(draw.randint(least, most))]

    system = text(6, 9)
    questions = [system + text(2, 6) for _ in range(2)]
    rows = [question + text(0, 5) for question in questions for _ in range(3)]
    rows += [rows[0], system[:4], text(2, 9)]
    # It differs in its first token alone, so it has nothing in common.
    rows.append([system[0] % 97 + 3, *rows[1][1:]] if system[0] % 97 + 3 != system[0] else text(2, 4))
    draw.shuffle(rows)
    return rows


def distinct_prefixes(rows):
    return len({tuple(row[:stop]) for row in rows for stop in range(1, len(row) + 1)})


def rows_of(pair, inputs, real=None):
    """What was computed, once values and gradients have proved to be the padded model's."""
    assert pair.check((), inputs, real or zoo.real(inputs["attention_mask"])) == (1, [])
    return pair.observe((), inputs)[1].rows()


DECODERS = {
    "llama": ("llama", {}),
    "window": ("mistral", {}),
    "soft cap": ("gemma2", {"attention": "eager"}),
    "learnt positions": ("gpt2", {}),
    "written out": ("qwen3", {"attention": "eager"}),
    "experts": ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}),
    "alibi": ("mpt", {}),
    "sinks": (
        "gpt_oss",
        {"num_local_experts": 4, "num_key_value_heads": 2, "head_dim": 8, "attention": "eager"},
    ),
}


@pytest.mark.parametrize("side", cases(["right", "left"], ["right"]))
@pytest.mark.parametrize("name", cases(DECODERS, ["window"]))
def test_each_prefix_is_computed_once(name, side):
    family, options = DECODERS[name]
    pair = Pair(zoo.build(family, "ForCausalLM", **{"num_hidden_layers": 2} | options))
    for rows in map(tree, range(3)):
        found = rows_of(pair, padded(rows, side))
        assert found.real == sum(map(len, rows))
        assert found.unshared is None
        # That bias goes by column, so rows that are padded by different amounts have nothing in common.
        by_column = [[len(row), *row] for row in rows] if (name, side) == ("alibi", "left") else rows
        assert found.computed == distinct_prefixes(by_column) - (by_column is not rows) * len(
            set(map(len, rows))
        )


def test_an_encoder_shares_only_whole_rows():
    rows, pair = tree(), Pair(zoo.build("bert"))
    found = rows_of(pair, padded(rows * 2, labels=False))
    assert found.computed == sum(map(len, set(map(tuple, rows))))


@pytest.mark.full
def test_a_learnt_bias_is_shared_too():
    rows, pair = tree(), Pair(zoo.build("mpnet"))
    assert rows_of(pair, padded(rows * 2, labels=False)).computed == sum(map(len, set(map(tuple, rows))))


@pytest.mark.full
def test_other_positions_are_other_rows():
    row, pair = list(range(3, 33)), Pair(zoo.build("llama", "ForCausalLM"))
    inputs = padded([row] * 3) | {"position_ids": torch.arange(30).repeat(3, 1)}
    inputs["position_ids"][2, 20:] += 5
    assert rows_of(pair, inputs).computed == 40


@pytest.mark.parametrize("wants_gradient", cases([False, True], [True]))
def test_embeddings_are_compared_unless_they_want_a_gradient(wants_gradient):
    embeddings = torch.randn(1, 30, 32).repeat(3, 1, 1)
    embeddings[2, 20, 7] += 1e-3
    inputs = {"inputs_embeds": embeddings.requires_grad_(wants_gradient), "attention_mask": torch.ones(3, 30)}
    found = rows_of(Pair(zoo.build("llama")), inputs)
    assert found.computed == (90 if wants_gradient else 40)
    assert not wants_gradient or "wants a gradient" in found.unshared.reason


@pytest.mark.parametrize("kind", cases(["embd_pdrop", "attn_pdrop"], ["attn_pdrop"]))
def test_each_position_gets_its_own_dropout(kind):
    rates = dict.fromkeys(["embd_pdrop", "attn_pdrop", "resid_pdrop"], 0.0) | {kind: 0.5}
    pair = Pair(zoo.build("gpt2", **rates).train())
    output, call = pair.observe((), padded([list(range(3, 33))] * 2, labels=False))
    assert "draws anew" in call.rows().unshared.reason
    assert not torch.allclose(*output.last_hidden_state[:, -1])


def test_a_hash_that_collides_shares_nothing(monkeypatch):
    monkeypatch.setattr("inductor_nt._unpad.emit.prefixes._mixed", lambda x: x * 0 + 1)
    found = rows_of(Pair(zoo.build("llama", "ForCausalLM")), padded(tree()))
    assert found.computed == found.real


@pytest.mark.full
def test_batches_that_share_more_or_less_compile_once():
    backend = Counting(aot_eager)
    model = inductor_nt.unpad(zoo.build("llama", "ForCausalLM", use_cache=False), backend=backend)
    unshared = [[first, 5, 6] * first for first in range(3, 8)]
    for rows in [tree(0), tree(1) * 2, unshared, tree(2)[:7], *map(tree, range(3, 9))]:
        model(**padded(rows)).loss.backward()
    assert sum(backend.attentions) == 1


@pytest.mark.full
@pytest.mark.parametrize("name", ["llama", "alibi"])
def test_sharing_under_inductor(name, device):
    family, options = DECODERS[name]
    model = zoo.build(family, "ForCausalLM", **{"num_hidden_layers": 3} | options).to(device)
    pair = Pair(model, tolerance=2e-3, backend="inductor")
    for rows in map(tree, range(2)):
        inputs = {name: x.to(device) for name, x in padded(rows).items()}
        assert rows_of(pair, inputs).computed == distinct_prefixes(rows)


@pytest.mark.full
def test_checkpointed_layers_are_shared():
    rows, pair = (
        tree(),
        Pair(checkpointed(zoo.build("qwen3", "ForCausalLM", num_hidden_layers=3)), backend="aot_eager"),
    )
    assert rows_of(pair, padded(rows)).computed == distinct_prefixes(rows)


@pytest.mark.full
def test_explain_counts_the_rows():
    rows, model = tree(), inductor_nt.unpad(zoo.build("llama"))
    with torch.no_grad():
        report = inductor_nt.explain(model, **padded(rows, labels=False))
        assert report.rows == (len(rows) * max(map(len, rows)), sum(map(len, rows)), distinct_prefixes(rows))
        assert f"{distinct_prefixes(rows)} computed" in str(report)
        assert (
            "too few positions agree" in inductor_nt.explain(model, **zoo.batch("right")).not_shared[0].detail
        )


BEFORE = {
    "clipped gradient": lambda m, x, extra: decoder.Clipped.apply(m.other(x)),
    "expanded input": lambda m, x, extra: x + extra[:, None],
}


@pytest.mark.parametrize("name", BEFORE)
def test_gradients_that_do_not_add_up_are_not_shared(name):
    inputs = decoder.batch(11, extra=torch.zeros(decoder.D).expand(5, -1).requires_grad_())
    found = rows_of(Pair(decoder.Decoder(BEFORE[name])), inputs, lambda output: output)
    assert found.unshared is not None
