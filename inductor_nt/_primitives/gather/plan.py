"""A gather as a kernel of its own, for eager mode. Compiled code has Pointwise IR in its place."""

from __future__ import annotations

from torch import Tensor

from ..._kernels.launch import Launcher
from ..._layout.sequences import Sequences
from ..padding.plan import as_words, move_kernel


def eager_gather(launch: Launcher, numbers: Sequences, bits: Tensor) -> Tensor:
    """(N, width) integers -> (M, width), in Triton."""
    words = as_words(bits)
    kernel = move_kernel("gather/gather", numbers, numbers.offsets.shape[0], words)
    kernel.operands = {"values": launch.operand(words)}
    return launch(kernel)[0].view(bits.dtype)
