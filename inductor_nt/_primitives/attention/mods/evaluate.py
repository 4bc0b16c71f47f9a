"""Terms as tensors, for one block of scores of shape (sequences, heads, queries, keys)."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .operations import OPERATIONS
from .program import Mods
from .terms import Term, in_order

_DIMS = {"sequence": 0, "head": 1, "query": 2, "key": 3}


class Evaluator:
    """Each tensor has the smallest shape that broadcasts to the block, and is computed once."""

    def __init__(self, mods: Mods, sequences: Tensor, heads: int, queries: slice, keys: slice) -> None:
        self.mods, self.sequences = mods, sequences
        self.spans = {"head": slice(0, heads), "query": queries, "key": keys}
        self.variables: dict[str, Tensor] = {}  # "score" and "grad"
        self._known: dict[Term, Tensor] = {}

    def __call__(self, root: Term) -> Tensor:
        for term in in_order([root]):
            if term not in self._known:
                self._known[term] = self._compute(term, [self._known[x] for x in term.args])
        return self._known[root]

    def _compute(self, term: Term, args: Sequence[Tensor]) -> Tensor:
        device = self.sequences.device
        if term.op in self.variables:
            return self.variables[term.op]
        if term.op == "sequence":
            return self.sequences.int().view(-1, 1, 1, 1)
        if term.op in self.spans:
            span = self.spans[term.op]
            positions = torch.arange(span.start, span.stop, dtype=term.dtype, device=device)
            return positions.view(-1, *[1] * (3 - _DIMS[term.op]))
        if term.op == "constant":  # In double, so that one beyond float32 becomes infinite and not an error.
            exact = torch.float64 if term.dtype.is_floating_point else term.dtype
            return torch.tensor(term.value, dtype=exact, device="cpu").to(term.dtype).to(device)
        if term.op == "size":
            return torch.tensor(self.mods.sizes[term.value], device=device)
        if term.op == "load":
            return self._load(term).to(term.dtype)
        return OPERATIONS[term.op].aten(*args, *([term.dtype] if term.op == "cast" else []))

    def _load(self, term: Term) -> Tensor:
        source = self.mods.captured[term.value]
        if source.numel() == 0:  # Every index is a fault.
            return source.new_zeros(())
        if (view := self._view(term, source)) is not None:
            return view.index_select(0, self.sequences) if "sequence" in term.uses else view
        memory, place = self._places(term, source)
        return memory.index_select(0, place.flatten()).view(place.shape)

    def _places(self, load: Term, source: Tensor) -> tuple[Tensor, Tensor]:
        """The memory that `source` spans, and where in it `load` reads. One flat index is the quickest."""
        span = 1 + sum((size - 1) * stride for size, stride in zip(source.shape, source.stride()))
        place = source.new_zeros((1,) * 4, dtype=torch.int32 if span < 2**31 else torch.int64)
        for index, stride in zip(load.args, source.stride()):
            place = torch.add(place, self(index).to(place.dtype), alpha=stride)
        return source.as_strided([span], [1]), place

    def _view(self, load: Term, source: Tensor) -> Tensor | None:
        """The block's part of a tensor that is read by position, for all sequences. Gathering it is far slower."""
        sizes, strides, offset = [1] * 4, [0] * 4, source.storage_offset()
        for index, size, stride in zip(load.args, source.shape, source.stride()):
            if index.op == "constant":
                offset += index.value * stride
            elif index.op in _DIMS and sizes[_DIMS[index.op]] == 1:
                span = self.spans.get(index.op, slice(0, size))
                sizes[_DIMS[index.op]], strides[_DIMS[index.op]] = span.stop - span.start, stride
                offset += span.start * stride
            else:
                return None
        return source.as_strided(sizes, strides, offset)

    def add_to(self, target: Tensor, load: Term, grad: Tensor) -> None:
        """Add `grad`, which has the block's shape, to the elements of `target` that `load` reads."""
        if target.numel() == 0:
            return
        if "sequence" not in load.uses and (view := self._view(load, target)) is not None:
            view += grad.sum_to_size(view.shape)
            return
        memory, place = self._places(load, target)
        memory.index_add_(0, place.flatten(), grad.sum_to_size(place.shape).flatten())
