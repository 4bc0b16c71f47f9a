"""A call of attention as its kernels take it, in eager mode and while compiling."""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..._kernels.launch import Buffer, Kernel, Output
from ..._layout.dtypes import accumulator
from ..._layout.sequences import Sequences, Size, known
from . import dropout
from .call import Call
from .mods.formula import FAULT, OUT_OF_RANGE, Formula, Limits, formula_of

_LONGEST = 2**31 - 1


class Problem(NamedTuple):
    """No size is 0, heads and widths are static, and the last stride of each input is 1."""

    call: Call
    queries: Sequences
    keys: Sequences  # The very object `queries` in self-attention.
    strides: Sequence[Sequence[Size]]  # Of the captured tensors.
    # The flash kernel has done the sequences with up to this many queries and keys, and any at all.
    done: tuple[int, int] | None = None

    @property
    def formula(self) -> Formula | None:
        call = self.call
        limits = Limits(
            tuple(known(size, None) for size in call.sizes),
            known(self.queries.batch, None),
            int(call.query.shape[1]),
        )
        return formula_of(call.program, limits) if call.program else None

    @property
    def wide(self) -> torch.dtype:
        return accumulator(self.call.query.dtype)

    @property
    def widths(self) -> tuple[int, int]:
        return int(self.call.query.shape[2]), int(self.call.value.shape[2])

    def like(self, x: Buffer) -> Output:
        return Output(x.shape, x.dtype)

    def results(self) -> dict[str, Output]:
        query = self.call.query
        return {"out": Output([*query.shape[:2], self.widths[1]], query.dtype), "lse": self.per_query()}

    def per_query(self) -> Output:
        return Output(self.call.query.shape[1::-1], self.wide)

    def kernel(
        self,
        source: type,
        name: str,
        outputs: Mapping[str, Output],
        buffers: Mapping[str, Buffer | None],
        partials: Mapping[int, Buffer],
    ) -> Kernel:
        """All but its grid and tiling. It adds to `partials`, the gradients of those captured tensors."""
        call, owns_keys = self.call, name == "backward_keys"
        own, other, behind, ahead = self.queries, self.keys, call.left, call.right
        own_done, other_done = self.done or (0, 0)
        if owns_keys:  # From a key's side, the window is mirrored.
            own, other, behind, ahead, own_done, other_done = other, own, ahead, behind, other_done, own_done
        captured = {f"captured{number}": x for number, x in enumerate(call.captured)}
        numbers = self._numbers(partials)
        heads, (width, value_width) = int(call.query.shape[1]), self.widths
        formats = ("d", "q") if self.wide == torch.float64 else ("f", "i")
        return Kernel(
            f"attention/{name}",
            own,
            outputs,
            constants={
                "HEADS": heads,
                "GROUP": heads // int(call.key.shape[1]),
                "WIDTH": width,
                "VALUE_WIDTH": value_width,
            },
            context={
                "formula": self.formula,
                "source": source,
                "captured": tuple(captured),
                "numbers": tuple(numbers),
                "wanted": tuple(partials),
                "tables": tuple(number for number, x in partials.items() if x.shape[0] > 1),
                "owns_keys": owns_keys,
                "softmax": call.softmax,
                "align_end": call.align_end,
                "has_behind": behind is not None,
                "has_ahead": ahead is not None,
                "has_done": self.done is not None,
                "has_positive_scale": call.factor > 0,
                "accumulator": self.wide,
                "FAULT": FAULT,
                "out_of_range": OUT_OF_RANGE,
            },
            buffers={
                "query": call.query,
                "key": call.key,
                "value_rows": call.value,  # `value` is a hook.
                "other_offsets": None if other is own else other.offsets,
                "other_lengths": None if other is own else other.lengths,
                "seed": call.seed if call.dropout_p > 0 else None,
                **captured,
                **buffers,
            },
            updates={f"grad{number}": x for number, x in partials.items()},
            scalars={
                "other_total": other.total,
                "behind": _at_most(behind or 0, _LONGEST),
                "ahead": _at_most(ahead or 0, _LONGEST),
                "own_done": own_done,
                "other_done": other_done,
                "threshold": dropout.threshold(call.dropout_p),
                # As an argument, so that in eager mode another scale needs no other kernel.
                "scale_bits": struct.unpack(formats[1], struct.pack(formats[0], call.factor))[0],
                **numbers,
            },
        )

    def _numbers(self, partials: Mapping[int, Buffer]) -> dict[str, Size]:
        """The integers that a formula's lines name."""
        numbers = {f"size{number}": size for number, size in enumerate(self.call.sizes)}
        for number, strides in enumerate(self.strides):
            numbers.update((f"captured{number}_step{dim}", x) for dim, x in enumerate(strides))
        for number in partials:
            shape = self.call.captured[number].shape
            numbers[f"grad{number}_copies"] = partials[number].shape[0]
            numbers[f"grad{number}_size"] = math.prod(shape)
            numbers.update(
                (f"grad{number}_step{dim}", math.prod(shape[dim + 1 :])) for dim in range(len(shape))
            )
        return numbers


def _at_most(size: Any, most: int) -> Size:
    if (number := known(size, None)) is not None:
        return min(number, most)
    import sympy  # Slow to import, and eager mode has no use for it.

    return sympy.Min(size, most)
