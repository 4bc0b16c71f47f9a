"""Chains of ops over the ragged dim, as users write them, beside the floor and beside the same ops run apart."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from . import ops, processes
from .processes import Job, Record
from .report import by_row, cell, markdown, time_of
from .timing import copy_bandwidth, measure

# Each takes a batch of sequences and a query for each. A dense batch of one is the oracle.
CHAINS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": lambda x, q: x.sum(1),
    "softmax": lambda x, q: x.softmax(1),
    "var": lambda x, q: x.var(1),
    "centre": lambda x, q: x - x.mean(1, keepdim=True),
    "standardise": lambda x, q: (x - x.mean(1, keepdim=True)) * (x.var(1, keepdim=True) + 1e-5).rsqrt(),
    "mean_amax_std": lambda x, q: torch.cat([x.mean(1), x.amax(1), x.std(1)], -1),
    "two_producers": lambda x, q: (x * x.sin()).mean(1) + x.amin(1),
    "argmax": lambda x, q: x.argmax(1),
    "target_attention": lambda x, q: (x * (x * q).sum(-1, keepdim=True).softmax(1)).sum(1),
    "difference": lambda x, q: x[:, 1:] - x[:, :-1],
}
_BATCH, _WIDTH, _CHECKED = 3000, 192, 24


def jobs(device: torch.device) -> list[Job]:
    return [Job("chains", name, contender) for name in CHAINS for contender in ("ours", "ours eager")]


def _inputs(device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    torch.manual_seed(0)
    batch, dtype = (_BATCH // 8, torch.float32) if device.type == "cpu" else (_BATCH, torch.bfloat16)
    lengths = torch.empty(batch).log_normal_(4.6, 1.0).clamp(8, 3000).long()
    lengths[0] = 3000
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    values = torch.randn(int(offsets[-1]), _WIDTH, dtype=dtype, device=device)
    return (
        values,
        offsets.to(device),
        torch.randn(batch, 1, _WIDTH, dtype=dtype, device=device) * _WIDTH**-0.5,
    )


def _check(
    chain: Callable[..., Tensor], run: Callable[..., Tensor], values: Tensor, offsets: Tensor, query: Tensor
) -> None:
    """The first sequences' results and gradients, against float64."""
    exact = values[: offsets[_CHECKED]].double().requires_grad_()
    sequences = exact.split(offsets[: _CHECKED + 1].diff().tolist())
    parts = [chain(rows[None], q[None].double()) for rows, q in zip(sequences, query)]
    want = torch.cat([part[0] if part.dim() == 3 else part for part in parts])
    leaf = values.detach().requires_grad_()
    got = run(leaf, offsets, query)[: len(want)]
    pairs = [(run(values, offsets, query)[: len(want)], want), (got, want)]
    if want.requires_grad:
        weights = torch.randn_like(got)
        (grad,), (wanted,) = (
            torch.autograd.grad(got, leaf, weights),
            torch.autograd.grad(want, exact, weights.double()),
        )
        pairs.append((grad[: len(wanted)], wanted))
    for result, oracle in pairs:
        if (
            not (error := (result.double() - oracle).norm() / oracle.double().norm())
            < 2 * torch.finfo(values.dtype).eps + 1e-5
        ):
            raise AssertionError(f"wrong result: a relative error of {error:.1e}")


def _prepare(job: Job, device: torch.device) -> Callable[[], Record]:
    def on_values(values: Tensor, offsets: Tensor, query: Tensor) -> Any:
        result = CHAINS[job.case](torch.nested.nested_tensor_from_jagged(values, offsets), query)
        return result.values() if result.is_nested else result

    on_values.__code__ = on_values.__code__.replace()  # Dynamo keeps its cache on the code object.
    run = torch.compile(on_values, fullgraph=True) if job.contender == "ours" else on_values
    _check(CHAINS[job.case], run, *_inputs(device))

    def timer() -> Record:
        values, offsets, query = _inputs(device)
        result, leaf = run(values, offsets, query), values.detach().requires_grad_()
        record = {
            "forward": measure(lambda: run(values, offsets, query), device)
            | {"bytes": values.nbytes + result.nbytes}
        }
        if result.is_floating_point():
            grad = torch.randn_like(result)
            record["both"] = measure(
                lambda: torch.autograd.grad(run(leaf, offsets, query), leaf, grad), device
            )
        return record

    return timer


def run(chosen: Sequence[Job], device: torch.device, workers: int) -> list[Record]:
    with patch.dict(os.environ, ops.environment(device)):
        records = processes.run(
            _prepare, chosen, device, 2 * workers, rounds=3 if device.type == "cpu" else 1
        )
    bandwidth = copy_bandwidth(device)
    for forward in (record["forward"] for record in records if "bytes" in record["forward"]):
        forward["floor_us"] = round(forward.pop("bytes") / bandwidth, 1)
    return records


def _ratio(above: float | None, below: float | None) -> str:
    return f"{above / below:.2f}" if above and below else ""


def table(records: Sequence[Record]) -> str:
    forwards, boths, lines = by_row(records, "forward"), by_row(records, "both"), []
    sums = [time_of(rows.get(("chains", "sum"), {}).get("ours")) for rows in (forwards, boths)]
    for row, entries in forwards.items():
        forward, both = entries.get("ours", {}), boths.get(row, {})
        lines.append(
            [
                row[1],
                cell(forward),
                _ratio(time_of(forward), forward.get("floor_us")),
                _ratio(time_of(forward), sums[0]),
                cell(both.get("ours")),
                _ratio(time_of(both.get("ours")), sums[1]),
                cell(entries.get("ours eager")),
                cell(both.get("ours eager")),
            ]
        )
    header = "Chain|Forward, µs|x floor|x sum|Both passes, µs|x sum|Eager forward, µs|Eager both, µs"
    return markdown(header.split("|"), lines)
