"""Runs a function on each sequence in turn, as one node of a graph. It reads the offsets on the host.

A jagged operand is given as its values, rows first. `offsets` and `lengths` have an entry for each of those, in order.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet

from ..._layout.checks import checked_bounds
from ..library import define
from .call import Call


def as_list(result: Any) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else list(result)


def probed(call: Call, tensors: Sequence[Tensor], length: int) -> Any:
    """The result for one sequence of this length, from stand-ins with no contents. It needs a fake mode."""

    def stand_in(x: Tensor, dim: int | None) -> Tensor:
        shape = list(x.shape) if dim is None else [1, *x.shape[1:]]
        if dim:
            shape.insert(dim, length)
        return torch.empty(shape, dtype=x.dtype, device=x.device)

    return call.run(list(map(stand_in, tensors, call.dims)))


def _fake(text: str, tensors: list[Tensor], offsets: list[Tensor], lengths: list[Tensor]) -> list[Tensor]:
    call, batch, outputs = Call.parse(text), lengths[0].shape[0], []
    for piece, dim in zip(as_list(probed(call, tensors, call.probes[0])), call.results):
        if dim is None:
            outputs.append(piece.new_empty(batch, *piece.shape[1:]))
        else:
            total = torch.library.get_ctx().new_dynamic_size()
            outputs.append(piece.new_empty(total, *piece.shape[1:dim], *piece.shape[dim + 1 :]))
    return [*outputs, lengths[0].new_empty(len(outputs), batch + 1, dtype=torch.int64)]


def _operands(
    call: Call, tensors: Sequence[Tensor], offsets: list[Tensor], lengths: list[Tensor]
) -> Iterator[Sequence[Tensor]]:
    """For each tensor, its part in each call."""
    layouts, batch = zip(offsets, lengths), lengths[0].shape[0]
    for x, dim in zip(tensors, call.dims):
        if dim:
            bounds = torch.stack(checked_bounds(*next(layouts), x.shape[0]), 1)
            edges = [0, *bounds.flatten().tolist(), x.shape[0]]
            pieces = x.split([end - start for start, end in itertools.pairwise(edges)])
            yield [rows.movedim(0, dim - 1)[None] for rows in pieces[1::2]]
        else:
            yield [x] * batch if dim is None else x.split(1)


def _run(text: str, tensors: list[Tensor], offsets: list[Tensor], lengths: list[Tensor]) -> list[Tensor]:
    call, results = Call.parse(text), []
    for b, given in enumerate(zip(*_operands(call, tensors, offsets, lengths))):
        try:
            results.append(as_list(call.run(given)))
        except (RuntimeError, IndexError, ValueError) as error:
            raise type(error)(f"{error} (sequence {b})") from None
    outputs, ends = [], []
    for pieces, dim in zip(zip(*results, strict=True), call.results, strict=True):
        rows = [piece if dim is None else piece[0].movedim(dim - 1, 0) for piece in pieces]
        outputs.append(torch.cat(rows).contiguous())
        ends.append([0, *itertools.accumulate(map(len, rows))])
    return [*outputs, torch.tensor(ends, device=offsets[0].device)]


@torch.inference_mode(False)
def _gradients(
    text: str,
    tensors: list[Tensor],
    offsets: list[Tensor],
    lengths: list[Tensor],
    grads: list[Tensor],
    wanted: list[int],
) -> list[Tensor]:
    """It runs the function again. An operator's kernel is below autograd, which must be let in first."""
    included = torch._C._dispatch_tls_local_include_set().add(DispatchKey.ADInplaceOrView)
    excluded = torch._C._dispatch_tls_local_exclude_set() - _AUTOGRAD
    with torch._C._ForceDispatchKeyGuard(included, excluded), torch.enable_grad():
        leaves = [x.detach().requires_grad_(at in wanted) for at, x in enumerate(tensors)]
        pairs = [pair for pair in zip(_run(text, leaves, offsets, lengths), grads) if pair[0].requires_grad]
        inputs = [leaves[at] for at in wanted]
        if not pairs:
            return [x.new_zeros(x.shape) for x in inputs]
        outputs, seeds = zip(*pairs)
        found = torch.autograd.grad(outputs, inputs, seeds, materialize_grads=True)
    return [grad.clone(memory_format=torch.contiguous_format) for grad in found]


_AUTOGRAD = DispatchKeySet(DispatchKey.AutogradFunctionality).add(DispatchKey.ADInplaceOrView)
_ARGUMENTS = "str call, Tensor[] tensors, Tensor[] offsets, Tensor[] lengths"

_each_sequence_backward = define(
    f"each_sequence_backward({_ARGUMENTS}, Tensor[] grads, int[] wanted) -> Tensor[]",
    eager=_gradients,
    fake=lambda text, tensors, *rest: [tensors[at].new_empty(tensors[at].shape) for at in rest[-1]],
)


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.text, tensors, offsets, lengths = inputs
    ctx.counts = len(tensors), len(offsets)
    ctx.save_for_backward(*tensors, *offsets, *lengths)


def _backward(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    (count, jagged), saved = ctx.counts, list(ctx.saved_tensors)
    wanted = [at for at, needed in enumerate(ctx.needs_input_grad[1]) if needed]
    layouts = saved[count:-jagged], saved[-jagged:]
    found = dict(zip(wanted, _each_sequence_backward(ctx.text, saved[:count], *layouts, grads[:-1], wanted)))
    return None, [found.get(at) for at in range(count)], [None] * jagged, [None] * jagged


# Each result of the function, as values or as a dense batch, and then a row of offsets for each.
each_sequence = define(
    f"each_sequence({_ARGUMENTS}) -> Tensor[]", eager=_run, fake=_fake, save=_save, backward=_backward
)
