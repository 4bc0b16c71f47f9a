"""The ops on shapes that they were not tuned on, beside stock, and at ten times the batch."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from . import ops
from .processes import Job, Record
from .report import by_row, markdown, time_of
from .workloads import ODD

_CASES = ("to_padded", "from_padded", "broadcast_add", "sum", "amax", "softmax", "matmul", "target_attention")
_SMALL, _LARGE = "recsys", "recsys_x10"
_MODES = {"compiled": ("ours", "stock"), "eager": ("ours eager", "stock eager")}

run = ops.run


def jobs(device: torch.device) -> list[Job]:
    odd = [
        Job(name, case, contender)
        for name, workload in ODD.items()
        for case in _CASES
        for mode, pair in _MODES.items()
        for contender in pair
        if name != _LARGE and not (workload.dynamic and mode == "eager")
    ]
    # Padded operands of the larger batch take several gigabytes each.
    return odd + [Job(name, case, "ours") for name in (_SMALL, _LARGE) for case in _CASES[2:]]


def _ratio(above: float | None, below: float | None) -> str:
    return f"{above / below:.2f}" if above and below else "stock fails" if above else ""


def table(records: Sequence[Record]) -> str:
    rows, lines, growth = by_row(records, "forward"), [], []
    cases = list(dict.fromkeys(case for _, case in rows))
    for mode, (ours, stock) in _MODES.items():
        for name in dict.fromkeys(name for (name, _), entries in rows.items() if stock in entries):
            entries = [rows.get((name, case), {}) for case in cases]
            lines.append(
                [name, mode, *(_ratio(time_of(x.get(ours)), time_of(x.get(stock))) for x in entries)]
            )
    for direction in ("forward", "backward"):
        rows = by_row(records, direction)
        grown = [case for case in cases if (_SMALL, case) in rows and (_LARGE, case) in rows]
        pairs = [[rows[name, case]["ours"] for name in (_LARGE, _SMALL)] for case in grown]
        growth.append([f"Time, {direction}", *(_ratio(*map(time_of, pair)) for pair in pairs)])
        growth.append(
            [f"Memory, {direction}", *(_ratio(*(x.get("peak_bytes") for x in pair)) for pair in pairs)]
        )
    parts = [
        "Our forward time over stock's. Above 1, we lose:",
        markdown(["Workload", "Mode", *cases], lines, labels=2),
    ]
    parts += (
        ["Growth from recsys to ten times its batch, compiled:", markdown(["", *grown], growth)]
        if grown
        else []
    )
    return "\n\n".join(parts)
