"""The attention operators: schemas and gradient."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from ..._layout.dtypes import accumulator
from ..library import define
from . import choice
from .call import BACKWARD_SCHEMA, SCHEMA, Backward, Call, split
from .checks import check
from .mods.program import Mods
from .mods.tracing import MaskMod, ScoreMod, trace

_TENSORS = Call._fields.index("captured")
_ELEMENTS_IN_ALL_COPIES = 2**18


def _forward(*arguments: Any) -> tuple[Tensor, ...]:
    check(call := Call(*arguments))
    return tuple(choice.forward(call))


def _fake_forward(*arguments: Any) -> tuple[Tensor, ...]:
    check(call := Call(*arguments))
    return tuple(call.empty_results())


def _fake_backward(*arguments: Any) -> list[Tensor]:
    call, given = split(arguments)
    return call.empty_gradients(given.copies)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:_TENSORS], *inputs[_TENSORS])
    ctx.scalars = inputs[_TENSORS + 1 :]
    ctx.set_materialize_grads(False)


def _copies(x: Tensor) -> int:
    count = math.prod(x.shape)
    if isinstance(count, int):
        return min(max(_ELEMENTS_IN_ALL_COPIES // max(count, 1), 1), 128)
    # A symbolic size may grow, so only what looks like a small table gets a few.
    return 16 if x.dim() <= 2 and (count.node.hint or math.inf) * 16 <= _ELEMENTS_IN_ALL_COPIES else 1


def _gradient(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple[Any, ...]:
    out, lse, *saved = ctx.saved_tensors
    call = Call._make([*saved[:_TENSORS], saved[_TENSORS:], *ctx.scalars])
    wanted = ctx.needs_input_grad[_TENSORS]
    copies = [_copies(x) if is_wanted else 0 for x, is_wanted in zip(call.captured, wanted)]
    grad_out = out.new_zeros(out.shape) if grad_out is None else grad_out
    given = Backward(grad_out, grad_lse if call.softmax else None, out, lse, copies)
    query, key, value, *partials = attention_backward(*given, *call)
    sums = (x[0] if len(x) == 1 else x.sum(0) for x in partials)
    captured = [next(sums).to(x.dtype) if count else None for x, count in zip(call.captured, copies)]
    nothing = Call._make([None] * len(call))
    # Autograd takes an empty list of sizes for a list of tensors.
    sizes: Any = None if call.sizes else []
    return tuple(nothing._replace(query=query, key=key, value=value, captured=captured, sizes=sizes))  # type: ignore[arg-type]


def _no_second_derivative(ctx: Any, *grads: Tensor) -> None:
    raise RuntimeError("inductor_nt: attention on jagged tensors has no second derivative")


attention = define(
    f"programmable_attention({SCHEMA}) -> (Tensor out, Tensor lse)",
    eager=_forward,
    fake=_fake_forward,
    backward=_gradient,
    save=_save,
)
attention_backward = define(
    f"programmable_attention_backward({BACKWARD_SCHEMA}) -> Tensor[]",
    eager=lambda *arguments: choice.backward(*split(arguments)),
    fake=_fake_backward,
    backward=_no_second_derivative,
)


def attend(
    score_mod: ScoreMod | None, mask_mod: MaskMod | None, attn_mask: Tensor | None, **options: Any
) -> tuple[Tensor, Tensor]:
    """Call the operator. `options` are the fields of `Call` but those of `Mods`."""
    mods, query = Mods("", [], []), options["query"]
    if score_mod is not None or mask_mod is not None or attn_mask is not None:
        mods = trace(score_mod, mask_mod, attn_mask, query.device, accumulator(query.dtype))
    return attention(*Call(**options, program=mods.program, captured=mods.captured, sizes=mods.sizes))
