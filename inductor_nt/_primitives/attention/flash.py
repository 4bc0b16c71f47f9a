"""PyTorch's FlashAttention on CUDA, made independent of `max_seqlen`.

The kernel trusts the hint: it leaves rows unwritten in a sequence that is longer, and it never writes rows
outside the sequences. The Triton kernels run after it and write exactly those, so the host need not look at
the offsets.
"""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from . import tiled
from .problem import Gradients, Problem, Sequences

aten = torch.ops.aten

_TILE = 128  # The rows in one of the kernel's tiles.


def applies(problem: Problem, query: Tensor, key: Tensor, value: Tensor) -> bool:
    return (
        query.dtype in (torch.float16, torch.bfloat16)
        and query.shape[2] == value.shape[2]
        and query.shape[2] % 8 == 0
        and query.shape[2] <= 128
        and problem.seed is None
        and problem.scale > 0
        # Its causal mask is aligned at the bottom right, ours at the top left.
        and (not problem.causal or problem.keys is problem.queries)
        and max(problem.batch, query.shape[1]) <= 65535
        and all(_is_aligned(x) and x.numel() < 2**30 for x in (query, key, value))
        and _suits(problem.queries, problem.batch, query.shape[0])
        and _suits(problem.keys, problem.batch, key.shape[0])
        and _is_available(query.device)
    )


def forward(problem: Problem, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    tiled.check_bounds(problem, query, key)
    offsets, limits = _layout(problem, query, key)
    out, lse, *_ = aten._flash_attention_forward.default(
        query, key, value, *offsets, *limits, 0.0, problem.causal, False, scale=problem.scale
    )
    out = out.contiguous()
    tiled.finish_forward(problem, query, key, value, out, lse, done=limits)
    return out, lse


def backward(
    problem: Problem, query: Tensor, key: Tensor, value: Tensor, out: Tensor, lse: Tensor, grad_out: Tensor
) -> Gradients:
    # This kernel adds with atomics, and ours does not.
    if torch.are_deterministic_algorithms_enabled() or not _is_aligned(grad_out):
        return tiled.backward(problem, query, key, value, out, lse, grad_out)
    offsets, limits = _layout(problem, query, key)
    no_rng = query.new_empty(2, dtype=torch.uint64)
    results = aten._flash_attention_backward.default(
        grad_out, query, key, value, out, lse, *offsets, *limits, 0.0, problem.causal, no_rng, no_rng,
        scale=problem.scale,
    )  # fmt: skip
    grads = results[0].contiguous(), results[1].contiguous(), results[2].contiguous()
    tiled.finish_backward(problem, query, key, value, out, lse, grad_out, grads, done=limits)
    return grads


def _suits(sequences: Sequences, batch: int, rows: int) -> bool:
    """Whether time and memory still follow the number of rows.

    The kernel starts a block for every tile up to the hint, and its backward allocates a tile per sequence.
    """
    if sequences.max_seqlen is None or sequences.lengths is not None:
        return False
    return batch * _TILE <= rows and batch * sequences.max_seqlen <= 16 * rows


def _is_aligned(x: Tensor) -> bool:
    return x.data_ptr() % 16 == 0 and x.stride(0) % 8 == 0 and x.stride(1) % 8 == 0


@functools.cache
def _is_available(device: torch.device) -> bool:
    if device.type != "cuda" or torch.version.hip is not None:
        return False
    is_built = torch.backends.cuda.is_flash_attention_available()
    return is_built and (8, 0) <= torch.cuda.get_device_capability(device) <= (12, 1)


def _layout(problem: Problem, query: Tensor, key: Tensor) -> tuple[tuple[Tensor, Tensor], tuple[int, int]]:
    """Offsets that cannot lead outside the tensors, and the lengths up to which the kernel is right."""
    queries = _bounded(problem.queries, query.shape[0])
    keys = queries if problem.keys is problem.queries else _bounded(problem.keys, key.shape[0])
    return (queries[0], keys[0]), (queries[1], keys[1])


def _bounded(sequences: Sequences, rows: int) -> tuple[Tensor, int]:
    assert sequences.max_seqlen is not None
    # A hint of 1 would select a path for decoding, which assumes that there are as many rows as sequences.
    return sequences.offsets.clamp(0, rows).int(), max(sequences.max_seqlen, 2)
