"""Runs a custom ``autograd.Function``, or a turn of a loop over experts, that has been written down as ATen ops.

The program is made of literals, so that equal layers compare equal and a back end's cache key holds it.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

# The name of a result, the op's name, its arguments, and its keywords as pairs. A name starts with "%".
Step = tuple[str, str, tuple[Any, ...], tuple[tuple[str, Any], ...]]
GRADIENT = "%gradient"


def custom_function(
    forward: Sequence[Step],
    result: str,
    backward: Sequence[Step],
    gradients: Sequence[str | None],
    *given: Any,
) -> Tensor:
    """The values `given` are named %0, %1 and so on, and `gradients` names the gradient of each."""
    return _Function.apply((forward, result, backward, gradients), *given)


def selected(steps: Sequence[Step], *given: Any) -> Tensor:
    """The result of the last step."""
    return _run(steps, {f"%{number}": x for number, x in enumerate(given)})[steps[-1][0]]


def _is_name(x: Any) -> bool:
    return isinstance(x, str) and x.startswith("%")


def _run(steps: Sequence[Step], values: dict[str, Any]) -> dict[str, Any]:
    for name, op, args, keywords in steps:
        args, keywords = map_aggregate((args, keywords), lambda x: values[str(x)] if _is_name(x) else x)
        function = operator.getitem if op == "getitem" else operator.attrgetter(op)(torch.ops)
        values[name] = function(*args, **dict(keywords))
    return values


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, program: Any, *given: Any) -> Tensor:
        forward, result, ctx.steps, ctx.gradients = program
        values = _run(forward, {f"%{number}": x for number, x in enumerate(given)})
        read: list[Any] = []
        map_aggregate((ctx.steps, ctx.gradients), read.append)
        kept = {name: values[name] for name in read if _is_name(name) and name in values}
        ctx.names = [name for name, x in kept.items() if isinstance(x, Tensor)]
        ctx.save_for_backward(*map(kept.pop, ctx.names))
        ctx.numbers = kept
        return values[result]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        values = _run(ctx.steps, dict(zip(ctx.names, ctx.saved_tensors)) | ctx.numbers | {GRADIENT: gradient})
        return None, *(name and values[name] for name in ctx.gradients)
