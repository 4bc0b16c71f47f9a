"""A gather as a kernel of its own, for eager mode. Compiled code has Pointwise IR in its place."""

from __future__ import annotations

from torch import Tensor

from ..._kernels.launch import Launcher
from ..._layout.sequences import Sequences
from ..padding.plan import _as_words, _move


def eager_gather(launch: Launcher, numbers: Sequences, bits: Tensor) -> Tensor:
    """(N, width) integers -> (M, width), in Triton."""
    words = _as_words(bits)
    kernel = _move("gather/gather", numbers, numbers.offsets.shape[0], words)
    kernel.operands = {"values": launch.operand(words)}
    return launch(kernel)[0].view(bits.dtype)
