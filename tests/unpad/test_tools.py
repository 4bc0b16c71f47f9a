"""`unpad` under the libraries that people train and serve with. Each result is set beside the padded model's."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
import transformers as hf

import inductor_nt

from . import zoo
from .training import MOST_WORK, compare

pytestmark = pytest.mark.filterwarnings("error:inductor_nt.unpad")

THIRD_FULL = (80, 4, 10, 6, 18, 8, 4, 12)


class Packed:
    """A back end that notes whether it was given our attention."""

    def __init__(self):
        self.is_seen = False

    def __call__(self, graph, inputs):
        self.is_seen |= any(
            getattr(node.target, "__name__", "") == "attend"
            for part in graph.modules()
            if hasattr(part, "graph")
            for node in part.graph.nodes
        )
        return graph.forward


def both(model, run, part=lambda model: model):
    """What `run` gives must not depend on `unpad`."""
    ours, backend = copy.deepcopy(model), Packed()
    inductor_nt.unpad(part(ours), backend=backend)
    torch.testing.assert_close(run(ours), run(model), rtol=1e-3, atol=1e-4)
    assert backend.is_seen


def without_dropout(family, head, **changes):
    model = zoo.build(family, head, **changes)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return model


@pytest.mark.full
@pytest.mark.parametrize("options", [{}, {"gradient_checkpointing": True}], ids=str)
def test_trainer(tmp_path, options):
    inputs = zoo.batch("right", "ForSequenceClassification", lengths=(3, 11, 6, 2, 4, 9))
    rows = [{name: x[row] for name, x in inputs.items()} | {"unused": 0} for row in range(6)]

    def train(model):
        arguments = hf.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=3,
            num_train_epochs=1,
            learning_rate=0.1,
            optim="sgd",
            report_to=[],
            use_cpu=True,
            **options,
        )
        trainer = hf.Trainer(model, arguments, train_dataset=rows)
        loss = trainer.train().training_loss
        trainer.save_model(tmp_path)
        return loss, type(model).from_pretrained(tmp_path).state_dict()

    both(without_dropout("bert", "ForSequenceClassification"), train)


@pytest.mark.full
@pytest.mark.parametrize(
    "part", [lambda model: model, lambda model: model.get_base_model()], ids=["outside", "inside"]
)
def test_lora(part):
    import peft

    def gradients(model):
        model(**inputs).loss.backward()
        return [weight.grad for weight in model.parameters() if weight.requires_grad]

    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    inputs = zoo.batch("right", "ForCausalLM")
    both(peft.get_peft_model(zoo.build("llama", "ForCausalLM"), config), gradients, part)


def tuned(kind, family):
    import peft

    configs = {"prompt": peft.PromptTuningConfig, "prefix": peft.PrefixTuningConfig}
    head, task = (
        ("ForCausalLM", "CAUSAL_LM") if family == "llama" else ("ForSequenceClassification", "SEQ_CLS")
    )
    model = without_dropout(family, head, num_hidden_layers=2, intermediate_size=128)
    return peft.get_peft_model(model, configs[kind](task_type=task, num_virtual_tokens=2)), head


def arguments_of(kind, folder, **more):
    options = {"learning_rate": 0.01, "optim": "sgd", "report_to": [], "use_cpu": True, "save_strategy": "no"}
    return kind(str(folder), max_steps=3, train_sampling_strategy="sequential", **options | more)


@pytest.mark.full
@pytest.mark.parametrize("family", ["llama", "bert"])
@pytest.mark.parametrize("kind", ["prompt", "prefix"])
def test_prompt_and_prefix_tuning(tmp_path, kind, family):
    def trainer_of(prepare):
        model, head = tuned(kind, family)
        inputs = zoo.batch("right", head, lengths=THIRD_FULL)
        rows = [{name: x[row] for name, x in inputs.items()} for row in range(len(THIRD_FULL))]
        return hf.Trainer(prepare(model), arguments_of(hf.TrainingArguments, tmp_path), train_dataset=rows)

    assert compare(trainer_of) < MOST_WORK


def sentences(seed):
    return [
        " ".join(["one", "word", "after", "another"][(seed + n + at) % 4] for at in range(n))
        for n in THIRD_FULL
    ]


SMALL = {"num_hidden_layers": 1, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
# A model on the hub, and the changes that make it small.
ENCODERS = {
    "bert": ("sentence-transformers/all-MiniLM-L6-v2", SMALL),
    "decoder": ("HuggingFaceTB/SmolLM2-135M-Instruct", {"num_hidden_layers": 1}),
}


@pytest.mark.full
@pytest.mark.parametrize("name", ENCODERS)
def test_sentence_transformer_trainer(tmp_path, name):
    import datasets
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    def trainer_of(prepare):
        model = st.SentenceTransformer(
            ENCODERS[name][0], config_kwargs=ENCODERS[name][1], device="cpu"
        ).float()
        pairs = datasets.Dataset.from_dict({"anchor": sentences(0), "positive": sentences(1)})
        arguments = arguments_of(st.SentenceTransformerTrainingArguments, tmp_path)
        return st.SentenceTransformerTrainer(
            prepare(model), arguments, pairs, loss=MultipleNegativesRankingLoss(model)
        )

    assert compare(trainer_of) < MOST_WORK


@pytest.mark.full
@pytest.mark.parametrize("name", ENCODERS)
def test_cross_encoder_trainer(tmp_path, name):
    import datasets
    from sentence_transformers import cross_encoder

    def trainer_of(prepare):
        model = cross_encoder.CrossEncoder(
            ENCODERS[name][0], config_kwargs=ENCODERS[name][1], device="cpu"
        ).float()
        rows = datasets.Dataset.from_dict(
            {"query": ["which?"] * 8, "text": sentences(0), "label": [0.0, 1.0] * 4}
        )
        arguments = arguments_of(cross_encoder.CrossEncoderTrainingArguments, tmp_path)
        return cross_encoder.CrossEncoderTrainer(prepare(model), arguments, rows)

    assert compare(trainer_of) < MOST_WORK


def _one_process(rank, store, how):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    model = zoo.build("llama", "ForCausalLM", num_hidden_layers=2, use_cache=False).train()
    batches = [zoo.batch("right", "ForCausalLM", lengths=lengths) for lengths in ((3, 11, 2), (8, 8, 7, 8))]
    ours, backend = copy.deepcopy(model), Packed()
    (sum(model(**inputs).loss for inputs in batches) / 2).backward()
    wrapped = inductor_nt.unpad(ours, backend=backend)
    if how == "ddp":
        wrapped = torch.nn.parallel.DistributedDataParallel(ours, bucket_cap_mb=0.01)
    else:
        for part in (*ours.model.layers, ours):
            fully_shard(part, mesh=init_device_mesh("cpu", (2,)))
    for _ in range(2):
        wrapped.zero_grad()
        wrapped(**batches[rank]).loss.backward()
    got = [weight.grad if how == "ddp" else weight.grad.full_tensor() for weight in ours.parameters()]
    torch.testing.assert_close(got, [weight.grad for weight in model.parameters()], rtol=1e-3, atol=1e-5)
    assert backend.is_seen
    with torch.no_grad(), warnings.catch_warnings():  # A collective reads every position.
        warnings.simplefilter("ignore")
        want, gathered = model(**batches[0]).logits, wrapped(**batches[0]).logits
        dist.all_reduce(gathered)
        torch.testing.assert_close(gathered, 2 * want, rtol=1e-3, atol=1e-4)
    del wrapped  # As the group's last owner, it would hold the GIL while it waits for threads that need it.
    dist.destroy_process_group()


@pytest.mark.full
@pytest.mark.parametrize("how", ["ddp", "fsdp2"])
def test_two_processes_with_different_fills(tmp_path, how, monkeypatch):
    monkeypatch.setenv("PYTHONWARNINGS", "error:inductor_nt.unpad")
    torch.multiprocessing.spawn(_one_process, (tmp_path / "store", how), nprocs=2)
