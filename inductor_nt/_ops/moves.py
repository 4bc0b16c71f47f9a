"""What ops that move rows share. Each works out the new lengths, lays them out, and says for every row of the
result which position of its sequence it takes. Compiled, that is arithmetic on row numbers, and the one gather
fuses into whatever reads it."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _primitives
from .._layout.checks import check_indices, check_rank
from .._layout.sequences import Sequences
from .._primitives.gather.op import lookup
from .._primitives.offsets.op import offsets_of

# The number of rows of a result, or None to learn it with a sync. The NJT front end passes a function in place
# of `with_total`, through which results of equal lengths share their offsets.
Total = int | Callable[[Tensor, int | None], Sequences] | None


def lay_out(sizes: Tensor, total: Total, enough: int | None = None) -> Sequences:
    """Sequences of these lengths with nothing between them. `enough` rows are known to hold them."""
    return with_total(offsets_of(sizes), total, enough)


def with_total(offsets: Tensor, total: Total, enough: int | None = None) -> Sequences:
    """The same, from offsets that start at 0."""
    if callable(total):
        return total(offsets, enough)
    if total is None:
        total = offsets[-1].item() if enough is None else enough  # type: ignore[assignment]
    return Sequences(offsets, None, total)


def require(
    numbers: Tensor,
    holds: Tensor,
    message: str,
    error: type[Exception] = RuntimeError,
    sequences: Tensor | None = None,
) -> Tensor:
    """`numbers`, or the error that the dense op would give for the first sequence where `holds` is false."""
    sequences = None if sequences is None else sequences.expand(holds.shape)
    # Spelled out, because the Dynamo of torch 2.11 cannot read the name of a builtin.
    name = "IndexError" if error is IndexError else "ValueError" if error is ValueError else "RuntimeError"
    return _primitives.require(numbers.expand(holds.shape), holds, sequences, name, message)


def is_known(condition: bool) -> bool:
    """False for a condition on sizes that only the data will settle."""
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # Slow to import.

    return guard_or_false(condition)


def check_count(name: str, given: int, expected: int, things: str = "sequences") -> None:
    """Dynamo traces the functions of this package, and cannot trace a ``torch._check`` that formats its message."""
    if is_known(given != expected):
        raise ValueError(f"inductor_nt: expected {name} for {expected} {things}, but got {given}")
    torch._check(given == expected)


class Places(NamedTuple):
    """Rows of a result: the sequence of each, or -1 for an unused row, and its position there."""

    ids: Tensor
    position: Tensor

    @staticmethod
    def of(sequences: Sequences) -> Places:
        ids = _primitives.row_ids(*sequences)
        return Places(ids, torch.arange(sequences.total, device=ids.device) - lookup(sequences.offsets, ids))

    def spread(self, per_sequence: Tensor | int) -> Tensor | int:
        return lookup(per_sequence, self.ids) if isinstance(per_sequence, Tensor) else per_sequence


class Source(NamedTuple):
    """Sequences whose offsets have been checked."""

    values: Tensor
    starts: Tensor
    sizes: Tensor

    @staticmethod
    def of(values: Tensor, offsets: Tensor, lengths: Tensor | None) -> Source:
        check_rank("values", values, 1)
        check_indices("offsets", offsets, values.device)
        return Source(
            values, offsets[:-1].long(), _primitives.checked_lengths(offsets, lengths, values.shape[0])
        )

    def rows(self, ids: Tensor, position: Tensor) -> Tensor:
        """The row at each position of each sequence, or -1 where there is none."""
        found = (position >= 0) & (position < lookup(self.sizes, ids))
        return torch.where(found, lookup(self.starts, ids) + position, -1)

    def take(self, ids: Tensor, position: Tensor, distinct: bool = True) -> Tensor:
        """Those rows, or zeros."""
        return _primitives.gather_rows(self.values, self.rows(ids, position), distinct)


def per_sequence(name: str, numbers: Tensor | int, offsets: Tensor) -> Tensor | int:
    """Check an argument that is one integer for all sequences, or a tensor with one for each."""
    if not isinstance(numbers, Tensor):
        return numbers
    numbers = numbers.to(offsets.device).expand(offsets.shape[0] - 1) if numbers.dim() == 0 else numbers
    check_indices(name, numbers, offsets.device)
    check_count(name, numbers.shape[0], offsets.shape[0] - 1)
    return numbers.long()
