"""Whole jobs on full-size architectures with random weights: the time to the first result, and then of each step.

"Flat" is one packed row on flash attention, with logits for labelled rows only. "By hand" is that with each layer
compiled on its own, and "shared" also computes each prompt once. The forms of a job must agree in their result and in
their gradient's norm.
"""

from __future__ import annotations

import functools
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from . import job_forms, processes
from .processes import Job, Record
from .report import cell, markdown
from .timing import kernel_times, peak_bytes

_USUAL = ("padded, eager", "flat, eager", "by hand", "ours, unpad")
CONTENDERS = {
    "fine-tuning": (*_USUAL, "ours, graphs in 10 GB"),
    "GRPO": (*_USUAL, "by hand, shared"),
    "experts": _USUAL,
    "embedding": _USUAL,
    "contrastive": ("ours, unpad", "ours, zeros"),
}
_COMPILED = ("by hand", "ours")
_ROUNDS = 3


def jobs(device: torch.device) -> list[Job]:
    return [
        Job(workload, case, contender)
        for workload, contenders in (CONTENDERS if device.type == "cuda" else {}).items()
        for case in (("mixed", "sorted") if workload == "embedding" else ("mixed",))
        for contender in contenders
    ]


@functools.cache
def _started(workload: str, contender: str, device: torch.device, caches: str) -> tuple[Any, Record]:
    """The job's form after its first step, and what that step took and gave."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(
        Path(caches, workload, contender.replace(", ", "-").replace(" ", "-"))
    )
    os.environ |= {"INDUCTOR_NT_GRAPH_GB": "10"} if contender.endswith("10 GB") else {}
    form = job_forms.Form(workload, contender, device)
    batch = form.batches("mixed")[0]
    start = time.perf_counter()
    result = form.step(batch)
    torch.get_device_module(device).synchronize()
    record = {"start_s": round(time.perf_counter() - start, 1), "result": float(result.float().norm())}
    norms = [weight.grad.float().norm() for weight in form.model.parameters() if weight.grad is not None]
    form.model.zero_grad()
    return form, record | {"gradient": float(torch.stack(norms).norm()) if norms else 0.0}


def _start_only(caches: str, job: Job, device: torch.device) -> Callable[[], Record]:
    return functools.partial(dict, _started(job.workload, job.contender, device, caches)[1])


def _prepare(caches: str, job: Job, device: torch.device) -> Callable[[], Record]:
    if job.contender.startswith(
        _COMPILED
    ):  # The others start in their turn, since together they would not fit.
        _started(job.workload, job.contender, device, caches)

    def epoch() -> float:
        form = _started(job.workload, job.contender, device, caches)[0]
        batches = form.batches(job.case)
        torch.cuda.synchronize()
        start = time.perf_counter()
        for batch in batches:
            form.step(batch)
        torch.cuda.synchronize()
        seconds = time.perf_counter() - start
        form.model.zero_grad()
        return seconds

    epochs: list[float] = []

    def timer() -> Record:
        """The profiler slows later launches, so it runs last."""
        form, record = _started(job.workload, job.contender, device, caches)
        steps = len(form.batches(job.case))
        epochs[:] = epochs or [epoch()]
        torch.cuda.reset_peak_memory_stats()
        epochs.extend([epoch(), epoch()])
        record = record | {
            "wall_us": round(min(epochs) / steps * 1e6),
            "stalls_s": round(epochs[0] - min(epochs), 1),
        }
        record |= {"peak_bytes": peak_bytes(), "fill": round(form.fill(job.case), 2)}
        if len(epochs) > 2 * _ROUNDS:
            record["kernel_us"] = round(sum(duration for _, duration in kernel_times(epoch)) / steps)
        return record

    return timer


def run(chosen: Sequence[Job], device: torch.device, workers: int) -> list[Record]:
    shares: dict[tuple[str, str], list[Job]] = {}
    for job in chosen:
        shares.setdefault((job.workload, job.contender), []).append(job)
    compiled = [share[:1] for share in shares.values() if share[0].contender.startswith(_COMPILED)]
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")  # A user has several too.
    with tempfile.TemporaryDirectory() as caches:
        cold = (
            processes.run_shares(functools.partial(_start_only, caches), compiled, device) if compiled else {}
        )
        records = processes.run_shares(
            functools.partial(_prepare, caches), list(shares.values()), device, _ROUNDS
        )
    for job, record in records.items():
        first = shares[job.workload, job.contender][0]
        record |= {"cold_s": cold[first]["start_s"], "warm_s": record["start_s"]} if first in cold else {}
        other = next(own for one, own in records.items() if one.workload == job.workload)
        for key in ("result", "gradient"):
            assert abs(record[key] - other[key]) <= 0.01 * other[key], (
                f"{job}: its {key} is {record[key]}, not {other[key]}"
            )
    return [records[job] for job in chosen]


def table(records: Sequence[Record]) -> str:
    columns = {
        "Fill, %": ("fill", 0.01, 0),
        "Wall, ms": ("wall_us", 1e3, 1),
        "Kernels, ms": ("kernel_us", 1e3, 1),
        "Peak, GB": ("peak_bytes", 1e9, 1),
        "Cold start, s": ("cold_s", 1, 0),
        "Warm start, s": ("warm_s", 1, 0),
        "Later stalls, s": ("stalls_s", 1, 0),
    }
    columns = {name: one for name, one in columns.items() if any(one[0] in record for record in records)}
    lines = [
        [*(record[key] for key in Job._fields), *(cell(record, *column) for column in columns.values())]
        for record in records
    ]
    return markdown(["Job", "Batches", "Form", *columns], lines, labels=3)
