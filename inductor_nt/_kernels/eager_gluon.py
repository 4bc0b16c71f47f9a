"""Launches a Gluon template on real tensors. Gluon is Triton's lower level, where a kernel orders its own copies.

A template names Gluon's language `tl`, so that it can use the macros of the Triton templates. It has their hooks, and:

==========================================================  ====================================================
``define(name, parameters)``                                starts a function that also takes ``arguments``
``barrier``                                                 waits for the warps of one group
``allocate_rows(buffer, count)``                            shared memory for so many of a buffer's boxes
``copy_rows(buffer, row, count, head, barrier, target)``    starts to copy a box, with zeros after `count` rows
``write_rows(output, row, count, head, source)``            starts to copy `count` rows of a box out
==========================================================  ====================================================
"""

from __future__ import annotations

import functools
import linecache
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.tools.ragged_tma import create_ragged_descriptor

from . import triton_device
from .eager import Argument, Signature, prepare
from .launch import Kernel
from .text import TEMPLATES, kernel_name

Box = tuple[int, int]  # The rows and columns of one copy, from one head of a (rows, heads, width) tensor.

_SCOPE = {"__name__": __name__, "gluon": gluon, "tl": gl, "hopper": hopper, "mbarrier": hopper.mbarrier}
_BARRIER = "tl.barrier()" if hasattr(gl, "barrier") else "tl.thread_barrier()"  # Renamed in Triton 3.7.


_LAYOUT = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=5)
_END = 2**30  # Of the dim in which a ragged descriptor's rows lie.


# Three groups of four warps share all registers. The group that starts the kernel gives most of its own away.
_OPTIONS = {"num_warps": 4, "maxnreg": 168, "sanitize_overflow": False}
_compiled: dict[Any, Any] = {}  # Triton's look at each argument would cost the host more than the launch.


@functools.lru_cache(maxsize=256)
def _geometry(row: torch.Size, strides: tuple[int, ...], box: Box) -> dict[str, Any]:
    """The copy engine gives zeros past the end of a dim. Triton's ragged descriptors put any sequence's end there:
    entry (_END, end, head, _END - n) is row ``end - n``. They do not depend on the number of rows."""
    like = torch.empty_strided((1, *row), strides, dtype=torch.float16, device="meta")
    ragged = create_ragged_descriptor(like.transpose(0, 1), [1, *box], ragged_dim=1)
    return vars(TensorDescriptor(like, ragged.shape, ragged.strides, ragged.block_shape, _LAYOUT))


def describe(x: Tensor, box: Box) -> TensorDescriptor:
    descriptor = object.__new__(TensorDescriptor)  # Its checks are slow too.
    vars(descriptor).update(_geometry(x.shape[1:], x.stride(), box), base=x)
    return descriptor


def launch(kernel: Kernel, boxes: Mapping[str, Box]) -> list[Tensor]:
    """The kernel's outputs, and then its updates. It only copies the tensors in `boxes`. Its scalars have 32 bits."""
    signature, outputs, inputs, integers = prepare(kernel)
    function, device = _build(signature, tuple(boxes.items())), inputs[0].device
    names = [*(name for name, _ in signature.outputs), *(x.name for x in signature.inputs)]
    given = [describe(x, boxes[name]) if name in boxes else x for name, x in zip(names, (*outputs, *inputs))]
    arguments, grid = (*given, *integers[: 2 + len(signature.scalars)]), (kernel.items, 1, 1)
    with triton_device.launching_on(device):
        if (compiled := _compiled.get((function, device))) is None:
            _compiled[function, device] = function[grid](*arguments, **_OPTIONS)
        else:
            compiled[grid](*arguments)
    return outputs


@functools.cache
def _build(signature: Signature, boxes: tuple[tuple[str, Box], ...]) -> Any:
    numbers = signature.integers[: 2 + len(signature.scalars)]
    pointers = [*(f"{name}_pointer" for name, _ in signature.outputs), *(x.pointer for x in signature.inputs)]
    arguments, box_of = ", ".join([*pointers, *numbers]), dict(boxes)
    name = f"inductor_nt_hopper_{kernel_name(signature.template)}"
    constants = dict(signature.constants, INDEX_DTYPE="tl.int32")
    defines = "".join(f"\n    {constant}: tl.constexpr = {value}" for constant, value in constants.items())

    def place(name: str, row: str, count: str, head: str) -> str:
        count = f"tl.minimum(tl.maximum({count}, 0), {box_of[name][0]})"
        return f"{name}_pointer, [{_END}, {row} + {count}, {head}, {_END} - {count}, 0]"

    def copy_rows(x: Argument, row: str, count: str, head: str, barrier: str, target: str) -> str:
        return (
            f"hopper.tma.async_copy_global_to_shared({place(x.name, row, count, head)}, {barrier}, {target})"
        )

    def write_rows(name: str, row: str, count: str, head: str, source: str) -> str:
        return f"hopper.tma.async_copy_shared_to_global({place(name, row, count, head)}, {source})"

    def allocate_rows(x: Argument, count: str) -> str:
        shape = ", ".join(map(str, (count, 1, 1, 1, *box_of[x.name])))
        return f"tl.allocate_shared_memory({x.pointer}.dtype, [{shape}], {x.pointer}.layout)"

    source = TEMPLATES.get_template(f"{signature.template}.gluon.jinja").render(
        signature.variables() | constants,
        arguments=arguments,
        barrier=_BARRIER,
        def_kernel=lambda: f"def {name}({arguments}):{defines}",
        define=lambda function, own: f"@gluon.jit\ndef {function}({own}, {arguments}):{defines}",
        value=lambda size: f"{size}.to(INDEX_DTYPE)",
        pointer=lambda tensor: tensor.pointer,
        output=lambda name: f"{name}_pointer",
        allocate_rows=allocate_rows,
        copy_rows=copy_rows,
        write_rows=write_rows,
    )
    file = f"<{name} {hash(source):x}>"
    linecache.cache[file] = (len(source), None, (source + "\n").splitlines(keepends=True), file)
    scope = dict(_SCOPE)
    exec(compile(source, file, "exec", dont_inherit=True), scope)
    plain = [pointer for pointer in pointers if pointer.removesuffix("_pointer") not in box_of]
    return gluon.jit(scope[name], do_not_specialize=[*plain, *numbers])
