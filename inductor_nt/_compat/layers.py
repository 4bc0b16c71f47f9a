"""Dynamo traces the first layers of a stack, and copies their nodes and guards for the others.

A trace serves as a model only if it has changed nothing in Python, handled no part of another layer and no hash or text
of its own, and once a second layer has given the same nodes. It is copied for a layer with the same structure, for which
its guards hold, and whose arguments are alike. Anything else is traced as usual, as is a layer that writes to a KV cache.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from .._plugin.changes import wrap
from .._plugin.patches import Patch
from .._unpad.run.call import Call
from ._siblings import Unlike, require
from ._traces import Layer, Trace, Traces

_MOST_TRACES = 8


def _call_module(stock: Callable[..., Any], module: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    output = tx.output
    traces = vars(output).setdefault("layer_traces", Traces()) if Call.active() else None
    if traces is None or traces.handled is not None or not output.is_root_tracer():
        return stock(module, tx, args, kwargs)
    try:
        layer = Layer(traces, tx, module, args, kwargs)
    except Unlike:
        layer = None
    if layer is None:
        return stock(module, tx, args, kwargs)
    for trace in traces.found:
        with contextlib.suppress(Unlike):
            require(trace.is_confirmed)
            return trace.copied_for(layer)
    return _traced(traces, layer, lambda: stock(module, tx, args, kwargs))


def _traced(traces: Traces, layer: Layer, run: Callable[[], Any]) -> Any:
    graph = layer.output.graph
    last, before = graph._root.prev, (layer.effects(), traces.changes, layer.key[2:])
    traces.handled = handled = list[Any]()
    try:
        result = run()
    finally:
        traces.handled = None
    with contextlib.suppress(Unlike):
        require(len(traces.found) < _MOST_TRACES and before[:2] == (layer.effects(), traces.changes))
        nodes = list(graph.nodes)
        nodes = nodes[nodes.index(last) + 1 :] if last in nodes else nodes
        new = Trace(layer, [node for node in nodes if node.op != "placeholder"], result, handled)
        require(new.key[2:] == before[2])
        layer.key = new.key
        for old in traces.found:
            with contextlib.suppress(Unlike):
                require(old.lines == new.lines)
                old.carried_to(layer)
                new.is_confirmed = True
        traces.found.append(new)
    return result


def _push(stock: Callable[..., Any], tx: Any, value: Any) -> None:
    traces = vars(tx.output).get("layer_traces")
    if traces is not None and traces.handled is not None:
        traces.handled.append(value)
    stock(tx, value)


def _change(stock: Callable[..., Any], effects: Any, container: Any) -> None:
    traces = vars(effects.output_graph_weakref() or effects).get("layer_traces")
    if traces is not None and traces.is_shared(container):
        traces.found, traces.changes = [], traces.changes + 1
    stock(effects, container)


FEATURES = {
    "one trace for alike layers": [
        Patch(
            "torch._dynamo.variables.nn_module.UnspecializedNNModuleVariable.call_function",
            wrap(_call_module),
            "In an unpadded model, a layer that is like two before it gets a copy of their nodes and guards.",
            reads=[
                "torch._dynamo.output_graph.OutputGraph: is_root_tracer save_global_state",
                "torch._guards.Guard: create_fn_name",
            ],
        ),
        Patch(
            "torch._dynamo.symbolic_convert.InstructionTranslatorBase.push",
            wrap(_push),
            "While a layer of an unpadded model is traced, the objects that it handles are noted.",
        ),
        Patch(
            "torch._dynamo.side_effects.SideEffects.mutation",
            wrap(_change),
            "A change to a container that the layers of an unpadded model can read ends the copying of their traces.",
        ),
    ]
}
