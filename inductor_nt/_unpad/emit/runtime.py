"""Functions that the rewritten graphs call. A back end traces through them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .modes import Modes

# An added mask hides a score if it is this low and another in the row is above VISIBLE. Old code uses -10,000.
HIDDEN, VISIBLE = -9000.0, -1000.0


class Geometry(NamedTuple):
    """The padded shape of packed rows. A graph passes its fields one by one."""

    sizes: Sequence[Any]  # Of each factor.
    dims: Sequence[int]  # The dim that each factor is part of.
    batch: int | None  # Which factors are B and S.
    position: int
    order: Sequence[int]  # The dims, from the outermost in memory.

    @property
    def lead(self) -> tuple[int, ...]:
        return (self.position,) if self.batch is None else (self.batch, self.position)

    def merged(self, sizes: Sequence[Any]) -> list[Any]:
        """From a size for each factor to one for each dim."""
        pairs = list(zip(sizes, self.dims))
        return [math.prod(size for size, own in pairs if own == dim) for dim in range(len(self.order))]

    def packed(self, total: Any) -> list[Any]:
        sizes = {self.batch: 1, self.position: total}
        return [sizes.get(index, size) for index, size in enumerate(self.sizes)]


def widened(mask: Tensor, widening: Tensor) -> Tensor:
    """The positions to keep: the mask's, and as `widening` says column 0, those just before them, or all."""
    keep, widening = mask != 0, widening.to(mask.device)
    first = torch.arange(keep.shape[1], device=keep.device) == 0
    before = F.pad(keep[:, 1:], (0, 1))
    return (keep | (first & widening[0]) | (before & widening[1]) | widening[2]).contiguous()


def index(keep: Tensor) -> tuple[Tensor, Tensor]:
    """The offsets of the kept positions, and all B x S positions in an order that puts those first.

    So any prefix of the order is a set of distinct positions, and rows beyond the kept ones are harmless.
    """
    counts = keep.cumsum(1)
    offsets = F.pad(counts[:, -1].cumsum(0), (1, 0))
    slots = torch.arange(keep.numel(), device=keep.device)
    kept = (counts + offsets[:-1, None]).flatten()
    places = torch.where(keep.flatten(), kept - 1, offsets[-1] + slots - kept)
    return offsets, torch.empty_like(slots).scatter(0, places, slots)


def summary(numbers: Sequence[Tensor]) -> Tensor:
    """All that the host needs to know, in one tensor and so for one sync."""
    device = max((number.device for number in numbers), key=lambda device: device.type != "cpu")
    return torch.stack([number.to(device) for number in numbers]).long()


def spread(keep: Tensor, *fields: Any) -> Tensor:
    """The kept positions, as a tensor that broadcasts against the padded shape."""
    at = Geometry(*fields)
    keep = keep.t() if at.batch is not None and at.batch > at.position else keep
    dims = {at.dims[index] for index in at.lead}
    own = [size if index in at.lead else 1 for index, size in enumerate(at.sizes)]
    whole = [size if dim in dims else 1 for size, dim in zip(at.sizes, at.dims)]
    return keep.reshape(own).expand(whole).reshape(at.merged(whole))


def scatter(rows: Tensor, slots: Tensor, keep: Tensor | None, *fields: Any) -> Tensor:
    """The dense form of rows, with zeros at skipped positions. `keep` is needed only if there are spare rows."""
    at = Geometry(*fields)
    front, outer = tuple(range(len(at.lead))), [at.sizes[index] for index in at.lead]
    rest = [size for index, size in enumerate(at.sizes) if index not in at.lead]
    rows = _moved(rows.reshape(at.packed(slots.shape[0])), at.lead, front).reshape([slots.shape[0], *rest])
    if keep is not None:
        rows = rows.masked_fill(~keep.flatten()[slots].view([-1, *(1 for _ in rest)]), 0)
    filled = rows.new_zeros([math.prod(outer), *rest])
    filled = filled.index_put_((slots,), rows)
    return laid_out(_moved(filled.view([*outer, *rest]), front, at.lead), at.merged(at.sizes), at.order)


def filled(dense: Tensor, row: Tensor, keep: Tensor, *fields: Any) -> Tensor:
    """With one packed row at every skipped position."""
    at = Geometry(*fields)
    sizes = at.merged(at.sizes)
    wide = row.reshape(at.packed(1)).expand(list(at.sizes)).reshape(sizes)
    return laid_out(torch.where(spread(keep, *fields), dense, wide), sizes, at.order)


def gather(dense: Tensor, slots: Tensor, *fields: Any) -> Tensor:
    """The reverse of `scatter`."""
    at = Geometry(*fields)
    front, width = tuple(range(len(at.lead))), at.sizes[at.position]
    index = (slots,) if at.batch is None else (slots.div(width, rounding_mode="trunc"), slots % width)
    rows = _moved(dense.reshape(list(at.sizes)), at.lead, front)[index]
    rows = _moved(rows if at.batch is None else rows[None], front, at.lead)
    return rows.reshape(at.merged(at.packed(slots.shape[0])))


def picked(x: Tensor, index: Tensor, dim: int = 0) -> Tensor:
    """An entry may be picked many times, and its gradient is then a sum that must not run in half precision."""
    if x.requires_grad and x.itemsize < 4:
        return x.float().index_select(dim, index).to(x.dtype)
    return x.index_select(dim, index)


def _moved(x: Tensor, source: tuple[int, ...], destination: tuple[int, ...]) -> Tensor:
    return x if source == destination else x.movedim(source, destination)


def laid_out(x: Tensor, sizes: Sequence[Any], order: Sequence[int]) -> Tensor:
    """With these sizes, and the padded model's order of strides, on which later views rely."""
    return in_order(x.reshape(list(sizes)), order)


def in_order(x: Tensor, order: Sequence[int]) -> Tensor:
    if list(order) == sorted(order):
        return x.contiguous()
    return x.permute(list(order)).contiguous().permute([order.index(dim) for dim in range(len(order))])


def blank(x: Tensor, flags: Tensor) -> Tensor:
    return torch.where(flags, x.new_zeros(()), x)


def cleared(flags: Tensor, zeros: Tensor) -> Tensor:
    """The flags less the zeros. It varies only along the dims that the flags do, and so stays small."""
    dims = [dim for dim in range(flags.dim()) if _is_one(flags.shape[dim]) and not _is_one(zeros.shape[dim])]
    return flags & ~(zeros.all(dims, keepdim=True) if dims else zeros)


def compacted(fact: Tensor) -> Tensor:
    """With size 1 in the dims along which it is expanded."""
    for dim in range(fact.dim()):
        if statically_known_true(fact.stride(dim) == 0) and statically_known_true(fact.shape[dim] > 1):
            fact = fact.narrow(dim, 0, 1)
    return fact


def joined(facts: Sequence[Tensor], sizes: Sequence[Any], dim: int) -> Tensor:
    """`cat` of facts, each of which stands for so many entries along `dim`."""
    common = [
        next((fact.shape[own] for fact in facts if not _is_one(fact.shape[own])), 1)
        for own in range(facts[0].dim())
    ]
    wide = [fact.expand([*common[:dim], size, *common[dim + 1 :]]) for fact, size in zip(facts, sizes)]
    return torch.cat(wide, dim)


def assigned(whole: Tensor, part: Tensor, size: Any, dim: int, *bounds: Any) -> Tensor:
    """`slice_scatter` of facts, where the whole stands for so many entries along `dim`."""
    sizes = [own if _is_one(other) else other for own, other in zip(whole.shape, part.shape)]
    whole = whole.expand([*sizes[:dim], size, *sizes[dim + 1 :]]).contiguous()
    return whole.slice_scatter(part.expand_as(torch.ops.aten.slice(whole, dim, *bounds)), dim, *bounds)


def regroup(x: Tensor, old: Sequence[int], new: Sequence[int], groups: Sequence[Sequence[int]]) -> Tensor:
    """Reshape a tensor that stands for its broadcast to `old`, expanding only the groups of dims that vary."""
    before: list[int] = []
    after: list[int] = []
    for old_start, old_stop, new_start, new_stop in groups:
        varies = not all(_is_one(x.shape[dim]) for dim in range(old_start, old_stop))
        before += old[old_start:old_stop] if varies else [1] * (old_stop - old_start)
        after += new[new_start:new_stop] if varies else [1] * (new_stop - new_start)
    return x.expand(before).reshape(after)


def _is_one(size: Any) -> bool:
    return statically_known_true(size == 1)


def hidden(bias: Tensor, dims: Sequence[int]) -> Tensor:
    return (bias <= HIDDEN) & (bias > VISIBLE).any(list(dims), keepdim=True)


def fingerprint(x: Tensor) -> Tensor:
    """Something small that changes if `x` does."""
    return x.detach().sum(-1, dtype=torch.float32)


def in_modes(body: Callable[..., Any], grad: bool, device: str, autocast: Any, *args: Any) -> Any:
    with Modes(grad, device, autocast).entered():
        return body(*args)


def checkpointed(body: Any, *args: Any) -> Any:
    """Traced, it only marks what the partitioner is to compute again."""
    if any(is_fake(x) for x in args if isinstance(x, Tensor)):
        from torch._higher_order_ops.wrap import tag_activation_checkpoint

        return tag_activation_checkpoint(body, *args, use_reentrant=False)
    options = {"context_fn": own} if (own := body.meta.get("_checkpoint_context_fn")) else {}
    return torch.utils.checkpoint.checkpoint(body, *args, use_reentrant=False, **options)
