"""What each back end provides, and which one serves a device."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol, cast

import torch
from torch._inductor import config

from inductor_nt._plugin.patches import import_feature

from ..ir.builder import Node
from ..ir.registry import Decline

if TYPE_CHECKING:
    from inductor_nt._segment.folds import Fold

    from ..ir.operand import Operand
    from ..ir.sequences import Sequences


class Backend(Protocol):
    """No size passed to these is known to be 0, though a data-dependent one may turn out to be.

    Each kernel checks the offsets, and stays within its buffers whatever they hold.
    """

    def check(self, sequences: Sequences) -> None:
        """Only check the offsets. For back ends whose pointwise kernels cannot: the CPU."""

    def row_ids(self, sequences: Sequences) -> Node:
        """(N,) int32: each row's sequence, or -1."""

    def reduce(self, values: Operand, sequences: Sequences, fold: Fold, dtype: torch.dtype) -> Node:
        """(N, ...) -> (B, ...) of `dtype`, or (2, B, ...) for a paired fold. Trailing dims may be merged."""

    def softmax(self, values: Operand, sequences: Sequences, log: bool) -> Node | None:
        """(N, ...) -> (N, ...), in memory. None where a fold and a pointwise op do as well."""

    def cumsum(self, values: Operand, sequences: Sequences, reverse: bool) -> Node:
        """(N, ...) -> (N, ...)"""

    def matmul(self, values: Operand, dense: Operand, sequences: Sequences) -> Node:
        """(N, H, K), (B, H, K, E) -> (N, H, E)"""

    def contract(self, left: Operand, right: Operand, sequences: Sequences) -> Node:
        """(N, H, K), (N, H, E) -> (B, H, K, E)"""


# Device type -> its module, and the code generator that Inductor must be using there.
_BACKENDS = {
    "cpu": (".cpp", lambda: config.cpu_backend == "cpp"),
    "cuda": (".triton", lambda: config.cuda_backend == "triton"),
    "xpu": (".triton", lambda: True),
    "mps": (".metal", lambda: True),
}


def backend_for(device: torch.device) -> Backend:
    if device.type not in _BACKENDS or not _BACKENDS[device.type][1]():
        raise Decline(f"there are no segment kernels for the code generator in use on {device.type}")
    module = import_feature(f"{__package__}{_BACKENDS[device.type][0]}")
    if module is None:
        raise Decline(f"this torch lacks a name that the segment kernels for {device.type} need")
    return cast(Backend, module)
