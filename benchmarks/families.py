"""`unpad` on a hybrid of linear and full attention and on a speech encoder, each beside its padded form."""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers as hf
from torch import Tensor

import inductor_nt

from . import processes, unpad
from .processes import Job, Record
from .timing import kernel_times, peak_bytes

BATCHES = 4
HYBRID, SPEECH = "Qwen3.5, training", "wav2vec2, training"
# A device -> the sequences in a batch, and the tokens or samples to which they are padded.
SHAPES = {
    "cuda": {HYBRID: (128, 256), SPEECH: (32, 160_000)},
    "cpu": {HYBRID: (16, 128), SPEECH: (8, 32_000)},
}
table = unpad.table


def jobs(device: torch.device) -> list[Job]:
    return [Job(name, "mixed", form) for name in SHAPES[device.type] for form in ("padded", "ours, unpad")]


def build(workload: str, width: int) -> Any:
    """Two layers, with no dropout."""
    sizes = {"hidden_size": width, "num_hidden_layers": 2, "num_attention_heads": width // 64}
    if workload == SPEECH:
        front = {"conv_dim": (width // 2,) * 7, "feat_extract_norm": "layer", "do_stable_layer_norm": True}
        config = hf.AutoConfig.for_model("wav2vec2", intermediate_size=4 * width, **sizes, **front)
    else:
        config = hf.AutoConfig.for_model(
            "qwen3_5_text",
            layer_types=["linear_attention", "full_attention"],
            intermediate_size=3 * width,
            head_dim=128,
            num_key_value_heads=2,
            linear_num_key_heads=width // 128,
            linear_num_value_heads=width // 128,
            vocab_size=1000,
            use_cache=False,
            **sizes | {"num_attention_heads": width // 128},
        )
    return hf.AutoModel.from_config(config).eval()


def batches(workload: str, device: torch.device, dtype: torch.dtype) -> list[tuple[Tensor, Tensor]]:
    """All have one shape, since the model's Python loop over chunks is compiled for each number of them."""
    count, longest = SHAPES[device.type][workload]
    generator = torch.Generator().manual_seed(0)
    shares = torch.empty(BATCHES, count, 1).log_normal_(-1.2, 0.6, generator=generator).clamp(0.05, 1)
    masks = torch.arange(longest) < shares * longest
    if workload == SPEECH:
        inputs = torch.randn(masks.shape, generator=generator).to(dtype)
    else:
        inputs = torch.randint(1000, masks.shape, generator=generator)
    return [((x * mask).to(device), mask.long().to(device)) for x, mask in zip(inputs, masks)]


def _prepare(job: Job, device: torch.device) -> Callable[[], Record]:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp()
    torch.manual_seed(0)
    is_gpu = device.type == "cuda"
    dtype = torch.bfloat16 if is_gpu else torch.float32
    model = build(job.workload, 1024 if is_gpu else 256).to(device, dtype)
    weights, target = list(model.parameters()), torch.randn(model.config.hidden_size).to(device)
    given = batches(job.workload, device, dtype)

    def pooled(x: Tensor, attention_mask: Tensor) -> Tensor:
        hidden, real = model(x, attention_mask=attention_mask)[0], attention_mask
        if job.workload == SPEECH:
            real = model._get_feature_vector_attention_mask(hidden.shape[1], attention_mask)
        return (hidden.float() * real[..., None]).sum(1) / real.sum(1, keepdim=True)

    def step(forward: Callable[..., Tensor], *batch: Tensor) -> list[Tensor]:
        means = forward(*batch)
        loss = (means - target).square().mean()
        return [means.detach(), *torch.autograd.grad(loss, weights, materialize_grads=True)]

    compiler: Any = inductor_nt.unpad if job.has_plugin else torch.compile
    forward, start = compiler(pooled, dynamic=False), time.perf_counter()
    got = step(forward, *given[0])
    seconds = time.perf_counter() - start
    _check(job, got, step(pooled, *given[0]), 0.05 if is_gpu else 1e-4)

    def epoch() -> None:
        for batch in given:
            step(forward, *batch)
        torch.get_device_module(device).synchronize()

    def timer() -> Record:
        if is_gpu:
            torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        epoch()
        record = {"wall_us": (time.perf_counter() - start) * 1e6 / BATCHES, "compile_s": seconds}
        record["fill"] = sum(float(mask.float().mean()) for _, mask in given) / BATCHES
        if is_gpu:
            record["peak_bytes"] = peak_bytes()
            record["kernel_us"] = sum(duration for _, duration in kernel_times(epoch)) / BATCHES
        return {key: round(figure, 2) for key, figure in record.items()}

    epoch()
    return timer


def _check(job: Job, got: list[Tensor], want: list[Tensor], tolerance: float) -> None:
    """The results, and all gradients as one vector."""
    for part in (slice(1), slice(1, None)):
        ours, theirs = (torch.cat([x.flatten().float() for x in side[part]]) for side in (got, want))
        error = float((ours - theirs).norm() / theirs.norm())
        assert error < tolerance, f"{job.workload}, {job.contender}: off by {error}"


def run(chosen: Sequence[Job], device: torch.device, workers: int) -> list[Record]:
    """Up to `workers` of them compile side by side."""
    records: dict[Job, Record] = {}
    for at in range(0, len(chosen), workers):
        records |= processes.run_shares(_prepare, [[job] for job in chosen[at : at + workers]], device, 2)
    return [records[job] for job in chosen]
