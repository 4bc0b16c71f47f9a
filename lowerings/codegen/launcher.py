"""Runs a plan while compiling: picks the device's code generator, and hands it each kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch._inductor import config

from inductor_nt._kernels.launch import Blocks, Buffer, Decline, Kernel, Language, Plan
from inductor_nt._layout.sequences import Sequences
from inductor_nt._plugin.patches import import_feature

from ..ir.operand import GraphOperand
from . import autotune

# Device type -> its language, and whether Inductor is generating that language there.
_LANGUAGES: dict[str, tuple[Language, Callable[[], bool]]] = {
    "cpu": ("cpp", lambda: config.cpu_backend == "cpp"),
    "cuda": ("triton", lambda: config.cuda_backend == "triton"),
    "xpu": ("triton", lambda: True),
    "mps": ("metal", lambda: True),
}


class GraphLauncher:
    """A `launch.Launcher`. Making one declines where there is no code generator."""

    def __init__(self, device: torch.device, tune: Callable[[Blocks, int], Blocks] | None = None) -> None:
        if device.type not in _LANGUAGES or not _LANGUAGES[device.type][1]():
            raise Decline(f"there are no jagged kernels for the code generator in use on {device.type}")
        self.language: Language = _LANGUAGES[device.type][0]
        generator = import_feature(f"{__package__}.{self.language}")
        if generator is None:
            raise Decline(f"this torch lacks a name that the jagged kernels for {device.type} need")
        self._generator: ModuleType = generator
        self._tune = tune

    def __call__(self, kernel: Kernel) -> list[Buffer]:
        return self._generator.add_node(kernel)

    def operand(self, buffer: Buffer) -> GraphOperand:
        return GraphOperand(buffer)

    def tuned(self, blocks: Blocks, least: int = 1) -> Blocks:
        return blocks if self._tune is None else self._tune(blocks, least)


def run(plan: Plan, sequences: Sequences, operands: Sequence[GraphOperand] = (), **options: Any) -> Any:
    def tune(blocks: Blocks, least: int) -> Blocks:
        return autotune.search(plan, blocks, least, sequences, operands, options)

    launch = GraphLauncher(sequences.device, tune if autotune.is_wanted(sequences.device) else None)
    return plan(launch, sequences, *operands, **options)
