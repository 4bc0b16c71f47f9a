"""Time casting writes into part of a large tensor, beside eager and stock ``torch.compile``."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

import inductor_nt

from . import processes
from .processes import Job, Record
from .report import by_row, cell, markdown
from .timing import measure

COLUMNS = 8192
LAYERS = 8


class Operands:
    """Sources whose size does not depend on the destination's. Each pattern uses a few."""

    def __init__(self, rows: int, device: torch.device) -> None:
        torch.manual_seed(0)
        with device:
            self.integers = torch.randint(10, (rows, COLUMNS // 2))
            self.window = torch.randn(rows, 64, dtype=torch.bfloat16)
            self.rows = torch.randint(-9, 9, (64, COLUMNS)).bfloat16()
            self.index = torch.randperm(rows)[:64]
            self.row_mask = torch.zeros(rows, 1, dtype=torch.bool).index_fill_(0, self.index, True)
            self.mask = torch.rand(rows, COLUMNS) < 0.4


def strided(x: Tensor, a: Operands) -> None:
    x[: len(a.window), ::2].copy_(a.integers)


def interleaved(x: Tensor, a: Operands) -> None:
    x[: len(a.window), ::2] = a.integers
    x[: len(a.window), 1::2] = -a.integers


def window(x: Tensor, a: Operands) -> None:
    x[: len(a.window), 128:192] = a.window


def two_windows(x: Tensor, a: Operands) -> None:
    x[: len(a.window), 128:192] = a.window
    x[: len(a.window), 512:576] = a.window * 2


def window_add(x: Tensor, a: Operands) -> None:
    x[: len(a.window), 128:192] += a.window


def window_then_read(x: Tensor, a: Operands) -> Tensor:
    x[: len(a.window), 128:192] = a.window
    return x[: len(a.window), :192].amax(1)


def diagonal(x: Tensor, a: Operands) -> None:
    x[: len(a.window)].diagonal().copy_(a.window[:, 0])


def layers(x: Tensor, a: Operands) -> None:
    cache = x.view(LAYERS, 2, -1, COLUMNS)
    for layer in range(LAYERS):
        cache[layer, 0, 7:11] = a.rows[layer : layer + 4]
        cache[layer, 1, 7:11] = a.rows[layer + 8 : layer + 12]


def index_put(x: Tensor, a: Operands) -> None:
    x[a.index] = a.rows.float()


def view_index_put(x: Tensor, a: Operands) -> None:
    x[:, 64:][a.index] = a.rows[:, 64:].float()


def view_index_add(x: Tensor, a: Operands) -> None:
    x[:, 64:].index_add_(0, a.index, a.rows[:, 64:].float())


def scatter(x: Tensor, a: Operands) -> None:
    x.scatter_(0, a.index[:, None].expand_as(a.rows), a.rows.float())


def scatter_add(x: Tensor, a: Operands) -> None:
    x.scatter_add_(0, a.index[:, None].expand_as(a.rows), a.rows.float())


def masked_rows(x: Tensor, a: Operands) -> None:
    x[: len(a.window)].masked_scatter_(a.row_mask, a.rows.float())


def masked_elements(x: Tensor, a: Operands) -> None:
    x[: len(a.window)].masked_scatter_(a.mask, a.integers.float())


PATTERNS: dict[str, Callable[[Tensor, Operands], Any]] = {
    pattern.__name__: pattern
    for pattern in (
        *(strided, interleaved, window, two_windows, window_add, window_then_read, diagonal, layers),
        *(index_put, view_index_put, view_index_add, scatter, scatter_add, masked_rows, masked_elements),
    )
}

# Contender -> how many times larger its destination is.
CONTENDERS = {"eager": 1, "stock": 1, "ours": 1, "ours, 10x destination": 10}


def jobs(device: torch.device) -> list[Job]:
    return [Job("writes", name, contender) for name in PATTERNS for contender in CONTENDERS]


def _rows(device: torch.device) -> int:
    return 8192 if device.type == "cuda" else 1024


def _destination(job: Job, device: torch.device) -> Tensor:
    return torch.ones(_rows(device) * CONTENDERS[job.contender], COLUMNS, device=device)


def _checked(job: Job, x: Tensor, operands: Operands) -> Callable[[Tensor, Operands], Any]:
    pattern, expected = PATTERNS[job.case], x.clone()
    function = pattern if job.contender == "eager" else torch.compile(pattern, fullgraph=True, dynamic=False)
    function(x, operands)
    pattern(expected, operands)
    if not torch.equal(x, expected):
        raise RuntimeError(f"{job.case} differs from eager with {job.contender}")
    return function


def _prepare(job: Job, device: torch.device) -> Callable[[], Record]:
    function = _checked(job, _destination(job, device), Operands(_rows(device), device))

    def timer() -> Record:
        given = _destination(job, device), Operands(_rows(device), device)
        return measure(lambda: function(*given), device)

    return timer


def _in_turns(jobs: Sequence[Job], device: torch.device) -> list[Record]:
    """On the CPU, a cold write takes a quarter more or less with its place in memory and with the moment. So the
    contenders share one process and its tensors, and take three turns each, of which the fastest counts."""
    operands = Operands(_rows(device), device)
    destinations = {CONTENDERS[job.contender]: _destination(job, device) for job in jobs}
    functions, timings = {}, defaultdict(list)
    for job in [*jobs] * 3:
        (inductor_nt.enable if job.has_plugin else inductor_nt.disable)()
        x = destinations[CONTENDERS[job.contender]]
        if job not in functions:
            functions[job] = _checked(job, x, operands)
        timings[job].append(measure(partial(functions[job], x, operands), device, seconds=0.02))
    return [job._asdict() | min(timings[job], key=lambda timed: timed["wall_us"]) for job in jobs]


def run(chosen: Sequence[Job], device: torch.device, workers: int) -> list[Record]:
    if device.type != "cpu":
        return processes.run(_prepare, chosen, device, workers)
    return [
        record
        for _, jobs in groupby(chosen, lambda job: job.case)
        for record in _in_turns(list(jobs), device)
    ]


def table(records: Sequence[Record]) -> str:
    lines = []
    for (_, name), entries in by_row(records).items():
        times = [cell(entries.get(who), digits=int("kernel_us" in records[0])) for who in CONTENDERS]
        lines.append(
            [name, *times, *(cell(entries.get(who), "peak_bytes", 1e6, 1) for who in ("stock", "ours"))]
        )
    return markdown(["Pattern", *map(str.capitalize, CONTENDERS), "Stock peak MB", "Our peak MB"], lines)
