"""Launches a Metal template on real tensors, with no Inductor."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import metal_text
from .eager import Argument, EagerLauncher, Signature, prepare
from .launch import Kernel, Language
from .metal_text import TYPES
from .text import kernel_name, template

_built: dict[Signature, Any] = {}


class Launcher(EagerLauncher):
    language: Language = "metal"

    def __call__(self, kernel: Kernel) -> list[Tensor]:
        signature, outputs, inputs, integers = prepare(kernel)
        if signature not in _built:
            _built[signature] = getattr(
                compile_shader(_source(kernel, signature)), kernel_name(kernel.template)
            )
        threads = kernel.constants["THREADS"]
        _built[signature](
            *outputs,
            *inputs,
            integers,
            threads=[threads, max(kernel.blocks, 1), max(kernel.items, 1)],
            group_size=[threads, 1, 1],
            error_buf_idx=len(outputs) + len(inputs) + 1,
        )
        return outputs


def compile_shader(source: str) -> Any:
    return torch.mps.compile_shader(f"#include <metal_stdlib>\n{source}")


def _fetch(result: str, operand: Argument, *axes: str, **_: object) -> str:
    address = " + ".join(f"({axis}) * {stride}" for axis, stride in zip(axes, operand.strides))
    return f"{{ {result} = static_cast<decltype({result})>({operand.pointer}[{address}]); }}"


def _source(kernel: Kernel, signature: Signature) -> str:
    body = template(kernel.template, "metal").render(
        metal_text.variables(kernel) | signature.variables(),
        value=str,
        pointer=lambda name, x: f"device const {TYPES[x.dtype]}* {name} = {x.pointer};",
        stride_of=lambda x, dim: x.strides[dim],
        fetch=_fetch,
    )
    inputs = (f"device const {TYPES[x.dtype]}* {x.pointer}" for x in signature.inputs)
    return metal_text.source(kernel, body, inputs, signature.integers)
