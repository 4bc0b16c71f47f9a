"""What one compiled call costs on the host, on tensors so small that the kernels take no time."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from inductor_nt import ops

from . import processes
from .processes import Job, Record
from .report import by_row, cell, markdown

# Each takes the values and the offsets. A launch costs the same whoever wrote the kernel, so they come in pairs.
_CALLS: dict[str, Callable[..., Any]] = {
    "plain tensors, one GPU kernel": lambda v, o: v * o[1],
    "ops.to_padded, one GPU kernel": lambda v, o: ops.to_padded(v, o, 5),
    "plain tensors, two GPU kernels": lambda v, o: (v * 2, o + 1),
    "ops.sum, two GPU kernels": lambda v, o: ops.sum(v, o),
}
_NJT = "an NJT in and out"


def jobs(device: torch.device) -> list[Job]:
    pairs = [(case, who) for case in (*_CALLS, _NJT) for who in ("ours", "stock")]
    return [Job("tiny", case, who) for case, who in pairs if who == "ours" or not case.startswith("ops")]


def _prepare(job: Job, device: torch.device) -> Callable[[], Record]:
    x = torch.nested.nested_tensor(
        [torch.randn(n, 16) for n in (3, 5, 2)], layout=torch.jagged, device=device
    )
    if job.case == _NJT:
        function, arguments = torch.compile(lambda x: x * 2), (x,)
        torch.testing.assert_close(function(x).values(), x.values() * 2)
    else:
        function, arguments = torch.compile(_CALLS[job.case]), (x.values().clone(), x.offsets())
        torch.testing.assert_close(function(*arguments), _CALLS[job.case](*arguments))

    def hundred_calls() -> float:
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        for _ in range(100):
            function(*arguments)
        return time.perf_counter() - start

    return lambda: {"wall_us": round(min(hundred_calls() for _ in range(30)) * 1e4, 1)}


def run(chosen: Sequence[Job], device: torch.device, workers: int) -> list[Record]:
    return processes.run(_prepare, chosen, device, workers=2, rounds=10 if device.type == "cpu" else 1)


def table(records: Sequence[Record]) -> str:
    lines = [
        [case, cell(entries.get("ours")), cell(entries.get("stock"))]
        for (_, case), entries in by_row(records).items()
    ]
    return markdown(["A call with", "Ours, µs", "Stock, µs"], lines)
