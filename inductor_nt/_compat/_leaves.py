"""A hook that calls ``x.requires_grad_()`` in an unpadded model, as libraries do on frozen embeddings ahead of checkpoints.

Dynamo would break the graph there, and often in every frame around it. Adding a zero that wants a gradient has the
same effect on all that follows from `x`. Only `x` itself is then no leaf, so if it leaves the graph, Dynamo starts anew.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.exc import RestartAnalysis
from torch._dynamo.source import AttrSource
from torch._dynamo.variables import TensorVariable
from torch._dynamo.variables.builder import VariableBuilder

from .._unpad.run.call import Call

with torch.inference_mode(False):
    ZERO = torch.tensor(-0.0, dtype=torch.float32, device="cpu", requires_grad=True)


def call_method(stock: Callable[..., Any], x: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
    if name == "requires_grad_" and type(x) is TensorVariable and _is_raised(x, tx, *args, **kwargs):
        vars(tx.output).setdefault("leaves", []).append(x.as_proxy().node.meta["example_value"])
        if torch.is_grad_enabled():
            zero = VariableBuilder(tx, AttrSource(tx.import_source(__name__), "ZERO"))(ZERO)
            x.call_method(tx, "add_", [zero], {})
            x.requires_grad = True
        return x
    return stock(x, tx, name, args, kwargs)


def _is_raised(x: Any, tx: Any, requires_grad: Any = True) -> bool:
    if not Call.active() or hasattr(tx.speculation_log, "needs_leaves"):
        return False
    example = x.as_proxy().node.meta["example_value"]
    is_raised = (requires_grad is True or requires_grad.as_python_constant()) and not example.requires_grad
    # A hook that does nothing else, on a tensor that shares no memory.
    given = (node.meta.get("example_value") for node in x.as_proxy().node.all_input_nodes)
    is_own = not any(
        isinstance(y, torch.Tensor) and y.untyped_storage() is example.untyped_storage() for y in given
    )
    is_simple = (
        tx.f_code.co_names == ("requires_grad_",)
        and x.source is None
        and is_own
        and example.is_floating_point()
    )
    return is_raised and is_simple


def check_leaves(output: Any, graph: torch.fx.GraphModule) -> None:
    leaves = vars(output).get("leaves", ())
    examples = (node.meta.get("example_value") for node in graph.graph.output_node().all_input_nodes)
    if any(x is leaf or getattr(x, "_base", None) is leaf for x in examples for leaf in leaves):
        output.root_tx.speculation_log.clear()
        output.root_tx.speculation_log.needs_leaves = True
        raise RestartAnalysis(restart_reason="a tensor that is to be a leaf leaves the graph")
