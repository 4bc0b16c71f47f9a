"""RNN modules in an unpadded model.

Dynamo gives up on a frame where it so much as sees one. Here it only breaks at the call, so what follows is compiled.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch._dynamo.exc import unimplemented

from .._unpad.run import recurrences
from .._unpad.run.call import Call


@torch.compiler.assume_constant_result
def _must_break() -> bool:
    return Call.active() is not None and not torch._dynamo.config.allow_rnn


def call_module(module: nn.RNNBase, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling() and _must_break():
        torch._dynamo.graph_break(msg="an RNN runs between graphs")
    if torch.compiler.is_compiling() or not args or Call.active() is None:
        return super(nn.RNNBase, module).__call__(*args, **kwargs)
    return _in_call(module, *args, **kwargs)


torch._dynamo.eval_frame.skip_code(call_module.__code__)


@torch.compiler.disable
def _in_call(module: nn.RNNBase, x: Any, *args: Any, **kwargs: Any) -> Any:
    def forward(x: Any) -> Any:
        return super(nn.RNNBase, module).__call__(x, *args, **kwargs)

    call = Call.active()
    return recurrences.run(call, module, forward, x) if call and recurrences.is_stock(module) else forward(x)


def break_graph(*args: Any, **kwargs: Any) -> Any:
    """At ``pad_packed_sequence``, which follows an RNN. Torch 2.11 would try it on fake tensors, and raise."""
    explanation = "The size of its result depends on the data."
    unimplemented(gb_type="pad_packed_sequence", context="", explanation=explanation, hints=[])


def wrap_module(stock: Callable[..., Any], builder: Any, value: nn.Module) -> Any:
    if not (Call.active() and recurrences.is_stock(value)):
        return stock(builder, value)
    with torch._dynamo.config.patch(allow_rnn=True):  # type: ignore[attr-defined]
        return stock(builder, value)
