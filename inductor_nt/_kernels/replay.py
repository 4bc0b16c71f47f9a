"""Runs a plan in eager Triton, and remembers its launches for the next call with the same shapes.

Working out a launch costs the host several times as much as making it, and each layer of a model repeats it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._layout.sequences import Sequences
from . import triton_device
from .launch import Launcher, Output, Plan

_MOST_RECORDS = 512


class Launch(NamedTuple):
    """One launch, as an eager launcher reports it. `start` takes the tensors and then the integers."""

    start: Callable[..., object]
    new: list[Tensor]
    tensors: list[Tensor]
    integers: list[int]


class _Step(NamedTuple):
    start: Callable[..., object]
    new: list[Output]
    places: list[int]  # Of its tensors, among the call's own and all that were new so far.
    integers: list[int]


class _Record(NamedTuple):
    steps: list[_Step]
    results: int | list[int]


_records: dict[Any, _Record | None] = {}


def run(
    plan: Plan, launch: Launcher, sequences: Sequences, operands: Sequence[Tensor], **options: Any
) -> Any:
    """The plan's result or results, in any shape."""
    known = [*sequences.tensors, *operands]
    addresses = [x.data_ptr() for x in known]
    # Triton specialises a kernel for aligned pointers.
    forms = [(x.shape, x.stride(), x.dtype, at % 16, addresses.index(at)) for x, at in zip(known, addresses)]
    settings = sequences.device, torch.backends.cuda.matmul.fp32_precision
    given = [(name, tuple(x) if isinstance(x, list) else x) for name, x in options.items()]
    key = plan, sequences.total, len(operands), *settings, *forms, *given
    if (record := _records.get(key)) is None:
        recorder = launch.recording()  # type: ignore[attr-defined]
        result = plan(recorder, sequences, *map(launch.operand, operands), **options)
        if len(_records) >= _MOST_RECORDS:
            _records.clear()
        _records[key] = _record(known, recorder.launches, result)
        return result
    with triton_device.launching_on(sequences.device):
        for start, new, places, integers in record.steps:
            known += [sequences.offsets.new_empty(size, dtype=dtype) for size, dtype in new]
            start(*[known[place] for place in places], *integers)
    return known[record.results] if isinstance(record.results, int) else [known[i] for i in record.results]


def _record(known: list[Tensor], launches: list[Launch], result: Tensor | list[Tensor]) -> _Record | None:
    """None if the plan did more than launch kernels, such as make a copy in order to reshape."""
    known = [*known, *(x for launch in launches for x in launch.new)]
    places = {(x.data_ptr(), x.dtype): place for place, x in reversed(list(enumerate(known)))}
    steps = []
    for start, new, tensors, integers in launches:
        found = [places.get((x.data_ptr(), x.dtype)) for x in tensors]
        if None in found or not all(x.numel() for x in new):
            return None
        steps.append(_Step(start, [Output(x.shape, x.dtype) for x in new], found, integers))  # type: ignore[arg-type]
    wanted = [result] if isinstance(result, Tensor) else result
    results = [places.get((x.data_ptr(), x.dtype), 0) for x in wanted]
    if not all(
        x.is_contiguous() and x.numel() == known[place].numel() and place for x, place in zip(wanted, results)
    ):
        return None
    return _Record(steps, results[0] if isinstance(result, Tensor) else results)
