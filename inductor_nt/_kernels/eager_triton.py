"""Launches a Triton template on real tensors, with no Inductor."""

from __future__ import annotations

import functools
import linecache
from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from .._layout.checks import BAD_OFFSETS
from . import triton_device, triton_helpers
from .eager import Argument, EagerLauncher, Signature, prepare
from .launch import Kernel, Language
from .replay import Launch
from .text import kernel_name, template


class Launcher(EagerLauncher):
    language: Language = "triton"
    launches: list[Launch] | None = None

    def __call__(self, kernel: Kernel) -> list[Tensor]:
        signature, outputs, inputs, integers = prepare(kernel)
        tensors = [*outputs, *inputs]
        reach = max(
            *integers[:2], *[max(x.numel(), x.untyped_storage().nbytes() // x.itemsize) for x in tensors]
        )
        # Half of the range, because masked lanes count past the end.
        function = _build(signature, "tl.int32" if reach < 2**30 else "tl.int64")
        grid, constants = (kernel.items * kernel.blocks,), kernel.constants
        options = {"num_warps": constants["WARPS"], "num_stages": constants.get("STAGES", 1)}
        start = functools.partial(function[grid], **options, sanitize_overflow=False)
        with triton_device.launching_on(inputs[0].device):
            compiled = start(*tensors, *integers)
            if self.launches is not None:
                # The compiled kernel starts without Triton looking at each argument. An interpreter gives none.
                again = start if compiled is None else compiled[grid[0], 1, 1]
                self.launches.append(Launch(again, outputs[: len(kernel.outputs)], tensors, integers))
        return outputs

    def recording(self) -> Launcher:
        recorder = Launcher()
        recorder.launches = []
        return recorder


def _fetch(result: str, operand: Argument, *axes: tuple[str, ...], **_: object) -> str:
    address = " + ".join(f"({axis[0]}) * {stride}" for axis, stride in zip(axes, operand.strides))
    mask = " & ".join(axis[1] for axis in axes if axis[1])
    return f"{result} = tl.load({operand.pointer} + ({address}), {mask}, other=0)"


@functools.cache
def _build(signature: Signature, index_dtype: str) -> Any:
    outputs = [f"{name}_pointer" for name, _ in signature.outputs]
    parameters = [*outputs, *(x.pointer for x in signature.inputs), *signature.integers]
    name, constants = f"inductor_nt_{kernel_name(signature.template)}", dict(signature.constants)
    constants["INDEX_DTYPE"] = index_dtype
    head = f"def {name}({', '.join(parameters)}):"
    head += "".join(f"\n    {constant}: tl.constexpr = {value}" for constant, value in constants.items())

    def store_output(index: tuple[str, str], value: str, mask: str, **_: object) -> str:
        out = outputs[0]
        return (
            f"tl.store({out} + {index[0]} * width + {index[1]}, {value}.to({out}.dtype.element_ty), {mask})"
        )

    source = template(signature.template, "triton").render(
        signature.variables() | constants,
        bad_offsets=repr(BAD_OFFSETS),
        def_kernel=lambda: head,
        value=lambda size: f"tl.full([], {size}, INDEX_DTYPE)",
        pointer=lambda tensor: tensor.pointer,
        stride_of=lambda tensor, dim: tensor.strides[dim],
        output=lambda name=signature.outputs[0][0]: f"{name}_pointer",
        fetch=_fetch,
        store_output=store_output,
    )
    # Triton compiles a function from its source, which it looks up by the name of the file.
    file = f"<{name} {hash(source):x}>"
    linecache.cache[file] = (len(source), None, (source + "\n").splitlines(keepends=True), file)
    scope: dict[str, Any] = {
        "__name__": __name__,
        "tl": tl,
        "libdevice": libdevice,
        "triton_helpers": triton_helpers,
    }
    exec(compile(source, file, "exec", dont_inherit=True), scope)
    # What changes with every batch must not cause a compilation, nor must a size that the kernel ignores.
    changing = [
        name
        for name in signature.integers
        if name.startswith("given_") or name.endswith("_size0") or source.count(name) == 1
    ]
    return triton.jit(scope[name], do_not_specialize=changing, debug="device_assert" in source)
