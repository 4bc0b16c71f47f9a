"""`unpad` on models of `transformers`, beside the padded model and the same weights packed by hand."""

from __future__ import annotations

import functools
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
import transformers as hf
from torch import Tensor

import inductor_nt
from inductor_nt import ops

from . import processes
from .processes import Job, Record
from .report import cell, markdown
from .timing import kernel_times, peak_bytes

BATCHES = 8
_NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
_LLAMA = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16, "num_key_value_heads": 4}
_MINI = {"hidden_size": 384, "intermediate_size": 1536}
MODELS: dict[str, Callable[[], Any]] = {
    "BERT": lambda: hf.BertModel(hf.BertConfig(num_hidden_layers=6, **_NO_DROPOUT), add_pooling_layer=False),
    "Llama": lambda: hf.LlamaModel(hf.LlamaConfig(num_hidden_layers=4, use_cache=False, **_LLAMA)),
    "MiniLM": lambda: hf.BertModel(hf.BertConfig(num_hidden_layers=6, **_MINI), add_pooling_layer=False),
}
WORKLOADS = {"cuda": ("BERT, inference", "BERT, training", "Llama, training"), "cpu": ("MiniLM, inference",)}
# Each form -> the orders of batches on which it is timed.
CONTENDERS = {
    "padded": ("mixed", "sorted", "full"),
    "ours, by hand": ("mixed",),
    "ours, unpad": ("mixed", "full"),
}


def jobs(device: torch.device) -> list[Job]:
    return [
        Job(workload, case, contender)
        for workload in WORKLOADS[device.type]
        for case in CONTENDERS["padded"]
        for contender, cases in CONTENDERS.items()
        if case in cases
    ]


def batches(case: str, device: torch.device) -> list[tuple[Tensor, Tensor]]:
    count, longest = (128, 512) if device.type == "cuda" else (32, 256)
    generator = torch.Generator().manual_seed(0)
    lengths = torch.empty(BATCHES * count).log_normal_(
        4.4 if longest == 512 else 3.4, 0.8, generator=generator
    )
    lengths = lengths.clamp(longest if case == "full" else 4, longest).long()
    masks = [
        torch.arange(int(own.max())) < own[:, None]
        for own in (lengths.sort().values if case == "sorted" else lengths).split(count)
    ]
    return [
        (torch.randint(1000, m.shape, generator=generator).to(device), m.long().to(device)) for m in masks
    ]


def by_hand(model: Any) -> Callable[[Tensor, Tensor], Tensor]:
    def attend(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> Any:
        rows = (x[0].transpose(0, 1) for x in (q, k, v))
        is_causal = isinstance(model, hf.LlamaModel)
        return ops.attention(*rows, options["offsets"], is_causal=is_causal, scale=options["scaling"])[
            None
        ], None

    hf.AttentionInterface.register("packed", attend)
    model.set_attn_implementation("packed")

    @torch.compile(dynamic=True)
    def packed(ids: Tensor, offsets: Tensor, width: int) -> Tensor:
        positions, types = ops.positions(offsets, len(ids))[None], torch.zeros_like(ids)[None]
        hidden = model(ids[None], position_ids=positions, token_type_ids=types, offsets=offsets)[0]
        return ops.to_padded(hidden[0], offsets, width)

    return lambda ids, mask: packed(ids[mask.bool()], F.pad(mask.sum(1).cumsum(0), (1, 0)), ids.shape[1])


@functools.cache
def compiled_step(workload: str, contender: str, device: torch.device) -> tuple[Callable[..., Any], float]:
    """A step that has been checked against the eager padded model, and the seconds that its first call took."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp()
    name, mode = workload.split(", ")
    torch.manual_seed(0)
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    model = MODELS[name]().to(device, dtype).train(mode == "training")

    def padded(ids: Tensor, mask: Tensor) -> Tensor:
        return model(ids, attention_mask=mask)[0]

    def step(forward: Callable[..., Tensor], ids: Tensor, mask: Tensor) -> list[Tensor]:
        with torch.set_grad_enabled(model.training):
            hidden = forward(ids, mask)
            if not model.training:
                return [hidden]
            return [
                hidden,
                *torch.autograd.grad(hidden[:, 0, :8].float().square().mean(), list(model.parameters())),
            ]

    first = batches("mixed", device)[0]
    ids, mask = (x[:16].clone() for x in first)
    want = step(padded, ids, mask)
    compilers = {
        "padded": lambda: torch.compile(padded, dynamic=True),
        "ours, by hand": lambda: by_hand(model),
        "ours, unpad": lambda: inductor_nt.unpad(padded, "mask"),
    }
    forward, start = compilers[contender](), time.perf_counter()
    step(forward, *first)  # Inductor tunes for the first sizes that it sees.
    seconds = time.perf_counter() - start
    got = step(forward, ids, mask)
    for ours, theirs in zip(*([x[0][mask.bool()], *x[1:2]] for x in (got, want))):
        error = float((ours - theirs).detach().float().norm() / theirs.detach().float().norm())
        assert error < (0.05 if device.type == "cuda" else 1e-4), f"{workload}, {contender}: off by {error}"
    return functools.partial(step, forward), seconds


def _prepare(job: Job, device: torch.device) -> Callable[[], Record]:
    step, seconds = compiled_step(job.workload, job.contender, device)

    def timer() -> Record:
        given, module = batches(job.case, device), torch.get_device_module(device)
        given = given[:2] if job.case == "full" else given

        def epoch() -> None:
            for batch in given:
                step(*batch)
            module.synchronize()

        for _ in range(3 if device.type == "cuda" else 1):  # The third records CUDA graphs.
            epoch()
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        epoch()
        record = {"wall_us": (time.perf_counter() - start) * 1e6 / len(given), "compile_s": seconds}
        record["fill"] = sum(int(mask.sum()) for _, mask in given) / sum(mask.numel() for _, mask in given)
        if device.type == "cuda":
            record["peak_bytes"] = peak_bytes()
            record["kernel_us"] = sum(duration for _, duration in kernel_times(epoch)) / len(given)
        return {key: round(figure, 2) for key, figure in record.items()}

    return timer


def run(chosen: Sequence[Job], device: torch.device, workers: int) -> list[Record]:
    """`unpad` adapts to the batches that it has seen, so there each order gets a process."""
    shares: dict[tuple[str, ...], list[Job]] = {}
    for job in chosen:
        key = job if job.contender.endswith("unpad") else (job.workload, job.contender)
        shares.setdefault(key, []).append(job)
    records = processes.run_shares(_prepare, list(shares.values()), device, rounds=2)
    return [records[job] for job in chosen]


def table(records: Sequence[Record]) -> str:
    every = {
        "Fill, %": ("fill", 0.01, 0),
        "Kernels, ms": ("kernel_us", 1e3, 2),
        "Wall, ms": ("wall_us", 1e3, 1),
        "Peak, GB": ("peak_bytes", 1e9, 2),
        "Compile, s": ("compile_s", 1, 0),
    }
    columns = {title: column for title, column in every.items() if any(column[0] in x for x in records)}
    lines = [
        [*(record[key] for key in Job._fields), *(cell(record, *column) for column in columns.values())]
        for record in records
    ]
    return markdown(["Model", "Batches", "Form", *columns], lines, labels=3)
