"""Time each case's forward pass, compiled, beside the floor and the padded form."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._unpad.api import unpad
from .batch import Batch, Case

_CALLS, _ROUNDS = 8, 5


class Times(NamedTuple):
    """In microseconds."""

    ours: float
    floor: float
    padded: float | None


def batch_for(device: torch.device) -> Batch:
    """Log-normal lengths of up to 512, which fill about a third of a padded tensor."""
    size, dtype = (128, torch.float32) if device.type == "cpu" else (1024, torch.float16)
    lengths = torch.empty(size).log_normal_(4.8, 0.9, generator=torch.Generator().manual_seed(0))
    return Batch(tuple(lengths.clamp(1, 512).long().tolist()), 128, dtype)


def _time(function: Callable[..., Any], inputs: Sequence[Tensor], device: torch.device) -> float:
    """Calls follow each other with no sync, as in a model, so the host's share hides behind the kernels."""
    synchronize, rounds = torch.get_device_module(device).synchronize, []
    function(*inputs)
    for _ in range(_ROUNDS):
        synchronize()
        start = time.perf_counter()
        for _ in range(_CALLS):
            function(*inputs)
        synchronize()
        rounds.append((time.perf_counter() - start) / _CALLS * 1e6)
    return statistics.median(rounds)


@torch.no_grad()
def measure(case: Case, device: torch.device) -> Times:
    """The floor is a plain copy that moves as many bytes as the inputs and the result hold."""
    torch.manual_seed(0)
    torch.compiler.reset()
    inputs = case.inputs()
    given = [x.to(device) for x in (case.batch.offsets(), *inputs)]
    program = (unpad if case.unpads else torch.compile)(case.program, fullgraph=True, dynamic=False)
    ours = _time(program, given, device)
    words = sum(x.nbytes for x in (*given, program(*given))) // 8
    floor = _time(Tensor.copy_, torch.ones(2, words, device=device).unbind(), device)
    if case.padded is None:
        return Times(ours, floor, None)
    given = [x.to(device) for x in case.batch.padded_inputs(inputs)]
    return Times(ours, floor, _time(torch.compile(case.padded, fullgraph=True, dynamic=False), given, device))
