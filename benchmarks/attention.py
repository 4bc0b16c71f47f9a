"""Causal attention, forward and backward, beside what stock offers: python -m benchmarks.attention"""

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


def wall_ms(step: Callable[[], object], device: str) -> float:
    calls, times = 10 if device == "cuda" else 1, []
    for _ in range(6):
        start = time.perf_counter()
        for _ in range(calls):
            step()
        torch.get_device_module(device).synchronize()
        times.append((time.perf_counter() - start) / calls)
    return 1e3 * statistics.median(times[1:])


def kernel_ms(step: Callable[[], object]) -> float:
    """The GPU is kept waiting until the host has queued every kernel."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(50_000_000)
    start.record()
    for _ in range(5):
        step()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 5


def both_passes(attend: Callable[..., Tensor], leaves: list[Tensor], grad: Tensor, *layout: object) -> None:
    torch.autograd.grad(attend(*leaves, *layout), leaves, grad)


def main() -> None:
    on_gpu = torch.cuda.is_available()
    device, peer = ("cuda", stock_kernel) if on_gpu else ("cpu", loop)
    print(f"{torch.cuda.get_device_name() if on_gpu else 'CPU'}, torch {torch.__version__}: times in ms")
    for kind in (["wall", "wall", "kernels", "kernels"], ["inductor_nt", peer.__name__] * 2):
        print(" " * 28 + "".join(f"{title:>14}" for title in kind[: 4 if on_gpu else 2]))
    for dtype in (torch.bfloat16, torch.float32) if on_gpu else (torch.float32,):
        for name, lengths in workloads(1 if on_gpu else 8).items():
            *leaves, grad = (
                torch.randn(int(lengths.sum()), HEADS, WIDTH, dtype=dtype, device=device, requires_grad=True)
                for _ in range(4)
            )
            offsets = F.pad(lengths.cumsum(0), (1, 0)).to(device, torch.int32)
            layout = offsets, lengths.tolist(), int(lengths.max())
            steps = [partial(both_passes, attend, leaves, grad, *layout) for attend in (ours, peer)]
            times = [wall_ms(step, device) for step in steps] + [kernel_ms(step) for step in steps if on_gpu]
            print(f"{name:12}{dtype!s:16}" + "".join(f"{ms:14.2f}" for ms in times), flush=True)


if __name__ == "__main__":
    main()
