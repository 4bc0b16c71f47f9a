"""Causal attention, forward and backward, beside what stock PyTorch offers: python benchmarks/attention.py"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import inductor_nt

HEADS, WIDTH = 8, 64
aten = torch.ops.aten


def workloads(shrink: int) -> dict[str, Tensor]:
    torch.manual_seed(0)
    return {
        "log-normal": torch.empty(256 // shrink).log_normal_(4.8, 0.9).clamp(1, 1024).long(),
        "long": torch.randint(2000, 4096, (16 // shrink,)),
        "sentences": torch.randint(5, 50, (2048 // shrink,)),
        "tiny": torch.randint(1, 9, (16384 // shrink,)),
    }


def ours(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, lengths: list[int], longest: int) -> Tensor:
    return inductor_nt.ops.attention(q, k, v, offsets, max_seqlen=longest, is_causal=True)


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


def milliseconds(attend: Callable[[], Tensor], leaves: list[Tensor], grad: Tensor) -> float:
    calls, times = 10 if grad.is_cuda else 1, []
    for _ in range(6):
        start = time.perf_counter()
        for _ in range(calls):
            torch.autograd.grad(attend(), leaves, grad)
        torch.get_device_module(grad.device).synchronize()
        times.append((time.perf_counter() - start) / calls)
    return 1e3 * statistics.median(times[1:])


def main() -> None:
    on_gpu = torch.cuda.is_available()
    device, peer = ("cuda", stock_kernel) if on_gpu else ("cpu", loop)
    print(f"{torch.cuda.get_device_name() if on_gpu else 'CPU'}, torch {torch.__version__}: wall time in ms")
    print(f"{'':28}{'inductor_nt':>14}{peer.__name__:>14}")
    for dtype in (torch.bfloat16, torch.float32) if on_gpu else (torch.float32,):
        for name, lengths in workloads(1 if on_gpu else 8).items():
            *leaves, grad = (
                torch.randn(int(lengths.sum()), HEADS, WIDTH, dtype=dtype, device=device, requires_grad=True)
                for _ in range(4)
            )
            offsets = F.pad(lengths.cumsum(0), (1, 0)).to(device, torch.int32)
            arguments = *leaves, offsets, lengths.tolist(), int(lengths.max())
            times = [milliseconds(partial(attend, *arguments), leaves, grad) for attend in (ours, peer)]
            print(f"{name:12}{dtype!s:16}{times[0]:14.2f}{times[1]:14.2f}", flush=True)


if __name__ == "__main__":
    main()
