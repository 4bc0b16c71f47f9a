"""Joining, padding and shifting sequences."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _primitives
from .._layout.checks import check_indices
from .._layout.sequences import Sequences, along_rows, lengths_of
from .._primitives.gather.op import lookup
from .._primitives.library import is_traced
from .moves import Places, Source, Total, check_count, lay_out, per_sequence, require
from .selection import lay_out_runs

# Each row of a result tries every part, so with many it is cheaper to copy them together first.
_MOST_PARTS_READ_IN_PLACE = 4


def flip(values: Tensor, offsets: Tensor, *, lengths: Tensor | None = None) -> Tensor:
    """(N, ...) -> (N, ...): each sequence in reverse order."""
    return _primitives.repack(values, offsets, offsets, lengths_of(offsets, lengths), values.shape[0], True)


def roll(values: Tensor, offsets: Tensor, shifts: Tensor | int, *, lengths: Tensor | None = None) -> Tensor:
    """(N, ...) -> (N, ...). `shifts` may be a (B,) tensor."""
    source = Source.of(values, offsets, lengths)
    # Reduced for each sequence, which spares each row a division.
    head = (torch.zeros_like(source.sizes) + per_sequence("shifts", shifts, offsets)) % source.sizes.clamp(
        min=1
    )
    ids, position = Places.of(Sequences(offsets, lengths, values.shape[0]))
    position = position - lookup(head, ids)
    return source.take(ids, torch.where(position < 0, position + lookup(source.sizes, ids), position))


def diff(
    values: Tensor, offsets: Tensor, n: int = 1, *, lengths: Tensor | None = None, total: Total = None
) -> tuple[Tensor, Tensor]:
    """Differences of neighbouring rows, taken `n` times. Returns (values, offsets)."""
    if n < 0:
        raise RuntimeError(f"order must be non-negative but got {n}")
    source = Source.of(values, offsets, lengths)
    target = lay_out((source.sizes - n).clamp(min=0), total)
    ids, position = Places.of(target)
    rows = [source.take(ids, position + k) for k in range(n + 1)]
    for _ in range(n):
        rows = [b ^ a if values.dtype == torch.bool else b - a for a, b in itertools.pairwise(rows)]
    return rows[0], target.offsets


def pad(
    values: Tensor,
    offsets: Tensor,
    before: int,
    after: int,
    mode: str = "constant",
    value: bool | int | float | complex = 0,
    *,
    lengths: Tensor | None = None,
    total: Total = None,
) -> tuple[Tensor, Tensor]:
    """Add rows at both ends of each sequence, or for a negative count drop them. Returns (values, offsets)."""
    source = Source.of(values, offsets, lengths)
    sizes, kept = source.sizes, source.sizes + min(before, 0) + min(after, 0)
    limits = {
        "constant": (kept >= 0, "negative padding is greater than the length"),
        "reflect": (sizes > max(before, after, 0), "padding size should be less than the length"),
        "replicate": (sizes > 0, "an empty sequence has no row to replicate"),
        "circular": (kept >= max(before, after, 0), "padding causes wrapping around more than once"),
    }
    if mode not in limits:
        raise ValueError(f"inductor_nt: expected a mode out of {list(limits)}, but got {mode!r}")
    holds, reason = limits[mode]
    grown = sizes + (before + after)
    grown = require(grown, holds & (grown >= 0), f"pad(): {reason}")
    grows = lengths is None and before + after >= 0
    target = lay_out(grown, total, values.shape[0] + sizes.shape[0] * (before + after) if grows else None)
    ids, position = Places.of(target)
    # From the checked lengths, so that the check runs even where the layout was known already.
    position, last = position - before, lookup(grown, ids) - (before + after + 1)
    if mode == "constant":
        added = (ids >= 0) & ((position < 0) | (position > last))
        taken = source.take(ids, torch.where(added, -1, position))
        if value != 0:
            taken = taken.masked_fill(along_rows(added, taken), value)
        return taken, target.offsets
    if mode == "reflect":
        position = last - (last - position.abs()).abs()
    elif mode == "replicate":
        position = torch.minimum(position.clamp(min=0), last)
    else:
        first, period = max(-before, 0), last + 1 + min(before, 0) + min(after, 0)
        position = (position - first) % period.clamp(min=1) + first
    return source.take(ids, position, distinct=False), target.offsets


def repeat_interleave(
    values: Tensor,
    offsets: Tensor,
    repeats: Tensor | int,
    *,
    lengths: Tensor | None = None,
    total: Total = None,
) -> tuple[Tensor, Tensor]:
    """Each row several times. `repeats` may be an (N,) tensor. Returns (values, offsets)."""
    rows, enough = values.shape[0], None
    if isinstance(repeats, Tensor):
        check_indices("repeats", repeats, values.device)
        check_count("repeats", repeats.shape[0], rows, "rows")
        ids = _primitives.row_ids(offsets, lengths, rows)
        repeats = require(repeats, (repeats >= 0) | (ids < 0), "repeats can not be negative", sequences=ids)
    else:
        if repeats < 0:
            raise RuntimeError("repeats can not be negative")
        enough = rows * repeats if lengths is None else None
        repeats = torch.full((rows,), repeats, device=values.device)
    runs, target = lay_out_runs(values, offsets, lengths, "repeats", repeats, total, enough)
    return _primitives.broadcast(values, *runs), target.offsets


def cat(
    values: Sequence[Tensor],
    offsets: Sequence[Tensor],
    dim: int = 1,
    *,
    lengths: Sequence[Tensor | None] | None = None,
    total: Total = None,
) -> tuple[Tensor, Tensor]:
    """Join several batches: sequence by sequence, or with a `dim` of 0 batch after batch. Returns (values, offsets)."""
    holes = [None] * len(values) if lengths is None else lengths
    if dim not in (0, 1) or not len(values) == len(offsets) == len(holes) > 0:
        raise ValueError(
            "inductor_nt: cat expects a dim of 0 or 1, and offsets for each of one or more values"
        )
    parts = [Source.of(*part) for part in zip(values, offsets, holes)]
    if any(part.shape[1:] != values[0].shape[1:] for part in values):
        raise ValueError(
            f"inductor_nt: cannot join rows of shapes {[tuple(part.shape[1:]) for part in values]}"
        )
    bases = [0]  # Of each part's rows, were they all in one tensor.
    for tensor in values:
        bases.append(bases[-1] + tensor.shape[0])
    starts = [part.starts + base for part, base in zip(parts, bases)]
    enough = bases[-1] if all(part is None for part in holes) else None
    if dim == 0:
        target = lay_out(torch.cat([part.sizes for part in parts]), total, enough)
        ids, position = Places.of(target)
        rows = torch.where(ids >= 0, lookup(torch.cat(starts), ids) + position, -1)
    else:
        for part in parts[1:]:
            check_count("a part", part.sizes.shape[0], parts[0].sizes.shape[0])
        target = lay_out(functools.reduce(torch.add, [part.sizes for part in parts]), total, enough)
        ids, position = Places.of(target)
        rows = torch.full_like(ids, -1)
        for part, first in zip(parts, starts):
            rows = torch.maximum(rows, part._replace(starts=first).rows(ids, position))
            position = position - lookup(part.sizes, ids)
    return _gather_joined(values, bases, rows), target.offsets


def _gather_joined(parts: Sequence[Tensor], bases: Sequence[int], rows: Tensor) -> Tensor:
    if not is_traced(rows) or len(parts) > _MOST_PARTS_READ_IN_PLACE:
        return _primitives.gather_rows(torch.cat(list(parts)), rows, True)
    result = _primitives.gather_rows(parts[0], rows, True)
    for part, base in zip(parts[1:], bases[1:]):
        taken = _primitives.gather_rows(part, rows - base, True)
        result = torch.where(along_rows(rows >= base, taken), taken, result)
    return result
