"""Code on plain tensors, compiled with the plugin, beside the ATen or FBGEMM kernel that it replaces."""

from __future__ import annotations

import importlib
import importlib.util
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor

from . import processes
from .ops import environment
from .processes import Job, Record
from .report import by_row, cell, markdown, time_of
from .timing import measure_with_graphs
from .workloads import WORKLOADS, Batch

fbgemm = torch.ops.fbgemm

TABLE_ROWS = 100_000
_WORKLOADS = ("recsys", "many_short")
_CONTENDERS = ("ours", "stock", "stock eager")


class Layout:
    """The integer operands. Each case uses a few."""

    def __init__(self, batch: Batch) -> None:
        self.offsets, self.lengths, self.total = batch.offsets, batch.offsets.diff(), batch.total
        with batch.device:
            # Ids are Zipfian, in no order of popularity.
            ranks = (TABLE_ROWS ** torch.rand(batch.total)).long() - 1
            self.ids = torch.randperm(TABLE_ROWS)[ranks]
            self.chosen = torch.randint(batch.size, (batch.size,))
        self.skipped = self.lengths // 4
        self.chosen_total = int(self.lengths[self.chosen].sum())


class Case(NamedTuple):
    call: Callable[..., Tensor]  # Of a layout and the float operands.
    operands: tuple[str, ...] = ()


def _reduce(name: str, at: Layout, values: Tensor) -> Tensor:
    return torch.segment_reduce(values, name, offsets=at.offsets)


def _bag(mode: str, at: Layout, table: Tensor, weights: Tensor | None = None) -> Tensor:
    return F.embedding_bag(at.ids, table, at.offsets[:-1], mode=mode, per_sample_weights=weights)


def _repeat(at: Layout, dense: Tensor) -> Tensor:
    return dense.repeat_interleave(at.lengths, 0, output_size=at.total)


def _softmax(at: Layout, values: Tensor) -> Tensor:
    """In the ops that PyG uses."""
    weights = (values - _repeat(at, _reduce("max", at, values.detach()))).exp()
    return weights / _repeat(at, _reduce("sum", at, weights) + 1e-16)


CASES = {
    "segment_reduce sum": Case(partial(_reduce, "sum"), ("values",)),
    "segment_reduce max": Case(partial(_reduce, "max"), ("values",)),
    "embedding_bag sum": Case(partial(_bag, "sum"), ("table",)),
    "embedding_bag weighted": Case(partial(_bag, "sum"), ("table", "column")),
    "embedding_bag max": Case(partial(_bag, "max"), ("table",)),
    "repeat_interleave": Case(_repeat, ("dense",)),
    "softmax of those": Case(_softmax, ("values",)),
    "fbgemm asynchronous_complete_cumsum": Case(lambda at: fbgemm.asynchronous_complete_cumsum(at.lengths)),
    "fbgemm offsets_range": Case(lambda at: fbgemm.offsets_range(at.offsets[:-1], at.total)),
    "fbgemm jagged_index_select": Case(
        lambda at, values: fbgemm.jagged_index_select(values, at.lengths, at.chosen, at.chosen_total)[0],
        ("values",),
    ),
    "fbgemm jagged_slice": Case(
        lambda at, column: fbgemm.jagged_slice(column, at.lengths, at.skipped, 256)[0], ("column",)
    ),
}


def jobs(device: torch.device) -> list[Job]:
    has_fbgemm = device.type == "cpu" and importlib.util.find_spec("fbgemm_gpu") is not None
    cases = [name for name in CASES if has_fbgemm or not name.startswith("fbgemm")]
    every = (Job(workload, name, who) for workload in _WORKLOADS for name in cases for who in _CONTENDERS[:2])
    return [job for job in every if job[1:] != ("fbgemm jagged_slice", "stock")]  # It does not compile.


def _operands(job: Job, device: torch.device) -> tuple[Layout, list[Tensor]]:
    batch = Batch(WORKLOADS[job.workload], device)
    heights = {"values": batch.total, "table": TABLE_ROWS, "dense": batch.size}
    shapes = [(heights[x], batch.width) if x in heights else (batch.total,) for x in CASES[job.case].operands]
    # In float32 on every device. In bfloat16, ATen's CUDA kernels lack two gradients and round long sums badly.
    return Layout(batch), [torch.randn(x, device=device).requires_grad_() for x in shapes]


def _both_passes(
    call: Callable[..., Tensor], at: Layout, operands: list[Tensor], seed: Tensor
) -> list[Tensor]:
    result = call(at, *operands)
    return [result, *(torch.autograd.grad(result, operands, seed.to(result.dtype)) if operands else ())]


def _check(job: Job, call: Callable[..., Tensor], device: torch.device) -> None:
    at, operands = _operands(job, device)
    with torch.no_grad():
        seed = torch.rand_like(call(at, *operands), dtype=torch.float32)
    wanted = _both_passes(CASES[job.case].call, at, operands, seed)
    for got, want in zip(_both_passes(call, at, operands, seed), wanted):
        got, want = (x.double().nan_to_num(torch.nan, neginf=0) for x in (got, want))  # Empty maxima.
        if not (got - want).norm() <= 1e-4 * want.norm():
            raise RuntimeError(f"{job.case} differs from eager on {job.workload}")


def _prepare(job: Job, device: torch.device) -> Callable[[], Record]:
    if job.case.startswith("fbgemm"):
        importlib.import_module("fbgemm_gpu")
    eager = CASES[job.case].call
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit
    compiled = torch.compile(lambda *given: eager(*given), fullgraph=True, dynamic=False)
    _check(job, compiled, device)

    def times(call: Callable[..., Tensor], at: Layout, operands: list[Tensor]) -> Record:
        with torch.no_grad():
            seed = torch.ones_like(call(at, *operands))
            record = {"forward": measure_with_graphs(lambda: call(at, *operands), device, 0.1)}
        if operands:
            record["both"] = measure_with_graphs(lambda: _both_passes(call, at, operands, seed), device, 0.1)
        return record

    def timer() -> Record:
        """The plugin leaves eager calls alone, so they are timed right after ours, on the same memory."""
        given = _operands(job, device)
        return times(compiled, *given) | ({"eager": times(eager, *given)} if job.has_plugin else {})

    return timer


def run(chosen: Sequence[Job], device: torch.device, workers: int) -> list[Record]:
    with patch.dict(os.environ, environment(device)):
        records = processes.run(_prepare, chosen, device, workers, rounds=1 if device.type == "cuda" else 9)
    ours = [record for record in records if "eager" in record]
    eager = [record.pop("eager") for record in ours]
    return records + [record | timed | {"contender": "stock eager"} for record, timed in zip(ours, eager)]


def table(records: Sequence[Record]) -> str:
    def times(entry: Record | None) -> str:
        has_both = entry and "graph_us" in entry
        return f"{cell(entry)} ({cell(entry, 'wall_us')})" if has_both else cell(entry)

    lines = []
    for row, entries in by_row(records).items():
        lines.append(list(row))
        for passes in ("forward", "both"):
            timed = [entries.get(who, {}).get(passes) for who in _CONTENDERS]
            ours, *others = map(time_of, timed)
            best = min(filter(None, others), default=None)
            lines[-1] += [*map(times, timed), f"{ours / best:.2f}" if ours and best else ""]
    columns = [f"{x}, {who}" for x in ("Forward", "Both passes") for who in (*_CONTENDERS, "ours / best")]
    return "In µs:\n\n" + markdown(["Workload", "Op", *columns], lines, labels=2)
