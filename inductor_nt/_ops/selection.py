"""Choosing sequences, and rows within them."""

from __future__ import annotations

import torch
from torch import Tensor

from .. import _primitives
from .._layout.checks import check_indices
from .._layout.sequences import Sequences, along_rows
from .._primitives.gather.op import lookup
from .._primitives.guards.op import UNNAMED
from .._primitives.offsets.op import offsets_of
from .moves import (
    Places,
    Source,
    Total,
    check_count,
    is_known,
    lay_out,
    per_sequence,
    require,
    with_total,
)


def index_select(
    values: Tensor, offsets: Tensor, index: Tensor, *, lengths: Tensor | None = None, total: Total = None
) -> tuple[Tensor, Tensor]:
    """The sequences that `index` names, in its order and with its repeats. Returns (values, offsets)."""
    check_indices("index", index, values.device)
    return select_sequences(Source.of(values, offsets, lengths), index, total, distinct=False)


def select_sequences(
    source: Source, index: Tensor, total: Total, distinct: bool, enough: int | None = None
) -> tuple[Tensor, Tensor]:
    index = sequence_numbers(index, source.sizes.shape[0])
    chosen = source._replace(starts=lookup(source.starts, index), sizes=lookup(source.sizes, index))
    target = lay_out(chosen.sizes, total, enough)
    rows = chosen.rows(*Places.of(target))
    if distinct:
        return _primitives.gather_rows(source.values, rows, True), target.offsets
    taken = _primitives.gather_sequences(
        source.values, rows, source.starts, source.sizes, index, target.offsets
    )
    return taken, target.offsets


def sequence_numbers(index: Tensor, batch: int) -> Tensor:
    """An index into the batch dim, checked. A negative one counts from the end."""
    numbers = torch.where(index < 0, index + batch, index)
    holds = (numbers >= 0) & (numbers < batch)
    return require(numbers, holds, "index out of range for the batch dim", IndexError, index)


def slice(
    values: Tensor,
    offsets: Tensor,
    start: Tensor | int | None = None,
    stop: Tensor | int | None = None,
    step: int = 1,
    *,
    lengths: Tensor | None = None,
    total: Total = None,
) -> tuple[Tensor, Tensor]:
    """``sequence[start:stop:step]``. A bound may be a (B,) tensor. Returns (values, offsets)."""
    source = Source.of(values, offsets, lengths)
    first, sizes = slice_bounds(source.sizes, offsets, start, stop, step)
    target = lay_out(sizes, total)
    ids, position = Places.of(target)
    rows = torch.where(ids >= 0, lookup(source.starts + first, ids) + position * step, -1)
    return _primitives.gather_rows(values, rows, True), target.offsets


def slice_bounds(
    sizes: Tensor, offsets: Tensor, start: Tensor | int | None, stop: Tensor | int | None, step: int
) -> tuple[Tensor, Tensor]:
    """Each slice's first position and its length."""
    if step <= 0:
        raise ValueError("step must be greater than zero")

    def place(name: str, bound: Tensor | int) -> Tensor:
        at = torch.zeros_like(sizes) + per_sequence(name, bound, offsets)
        return torch.where(at < 0, (at + sizes).clamp(min=0), torch.minimum(at, sizes))

    first = torch.zeros_like(sizes) if start is None else place("start", start)
    span = ((sizes if stop is None else place("stop", stop)) - first).clamp(min=0)
    return first, span if step == 1 else (span + (step - 1)) // step


def masked_select(
    values: Tensor, offsets: Tensor, mask: Tensor, *, lengths: Tensor | None = None, total: Total = None
) -> tuple[Tensor, Tensor]:
    """The rows for which the (N,) `mask` is true. Returns (values, offsets)."""
    if mask.dtype != torch.bool:
        raise TypeError(f"inductor_nt: expected a mask of dtype bool, but got {mask.dtype}")
    runs, target = lay_out_runs(values, offsets, lengths, "mask", mask, total)
    places, count = runs.offsets, target.total
    if total is not None and not callable(total):
        places = _primitives.require(
            places, places <= count, None, UNNAMED, "inductor_nt: the mask keeps more rows than `total`"
        )
    torch._check(count >= 0)  # Or the slice below would get a size of its own.
    # Each kept row writes its number to its place, and the others to one past the end.
    places = torch.where(places[1:] > places[:-1], places[:-1], count).clamp(max=count)
    rows = places.new_full((count + 1,), -1).index_put(
        (places,), torch.arange(places.shape[0], device=places.device)
    )
    return _primitives.gather_rows(values, rows[:count], True), target.offsets


def lay_out_runs(
    values: Tensor,
    offsets: Tensor,
    lengths: Tensor | None,
    name: str,
    counts: Tensor,
    total: Total,
    enough: int | None = None,
) -> tuple[Sequences, Sequences]:
    """Where each row becomes a run of `counts` rows: the layout of those N runs, and that of the B sequences."""
    source = Source.of(values, offsets, lengths)
    check_count(name, counts.numel(), values.shape[0], "rows")
    runs = offsets_of(counts.flatten() * _primitives.inside(offsets, lengths, values.shape[0]))
    # Unused rows count for nothing, so each sequence starts where the one before it ends.
    ends = torch.nn.functional.pad(source.starts + source.sizes, (1, 0))
    target = with_total(lookup(runs, ends), total, enough)
    return Sequences(runs, None, target.total), target


def gather(
    values: Tensor,
    offsets: Tensor,
    index: Tensor,
    index_offsets: Tensor | None = None,
    *,
    lengths: Tensor | None = None,
    index_lengths: Tensor | None = None,
) -> Tensor:
    """Elements of each sequence, by their positions in it.

    `index` is (B, K, ...), or with `index_offsets` jagged, (M, ...). With the trailing dims of `values` it names
    single elements, as in ``torch.gather``. With none it names whole rows.
    """
    source = Source.of(values, offsets, lengths)
    check_indices("index", index.new_empty(0), values.device)
    leading, batch = 2 if index_offsets is None else 1, offsets.shape[0] - 1
    if index.dim() not in (leading, leading + values.dim() - 1):
        raise ValueError(
            f"inductor_nt: expected an index with {leading} dims, alone or followed by the {values.dim() - 1} "
            f"of a row, but got shape {tuple(index.shape)}"
        )
    if index_offsets is None:
        ids, given = torch.arange(batch, device=values.device), index.shape[0]
    else:
        check_indices("index_offsets", index_offsets, values.device)
        ids = _primitives.row_ids(index_offsets, index_lengths, index.shape[0])
        given = index_offsets.shape[0] - 1
    check_count("an index", given, batch)
    rows = checked_rows(source, along_rows(ids, index), index, RuntimeError)
    if index.dim() == leading:
        return _primitives.gather_rows(values, rows, False)
    return gather_elements(values, rows.flatten(0, leading - 1)).view(index.shape)


def checked_rows(source: Source, ids: Tensor, position: Tensor, error: type[Exception]) -> Tensor:
    """`Source.rows`, where only an id of -1 may find none."""
    rows = source.rows(ids, position)
    return require(
        rows,
        (rows >= 0) | (ids < 0),
        "an index into the ragged dim is out of range for a sequence",
        error,
        ids,
    )


def gather_elements(values: Tensor, rows: Tensor) -> Tensor:
    """``values.gather(0, rows)``, with zeros where `rows` is -1."""
    if is_known(values.shape[0] == 0):
        values = torch.cat([values, values.new_zeros(1, *values.shape[1:])])
    return values.gather(0, rows.clamp(min=0)).masked_fill(rows < 0, 0)
