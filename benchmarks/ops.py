"""Run many jobs: compile them side by side, then time them one at a time."""

from __future__ import annotations

import multiprocessing.connection
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from .contenders import WITH_PLUGIN, Job, Runner
from .timing import copy_bandwidth
from .workloads import MAIN


def _work(jobs: Sequence[Job], device: str, plugin: bool, compiled: Any, turn: Any, results: Any) -> None:
    warnings.simplefilter("ignore")
    if plugin:
        import inductor_nt  # noqa: F401
    from torch._functorch import config as functorch_config
    from torch._inductor import config as inductor_config

    functorch_config.donated_buffer = False  # The backward pass runs many times on one graph.
    inductor_config.compile_threads = 1
    runners = []
    try:
        runners = [Runner(job, torch.device(device)) for job in jobs]
        for runner in runners:
            runner.run(timed=False, backward_too=_has_backward(runner.job))
    finally:
        compiled.wait()
    with turn:
        for runner in runners:
            runner.run(timed=True, backward_too=_has_backward(runner.job))
        results.put(([runner.record for runner in runners], copy_bandwidth(torch.device(device))))
        print(f"timed {len(runners)} more", file=sys.stderr, flush=True)


def _has_backward(job: Job) -> bool:
    """Stock traces its matmul gradient once for each sequence, which takes many minutes."""
    return job.workload in MAIN and (job.case, job.contender) != ("matmul", "stock")


def _is_hopeless(job: Job) -> bool:
    """Stock pads these to B x N or B x S, which takes tens of gigabytes."""
    pads = job.contender not in WITH_PLUGIN or "padded" in job.case
    return (job.workload == "recsys_x10" and pads) or (
        job.case == "sum_no_hint" and job.contender == "stock eager"
    )


def run(jobs: Sequence[Job], device: torch.device, workers: int) -> dict[str, Any]:
    """The plugin is on or off for a whole process, so there are at least two."""
    jobs = [job for job in jobs if not _is_hopeless(job)]
    ours, others = ([job for job in jobs if (job.contender in WITH_PLUGIN) == side] for side in (True, False))
    count = max(1, workers // 2)
    shares = [
        (side[i::count], side is ours) for side in (ours, others) for i in range(count) if side[i::count]
    ]
    context = multiprocessing.get_context("spawn")
    compiled, turn, results = context.Barrier(len(shares)), context.Lock(), context.Queue()
    os.environ.setdefault("KINETO_LOG_LEVEL", "5")
    processes = [
        context.Process(target=_work, args=(share, str(device), plugin, compiled, turn, results), daemon=True)
        for share, plugin in shares
    ]
    for process in processes:
        process.start()
    parts = [_next_result(results, processes) for _ in processes]
    records = {
        Job(record["workload"], record["case"], record["contender"]): record
        for part, _ in parts
        for record in part
    }
    return {"bytes_per_us": max(bandwidth for _, bandwidth in parts), "ops": [records[job] for job in jobs]}


def _next_result(results: Any, processes: list[Any]) -> Any:
    while results.empty():
        multiprocessing.connection.wait(
            [process.sentinel for process in processes if process.is_alive()], timeout=0.2
        )
        if any(process.exitcode for process in processes):
            raise SystemExit("a benchmark process died")
    return results.get()
