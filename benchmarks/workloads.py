"""The batches that the ops are timed on. On the CPU they are float32 and have an eighth of the sequences."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


def _heavy_tail(batch: int, longest: int) -> Tensor:
    return torch.empty(batch).log_normal_(5.0, 1.0).clamp(1, longest).long()


def _uniform(low: int) -> Callable[[int, int], Tensor]:
    return lambda batch, longest: torch.randint(low, longest + 1, (batch,))


class Workload(NamedTuple):
    batch: int
    longest: int
    width: int
    draw: Callable[[int, int], Tensor]
    dynamic: bool = False


MAIN = {
    "recsys": Workload(2048, 2048, 128, _heavy_tail),
    "nlp": Workload(256, 512, 1024, _uniform(1)),
}
ODD = {
    **{f"width_{width}": Workload(2048, 2048, width, _heavy_tail) for width in (1, 3, 64, 200)},
    "one_giant": Workload(64, 100_000, 128, lambda batch, longest: _uniform(1)(batch, 32)),
    "many_short": Workload(100_000, 8, 128, _uniform(0)),
    "dynamic": MAIN["recsys"]._replace(dynamic=True),
    "recsys_x10": Workload(20_480, 2048, 128, _heavy_tail),
}
WORKLOADS = MAIN | ODD
COLUMNS = 128  # Of the dense operand of a matmul.


class Batch:
    def __init__(self, workload: Workload, device: torch.device) -> None:
        torch.manual_seed(0)
        self.size = workload.batch // (8 if device.type == "cpu" else 1)
        self.longest, self.width, self.device = workload.longest, workload.width, device
        self.dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
        lengths = workload.draw(self.size, self.longest)
        lengths[0] = self.longest
        self.lengths: list[int] = lengths.tolist()
        self.total = sum(self.lengths)
        self.offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).to(device)

    def shape(self, operand: str) -> tuple[int, ...]:
        return {
            "values": (self.total, self.width),
            "others": (self.total, self.width),
            "padded": (self.size, self.longest, self.width),
            "weights": (self.size, self.longest),
            "query": (self.size, 1, self.width),
            "matrix": (self.size, self.width, COLUMNS),
            "product": (self.total, COLUMNS),
        }[operand]

    def random(self, operand: str) -> Tensor:
        scale = self.width**-0.5 if operand in ("query", "matrix") else 1
        return torch.empty(self.shape(operand), dtype=self.dtype, device=self.device).normal_(0, scale)

    def bytes(self, operand: str) -> int:
        return torch.Size(self.shape(operand)).numel() * self.dtype.itemsize
