"""The common families of `transformers`, tiny and with their published weights."""

import pytest
import torch
import transformers as hf

from . import zoo
from .oracle import Pair, cases

ENCODERS = ("bert", "roberta", "distilbert", "albert", "mpnet", "modernbert")
DECODERS = ("gpt2", "llama", "qwen3", "mistral", "gemma2", "gemma3_text")
CASES = [
    *(
        (family, head)
        for family in ENCODERS
        for head in ("", "ForMaskedLM", "ForSequenceClassification", "ForTokenClassification")
    ),
    *((family, head) for family in DECODERS for head in ("", "ForCausalLM", "ForSequenceClassification")),
]
QUICK = {("bert", "ForSequenceClassification"), ("mistral", "ForCausalLM")}


def check(pair, side, head=""):
    inputs = zoo.batch(side, head)
    return pair.check((), inputs, zoo.real(inputs["attention_mask"]))


@pytest.mark.parametrize("case", cases(CASES, QUICK))
def test_free_of_padding(case):
    family, head = case
    pair = Pair(zoo.build(family, head))
    assert check(pair, "right", head) == (1, [])
    share, reasons = check(pair, "left", head)
    # Under an additive mask, the padded position that predicts the first token attends to all the others.
    is_additive = pair.padded.config._attn_implementation == "eager"
    assert (share, reasons) == (1, []) or (head == "ForCausalLM" and is_additive and reasons)


@pytest.mark.full
@pytest.mark.parametrize("family", ENCODERS + DECODERS)
def test_attention_written_out_and_gaps(family):
    assert check(Pair(zoo.build(family, attention="eager")), "gaps") == (1, [])


@pytest.mark.full
def test_a_softmax_over_all_positions_stays_padded():
    inputs = zoo.batch("right") | dict.fromkeys(
        ("start_positions", "end_positions"), torch.ones(5, dtype=torch.long)
    )
    outcome = Pair(zoo.build("bert", "ForQuestionAnswering")).check(
        (), inputs, zoo.real(inputs["attention_mask"])
    )
    assert outcome.share == 0


@pytest.mark.full
@pytest.mark.parametrize("side", ["right", "left"])
def test_encoder_and_decoder(side):
    source, target = zoo.batch(side), zoo.batch(side, "ForMaskedLM", lengths=(7, 2, 3, 11, 5))
    inputs = source | {
        "decoder_input_ids": target["input_ids"],
        "decoder_attention_mask": target["attention_mask"],
    }

    def real(out):
        return (
            out.loss,
            out.logits[target["attention_mask"].bool()],
            out.encoder_last_hidden_state[source["attention_mask"].bool()],
        )

    pair = Pair(zoo.build("t5", "ForSeq2SeqLM"), ("attention_mask", "decoder_attention_mask"))
    assert pair.check((), inputs | {"labels": target["labels"]}, real) == (1, [])


@pytest.mark.full
def test_a_decoder_with_no_mask_of_its_own_keeps_every_position():
    inputs = zoo.batch("right") | {"labels": torch.randint(3, 100, (5, 11))}
    outcome = Pair(zoo.build("t5", "ForSeq2SeqLM")).check((), inputs, lambda out: (out.loss, out.logits))
    assert outcome == (1, [])


@pytest.mark.full
@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "sentence-transformers/all-mpnet-base-v2",
        "distilbert/distilgpt2",
    ],
)
def test_published_weights(name):
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    pair = Pair(hf.AutoModel.from_pretrained(name), tolerance=1e-3)
    texts = ["Padding costs time.", "Nobody should have to rewrite a model in order to avoid it.", "Right."]
    for side in ("right", "left"):
        inputs = dict(tokenizer(texts, padding=True, padding_side=side, return_tensors="pt"))
        assert pair.check((), inputs, zoo.real(inputs["attention_mask"])) == (1, [])
