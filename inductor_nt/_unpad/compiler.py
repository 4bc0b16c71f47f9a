"""How the graphs that we build are compiled, given the user's options."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule

from .._ops.layouts import bucket_size


def own_frame(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo keeps its cache, and counts recompilations, on a code object. This gives `function` its own."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    call.__code__ = call.__code__.replace()
    return call


@dataclass(frozen=True)
class Compiler:
    backend: Any = "inductor"
    mode: str | None = None
    options: dict[str, Any] | None = None

    @property
    def rounds_rows(self) -> bool:
        uses_graphs = self.mode in ("reduce-overhead", "max-autotune") or self.backend == "cudagraphs"
        return uses_graphs or bool((self.options or {}).get("triton.cudagraphs"))

    def rows_for(self, kept: int, positions: int) -> int:
        """N. A CUDA graph is recorded for each, so then there are few."""
        return min(bucket_size(kept), positions) if self.rounds_rows else kept

    def model(self, module: GraphModule) -> Callable[..., Any]:
        return torch.compile(own_frame(module.forward), fullgraph=True, dynamic=True, **vars(self))

    def check(self, module: GraphModule, device: torch.device) -> Callable[..., Any]:
        """On a GPU the checks would be many small launches. On the CPU they cost less than their compilation."""
        if self.backend != "inductor" or device.type == "cpu":
            return module.forward
        return torch.compile(own_frame(module.forward), fullgraph=True, dynamic=True)

    def stock(self, captured: GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
        """What ``torch.compile`` would do with a graph that Dynamo has just captured."""
        if self.backend == "inductor":
            return torch._TorchCompileInductorWrapper(self.mode, self.options, True)(captured, example_inputs)
        return torch._TorchCompileWrapper(self.backend, self.mode, self.options, True)(
            captured, example_inputs
        )
