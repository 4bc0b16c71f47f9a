"""Between an NJT, a padded tensor, and an NJT without holes."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental.symbolic_shapes import guard_or_false, is_nested_int
from torch.nested._internal import nested_tensor as stock_tensor
from torch.nested._internal import ops as stock_ops

from .. import _primitives, ops
from .._layout.sequences import offsets_of, read_size
from .._plugin.patches import Patches
from .._primitives.padding.op import padding_as
from .derived import name_offsets
from .dispatch import on_install, overrides, overrides_aten
from .jagged import Jagged, hint, is_njt

aten = torch.ops.aten


@overrides("to_padded_tensor")
@overrides_aten(aten.to_padded_tensor.default)
def to_padded_tensor(input: Tensor, padding: Any, output_size: Sequence[int] | None = None) -> Tensor:
    x = Jagged.of(input)
    if output_size is not None and len(output_size) != input.dim():
        raise ValueError(
            f"to_padded_tensor(): expected an output_size with {input.dim()} dims, but got {tuple(output_size)}"
        )
    if output_size is None or is_nested_int(output_size[x.ragged_dim]):
        width = x.max_seqlen
    else:
        width = output_size[x.ragged_dim]
    padded = ops.to_padded(x.values, x.offsets, width, padding, lengths=x.lengths)
    if x.ragged_dim != 1:
        padded = padded.movedim(1, x.ragged_dim)
    for dim, size in enumerate(output_size or ()):
        if dim != x.ragged_dim:
            padded = _resize(padded, dim, size, padding)
    return padded


def _resize(padded: Tensor, dim: int, size: int, padding: Any) -> Tensor:
    have = padded.shape[dim]
    if guard_or_false(size == have) or size < 0:
        return padded
    if size < have:
        return padded.narrow(dim, 0, size)
    # Not F.pad, whose value is a double.
    shape = [*padded.shape[:dim], size - have, *padded.shape[dim + 1 :]]
    return torch.cat([padded, padded.new_full(shape, padding_as(padding, padded.dtype))], dim)


@overrides("_nested_from_padded_tensor")
@overrides_aten(aten._nested_from_padded_tensor.default)
def nested_from_padded(
    padded: Tensor,
    offsets: Tensor,
    dummy: Tensor,
    ragged_idx: int = 1,
    min_seqlen: Tensor | None = None,
    max_seqlen: Tensor | None = None,
    sum_S: int | None = None,
) -> Tensor:
    values = ops.from_padded(padded.movedim(ragged_idx, 1), offsets, sum_S)
    return Jagged(values, offsets, None, ragged_idx, min_seqlen, max_seqlen).wrap(values)


def pack(x: Jagged, starts: Tensor, sizes: Tensor, *recipe: Any) -> Jagged:
    """`sizes[b]` rows from `starts[b]` on, with nothing between them. Syncs to learn their number."""
    offsets = offsets_of(sizes)
    name_offsets(offsets, *recipe)
    values = _primitives.repack(x.values, starts, offsets, sizes, read_size(offsets[-1]), False)
    return x._replace(values=values, offsets=offsets, lengths=None)


@overrides("contiguous")
def contiguous(input: Any, memory_format: torch.memory_format = torch.contiguous_format) -> Tensor:
    return input if memory_format == torch.preserve_format else clone(input, memory_format=memory_format)


@overrides("clone")
@overrides_aten(aten.clone.default)
def clone(input: Any, *, memory_format: torch.memory_format | None = None) -> Tensor:
    if not is_njt(input) or input._lengths is None or memory_format != torch.contiguous_format:
        return NotImplemented
    x = Jagged.of(input)
    packed = pack(x, x.offsets, x.sizes(), input, "drop", 0)
    return packed.wrap(packed.values).contiguous()


@on_install
def _unbind_between_offsets(patches: Patches) -> None:
    """Stock splits the whole buffer, which fails when the offsets start above 0 or end before N."""
    stock_unbind = stock_ops.JAGGED_OPS_TABLE[aten.unbind.int]

    def unbind(input: Any, dim: int = 0) -> Sequence[Tensor]:
        if input._lengths is not None or dim != 0 or input.is_meta or is_fake(input._offsets):
            return stock_unbind(input, dim)
        offsets, rows = input._offsets.tolist(), input._ragged_idx - 1
        sizes = [end - start for start, end in itertools.pairwise(offsets)]
        return input.values().narrow(rows, offsets[0], offsets[-1] - offsets[0]).split(sizes, rows)

    patches.set_item(stock_ops.JAGGED_OPS_TABLE, aten.unbind.int, unbind)


@on_install
def _narrow_without_branching(patches: Patches) -> None:
    """``torch.nested.narrow`` branches on the data to drop `lengths`. That cannot be traced, and it also
    drops them from some batches that have holes."""
    stock_narrow = stock_tensor.jagged_from_tensor_and_lengths

    def narrow(tensor: Tensor, starts: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        low = high = None
        if not is_fake(tensor):
            result = stock_narrow(tensor, starts, lengths)
            if result[2] is not None or torch.equal(result[1].diff(), lengths.long().expand(len(tensor))):
                return result
            low, high = result[0]._maybe_min_seqlen, result[0]._maybe_max_seqlen
        batch, width = tensor.shape[:2]
        sizes = lengths.expand(batch)
        first = starts + width * torch.arange(batch, device=tensor.device)
        x = Jagged(
            tensor.flatten(0, 1), torch.cat([first, (first + sizes)[-1:]]), sizes, 1, hint(low), hint(high)
        )
        return x.wrap(x.values), x.offsets, sizes

    patches.set_attribute(stock_tensor, "jagged_from_tensor_and_lengths", narrow)
