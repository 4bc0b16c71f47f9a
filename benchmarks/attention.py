"""Causal attention in eager mode, forward and backward, beside what stock offers."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from inductor_nt import ops

from . import processes
from .processes import Job, Record
from .report import by_row, cell, markdown
from .timing import measure

HEADS, WIDTH = 8, 64
aten = torch.ops.aten

# The CPU gets an eighth of the sequences.
LENGTHS: dict[str, Callable[[], Tensor]] = {
    "256 log-normal, up to 1,024": lambda: torch.empty(256).log_normal_(4.8, 0.9).clamp(1, 1024).long(),
    "16 of 2,000 to 4,095": lambda: torch.randint(2000, 4096, (16,)),
    "2,048 of 5 to 49": lambda: torch.randint(5, 50, (2048,)),
    "16,384 of 1 to 8": lambda: torch.randint(1, 9, (16384,)),
}


def ours(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, lengths: list[int], longest: int) -> Tensor:
    return ops.attention(q, k, v, offsets, max_seqlen=longest, is_causal=True)


def stock_kernel(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, lengths: list[int], longest: int
) -> Tensor:
    """The CUDA kernel that stock picks for an NJT, without the NJT's overhead on the host."""
    layout = offsets, offsets, longest, longest
    if q.dtype == torch.float32:
        return aten._efficient_attention_forward(q[None], k[None], v[None], None, *layout, 0.0, 1, True)[0][0]
    return aten._flash_attention_forward(q, k, v, *layout, 0.0, True, False)[0]


def loop(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, lengths: list[int], longest: int) -> Tensor:
    sequences = zip(*(x.transpose(0, 1)[None].split(lengths, 2) for x in (q, k, v)))
    return torch.cat(
        [F.scaled_dot_product_attention(*x, is_causal=True)[0].transpose(0, 1) for x in sequences]
    )


def jobs(device: torch.device) -> list[Job]:
    dtypes = ("bfloat16", "float32") if device.type == "cuda" else ("float32",)
    return [Job(name, dtype, who) for dtype in dtypes for name in LENGTHS for who in ("ours", "stock")]


def _prepare(job: Job, device: torch.device) -> Callable[[], Record]:
    attend = ours if job.has_plugin else stock_kernel if device.type == "cuda" else loop
    torch.manual_seed(0)
    lengths = LENGTHS[job.workload]()[:: 1 if device.type == "cuda" else 8]
    layout = F.pad(lengths.cumsum(0), (1, 0)).to(device, torch.int32), lengths.tolist(), int(lengths.max())

    def tensors() -> list[Tensor]:
        shape, dtype = (4, int(lengths.sum()), HEADS, WIDTH), getattr(torch, job.case)
        return [x.detach().requires_grad_() for x in torch.randn(shape, dtype=dtype, device=device)]

    def both_passes(attend: Callable[..., Tensor], given: list[Tensor], *layout: object) -> list[Tensor]:
        result = attend(*given[:3], *layout)
        return [result, *torch.autograd.grad(result, given[:3], given[3])]

    def timer() -> Record:
        given = tensors()
        return measure(lambda: both_passes(attend, given, *layout), device)

    given, last = tensors(), int(lengths[-1])
    wanted = both_passes(loop, [x[-last:].float() for x in given], None, [last], last)
    for got, want in zip(both_passes(attend, given, *layout), wanted):
        torch.testing.assert_close(got[-last:].float(), want, atol=5e-2, rtol=5e-2)
    return timer


def run(chosen: Sequence[Job], device: torch.device, workers: int) -> list[Record]:
    return processes.run(_prepare, chosen, device, workers)


def table(records: Sequence[Record]) -> str:
    clocks = {name: key for name, key in (("Kernels", "kernel_us"), ("Wall", "wall_us")) if key in records[0]}
    columns = {f"{name}, {who}": (who, key) for name, key in clocks.items() for who in ("ours", "stock")}
    lines = [
        [*row, *(cell(entries.get(who), key, 1e3, 2) for who, key in columns.values())]
        for row, entries in by_row(records).items()
    ]
    return markdown(["Lengths", "Dtype", *columns], lines, labels=2)
