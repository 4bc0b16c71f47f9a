"""A head and its loss, a few rows at a time. Each chunk gives its gradients at once, so no logits are ever stored."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from . import runtime
from .modes import Modes, saving_unseen

# With fewer classes, the logits are no larger than what a layer stores.
LEAST_CLASSES = 8192
# Logits in a chunk. Each chunk also adds to the weight's gradient, which on a GPU takes as long as many rows do.
LOGITS = {"cpu": 1 << 25}
LOGITS_ELSEWHERE = 1 << 28


class Head(NamedTuple):
    nodes: list[Node]  # The last is a sum over rows.
    split: dict[Node, int]  # The operands that have rows, and in which dim.
    rows: Node  # Their number.
    classes: int


def is_worthwhile(classes: int, dtype: torch.dtype) -> bool:
    """Gradients in float16 need the scale of the loss, which is not known before the backward pass."""
    return classes >= LEAST_CLASSES and dtype != torch.float16


class Chunked:
    """Stands for the compiled part that holds a head."""

    def __init__(self, compiled: Any, head: Head) -> None:
        self.compiled, self.integers, self._classes = compiled, compiled.integers, head.classes
        inputs = compiled.piece.inputs
        self._count = inputs.index(head.rows)
        self._split = {inputs.index(x): (dim, x.meta.get("order")) for x, dim in head.split.items()}

    def run(self, args: list[Any]) -> Sequence[Tensor]:
        wanted = [at for at, x in enumerate(args) if getattr(x, "requires_grad", False)]
        if torch.is_grad_enabled() and wanted:
            return [_WithGradients.apply(self, args, wanted, *(args[at] for at in wanted))]
        return [self.total(args, ())[0]]

    def total(self, args: list[Any], wanted: Sequence[int]) -> tuple[Tensor, dict[int, Tensor]]:
        """The loss, and the gradients of those wanted arguments that have one."""
        losses, parts = [], defaultdict[int, list[Tensor]](list)
        for given in self._chunks(args):
            for at in wanted:
                given[at] = given[at].detach().requires_grad_()
            with torch.set_grad_enabled(bool(wanted)), saving_unseen():
                (loss,) = self.compiled.run(given)
            losses.append(loss.detach())
            leaves = [given[at] for at in wanted]
            grads = torch.autograd.grad(loss, leaves, allow_unused=True) if loss.requires_grad else ()
            for at, grad in zip(wanted, grads):
                if grad is not None and (at in self._split or at not in parts):
                    parts[at].append(grad)
                elif grad is not None:
                    parts[at][0] += grad
        whole = {at: torch.cat(own, self._split[at][0]) if own[1:] else own[0] for at, own in parts.items()}
        return torch.stack(losses).sum(), whole

    def _chunks(self, args: list[Any]) -> Iterator[list[Any]]:
        count, device = args[self._count], args[min(self._split)].device
        number = -(-count // max(LOGITS.get(device.type, LOGITS_ELSEWHERE) // self._classes, 4))
        for start, stop in itertools.pairwise(count * chunk // number for chunk in range(number + 1)):
            given = [*args[: self._count], stop - start, *args[self._count + 1 :]]
            for at, (dim, order) in self._split.items():
                own = args[at].narrow(dim, start, stop - start)
                given[at] = runtime.in_order(own, order or range(own.dim()))
            yield given


class _WithGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, chunked: Chunked, args: list[Any], wanted: list[int], *tensors: Tensor) -> Tensor:
        total, grads = chunked.total(args, wanted)
        ctx.chunked, ctx.wanted, ctx.found = chunked, wanted, list(grads)
        ctx.others = [None if at in wanted else x for at, x in enumerate(args)]
        ctx.modes = Modes.now(total.device.type)._replace(grad=True)
        ctx.save_for_backward(*tensors, *grads.values())
        if not grads:
            ctx.mark_non_differentiable(total)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        saved, count = ctx.saved_tensors, len(ctx.wanted)
        if not torch.is_grad_enabled():
            found = dict(zip(ctx.found, saved[count:]))
            return None, None, None, *(found[at] * grad if at in found else None for at in ctx.wanted)
        # A gradient of the gradient needs the logits after all.
        given = dict(enumerate(ctx.others)) | {at: x.view_as(x) for at, x in zip(ctx.wanted, saved)}
        with ctx.modes.entered():
            (total,) = ctx.chunked.compiled.run(list(given.values()))
        leaves = [given[at] for at in ctx.wanted]
        return (
            None,
            None,
            None,
            *torch.autograd.grad(total, leaves, grad, create_graph=True, allow_unused=True),
        )
