"""Compiled models with NJTs under ``DistributedDataParallel``.

Dynamo cuts a graph into one piece per gradient bucket, so that all-reduces can overlap the backward pass. An
NJT does not survive such a cut, so any model with more than one bucket fails to compile. We keep these graphs
whole.
"""

from __future__ import annotations

from typing import Any

import torch
from torch._dynamo.backends import distributed

from .._plugin import decisions
from .._plugin.patches import Patches


def install(patches: Patches) -> None:
    split_and_compile = distributed.DDPOptimizer.compile_fn

    def compile_fn(self: Any, gm: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        values = (node.meta.get("example_value") for node in gm.graph.nodes)
        if not any(isinstance(value, torch.Tensor) and value.layout == torch.jagged for value in values):
            return split_and_compile(self, gm, *args, **kwargs)
        decisions.declined(
            "DistributedDataParallel", "a graph with an NJT is not split into gradient buckets"
        )
        return self.backend_compile_fn(gm, *args, **kwargs)

    patches.set_attribute(distributed.DDPOptimizer, "compile_fn", compile_fn)
