"""Masks for tensors that no graph ties to one: what eager code has made, and the arguments of a model with no attention.

These go by sizes and by names, which is safe since a wrong mask only costs time.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator

import torch
from torch import Tensor

from ..guard.form import Mask
from .masks import Mark, Masks


class Hints:
    """`padding_id` is the one that the model's embeddings name."""

    def __init__(self, masks: Masks, padding_id: int | None) -> None:
        self._masks, self._padding_id = masks, padding_id
        # Those that the call has shown so far, the latest first.
        self._shown: list[Mask] = []
        # Whether a graph has taken padded features that eager code made.
        self.has_met_eager_work = False

    def add(self, mask: Mask) -> None:
        self._shown.insert(0, mask)

    def add_lengths(self, lengths: Tensor) -> None:
        """The model may pad such sequences to the longest, or to the width of its first argument."""
        for width in {int(lengths.max()), *dict(self._widths(len(lengths)))}:
            self.add(Mask(torch.arange(width, device=lengths.device) < lengths[:, None]))

    def marks(self, x: Tensor) -> tuple[Mark, ...]:
        """An argument beside a named mask has had its chance, in `Masks.guess`."""
        is_made = x.dim() > 2 and not any(x is own for own in self._masks.tensors())
        if not (is_made or self._masks.is_sought):
            return ()
        for batch in (0, 1) if x.dim() > 1 else ():
            if mask := self.mask_of(x, batch):
                self.has_met_eager_work |= is_made and x.is_floating_point()
                return (Mark(mask, None if x.shape[batch] == 1 else batch, 1 - batch),)
        return ()

    def mask_of(self, x: Tensor, batch: int) -> Mask | None:
        """For a tensor whose first two dims are B and S, in either order."""
        sizes = x.shape[batch], x.shape[1 - batch]
        every = (*self._masks.masks, *self._shown, *self._of_arguments) if sizes[1] > 1 else ()
        return next(
            (one for one in every if (one.tensor.shape, one.tensor.device) == (sizes, x.device)), None
        )

    def last_resort(self, x: Tensor, batch: int) -> Mask | None:
        """Ids that are 0 in a run at the end of some rows, and nowhere else. This waits for the device."""
        for _, ids in self._arguments(2):
            if ids.shape == x.shape[:2] and ids.dtype in _INTEGERS:
                keep = (ids != 0).to(x.device).transpose(0, batch).contiguous()
                if not keep.all() and keep[:, 0].all() and not (keep[:, 1:] & ~keep[:, :-1]).any():
                    self.add(mask := Mask(keep))
                    return mask
        return None

    @functools.cached_property
    def _of_arguments(self) -> list[Mask]:
        found = []
        for name, x in self._arguments(2):
            if re.search(r"masks?$", name):
                is_inverted = ~(x[:, 0] != 0).all() & ("pad" in name)
                found.append((x != 0) ^ is_inverted)
        for name, x in self._arguments(1):
            if re.search(r"(\b|_)len(gth)?s?(\b|_)", name) and x.dtype in _INTEGERS:
                for width, device in self._widths(len(x)):
                    found.append(torch.arange(width, device=device) < x.to(device)[:, None])
        ids = [x for _, x in self._arguments(2) if x.dtype in _INTEGERS and self._padding_id is not None]
        return [Mask(x.contiguous()) for x in found + [x.ne(self._padding_id or 0) for x in ids]]

    def _widths(self, count: int) -> list[tuple[int, torch.device]]:
        """The S of the first argument that has this B, if any does."""
        fitting = [
            x for x in self._masks.tensors() if not x.is_nested and x.dim() > 1 and count in x.shape[:2]
        ]
        return [(x.shape[int(x.shape[0] == count)], x.device) for x in fitting[:1]]

    def _arguments(self, dims: int) -> Iterator[tuple[str, Tensor]]:
        """Only a call that names no mask is searched."""
        for name, x in self._masks.named.items() if self._masks.is_sought else ():
            if type(x) is Tensor and not x.is_nested and x.dim() == dims and x.numel():
                yield name, x


_INTEGERS = torch.int32, torch.int64
