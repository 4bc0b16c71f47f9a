"""Under ``max-autotune``, times neighbours of the default block sizes and keeps the fastest.

Real offsets and fused producers are not known while compiling. So the kernels are timed alone, on a stand-in
batch of the traced size whose lengths spread evenly from none to twice the mean.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._inductor import config
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.utils._python_dispatch import _disable_current_modes

from inductor_nt._kernels import triton_device
from inductor_nt._kernels.launch import Blocks, Operand, Plan
from inductor_nt._layout.sequences import Sequences

from ..ir.builder import typical

# The lowest and highest value of each size that is searched. A matrix product takes no block under 16.
_LIMITS = {"ROWS": (1, 512), "COLUMNS": (1, 256), "DEPTH": (16, 128), "TILE": (128, 16384), "WARPS": (1, 8)}
# A candidate must win by more than the noise.
_MARGIN = 0.98

_found: dict[str, Blocks] = {}


def is_wanted(device: torch.device) -> bool:
    """Blocks set the order of a sum, so timings must not choose them where results have to repeat."""
    if not config.max_autotune or device.type not in ("cuda", "xpu"):
        return False
    is_deterministic = config.deterministic or torch.are_deterministic_algorithms_enabled()
    is_present = torch.get_device_module(device.type).is_available()
    return not is_deterministic and is_present and triton_device.works_on(device)


def descend(start: Blocks, cost: Callable[[Blocks], float], least_block: int = 1) -> Blocks:
    """Doubles or halves one size at a time, for as long as that pays."""
    best, lowest = start, cost(start)
    for name in (name for name in _LIMITS if name in start):
        low, high = _LIMITS[name]
        low = max(low, least_block) if name in ("ROWS", "COLUMNS") else low
        for factor in (2, 0.5):
            before = best
            while low <= (size := int(best[name] * factor)) <= high:
                if (took := cost({**best, name: size})) >= _MARGIN * lowest:
                    break
                best, lowest = {**best, name: size}, took
            if best is not before:
                break
    return best


def search(
    plan: Plan,
    start: Blocks,
    least: int,
    sequences: Sequences,
    operands: Sequence[Operand],
    options: dict[str, Any],
) -> Blocks:
    batch, device = max(typical(sequences.batch, unknown=64), 1), sequences.device
    shapes = [
        ([batch if x.size[0] == sequences.batch else x.typical[0], *x.typical[1:]], x.dtype) for x in operands
    ]
    if not all(math.prod(shape) for shape, _ in shapes):
        return start
    key = repr((plan, batch, shapes, device, options))
    if key not in _found:
        with _disable_current_modes(), unset_fake_temporarily():
            try:
                cost = _timer(
                    plan, batch, [torch.ones(s, dtype=dtype, device=device) for s, dtype in shapes], options
                )
                _found[key] = descend(start, cost, least)
            except torch.OutOfMemoryError:
                return start
    return _found[key]


def _timer(
    plan: Plan, batch: int, tensors: list[torch.Tensor], options: dict[str, Any]
) -> Callable[[Blocks], float]:
    from triton.runtime.errors import OutOfResources
    from triton.testing import do_bench

    from inductor_nt._kernels.eager_triton import Launcher

    total, device = tensors[0].shape[0], tensors[0].device
    shares = torch.rand(batch, dtype=torch.float64, device="cpu", generator=torch.Generator().manual_seed(0))
    offsets = torch.nn.functional.pad(shares.cumsum(0) / shares.sum() * total, (1, 0)).long().clamp(max=total)
    sequences, operands = Sequences(offsets.to(device), None, total), [Launcher.operand(x) for x in tensors]

    def cost(blocks: Blocks) -> float:
        def run() -> None:
            plan(Launcher(blocks), sequences, *operands, **options)

        try:
            with triton_device.launching_on(device):
                return do_bench(run, warmup=2, rep=10, return_mode="median")
        except OutOfResources:
            return math.inf

    return cost
