"""Decode a jagged batch into a low-precision KV cache, check it against eager, and time it beside stock.

    python examples/kv_cache.py [--device cpu] [--dtype float8_e4m3fn]

Each step takes a different number of tokens from each sequence: first the prompts, then one to three tokens,
as in speculative decoding. Every layer appends its keys and values to one cache, and attends over a sliding
window of it.
"""

from __future__ import annotations

import argparse
import itertools
import sys
import time
from collections.abc import Callable

import torch
from torch import Tensor

import inductor_nt
from inductor_nt import ops

LAYERS, BATCH, HEADS, HEAD_SIZE, WINDOW = 2, 8, 4, 64, 32

Append = Callable[[Tensor, Tensor, Tensor, Tensor], object]


def append_with_indexing(padded: Tensor, values: Tensor, offsets: Tensor, starts: Tensor) -> None:
    """``ops.copy_to_padded_`` in stock PyTorch."""
    sequence, position = locate(offsets, starts, len(values))
    padded[sequence, position] = values.to(padded.dtype)


def locate(offsets: Tensor, starts: Tensor, total: int) -> tuple[Tensor, Tensor]:
    """Each token's sequence, and its position in the cache."""
    tokens = torch.arange(total, device=offsets.device)
    sequence = (tokens[:, None] >= offsets[1:]).sum(1)
    return sequence, starts[sequence] + tokens - offsets[sequence]


def step(append: Append, cache: Tensor, filled: Tensor, qkv: Tensor, offsets: Tensor) -> Tensor:
    """`cache` is (layer, 2, batch, position, head, feature) and `qkv` is (layer, 3, token, head, feature)."""
    sequence, position = locate(offsets, filled, qkv.shape[2])
    seen = position[:, None] - torch.arange(WINDOW, device=cache.device)
    output = torch.zeros_like(qkv[0, 0], dtype=torch.float32)
    for layer in range(LAYERS):
        query, key, value = qkv[layer]
        append(cache[layer, 0], key, offsets, filled)
        append(cache[layer, 1], value, offsets, filled)
        keys, values = (cache[layer, i][sequence[:, None], seen.clamp(min=0)].float() for i in (0, 1))
        scores = (keys * (query + output)[:, None]).sum(-1) / HEAD_SIZE**0.5
        weights = scores.masked_fill(seen[..., None] < 0, -torch.inf).softmax(1)
        output = output + (weights[..., None] * values).sum(1)
    filled += offsets.diff()
    return output


def decode(
    function: Callable[..., Tensor], append: Append, steps: list[tuple[Tensor, Tensor]], empty: Tensor
) -> tuple[Tensor, Tensor, float]:
    """The final cache, all outputs, and the median milliseconds for a step."""
    cache, filled = empty.clone(), torch.zeros(BATCH, dtype=torch.int64, device=empty.device)
    synchronize = torch.get_device_module(empty.device).synchronize
    outputs, times = [], []
    for qkv, offsets in steps:
        torch._dynamo.maybe_mark_dynamic(qkv, 2)
        synchronize()
        start = time.perf_counter()
        outputs.append(function(append, cache, filled, qkv, offsets))
        synchronize()
        times.append(time.perf_counter() - start)
    return cache, torch.cat(outputs), sorted(times)[len(times) // 2] * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", choices=["float8_e4m3fn", "float8_e5m2", "bfloat16"])
    options = parser.parse_args()
    device, is_cuda = options.device, options.device.type == "cuda"
    dtype = options.dtype or ("float8_e4m3fn" if is_cuda else "bfloat16")
    capacity = 65536 if is_cuda else 2048

    torch.manual_seed(0)
    steps = []
    for longest in (100, *[3] * 30):
        offsets = torch.tensor([0, *itertools.accumulate(torch.randint(1, longest + 1, (BATCH,)).tolist())])
        qkv = torch.randn(LAYERS, 3, int(offsets[-1]), HEADS, HEAD_SIZE)
        steps.append((qkv.to(device), offsets.to(device)))
    shape = (LAYERS, 2, BATCH, capacity, HEADS, HEAD_SIZE)
    empty = torch.zeros(shape, dtype=getattr(torch, dtype), device=device)
    print(f"A {dtype} cache of {empty.nbytes / 1e6:.0f} MB on {device}. Median time for a step:")

    expected_cache, expected, eager_time = decode(step, append_with_indexing, steps, empty)
    print(f"  {'eager':<40}{eager_time:8.3f} ms")
    for name, switch, append in (
        ("stock torch.compile", inductor_nt.disable, append_with_indexing),
        ("inductor_nt, the same code", inductor_nt.enable, append_with_indexing),
        ("inductor_nt, ops.copy_to_padded_", inductor_nt.enable, ops.copy_to_padded_),
    ):
        switch()
        try:
            cache, output, milliseconds = decode(torch.compile(step, fullgraph=True), append, steps, empty)
        except torch._dynamo.exc.ShortenTraceback as error:
            if inductor_nt.is_enabled():
                raise
            print(f"  {name:<40}does not compile: {str(error).splitlines()[0]}")
            continue
        same = torch.equal(cache.view(torch.uint8), expected_cache.view(torch.uint8))
        same = same and torch.allclose(output, expected, atol=1e-4)
        print(f"  {name:<40}{milliseconds:8.3f} ms  {'matches' if same else 'DIFFERS FROM'} eager")
        if not same and inductor_nt.is_enabled():
            sys.exit(1)


if __name__ == "__main__":
    main()
