"""Steps of TRL's own trainers at their default settings, and a causal reranker on one query and many documents.

The weights are random: Qwen3-0.6B on a GPU, and a far smaller Qwen3 on the CPU. GRPO's answers are drawn ahead, so
that every form trains on the same tokens and no time goes to generation. The forms must agree in their last result.
Padding-free training gets PyTorch's own flash attention.
"""

from __future__ import annotations

import copy
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers as hf
from torch import Tensor

import inductor_nt

from . import processes
from .job_forms import ANSWERS, MODELS, attend_by_positions
from .processes import Job, Record
from .report import cell, markdown
from .timing import peak_bytes

CONTENDERS = {
    "SFT": ("TRL", "TRL, padding-free", "ours, unpad"),
    "DPO": ("TRL", "ours, unpad"),  # TRL ignores `padding_free` here.
    "GRPO": ("TRL", "ours, unpad"),
    "reranking": ("padded", "ours, unpad"),
}
_WORDS = 1000
_UNTIMED, _TIMED = 2, 6
_SMALL = {"hidden_size": 512, "intermediate_size": 1536, "num_attention_heads": 8, "num_key_value_heads": 4}
_SMALL |= {"head_dim": 64, "num_hidden_layers": 4, "vocab_size": 2048, "use_cache": False}


def jobs(device: torch.device) -> list[Job]:
    """Padding-free training needs flash attention."""
    every = [Job(name, "mixed", one) for name, own in CONTENDERS.items() for one in own]
    return [job for job in every if device.type == "cuda" or not job.contender.endswith("free")]


def _model(device: torch.device) -> Any:
    torch.manual_seed(0)
    with device:
        return (
            MODELS["fine-tuning"]().bfloat16()
            if device.type == "cuda"
            else hf.Qwen3ForCausalLM(hf.Qwen3Config(**_SMALL))
        )


class _Texts:
    """Log-normal lengths, a quarter as long on the CPU."""

    def __init__(self, device: torch.device) -> None:
        self._generator, self._scale = torch.Generator().manual_seed(1), 1 if device.type == "cuda" else 0.25

    def ids(self, median: float) -> Tensor:
        length = (
            torch.empty(()).log_normal_(0, 0.6, generator=self._generator).clamp(max=2.5)
            * median
            * self._scale
        )
        return torch.randint(2, _WORDS, (int(length) + 2,), generator=self._generator)

    def text(self, median: float) -> str:
        return "".join(f" w{number}" for number in self.ids(median).tolist())


def _tokenizer() -> Any:
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(_WORDS)}, "w2"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w1")


def _trainer(job: Job, device: torch.device, folder: str) -> Any:
    import datasets
    import trl

    model, texts, steps = _model(device), _Texts(device), _UNTIMED + _TIMED
    options = {
        "output_dir": folder,
        "max_steps": steps,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
    }
    options |= {"use_cpu": device.type == "cpu", "bf16": device.type == "cuda", "disable_tqdm": True}
    if job.contender.endswith("free"):
        options["padding_free"] = True
        hf.AttentionInterface.register("flat", attend_by_positions)
        model.set_attn_implementation("flat")
    models = [model, *([copy.deepcopy(model)] if job.workload == "DPO" else [])]
    for one in models if job.has_plugin else ():
        inductor_nt.unpad(one)
    answers = {"SFT": ["completion"], "DPO": ["chosen", "rejected"], "GRPO": []}[job.workload]
    rows = [
        {"prompt": texts.text(250)} | {name: texts.text(120) for name in answers} for _ in range(8 * steps)
    ]
    given = {"train_dataset": datasets.Dataset.from_list(rows), "processing_class": _tokenizer()}
    if job.workload == "SFT":
        return trl.SFTTrainer(model, trl.SFTConfig(**options), **given)
    if job.workload == "DPO":
        return trl.DPOTrainer(*models, trl.DPOConfig(**options), **given)

    def generate(input_ids: Tensor, **_: Any) -> Tensor:
        ended = [torch.cat([texts.ids(120), torch.ones(1, dtype=torch.long)]) for _ in input_ids]
        return torch.cat([input_ids, torch.nn.utils.rnn.pad_sequence(ended, batch_first=True).to(device)], 1)

    def reward(completions: list[str], **_: Any) -> list[float]:
        return [float(len(text) % 7) for text in completions]

    model.generate = generate
    config = trl.GRPOConfig(**options, per_device_train_batch_size=2 * ANSWERS, num_generations=ANSWERS)
    return trl.GRPOTrainer(model, reward, config, **given)


def _training(job: Job, device: torch.device, after_step: Callable[[], None]) -> Callable[[], float]:
    class Steps(hf.TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            after_step()

    folder = tempfile.TemporaryDirectory()
    trainer = _trainer(job, device, folder.name)
    trainer.remove_callback(hf.PrinterCallback)
    trainer.add_callback(Steps())

    def train() -> float:
        with folder:
            trainer.train()
        return float(trainer.state.log_history[-2]["grad_norm"])

    return train


def _reranking(job: Job, device: torch.device, after_step: Callable[[], None]) -> Callable[[], float]:
    """An instruction and a query, then each of 32 documents. The score is a logit of the last token."""
    model, texts = _model(device).eval(), _Texts(device)
    model = inductor_nt.unpad(model) if job.has_plugin else model

    @torch.no_grad()
    def rerank() -> float:
        for _ in range(_UNTIMED + _TIMED):
            query = texts.ids(150)
            rows = [torch.cat([query, texts.ids(120)]) for _ in range(32)]
            ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side="left").to(device)
            mask = (ids != 0).long()
            scores = model(ids, mask, (mask.cumsum(1) - 1).clamp(min=0), logits_to_keep=1).logits[:, -1, 5]
            after_step()
        return float(scores.float().norm())

    return rerank


def _prepare(job: Job, device: torch.device) -> Callable[[], Record]:
    """Each form runs twice, and the second run is timed. Ours compiles in the first, side by side with the others."""
    times: list[float] = []

    def after_step() -> None:
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter())

    run = (_reranking if job.workload == "reranking" else _training)(job, device, after_step)
    if job.has_plugin:
        run()

    def timer() -> Record:
        try:
            if not job.has_plugin:
                run()
            if device.type == "cuda":
                torch.cuda.reset_peak_memory_stats()
            result = run()
        except Exception as error:
            return processes.failure(job, error)
        record = {"wall_us": round((times[-1] - times[-1 - _TIMED]) / _TIMED * 1e6), "result": result}
        return record | ({"peak_bytes": peak_bytes()} if device.type == "cuda" else {})

    return timer


def run(chosen: Sequence[Job], device: torch.device, workers: int) -> list[Record]:
    records = processes.run_shares(_prepare, [[job] for job in chosen], device)
    done = {job: record for job, record in records.items() if "result" in record}
    for job, record in done.items():
        other = next(own["result"] for one, own in done.items() if one.workload == job.workload)
        assert abs(record["result"] - other) <= 0.02 * other, (
            f"{job}: its result is {record['result']}, not {other}"
        )
    return [records[job] for job in chosen]


def table(records: Sequence[Record]) -> str:
    columns = {"Step, ms": ("wall_us", 1e3, 0)}
    columns |= (
        {"Peak, GB": ("peak_bytes", 1e9, 1)} if any("peak_bytes" in record for record in records) else {}
    )
    lines = [
        [record["workload"], record["contender"], *(cell(record, *column) for column in columns.values())]
        for record in records
    ]
    return markdown(["Job", "Form", *columns], lines, labels=2)
