"""Each op on the two main workloads, forward and backward, beside the floor and the peers."""

from __future__ import annotations

import os
from collections.abc import Sequence
from unittest.mock import patch

import torch

from . import processes
from .cases import CASES
from .contenders import contenders, prepare
from .processes import Job, Record
from .report import by_row, cell, markdown, time_of
from .timing import copy_bandwidth
from .workloads import MAIN

_COLUMNS = ["ours", "stock", "padded", "ours eager", "stock eager"]
# glibc maps a block of more than 32 MB afresh, unless its heap happens to hold one. Page faults then take longer
# than the op, and luck would decide each comparison. So the heap keeps what is freed. Its caches of small
# blocks are off, because they would stop large ones from merging, and the heap would grow without end.
_KEEP_MEMORY = ":".join(
    f"glibc.malloc.{option}"
    for option in ("mmap_max=0", f"trim_threshold={2**40}", "tcache_count=0", "mxfast=0")
)


def jobs(device: torch.device) -> list[Job]:
    return [
        Job(workload, name, contender)
        for workload in MAIN
        for name, case in CASES.items()
        for contender in contenders(case, device)
        # With no hint stock pads to B x N, which takes tens of gigabytes. Compiled for a GPU, it never stores that.
        if case.hinted or contender.startswith("ours") or (contender, device.type) == ("stock", "cuda")
        if (case.dtype is None and case.on_njts) or (device.type, workload) == ("cpu", "recsys")
    ]


def environment(device: torch.device) -> dict[str, str]:
    return {"GLIBC_TUNABLES": _KEEP_MEMORY} if device.type == "cpu" else {}


def run(chosen: Sequence[Job], device: torch.device, workers: int) -> list[Record]:
    with patch.dict(os.environ, environment(device)):
        records = processes.run(prepare, chosen, device, workers)
    bandwidth = copy_bandwidth(device)
    for entry in (
        record[direction]
        for record in records
        for direction in ("forward", "backward")
        if direction in record
    ):
        entry["floor_us"] = round(entry.pop("bytes") / bandwidth, 1)
    return records


def _table(records: Sequence[Record], direction: str) -> str:
    lines = []
    for row, entries in by_row(records, direction).items():
        floor, ours = next(iter(entries.values()))["floor_us"], entries.get("ours")
        ratio = f"{time / floor:.2f}" if (time := time_of(ours)) else ""
        first, *others = (cell(entries.get(name)) for name in _COLUMNS)
        peers = ", ".join(f"{name} {cell(entry)}" for name, entry in entries.items() if name not in _COLUMNS)
        lines.append([*row, f"{floor:,.0f}", first, ratio, *others, peers, cell(ours, "peak_bytes", 1e6)])
    header = "Workload|Op|Floor|Ours|x floor|Stock|Padded|Ours, eager|Stock, eager|Peers|Our peak MB"
    return f"{direction.capitalize()}, in µs:\n\n" + markdown(header.split("|"), lines, labels=2)


def table(records: Sequence[Record]) -> str:
    return "\n\n".join(_table(records, way) for way in ("forward", "backward") if by_row(records, way))
