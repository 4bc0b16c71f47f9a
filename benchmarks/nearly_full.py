"""`unpad` where it has least to gain: long batches with little padding, against PyTorch's fastest dense attention."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import inductor_nt

from . import processes
from .processes import Job, Record
from .report import by_row, cell, markdown
from .timing import kernel_times

_BATCH, _LONGEST, _FILL, _BATCHES = 8, 4096, 0.95, 4
_LAYERS, _WIDTH, _WORDS = 4, 1024, 1000
_HEAD_WIDTHS = {"encoder": 64, "decoder": 128}
_FASTEST_FIRST = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


class _Block(nn.Module):
    def __init__(self, width: int, kind: str) -> None:
        super().__init__()
        self.head_width, self.is_causal = _HEAD_WIDTHS[kind], kind == "decoder"
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        q, k, v = (
            part.unflatten(-1, (-1, self.head_width)).transpose(1, 2) for part in self.qkv(x).chunk(3, -1)
        )
        # Padded on the right, a decoder needs no mask, which is the dense kernel's best case.
        seen = None if self.is_causal else mask[:, None, None]
        heads = F.scaled_dot_product_attention(q, k, v, seen, is_causal=self.is_causal)
        x = x + self.out(heads.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class _Model(nn.Module):
    def __init__(self, width: int, kind: str) -> None:
        super().__init__()
        self.words = nn.Embedding(_WORDS, width)
        self.blocks = nn.ModuleList(_Block(width, kind) for _ in range(_LAYERS))

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        x = self.words(ids)
        for block in self.blocks:
            x = block(x, mask)
        return (x * mask[..., None]).mean(1)


def jobs(device: torch.device) -> list[Job]:
    kinds = _HEAD_WIDTHS if device.type == "cuda" else ()
    return [Job(kind, "training", who) for kind in kinds for who in ("padded", "ours")]


def _batch(count: int, longest: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """One sequence is full, and the others share the padding at random."""
    shares = F.pad(torch.rand(count - 1), (1, 0))
    lengths = longest - shares / shares.sum() * (1 - _FILL) * count * longest
    mask = torch.arange(longest) < lengths.round()[:, None]
    return torch.randint(_WORDS, mask.shape).to(device), mask.to(device)


def _prepare(job: Job, device: torch.device) -> Callable[[], Record]:
    torch.manual_seed(0)
    model = _Model(_WIDTH, job.workload).to(device, torch.bfloat16)
    batches = [_batch(_BATCH, _LONGEST, device) for _ in range(_BATCHES)]

    def step(forward: Callable[..., Tensor], ids: Tensor, mask: Tensor) -> Sequence[Tensor]:
        with sdpa_kernel(_FASTEST_FIRST, set_priority=True):
            pooled = forward(ids, mask)
            return [pooled, *torch.autograd.grad(pooled.float().square().sum(), list(model.parameters()))]

    want = step(model, *batches[0])
    run: Any = inductor_nt.unpad(model, "mask") if job.has_plugin else torch.compile(model, dynamic=False)
    for got, wanted in zip(step(run, *batches[0])[:2], want):
        if (
            not (error := float((got - wanted).detach().float().norm() / wanted.detach().float().norm()))
            < 0.05
        ):
            raise AssertionError(f"wrong result: a relative error of {error:.1e}")

    def epoch() -> float:
        start = time.perf_counter()
        for batch in batches:
            step(run, *batch)
        torch.get_device_module(device).synchronize()
        return (time.perf_counter() - start) * 1e6 / _BATCHES

    def timer() -> Record:
        wall = statistics.median([epoch() for _ in range(4)][1:])
        kernels = sum(took for _, took in kernel_times(epoch)) / _BATCHES
        return {"wall_us": round(wall, 1), "kernel_us": round(kernels, 1)}

    epoch()
    return timer


def run(chosen: Sequence[Job], device: torch.device, workers: int) -> list[Record]:
    records = processes.run_shares(_prepare, [[job] for job in chosen], device)
    return [records[job] for job in chosen]


def table(records: Sequence[Record]) -> str:
    lines = []
    for row, entries in by_row(records).items():
        pair = entries.get("padded"), entries.get("ours")
        times = (f"{cell(x, 'wall_us', 1e3, 1)} ({cell(x, 'kernel_us', 1e3, 1)})" if x else "" for x in pair)
        ratio = f"{pair[1]['wall_us'] / pair[0]['wall_us']:.2f}" if pair[0] and pair[1] else ""
        lines.append([*row, *times, ratio])
    return markdown(["Model", "Step", "Padded, compiled", "`unpad`", "Ratio"], lines, labels=2)
