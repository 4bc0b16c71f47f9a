"""Run many jobs: compile and check them side by side, then time them one at a time."""

from __future__ import annotations

import functools
import multiprocessing.connection
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

import inductor_nt

Record = dict[str, Any]


class Job(NamedTuple):
    workload: str
    case: str
    contender: str

    @property
    def has_plugin(self) -> bool:
        return self.contender.startswith("ours")


# Compiles and checks a job. What it returns times the job, and holds no large tensors until then.
Prepare = Callable[[Job, torch.device], Callable[[], Record]]


# Other people's code. The baselines that we wrote, such as "padded", are not among these.
_THEIRS = ("stock", "fbgemm", "grouped_mm", "segment_reduce", "flash", "flex", "cudnn", "TRL")


def failure(job: Job, error: Exception) -> Record:
    """Stock and the peers fail in many ways, and that is a result, as is a baseline that runs out of memory.

    Any other failure or wrong result is ours, and ends the run.
    """
    is_too_large = isinstance(error, torch.OutOfMemoryError) and not job.has_plugin
    if not (job.contender.startswith(_THEIRS) or is_too_large):
        raise error
    return {"error": f"{type(error).__name__}: {' '.join(str(error).split())[:120]}"}


def _attempt(prepare: Prepare, job: Job, device: torch.device) -> Callable[[], Record]:
    try:
        return prepare(job, device)
    except Exception as error:
        return functools.partial(dict, failure(job, error))


def _wall_time(record: Record) -> float:
    """Its own, and those of its passes."""
    return record.get("wall_us", 0) + sum(_wall_time(x) for x in record.values() if isinstance(x, dict))


def _work(
    prepare: Prepare,
    jobs: Sequence[Job],
    device: torch.device,
    rounds: int,
    ready: Any,
    turn: Any,
    results: Any,
) -> None:
    warnings.simplefilter("ignore")
    if not jobs[0].has_plugin:
        inductor_nt.disable()
    try:
        timers = []
        for job in jobs:
            timers.append(_attempt(prepare, job, device))
            torch.cuda.empty_cache()
    finally:
        ready.wait()
    records: dict[Job, list[Record]] = {job: [] for job in jobs}
    for _ in range(rounds):
        with turn:
            for job, timer in zip(jobs, timers):
                records[job].append(job._asdict() | timer())
                torch.cuda.empty_cache()
            print(f"timed {len(jobs)} more", file=sys.stderr, flush=True)
        ready.wait()  # Also because leaving takes a core for a while.
    results.put({job: tries[-1] | min(tries, key=_wall_time) for job, tries in records.items()})


def run_shares(
    prepare: Prepare, shares: Sequence[Sequence[Job]], device: torch.device, rounds: int = 1
) -> dict[Job, Record]:
    """A new process for each share. The plugin is on or off for all of a process.

    With several `rounds` the processes take turns and the fastest counts, which evens out a machine that drifts.
    """
    context = multiprocessing.get_context("spawn")
    ready, turn, results = context.Barrier(len(shares)), context.Lock(), context.Queue()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    processes = [
        context.Process(
            target=_work, args=(prepare, share, device, rounds, ready, turn, results), daemon=True
        )
        for share in shares
    ]
    for process in processes:
        process.start()
    records = {job: record for _ in processes for job, record in _next_result(results, processes).items()}
    for process in processes:
        process.join()
    return records


def run(
    prepare: Prepare, jobs: Sequence[Job], device: torch.device, workers: int, rounds: int = 1
) -> list[Record]:
    # An odd number for each side, so that every process gets eager jobs and compiled ones in equal measure.
    count = max(workers // 2 - 1, 0) | 1
    sides = [[job for job in jobs if job.has_plugin == side] for side in (True, False)]
    shares = [side[i::count] for side in sides for i in range(min(count, len(side)))]
    records = run_shares(prepare, shares, device, rounds)
    return [records[job] for job in jobs]


def _next_result(results: Any, processes: list[Any]) -> Any:
    while results.empty():
        alive = [process.sentinel for process in processes if process.is_alive()]
        multiprocessing.connection.wait(alive, timeout=0.2)
        if any(process.exitcode for process in processes):
            raise SystemExit("a benchmark process ended with the error above")
    return results.get()
