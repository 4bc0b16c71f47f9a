"""The launch protocol, which is the same for every back end, in eager mode and compiled.

A plan says which kernels a primitive runs. It calls a launcher once for each. In eager mode the launcher runs
the kernel at once, and while compiling it adds a node to the graph.

A template sees its operands, buffers, scalars, constants and context by name, and `sequences`. Its launcher
gives it these hooks, which return text:

========================  =====================================================================
``fetch(name, operand)``  sets a variable to elements of an operand; the axes differ by language
``pointer(buffer)``       the address of a buffer, or of the offsets or lengths
``stride_of(buffer, i)``  one of its strides
``value(size)``           a size, or one of the scalars
``output(name)``          the address of an output, by default the first
========================  =====================================================================
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import torch

from .._layout.sequences import Sequences, Size

Language = Literal["triton", "cpp", "metal"]
Blocks = dict[str, int]
Buffer = Any  # A tensor in eager mode, and an IR node while compiling.


class Decline(Exception):
    """The kernels cannot take this call, so the primitive's ATen form does. The message is the reason."""


class Operand(Protocol):
    """A tensor that a kernel reads through ``fetch``. Compiled, its producer is evaluated right there."""

    @property
    def size(self) -> Sequence[Size]: ...

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def width(self) -> Size:
        """The number of elements in a row."""

    @property
    def bytes_read(self) -> int:
        """To produce one element, at most. Single numbers do not count."""

    @property
    def streams(self) -> Mapping[Any, int]:
        """Those bytes, for each buffer that is as large as the operand. The others tend to stay in a cache."""

    @property
    def typical(self) -> Sequence[int]:
        """The size when the graph was traced. For choosing blocks, never for correctness."""

    def as_matrix(self) -> Operand:
        """For a kernel that fetches by row and column, whatever the number of dims."""

    def stored(self, size: Sequence[Size]) -> Operand:
        """Reshaped, and computed beforehand, for a kernel that reads each element many times."""

    def buffer(self) -> Buffer:
        """The memory of one that is `stored`, for a kernel that needs addresses."""


class Output(NamedTuple):
    """A new contiguous tensor."""

    size: Sequence[Size]
    dtype: torch.dtype


@dataclass(slots=True)
class Kernel:
    """One launch. It checks the offsets, and stays within its buffers whatever they hold."""

    template: str  # "reduce/fold_tiles" is _primitives/reduce/fold_tiles.<language>.jinja.
    sequences: Sequences | None  # With none, it is compiled C++ or Triton, for the device of its operands.
    outputs: Mapping[str, Output]
    operands: Mapping[str, Operand] = field(default_factory=dict)
    # Triton starts items x blocks programs, and Metal as many threadgroups. C++ shares out its own work.
    items: Size = 1
    blocks: Size = 1
    # Known when the kernel is built. WARPS and STAGES on Triton, and THREADS on Metal, also shape the launch.
    constants: Mapping[str, Any] = field(default_factory=dict)
    context: Mapping[str, Any] = field(default_factory=dict)  # For Jinja alone. Each value is hashable.
    buffers: Mapping[str, Buffer | None] = field(default_factory=dict)  # Read by pointer.
    updates: Mapping[str, Buffer] = field(
        default_factory=dict
    )  # Outputs of an earlier kernel, and of this one.
    scalars: Mapping[str, Size] = field(default_factory=dict)  # Integers, known only when the kernel runs.
    fuse_consumers: bool = False  # The template writes its one output through the hook for that.
    raises: type[Exception] = RuntimeError  # How an error from compiled C++ arrives in Python.


class Launcher(Protocol):
    @property
    def language(self) -> Language: ...

    def __call__(self, kernel: Kernel) -> list[Buffer]:
        """The kernel's outputs, and then its updates, in order."""

    def operand(self, buffer: Buffer) -> Operand:
        """An output, for a later kernel to read."""

    def tuned(self, blocks: Blocks, least: int = 1) -> Blocks:
        """`blocks`, or under ``max-autotune`` the fastest of their neighbours with ROWS and COLUMNS >= `least`."""


class Plan(NamedTuple):
    """For each language, a function of (launcher, sequences, *operands, **options) that returns the result.

    No size is known to be 0, though a data-dependent one may turn out to be.
    """

    triton: Callable[..., Any] | None = None
    cpp: Callable[..., Any] | None = None
    metal: Callable[..., Any] | None = None

    def __call__(self, launch: Launcher, sequences: Sequences, *operands: Any, **options: Any) -> Any:
        if (function := getattr(self, launch.language)) is None:
            raise Decline(f"it has no kernel in {launch.language}")
        return function(launch, sequences, *operands, **options)
