"""A custom ``autograd.Function`` as one node, which holds the ATen ops of its forward and its backward."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate

from ..emit.custom import GRADIENT, custom_function
from ..nodes import SYMBOLS, Unsupported, aten, first, is_shaped_as, op_of, ops
from . import writes
from .recorder import Recorder

_REFUSAL = "a custom autograd.Function has several results, writes to an argument, or changes autocast"
_RESHAPES = ops("view view_as reshape reshape_as expand expand_as")
# Runs one of Dynamo's graphs, with its ops going to the recorder.
Tracer = Callable[[GraphModule, Recorder, Sequence[Any]], Any]


class Body(NamedTuple):
    """What the rule of such a node reads, in ``meta["body"]``."""

    forward: list[Node]
    gradient: Node
    backward: list[Node]
    gradients: list[Node]


def record(outer: Recorder, tracer: Tracer, source: Node, args: Sequence[Any], kwargs: Any) -> list[Any]:
    """The results of Dynamo's ``autograd_function_apply``. Those that nothing uses are None."""
    forward, backward, *given = args
    used = {user.args[1] for user in source.users if user.users}
    if len(used) != 1 or kwargs.get("dirty_idx") or not used.isdisjoint(kwargs["non_differentiable_idx"]):
        raise Unsupported(_REFUSAL, source)
    inner = Recorder(outer.fake_mode)
    arguments = list(map(inner.input, given))
    # A float that changes from call to call comes as a tensor, as it does for any op.
    floats = outer.floats if any(isinstance(x, torch.SymFloat) for x in given) else {}
    inner.floats = {symbol: inner.input(x) for symbol, x in floats.items()}
    given = [*(None if isinstance(x, SYMBOLS) else x for x in given), *floats.values()]
    results, saved = tracer(forward, inner, arguments)
    result = results[used.pop()]
    gradient = inner.input(result)
    inner.notes = outer.notes
    others = [
        gradient
        if x is result
        else inner(aten.zeros_like.default, (x,), {})
        if isinstance(x, Tensor)
        else None
        for x in results
    ]
    gradients = tracer(backward, inner, [*others, *saved])
    graph = inner.finish([result, *gradients, *(None for _ in floats)]).graph
    writes.remove_unseen(graph)
    graph.eliminate_dead_code(writes.has_effect)

    *inputs, start = graph.find_nodes(op="placeholder")
    outputs: Any = graph.output_node().args[0]
    made, *taken = outputs
    steps = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
    autocast = outer.notes["modes"].autocast
    if any(writes.has_effect(x) or x.op == "get_attr" or x.meta["modes"].autocast != autocast for x in steps):
        raise Unsupported(_REFUSAL, source)
    if any(x.target is aten.nonzero.default for x in steps):
        raise Unsupported("a custom autograd.Function has a size that depends on the data", source)
    for node in steps:
        if op_of(node) in _RESHAPES and is_shaped_as(node, first(node)):
            node.target, node.args = aten.alias.default, node.args[:1]
    body = Body(
        [x for x in steps if x < start], start, [x for x in steps if x > start], list(filter(None, taken))
    )
    names = {x: f"%{at}" for at, x in enumerate(inputs)} | {start: GRADIENT}
    names |= {x: f"%step_{at}" for at, x in enumerate(steps)}

    def named(x: Any) -> Any:
        if isinstance(x, SYMBOLS):
            given.append(x)
            taken.append(None)
            return f"%{len(given) - 1}"
        return names[x] if isinstance(x, Node) else x

    def written(node: Node) -> Any:
        op = "getitem" if node.target is operator.getitem else str(node.target)
        return names[node], op, *map_aggregate((node.args, tuple(node.kwargs.items())), named)

    there, back = tuple(map(written, body.forward)), tuple(map(written, body.backward))
    program = there, names[made], back, tuple(map(named, taken))
    value = torch.empty_strided(result.shape, result.stride(), dtype=result.dtype, device=result.device)
    outer.add(custom_function, (*program, *given), value).meta["body"] = body
    return [value if x is result else None for x in results]
