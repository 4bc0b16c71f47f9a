"""One way to run one op on one workload: set it up, check it against the loop, and time it."""

from __future__ import annotations

import importlib.util
import itertools
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .cases import CASES, Case, bytes_moved
from .processes import Job, Record, failure
from .timing import measure
from .workloads import MAIN, WORKLOADS, Batch

JAGGED = ("values", "others")


def contenders(case: Case, device: torch.device) -> list[str]:
    names = ["ours", "ours eager", "stock", "stock eager", *(["padded"] if case.padded else []), *case.peers]
    names += ["loop", *(["dense"] if case.dense else [])] if device.type == "cpu" else []
    has_fbgemm = device.type == "cpu" and importlib.util.find_spec("fbgemm_gpu")
    if not case.on_njts:
        return ["ours", "stock", "stock eager"] if has_fbgemm else []
    absent = ([] if has_fbgemm else ["fbgemm"]) + (["grouped_mm"] if device.type == "cpu" else [])
    return [name for name in names if name not in absent]


class Runner:
    """Holds a compiled function, but no data between runs."""

    def __init__(self, job: Job, device: torch.device) -> None:
        self.job, self.case, self.device = job, CASES[job.case], device
        self.batch = Batch(WORKLOADS[job.workload], device)
        self.record: Record = {}
        self.function = self._function()

    def _function(self) -> Callable[..., Tensor]:
        case, batch, name = self.case, self.batch, self.job.contender

        def on_njts(*operands: Tensor) -> Tensor:
            hints = {"min_seqlen": 1, "max_seqlen": batch.longest} if case.hinted else {}
            jagged = [
                torch.nested.nested_tensor_from_jagged(tensor, batch.offsets, **hints)
                if kind in JAGGED and case.on_njts
                else tensor
                for kind, tensor in zip(case.operands, operands)
            ]
            result = case.njt(batch, *jagged)
            return result.values() if result.is_nested else result

        def loop(*operands: Tensor) -> Tensor:
            parts = [
                tensor.split(batch.lengths) if kind in JAGGED else tensor.unbind()
                for kind, tensor in zip(case.operands, operands)
            ]
            results = [self._one(length, *one) for length, *one in zip(batch.lengths, *parts)]
            return torch.cat(results) if case.jagged_result else torch.stack(results)

        if name == "fbgemm" or not case.on_njts:
            importlib.import_module("fbgemm_gpu")
        if name in case.peers:
            return lambda *operands: case.peers[name](batch, *operands)
        plain = {"ours eager": on_njts, "stock eager": on_njts, "loop": loop, "dense": case.dense}
        if name in plain:
            return plain[name]
        function = case.padded if name == "padded" else on_njts
        # Its own code object, or all jobs would share one cache of compiled code.
        function = type(function)(
            function.__code__.replace(), function.__globals__, closure=function.__closure__
        )
        return torch.compile(function, fullgraph=True, dynamic=WORKLOADS[self.job.workload].dynamic)

    def _one(self, length: int, *operands: Tensor) -> Tensor:
        cut = [
            tensor[:length] if kind == "padded" else tensor
            for kind, tensor in zip(self.case.operands, operands)
        ]
        return self.case.sequence(self.batch, *cut)

    def _operands(self, backward: bool) -> tuple[list[Tensor], list[Tensor]]:
        """The operands, and what the contender takes in their place."""
        operands = [self.batch.random(kind) for kind in self.case.operands]
        if self.case.dtype is not None:
            operands = [(tensor > 0).to(self.case.dtype) for tensor in operands]
        given = list(operands)
        if self.job.contender == "padded":
            positions = torch.arange(self.batch.longest, device=self.device)
            mask = positions < self.batch.offsets.diff()[:, None]
            padded = (
                operands[0]
                .new_zeros(self.batch.shape("padded"))
                .masked_scatter_(mask[..., None], operands[0])
            )
            given = [mask[..., None], padded, *operands[1:]]
        return operands, [tensor.requires_grad_(backward and tensor.is_floating_point()) for tensor in given]

    def _call(self, backward: bool, check: bool) -> Callable[[], Any]:
        operands, given = self._operands(backward)
        if not backward:
            if check:
                self._check(operands, self.function(*given), None, ())
            return lambda: self.function(*given)
        result = self.function(*given)
        leaves, seed = [tensor for tensor in given if tensor.requires_grad], torch.randn_like(result)
        if self.job.contender == "padded" and self.case.jagged_result:
            seed *= given[0]  # No gradient comes from the padding.

        def gradients() -> tuple[Tensor, ...]:
            return torch.autograd.grad(result, leaves, seed, retain_graph=True)

        if check:
            self._check(operands, result, seed, gradients())
        return gradients

    def _check(
        self, operands: list[Tensor], result: Tensor, seed: Tensor | None, gradients: tuple[Tensor, ...]
    ) -> None:
        """Against float64 on a sample of the sequences, the longest and the last among them."""
        if self.job.contender == "dense":
            return
        batch, starts = self.batch, list(itertools.accumulate(self.batch.lengths, initial=0))
        sample = {*range(0, batch.size, max(batch.size // 16, 1)), batch.size - 1}
        for b in (b for b in sample if batch.lengths[b]):

            def part(
                tensor: Tensor, jagged: bool, padded: bool = self.job.contender == "padded", b: int = b
            ) -> Tensor:
                rows = (
                    tensor[b, : batch.lengths[b]]
                    if padded and jagged
                    else tensor[starts[b] : starts[b + 1]]
                    if jagged
                    else tensor[b]
                )
                return rows.detach().double()

            kinds = [kind in JAGGED for kind in self.case.operands]
            leaves = [part(tensor, jagged, False).requires_grad_() for tensor, jagged in zip(operands, kinds)]
            wanted = self._one(batch.lengths[b], *leaves)
            pairs = [(part(result, self.case.jagged_result), wanted.double())]
            if seed is not None:
                wanted_gradients = torch.autograd.grad(wanted, leaves, part(seed, self.case.jagged_result))
                pairs += zip(map(part, gradients, kinds), wanted_gradients)
            for got, want in pairs:
                # Loose enough for a peer that rounds every step to bfloat16.
                if not (got - want).norm() <= (0.1 if batch.dtype.itemsize == 2 else 1e-3) * max(
                    want.norm(), 0.1
                ):
                    raise ValueError("wrong result")

    def run(self, timed: bool) -> Record:
        """Compile and check, or else time what passed its check."""
        # Stock traces its matmul gradient once for each sequence, which takes many minutes.
        backward_too = self.job.workload in (*MAIN, "recsys_x10") and self.job[1:] != ("matmul", "stock")
        moved = {"forward": self.case.moved, "backward": self.case.moved_backward if backward_too else ()}
        for direction in (direction for direction in moved if moved[direction]):
            entry = self.record.setdefault(
                direction, {"bytes": bytes_moved(self.case, self.batch, moved[direction])}
            )
            if "error" in entry:
                continue
            try:
                start = time.perf_counter()
                call = self._call(direction == "backward", check=not timed)
                entry |= (
                    measure(call, self.device)
                    if timed
                    else {"first_call_s": round(time.perf_counter() - start, 2)}
                )
            except Exception as error:
                entry |= failure(self.job, error)
            call = None
        return self.record


def prepare(job: Job, device: torch.device) -> Callable[[], Record]:
    from torch._functorch import config

    config.donated_buffer = False  # The backward pass runs many times on one graph.
    runner = Runner(job, device)
    runner.run(timed=False)

    def timer() -> Record:
        if "OutOfMemoryError" in str(runner.record):  # The other processes held the memory.
            runner.record.clear()
            runner.run(timed=False)
        return runner.run(timed=True)

    return timer
