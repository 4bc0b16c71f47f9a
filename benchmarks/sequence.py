"""Gathers, shifts, convolution, scans and sorts in ``inductor_nt.ops``, beside the floor and the usual ways round."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor

from inductor_nt import ops

from . import processes
from .ops import environment
from .processes import Job, Record
from .report import by_row, cell, markdown, time_of
from .timing import copy_bandwidth, measure
from .workloads import MAIN, Batch

TOP = 10


class Data:
    """The recsys batch. Scores have one element to a row, and at least `TOP` rows to a sequence."""

    def __init__(self, device: torch.device, scores: bool) -> None:
        workload = MAIN["recsys"]
        draw = workload.draw
        batch = Batch(workload._replace(draw=lambda *size: draw(*size).clamp(min=TOP)), device)
        self.lengths, self.offsets = batch.lengths, batch.offsets
        self.values = torch.randn(batch.total, device=device) if scores else batch.random("values")
        self.order = torch.randperm(batch.size, device=device)
        self.keep = torch.rand(batch.total, device=device) < 0.5
        self.token = batch.random("query")[:, 0]
        self.weight = torch.randn(batch.width, 1, 31, device=device).to(batch.dtype) / 4
        self.ids = torch.repeat_interleave(self.offsets.diff())
        self.mask = torch.arange(batch.longest, device=device) < self.offsets.diff()[:, None]


class Case(NamedTuple):
    ours: Callable[[Tensor, Data], Tensor]
    one: Callable[[Tensor, Data, int], Tensor]  # On sequence b.
    scores: bool = False
    # On (B, S) scores padded with -inf, which the peer is given for free.
    padded: Callable[[Tensor], Tensor] | None = None
    two_sorts: Callable[[Tensor, Data], Tensor] | None = None


def _convolution(taps: int, padding: tuple[int, int]) -> Case:
    def ours(x: Tensor, data: Data) -> Tensor:
        return ops.conv1d(x, data.offsets, data.weight[..., :taps], padding=padding, groups=x.shape[1])[0]

    def one(s: Tensor, data: Data, b: int) -> Tensor:
        return F.conv1d(F.pad(s.T, padding), data.weight[..., :taps].to(s), groups=s.shape[1]).T

    return Case(ours, one)


def _sorted_twice(x: Tensor, data: Data) -> Tensor:
    order = x.argsort(descending=True)
    return x[order[data.ids.int()[order].argsort(stable=True)]]


def _prepend(x: Tensor, data: Data) -> Tensor:
    return ops.cat([data.token, x], [torch.arange(len(data.offsets), device=x.device), data.offsets])[0]


CASES = {
    "index_select": Case(lambda x, d: ops.index_select(x, d.offsets, d.order)[0], lambda s, d, b: s),
    "masked_select": Case(
        lambda x, d: ops.masked_select(x, d.offsets, d.keep)[0], lambda s, d, b: s[d.keep.split(d.lengths)[b]]
    ),
    "slice": Case(lambda x, d: ops.slice(x, d.offsets, 1)[0], lambda s, d, b: s[1:]),
    "diff": Case(lambda x, d: ops.diff(x, d.offsets)[0], lambda s, d, b: s.diff(dim=0)),
    "roll": Case(lambda x, d: ops.roll(x, d.offsets, 1), lambda s, d, b: s.roll(1, 0)),
    "pad": Case(lambda x, d: ops.pad(x, d.offsets, 2, 0)[0], lambda s, d, b: F.pad(s, (0, 0, 2, 0))),
    "cat": Case(_prepend, lambda s, d, b: torch.cat([d.token[b, None].to(s), s])),
    "conv1d, depthwise, 4 taps": _convolution(4, (3, 0)),
    "conv1d, depthwise, 15 taps": _convolution(15, (7, 7)),
    "conv1d, depthwise, 31 taps": _convolution(31, (15, 15)),
    "cummax": Case(lambda x, d: ops.cummax(x, d.offsets)[0], lambda s, d, b: s.cummax(0)[0]),
    "logcumsumexp of scores": Case(
        lambda x, d: ops.logcumsumexp(x, d.offsets),
        lambda s, d, b: s.logcumsumexp(0),
        scores=True,
        padded=lambda x: x.logcumsumexp(1),
    ),
    "sort of scores": Case(
        lambda x, d: ops.sort(x, d.offsets, True)[0],
        lambda s, d, b: s.sort(descending=True)[0],
        scores=True,
        padded=lambda x: x.sort(1, descending=True)[0],
        two_sorts=_sorted_twice,
    ),
    f"top {TOP} of scores": Case(
        lambda x, d: ops.topk(x, d.offsets, TOP)[0].flatten(),
        lambda s, d, b: s.topk(TOP)[0],
        scores=True,
        padded=lambda x: x.topk(TOP, 1)[0],
        two_sorts=lambda x, d: _sorted_twice(x, d)[d.offsets[:-1, None] + torch.arange(TOP, device=x.device)],
    ),
}
_CONTENDERS = ("ours", "ours eager", "padded", "two sorts")


def jobs(device: torch.device) -> list[Job]:
    # Contender by contender, so that the compiled jobs are shared out evenly.
    return [
        Job("recsys", name, who)
        for who in _CONTENDERS
        for name, case in CASES.items()
        if who.startswith("ours") or getattr(case, who.replace(" ", "_"))
    ]


def _check(job: Job, data: Data, result: Tensor, seed: Tensor, gradient: Tensor | None) -> None:
    """The first sequences of the result against float64."""
    case, done = CASES[job.case], 0
    if job.contender == "padded" and result.shape == data.mask.shape:
        result = result[data.mask]
    result = result.flatten() if case.scores else result
    for b in data.order[:12].tolist() if job.case == "index_select" else range(12):
        rows = data.values.split(data.lengths)[b].detach().double().requires_grad_()
        wanted = case.one(rows, data, b)
        part = slice(done, done := done + len(wanted))
        pairs = [(result[part], wanted)]
        if gradient is not None:
            pairs += [
                (gradient.split(data.lengths)[b], *torch.autograd.grad(wanted, rows, seed[part].double()))
            ]
        if not all((got - want).norm() <= 0.02 * want.norm() for got, want in pairs):
            raise ValueError(f"wrong result: {job}")


def _prepare(job: Job, device: torch.device) -> Callable[[], Record]:
    from torch._functorch import config

    config.donated_buffer = False  # The backward pass runs many times on one graph.
    case: Any = CASES[job.case]
    function = case.two_sorts if job.contender == "two sorts" else case.ours
    if job.contender == "ours":  # Its own code object, or two convolutions would share one cache.
        own = type(function)(function.__code__.replace(), function.__globals__, closure=function.__closure__)
        function = torch.compile(own, fullgraph=True, dynamic=False)

    def calls(check: bool) -> dict[str, tuple[Callable[[], Any], int]]:
        """Direction -> its call, and the bytes that it must move."""
        data = Data(device, case.scores)
        x, leaf = data.values, data.values.detach().requires_grad_()
        if job.contender == "padded":
            x = x.new_full(data.mask.shape, -torch.inf).masked_scatter_(data.mask, x)
        forward = (
            functools.partial(case.padded, x) if job.contender == "padded" else lambda: function(x, data)
        )
        result = forward()
        read = result.nbytes if job.case == "masked_select" else leaf.nbytes
        found, seed = {"forward": (forward, read + result.nbytes)}, torch.randn_like(result)
        tracked = function(leaf, data) if job.contender == "ours" and not case.scores else None

        def backward() -> Any:
            return None if tracked is None else torch.autograd.grad(tracked, leaf, seed, retain_graph=True)[0]

        if tracked is not None:
            found["backward"] = backward, leaf.nbytes * (2 if job.case == "cummax" else 1) + result.nbytes
        if check:
            _check(job, data, result, seed, backward())
        return found

    calls(check=True)
    return lambda: {
        direction: measure(call, device, 0.2) | {"bytes": moved}
        for direction, (call, moved) in calls(False).items()
    }


def run(chosen: Sequence[Job], device: torch.device, workers: int) -> list[Record]:
    with patch.dict(os.environ, environment(device)):
        records = processes.run(_prepare, chosen, device, workers, rounds=1 if device.type == "cuda" else 5)
    bandwidth = copy_bandwidth(device)
    for entry in (record[way] for record in records for way in ("forward", "backward") if way in record):
        entry["floor_us"] = round(entry.pop("bytes") / bandwidth, 1)
    return records


def table(records: Sequence[Record]) -> str:
    def over_floor(entry: Record | None) -> str:
        return f"{time / entry['floor_us']:.2f}" if entry and (time := time_of(entry)) else ""

    backward, lines = by_row(records, "backward"), []
    for row, entries in by_row(records, "forward").items():
        ours, gradient = entries.get("ours"), backward.get(row, {}).get("ours")
        others = (cell(entries.get(who)) for who in _CONTENDERS[1:])
        lines.append([row[1], cell(ours), over_floor(ours), *others, cell(gradient), over_floor(gradient)])
    header = "Op|Ours, µs|x floor|Ours, eager|Padded|Two sorts|Our backward|x floor"
    return markdown(header.split("|"), lines)
