"""A forward RNN on guarded rows. Under right padding no real position reads a padded one.

Sequences are sorted by length, and time is cut into a few stretches, each of which runs the op on those that have not
ended. Torch's kernels for a ``PackedSequence`` would compute less still, but on the CPU they train slower than padding.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..emit import runtime
from ..emit.runtime import Geometry
from ..nodes import aten
from . import tensor
from .eager import Op
from .form import Form
from .steps import Step, Watched, copied
from .tensor import Wrapper

RECURRENCES = {op.input for op in (aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu)}
# A stretch ends where no more than this share of its sequences is left.
_LEFT = 2 / 3


class Options(NamedTuple):
    """The arguments of all these ops, after the input and the first states."""

    weights: Sequence[Tensor]
    has_biases: bool
    layers: int
    dropout: float
    is_training: bool
    is_bidirectional: bool
    is_batch_first: bool


def lengths_of(keep: Tensor) -> Tensor | None:
    """On the host, unless padding comes before a kept position. This waits for the device."""
    is_early = (keep[:, 1:] & ~keep[:, :-1]).any()
    found = torch.cat([keep.sum(1), is_early[None]]).cpu()
    return None if found[-1] else found[:-1]


def packed_lengths(x: Wrapper, is_batch_first: bool) -> Tensor | None:
    """The same, if `x` has rows whose B and S are where the op takes them."""
    form, dims = x.state.form, [0, 1] if is_batch_first else [1, 0]
    if form.layout is None or x.dim() != 3 or form.whole_dims() != dims[x.shape[dims[0]] == 1 :]:
        return None
    return lengths_of(form.layout.keep)


def on_rows(op: Op, tensors: list[Any]) -> Sequence[Any] | None:
    """The op's results, or None if it reads skipped positions. Each last state is guarded where a sequence is short."""
    x, options = tensors[0], Options(*op.arguments(tensors)[0][2:])
    if options.is_bidirectional or not isinstance(x, Wrapper):
        return None
    if (lengths := packed_lengths(x, options.is_batch_first)) is None or x.state.form.is_exact():
        return None
    tensors = [x, *map(tensor.plain, tensors[1:])]
    (_, first, *rest), _ = op.arguments(tensors)
    form, batch = tensor.unwrap(x), 0 if options.is_batch_first else 1
    layout: Any = form.layout

    def run(steps: Tensor, states: Sequence[Tensor]) -> Sequence[Tensor]:
        given = states[0] if isinstance(first, Tensor) else list(states)
        return op.func(steps, given, *Options(*rest)._replace(is_batch_first=False))

    states = [first] if isinstance(first, Tensor) else first
    rows, last = _in_stretches(run, form.data.flatten(0, 1), lengths, states, len(layout.slots))
    # Torch lays the result out with time first.
    at = geometry([*x.shape[:2], rows.shape[1]], batch, [1, 0, 2] if options.is_batch_first else [0, 1, 2])
    is_short = ~layout.keep[None, :, -1:]
    forms = [
        Form(rows.unsqueeze(batch), layout, at),
        *(Form(runtime.blank(state, is_short), doubt=is_short, spans=frozenset([1])) for state in last),
    ]
    step = Recurrence(op, tensors, forms)
    return tuple(tensor.wrap(type(x), step, dict(enumerate(forms)), tensors).values())


def geometry(sizes: Sequence[int], batch: int, order: Sequence[int]) -> Geometry:
    """Of a tensor whose first two dims are B and S, in either order."""
    dims = [dim for dim, size in enumerate(sizes) if size != 1]
    own = dims.index(batch) if batch in dims else None
    return Geometry([sizes[dim] for dim in dims], dims, own, dims.index(1 - batch), order)


def stretches(lengths: Sequence[int]) -> list[tuple[int, int, int]]:
    """The start, the end and the number of sequences of each, for lengths that fall."""
    found, start = [], 0
    while count := sum(length > start for length in lengths):
        end = lengths[int(count * _LEFT)]
        found.append((start, end, count))
        start = end
    return found


def _in_stretches(
    run: Callable[..., Sequence[Tensor]], rows: Tensor, lengths: Tensor, states: Sequence[Tensor], total: int
) -> tuple[Tensor, list[Tensor]]:
    """The rows of the result, and last states that are right for the longest sequences."""
    falling, order = lengths.sort(descending=True, stable=True)
    starts, parts = (lengths.cumsum(0) - lengths)[order], stretches(falling.tolist())
    # A sequence that ends within a stretch repeats its last row, and nobody reads what that gives.
    sources, is_real = [], []
    for start, end, count in parts:
        times = torch.arange(start, end, device="cpu")[:, None]
        sources.append((starts[:count] + times.minimum(falling[:count] - 1)).flatten())
        is_real.append((times < falling[:count]).flatten())
    source, real = torch.cat(sources), torch.cat(is_real).nonzero()[:, 0]
    back = source.new_zeros(total).index_copy(0, source[real], real)
    source, back, order = (
        torch.cat([source, back, order]).to(rows.device).split([len(source), total, len(order)])
    )

    shapes, results = [state.shape for state in states], []
    states = [state.index_select(1, order) for state in states]
    for (_, _, count), steps in zip(parts, rows.index_select(0, source).split(list(map(len, sources)))):
        result, *states = run(steps.unflatten(0, (-1, count)), [x[:, :count].contiguous() for x in states])
        results.append(result.flatten(0, 1))
    last = [x.new_zeros(sizes).index_copy(1, order[: x.shape[1]], x) for x, sizes in zip(states, shapes)]
    return torch.cat(results).index_select(0, back), last


class Recurrence(Step):
    """It keeps what it gave and a copy of the weights, since cuDNN's dropout cannot be drawn again."""

    def __init__(self, op: Op, tensors: list[Any], forms: Sequence[Form]) -> None:
        super().__init__(
            [tensors[0].state.cell, *map(copied, tensors[1:])], Watched(), tensors[0].device, True
        )
        self.op, self._forms = op, [form.holding(form.data.detach()) for form in forms]
        # For whoever wants to learn of a read. It may return a warning to give.
        self.on_read: Callable[[], Callable[[], None] | None] | None = None

    def again(self, inputs: list[Any]) -> tuple[Sequence[Form | None], Sequence[Tensor]]:
        return self._forms, ()

    def padded(self, inputs: list[Any]) -> Sequence[Any]:
        return self.op(inputs)

    def was_read(self, index: int) -> Callable[[], None] | None:
        return self.on_read() if self.on_read else None
