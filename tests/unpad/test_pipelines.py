"""Published weights through their usual pipelines. The answers must be the padded model's."""

import warnings

import pytest
import torch
import transformers as hf

import inductor_nt

pytestmark = pytest.mark.full
TEXTS = [
    "Ada Lovelace wrote the first program in London.",
    "The Danube flows through Vienna, Bratislava, Budapest and Belgrade before it reaches the Black Sea in Romania.",
    "Right.",
    "Marie Curie won two Nobel prizes, one of them in chemistry.",
]


def before_and_after(model, run, stays_packed):
    want = run()
    inductor_nt.unpad(model, backend="eager")
    with warnings.catch_warnings():
        warnings.filterwarnings("error" if stays_packed else "ignore", "inductor_nt.unpad")
        return [run(), run()], want


def test_question_answering():
    name = "distilbert/distilbert-base-cased-distilled-squad"
    model, tokenizer = (
        hf.AutoModelForQuestionAnswering.from_pretrained(name),
        hf.AutoTokenizer.from_pretrained(name),
    )
    questions = ["Who wrote it?", "Where does it end?", "What colour is it?", "How many?"]
    inputs = tokenizer(questions, TEXTS, padding=True, return_tensors="pt")

    @torch.no_grad()
    def answers():
        out = model(**inputs)
        return out.start_logits.argmax(-1), out.end_logits.softmax(-1)

    runs, want = before_and_after(model, answers, False)
    for got in runs:
        torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-3)


def test_token_tagging():
    tagger = hf.pipeline("token-classification", "dslim/bert-base-NER", device="cpu")
    runs, want = before_and_after(
        tagger.model, lambda: [x for text in tagger(TEXTS, batch_size=4) for x in text], False
    )
    assert len(want) > 5
    for got in runs:
        assert got == [entity | {"score": pytest.approx(entity["score"], abs=1e-4)} for entity in want]


@pytest.mark.parametrize(
    "part", [lambda model: model, lambda model: model[0].auto_model], ids=["outside", "inside"]
)
def test_sentence_embeddings(part):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer("all-MiniLM-L6-v2", device="cpu")
    runs, want = before_and_after(part(model), lambda: model.encode(TEXTS), True)
    torch.testing.assert_close(runs, [want] * 2, atol=1e-5, rtol=1e-3)


def test_reranking():
    from sentence_transformers import CrossEncoder

    model, pairs = (
        CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2", device="cpu"),
        [("Who won?", x) for x in TEXTS],
    )
    runs, want = before_and_after(model, lambda: model.predict(pairs), True)
    torch.testing.assert_close(runs, [want] * 2, atol=1e-4, rtol=1e-3)
