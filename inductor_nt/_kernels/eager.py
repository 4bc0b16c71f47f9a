"""What the eager launchers share. Sizes and strides are arguments, so one kernel serves every shape."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._layout.sequences import Size
from .launch import Blocks, Kernel


class EagerOperand:
    """A `launch.Operand` that is a real tensor, with any strides."""

    __slots__ = ("bytes_read", "dtype", "size", "tensor", "typical")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.dtype, self.bytes_read = tensor, tensor.dtype, tensor.itemsize
        self.size = self.typical = tensor.shape

    @property
    def width(self) -> int:
        return math.prod(self.size[1:])

    @property
    def streams(self) -> dict[int, int]:
        return {id(self.tensor): self.bytes_read}

    def as_matrix(self) -> EagerOperand:
        return self if len(self.size) == 2 else self.stored([self.size[0], self.width])

    def stored(self, size: Sequence[Size]) -> EagerOperand:
        return EagerOperand(self.tensor.reshape(size))

    def buffer(self) -> Tensor:
        return self.tensor


class EagerLauncher:
    """With `blocks`, plans get those in place of their own, which is how they are timed."""

    operand = EagerOperand

    def __init__(self, blocks: Blocks | None = None) -> None:
        self._blocks = blocks

    def tuned(self, blocks: Blocks, least: int = 1) -> Blocks:
        return self._blocks or blocks


class Argument(NamedTuple):
    """What a template sees in place of a tensor: the names of the kernel's arguments."""

    name: str
    dtype: torch.dtype
    rank: int

    @property
    def pointer(self) -> str:
        return f"{self.name}_pointer"

    @property
    def size(self) -> list[str]:
        return [f"{self.name}_size{dim}" for dim in range(self.rank)]

    @property
    def strides(self) -> list[str]:
        return [f"{self.name}_stride{dim}" for dim in range(self.rank)]

    @property
    def width(self) -> str:
        return " * ".join(self.size[1:]) or "1"


class _Layout(NamedTuple):
    offsets: Argument
    lengths: Argument | None
    batch: str = "given_batch"
    total: str = "given_total"


class Signature(NamedTuple):
    """All that the text of a kernel depends on."""

    template: str
    index_dtypes: tuple[torch.dtype, ...]  # Of the offsets, and of the lengths if there are any.
    outputs: tuple[tuple[str, torch.dtype], ...]
    tensors: tuple[tuple[str, torch.dtype, int], ...]
    absent: tuple[str, ...]
    scalars: tuple[str, ...]
    constants: tuple[tuple[str, Any], ...]
    context: tuple[tuple[str, Any], ...]

    @property
    def layout(self) -> _Layout:
        offsets, *lengths = (Argument(*x, 1) for x in zip(("offsets", "lengths"), self.index_dtypes))
        return _Layout(offsets, lengths[0] if lengths else None)

    @property
    def inputs(self) -> list[Argument]:
        """In the order of `Call.inputs`."""
        return [*filter(None, self.layout[:2]), *(Argument(*x) for x in self.tensors)]

    @property
    def integers(self) -> list[str]:
        """In the order of `Call.integers`."""
        shapes = (name for x in self.tensors for name in (*Argument(*x).size, *Argument(*x).strides))
        return [*self.layout[2:], *(f"given_{name}" for name in self.scalars), *shapes]

    def variables(self) -> dict[str, Any]:
        return {
            **dict(self.context),
            **dict.fromkeys(self.absent),
            **{x[0]: Argument(*x) for x in self.tensors},
            **{name: f"given_{name}" for name in self.scalars},
            "sequences": self.layout,
        }


class Call(NamedTuple):
    signature: Signature
    outputs: list[Tensor]
    inputs: list[Tensor]
    integers: list[int]


def prepare(kernel: Kernel) -> Call:
    """Allocate a kernel's outputs, and list its arguments."""
    sequences = kernel.sequences
    assert sequences is not None
    tensors = {name: x.tensor for name, x in kernel.operands.items()}  # type: ignore[attr-defined]
    tensors.update((name, x) for name, x in kernel.buffers.items() if x is not None)
    layout = [x.contiguous() for x in sequences.tensors]
    integers = [sequences.batch, sequences.total, *kernel.scalars.values()]
    for x in tensors.values():
        integers += (*x.shape, *x.stride())
    signature = Signature(
        kernel.template,
        tuple([x.dtype for x in layout]),
        tuple([(name, x.dtype) for name, x in (*kernel.outputs.items(), *kernel.updates.items())]),
        tuple([(name, x.dtype, x.dim()) for name, x in tensors.items()]),
        tuple([name for name, x in kernel.buffers.items() if x is None]),
        tuple(kernel.scalars),
        tuple(kernel.constants.items()),
        tuple(kernel.context.items()),
    )
    outputs = [sequences.offsets.new_empty(size, dtype=dtype) for size, dtype in kernel.outputs.values()]
    return Call(signature, [*outputs, *kernel.updates.values()], [*layout, *tensors.values()], integers)
