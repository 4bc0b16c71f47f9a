"""An NJT taken apart into plain tensors, and put together again."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, SupportsIndex

import torch
from torch import Tensor
from torch._prims_common import canonicalize_dim
from torch.nested._internal.nested_tensor import NestedTensor, _nt_view_dummy

from .. import _primitives
from .._layout import sequences


def is_njt(value: object) -> bool:
    return isinstance(value, NestedTensor)


def is_plain(x: Any) -> bool:
    """Whether `x` has the one form that all of stock's ops accept: no holes, and dim 1 ragged."""
    return x._lengths is None and x._ragged_idx == 1


def wrap_dim(x: Tensor, dim: SupportsIndex, added: int = 0) -> int:
    """A dim of `x`, or of a result with `added` more. As for dense ops, a symbolic one is specialised."""
    return canonicalize_dim(x.dim() + added, operator.index(dim))


def wrap_dims(x: Tensor, dims: int | Sequence[int] | None) -> list[int]:
    """Sorted and not negative. As for torch's reductions, none at all means every dim."""
    listed = [] if dims is None else list(dims) if isinstance(dims, Sequence) else [dims]
    wrapped = sorted(wrap_dim(x, dim) for dim in listed)
    if len(set(wrapped)) < len(wrapped):
        raise RuntimeError(f"a dim appears more than once in {dims}")
    return wrapped or list(range(x.dim()))


class Jagged(NamedTuple):
    """`values` has the rows first, wherever the NJT has its ragged dim, and the other dims in order."""

    values: Tensor
    offsets: Tensor
    lengths: Tensor | None
    ragged_dim: int = 1
    # Each hint is the first size of an empty tensor, which is how an NJT keeps it symbolic.
    min_hint: Tensor | None = None
    max_hint: Tensor | None = None

    @staticmethod
    def of(x: Any) -> Jagged:
        """Autograd sees through this, and through `wrap`."""
        values = x.values()
        if x._ragged_idx != 1:
            values = values.movedim(x._ragged_idx - 1, 0)
        return Jagged(
            values, x._offsets, x._lengths, x._ragged_idx, x._min_seqlen_tensor, x._max_seqlen_tensor
        )

    def wrap(self, values: Tensor, ragged_dim: int | None = None) -> Tensor:
        """An NJT of the same sequences. It shares the offsets, and with them the size of the ragged dim."""
        ragged_dim = ragged_dim or self.ragged_dim
        if ragged_dim != 1:
            values = values.movedim(0, ragged_dim - 1)
        return torch._nested_view_from_jagged(  # type: ignore[attr-defined]
            values, self.offsets, _nt_view_dummy(), self.lengths, ragged_dim, self.min_hint, self.max_hint
        )

    @property
    def total(self) -> int:
        return self.values.shape[0]

    @property
    def batch(self) -> int:
        return self.offsets.shape[0] - 1

    @property
    def max_seqlen(self) -> int | None:
        return None if self.max_hint is None else self.max_hint.shape[0]

    def sizes(self) -> Tensor:
        """The length of each sequence."""
        return sequences.lengths_of(self.offsets, self.lengths)

    def values_dim(self, dim: int) -> int:
        """The dim of `values` for a dim of the NJT other than the batch dim."""
        return 0 if dim == self.ragged_dim else dim if dim < self.ragged_dim else dim - 1

    def filled(self, fill: float = 0) -> Tensor:
        """The values, with `fill` in the rows outside every sequence."""
        return _primitives.fill_outside(self.values, self.offsets, self.lengths, fill)

    def map_with_weights(self, dense: Callable[[Tensor], Tensor]) -> Tensor:
        """Apply a dense op that has weights. A NaN in a hole, going in or coming back, would reach their gradient."""
        if self.lengths is None:
            return self.wrap(dense(self.values))
        return self.wrap(self._replace(values=dense(self.filled())).filled())


def hint(length: int | None) -> Tensor | None:
    return None if length is None else torch.zeros(length, 0, device="cpu")
