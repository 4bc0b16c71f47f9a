"""Layouts that no (B, S) argument of the outermost call gives."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import inductor_nt

from . import zoo
from .oracle import Pair, cases, make_mask
from .test_rules import D, Model
from .test_tools import Packed


class Recommender(Model):
    def __init__(self, hide):
        super().__init__(None)
        self.items, self.hide = nn.Embedding(20, D), hide

    def forward(self, ids, given):
        heads = self.heads(self.first(self.items(ids)))
        return self.merge(F.scaled_dot_product_attention(*heads, self.hide(ids, given)))


def columns(ids):
    return torch.arange(ids.shape[1])


# How the model hides keys, and what it is given for that.
FORMS = {
    "ids": (lambda ids, _: (ids != 0)[:, None, None], lambda mask: None),
    "lengths": (lambda ids, lengths: columns(ids) < lengths[:, None, None, None], lambda mask: mask.sum(1)),
    "true at padding": (lambda ids, padding: ~padding[:, None, None], lambda mask: mask == 0),
    "added, with four dims": (
        lambda ids, scores: scores,
        lambda mask: (1.0 - mask[:, None, None].expand(-1, 1, mask.shape[1], -1).tril()) * -1e9,
    ),
}


@pytest.mark.parametrize("name", cases(FORMS, ["ids", "added, with four dims"]))
def test_the_mask_is_what_attention_hides(name):
    (hide, given), mask = FORMS[name], make_mask("right")
    inputs = torch.randint(1, 20, mask.shape) * mask, given(mask)
    assert Pair(Recommender(hide)).check(inputs, {}, lambda y: y[mask.bool()]) == (1, [])


def test_a_model_with_no_mask_at_all_says_so():
    model = inductor_nt.unpad(Recommender(lambda ids, given: None), backend="eager")
    with pytest.warns(UserWarning, match="Pass mask="):
        model(torch.ones(3, 5, dtype=torch.long), None)


def test_an_encoder_with_both_of_its_masks():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(D, 2, 16, 0.0, batch_first=True), 1)
    keep = make_mask("right").bool()
    masks = {"mask": torch.ones(11, 11, dtype=torch.bool).triu(1), "src_key_padding_mask": ~keep}
    assert Pair(model).check([torch.randn(*keep.shape, D)], masks, lambda y: y[keep]) == (1, [])


def test_a_head_on_the_last_few_positions():
    at = torch.arange(11)  # Prompts are padded on the left and end at column 5, and answers on the right.
    mask = ((at >= torch.tensor([[3], [0], [2]])) & (at < torch.tensor([[9], [6], [11]]))).long()
    inputs = {"input_ids": torch.randint(3, 100, (3, 11)), "attention_mask": mask, "logits_to_keep": 7}
    pair = Pair(zoo.build("llama", "ForCausalLM"))
    assert pair.check((), inputs, lambda out: out.logits[mask[:, -7:].bool()]) == (1, [])


@pytest.mark.filterwarnings("error:inductor_nt.unpad")
def test_a_backbone_that_is_called_directly():
    model, backend, inputs = zoo.build("llama", "ForCausalLM"), Packed(), zoo.batch("right")
    real = inputs["attention_mask"].bool()
    want = model.model(**inputs).last_hidden_state[real]
    inductor_nt.unpad(model, backend=backend)
    torch.testing.assert_close(model.model(**inputs).last_hidden_state[real], want)
    assert backend.is_seen


@pytest.mark.full
@pytest.mark.filterwarnings("error:inductor_nt.unpad")
def test_the_encoder_under_generate():
    model, backend, inputs = zoo.build("t5", "ForSeq2SeqLM"), Packed(), zoo.batch("right")
    want = model.generate(**inputs, max_new_tokens=3, num_beams=2)
    inductor_nt.unpad(model, backend=backend)
    assert torch.equal(model.generate(**inputs, max_new_tokens=3, num_beams=2), want) and backend.is_seen


@pytest.mark.full
def test_a_model_of_which_nothing_is_compiled_says_so():
    def forward(x, attention_mask):
        for _ in range(2):
            x = F.linear(x, torch.eye(D)) if x.any() else x
        return x

    with pytest.warns(UserWarning, match="Dynamo broke the graph"):
        inductor_nt.unpad(forward, backend="eager")(torch.randn(5, 11, D), make_mask("right"))


def test_what_follows_eager_code_is_packed_and_that_code_is_reported():
    eager = torch.compiler.disable(lambda x: x @ torch.eye(D))

    class Eager(Model):
        def forward(self, x, attention_mask):
            return self.second(eager(x))

    mask = make_mask("gaps")
    outcome = Pair(Eager(None)).check((torch.randn(*mask.shape, D), mask), {}, lambda y: y[mask.bool()])
    assert outcome == (1, ["code that Dynamo did not compile works on padded tensors"])
