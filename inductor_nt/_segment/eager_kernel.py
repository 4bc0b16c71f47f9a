"""Launches a Triton template on real tensors, with no Inductor. Sizes and strides are arguments of the kernel."""

from __future__ import annotations

import functools
import linecache
import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._kernels import triton_device
from .._layout.checks import BAD_OFFSETS
from . import triton_helpers
from .text import TRITON


class Sequences(NamedTuple):
    """`offsets` and `lengths` are contiguous. There is at least one sequence."""

    offsets: Tensor
    lengths: Tensor | None
    total: int

    @property
    def batch(self) -> int:
        return self.offsets.shape[0] - 1

    @property
    def mean_length(self) -> int:
        return math.ceil(self.total / self.batch)


class Operand:
    """A fold or a scan takes two dims, with any strides."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.dtype, self.device = tensor, tensor.dtype, tensor.device
        self.size = self.typical = tensor.shape
        self.width, self.bytes_read = self.size[-1], tensor.element_size()


def kernel(
    template: str,
    programs: int,
    size: Sequence[int],
    dtype: torch.dtype,
    sequences: Sequences,
    operands: dict[str, Any],
    constants: dict[str, Any],
    **context: Any,
) -> Tensor:
    """A `launches.Kernel`. An operand may also be an int."""
    out = sequences.offsets.new_empty(size, dtype=dtype)
    batch = sequences.batch
    arguments, reach = [out, *sequences, batch], max(sequences.total, batch, out.numel())
    ranks: list[tuple[str, int | None]] = []
    for name, operand in operands.items():
        if isinstance(operand, int):
            arguments.append(operand)
            ranks.append((name, None))
            continue
        x = operand.tensor if isinstance(operand, Operand) else operand
        strides = x.stride()
        arguments += (x, *x.shape[1:], *strides)
        ranks.append((name, len(strides)))
        reach = max(reach, x.numel(), x.untyped_storage().nbytes() // x.itemsize)
    # Half of the range, because masked lanes count past the end.
    index_dtype = "tl.int32" if reach < 2**30 else "tl.int64"
    function = _build(
        template,
        sequences.lengths is not None,
        tuple(ranks),
        (*constants.items(), ("INDEX_DTYPE", index_dtype)),
        tuple(context.items()),
    )
    with triton_device.launching_on(out.device):
        function[(programs,)](
            *arguments,
            num_warps=constants["WARPS"],
            num_stages=constants.get("STAGES", 1),
            sanitize_overflow=False,
        )
    return out


def _names(name: str, rank: int) -> Any:
    """What a template sees in place of an operand: the names of the kernel's arguments."""
    size = [None, *(f"{name}_size{dim}" for dim in range(1, rank))]
    strides = [f"{name}_stride{dim}" for dim in range(rank)]
    return SimpleNamespace(pointer=f"{name}_pointer", size=size, width=size[-1], strides=strides)


def _fetch(result: str, operand: Any, *axes: tuple[str, ...], **_: object) -> str:
    address = " + ".join(f"({axis[0]}) * {stride}" for axis, stride in zip(axes, operand.strides))
    mask = " & ".join(axis[1] for axis in axes if axis[1])
    return f"{result} = tl.load({operand.pointer} + ({address}), {mask}, other=0)"


def _store_output(index: tuple[str, str], value: str, mask: str, **_: object) -> str:
    return f"tl.store(out + {index[0]} * width + {index[1]}, {value}.to(out.dtype.element_ty), {mask})"


@functools.cache
def _build(
    template: str,
    has_lengths: bool,
    ranks: tuple[tuple[str, int | None], ...],
    constants: tuple[tuple[str, Any], ...],
    context: tuple[tuple[str, Any], ...],
) -> Any:
    operands = {name: f"given_{name}" if rank is None else _names(name, rank) for name, rank in ranks}
    parameters = ["out", "given_offsets", "given_lengths", "given_total", "given_batch"]
    for x in operands.values():
        parameters += [x] if isinstance(x, str) else [x.pointer, *x.size[1:], *x.strides]
    name = "inductor_nt_" + template.partition(".")[0]
    head = f"def {name}({', '.join(parameters)}):"
    head += "".join(f"\n    {constant}: tl.constexpr = {value}" for constant, value in constants)
    source = TRITON.get_template(template).render(
        **operands,
        **dict(constants + context),
        sequences=SimpleNamespace(
            offsets=SimpleNamespace(pointer="given_offsets"),
            lengths=SimpleNamespace(pointer="given_lengths") if has_lengths else None,
            batch="given_batch",
            total="given_total",
        ),
        bad_offsets=repr(BAD_OFFSETS),
        def_kernel=lambda: head,
        value=lambda size: f"tl.full([], {size}, INDEX_DTYPE)",
        pointer=lambda tensor: tensor.pointer,
        output=lambda: "out",
        fetch=_fetch,
        store_output=_store_output,
    )
    # Triton compiles a function from its source, which it looks up by the name of the file.
    file = f"<{name} {hash(source):x}>"
    linecache.cache[file] = (len(source), None, (source + "\n").splitlines(keepends=True), file)
    scope: dict[str, Any] = {"__name__": __name__, "tl": tl, "triton_helpers": triton_helpers}
    exec(compile(source, file, "exec", dont_inherit=True), scope)
    return triton.jit(scope[name], do_not_specialize=["given_total", "given_batch"], debug=True)
