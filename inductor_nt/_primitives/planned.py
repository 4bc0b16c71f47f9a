"""Primitives that are a plan and an ATen form. They need no eager implementation, fake or lowering of their own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._kernels import replay
from .._kernels.choice import launcher_for
from .._kernels.launch import Decline, Output, Plan
from .._layout.checks import check_jagged
from .._layout.sequences import Sequences
from .library import define


class Planned(NamedTuple):
    """The schema is (operands..., offsets, lengths, options...), and the first operand has a row for each row."""

    plan: Plan
    operands: int
    options: tuple[str, ...]

    def split(self, arguments: Sequence[Any]) -> tuple[Sequence[Any], Any, Any, dict[str, Any]]:
        """The operands, the offsets, the lengths, and the options by name."""
        offsets, lengths, *options = arguments[self.operands :]
        return arguments[: self.operands], offsets, lengths, dict(zip(self.options, options))


PLANNED: dict[Any, Planned] = {}


def define_planned(
    schema: str,
    *,
    result: Callable[..., Output],
    aten: Callable[..., Tensor],
    plan: Plan,
    save: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
) -> Any:
    """`result` checks a call and describes its result. It and `aten` take (sequences, *operands, **options)."""
    names = [argument.name for argument in torch._C.parse_schema(schema).arguments]
    planned = Planned(plan, names.index("offsets"), tuple(names[names.index("lengths") + 1 :]))

    def checked(arguments: Sequence[Any]) -> tuple[Sequences, Sequence[Tensor], dict[str, Any], Output]:
        operands, offsets, lengths, options = planned.split(arguments)
        check_jagged(operands[0], offsets, lengths)
        sequences = Sequences(offsets, lengths, operands[0].shape[0])
        return sequences, operands, options, result(sequences, *operands, **options)

    def fake(*arguments: Any) -> Tensor:
        size, dtype = checked(arguments)[-1]
        return arguments[0].new_empty(size, dtype=dtype)

    def eager(*arguments: Any) -> Tensor:
        sequences, operands, options, (size, _) = checked(arguments)
        if launch := launcher_for(sequences, *operands):
            try:
                return replay.run(plan, launch, sequences, operands, **options).view(size)
            except Decline:
                pass
        return aten(sequences, *operands, **options)

    op = define(schema, eager=eager, fake=fake, save=save, backward=backward)
    PLANNED[op] = planned
    return op
