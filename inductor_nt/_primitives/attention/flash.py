"""PyTorch's FlashAttention on CUDA, made independent of `max_seqlen`.

The kernel trusts the hint: it leaves rows unwritten in a sequence that is longer, and it never writes rows
outside the sequences. The Triton kernels run after it and write exactly those, so the host need not look at
the offsets. Each pass here returns the lengths up to which it is right, and its results by name.
"""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from ..._layout.sequences import Sequences
from .call import Backward
from .problem import Problem

aten = torch.ops.aten

_TILE = 128  # The rows in one of the kernel's tiles.

Partial = tuple[tuple[int, int], dict[str, Tensor]]


def applies(problem: Problem) -> bool:
    call = problem.call
    if call.max_seqlen is None:
        return False
    query, is_self = call.query, problem.keys is problem.queries
    return (
        query.dtype in (torch.float16, torch.bfloat16)
        and call.is_plain
        and call.is_unmasked_or_causal
        and query.shape[2] % 8 == 0
        and query.shape[2] <= 128
        # Its causal mask is aligned at the bottom right, and gives a query that sees nothing another lse.
        and (call.right is None or is_self)
        and max(problem.queries.batch, query.shape[1]) <= 65535
        and all(_is_aligned(x) and x.numel() < 2**30 for x in call[:3])
        and _suits(problem.queries, call.max_seqlen)
        and (is_self or _suits(problem.keys, call.key_max_seqlen))
        and _is_available(query.device)
    )


def applies_backward(given: Backward) -> bool:
    # This kernel adds with atomics, and ours does not.
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    return not is_deterministic and given.grad_lse is None and _is_aligned(given.grad_out)


def forward(problem: Problem) -> Partial:
    call, (offsets, limits) = problem.call, _layout(problem)
    out, lse, *_ = aten._flash_attention_forward.default(
        *call[:3], *offsets, *limits, 0.0, call.right is not None, False, scale=call.factor
    )
    return limits, {"out": out.contiguous(), "lse": lse}


def backward(problem: Problem, given: Backward) -> Partial:
    call, (offsets, limits) = problem.call, _layout(problem)
    no_rng = call.query.new_empty(2, dtype=torch.uint64)
    results = aten._flash_attention_backward.default(
        given.grad_out, *call[:3], given.out, given.lse, *offsets, *limits, 0.0, call.right is not None,
        no_rng, no_rng, scale=call.factor,
    )  # fmt: skip
    return limits, {
        name: x.contiguous() for name, x in zip(("grad_query", "grad_key", "grad_value"), results)
    }


def cpu_has_matrix_units() -> bool:
    """Whether its counterpart on the CPU multiplies 16-bit floats without widening them."""
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("amx_bf16") or capabilities.get("avx512_bf16"))


def _suits(sequences: Sequences, max_seqlen: int | None) -> bool:
    """Whether time and memory still follow the number of rows.

    The kernel starts a block for every tile up to the hint, and its backward allocates a tile per sequence.
    """
    if max_seqlen is None or sequences.lengths is not None:
        return False
    return sequences.batch * _TILE <= sequences.total and sequences.batch * max_seqlen <= 16 * sequences.total


def _is_aligned(x: Tensor) -> bool:
    return x.data_ptr() % 16 == 0 and x.stride(0) % 8 == 0 and x.stride(1) % 8 == 0


@functools.cache
def _is_available(device: torch.device) -> bool:
    if device.type != "cuda" or torch.version.hip is not None:
        return False
    is_built = torch.backends.cuda.is_flash_attention_available()
    return is_built and (8, 0) <= torch.cuda.get_device_capability(device) <= (12, 1)


def _layout(problem: Problem) -> tuple[tuple[Tensor, Tensor], tuple[int, int]]:
    """Offsets that cannot lead outside the tensors, and the lengths up to which the kernel is right."""
    queries = keys = _bounded(problem.queries, problem.call.max_seqlen)
    if problem.keys is not problem.queries:
        keys = _bounded(problem.keys, problem.call.key_max_seqlen)
    return (queries[0], keys[0]), (queries[1], keys[1])


def _bounded(sequences: Sequences, max_seqlen: int | None) -> tuple[Tensor, int]:
    # A hint of 1 would select a path for decoding, which assumes that there are as many rows as sequences.
    return sequences.offsets.clamp(0, sequences.total).int(), max(max_seqlen or 0, 2)
