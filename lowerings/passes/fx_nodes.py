"""Small helpers for post-grad FX graphs."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch._inductor.virtualized import V
from torch.fx import Node
from torch.fx.node import map_arg

aten = torch.ops.aten

# Functional scatter -> the view that it writes through. The arguments after the source are the view's.
VIEW_SCATTERS = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
    aten.diagonal_scatter.default: aten.diagonal.default,
    aten.as_strided_scatter.default: aten.as_strided.default,
}

# What a new node inherits from the one that it stands for: where it came from, and where it must run.
_INHERITED = ("stack_trace", "original_aten", "from_node", "nn_module_stack", "source_fn_stack", "custom")
_READ_FROM_MEMORY = {"mm", "addmm", "bmm", "baddbmm", "convolution", "matmul", "contract"}


def fake(arguments: Any) -> Any:
    return map_arg(arguments, lambda node: node.meta["val"])


def first_input(node: Node) -> Node:
    first = node.args[0]
    assert isinstance(first, Node), node
    return first


def is_view(node: Node) -> bool:
    """Whether `node` shares the memory of its first argument."""
    if node.target is operator.getitem:
        return is_view(first_input(node))
    op = node.target
    return isinstance(op, torch._ops.OpOverload) and (op.is_view or op is aten._unsafe_view.default)


def viewed(node: Node) -> Node:
    """The tensor that `node` is a view of, or `node` itself."""
    while is_view(node):
        node = first_input(node)
    return node


def is_mutation(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def is_stored(node: Node) -> bool:
    """Whether it needs a buffer whatever is fused: a matrix product reads it, or the graph returns it, which
    includes saving it for the backward pass."""

    def stores(user: Node) -> bool:
        name = getattr(getattr(user.target, "overloadpacket", None), "__name__", "")
        return user.op == "output" or name in _READ_FROM_MEMORY or (is_view(user) and is_stored(user))

    return any(map(stores, node.users))


def named_arguments(node: Node) -> dict[str, Any]:
    """The arguments of an operator call by their names in its schema, defaults included."""
    assert isinstance(node.target, torch._ops.OpOverload), node
    schema = node.target._schema.arguments
    given = {argument.name: value for argument, value in zip(schema, node.args)}
    return {argument.name: argument.default_value for argument in schema} | given | dict(node.kwargs)


def insert(anchor: Node, op: Any, *args: Any, **kwargs: Any) -> Node:
    """Add a call just before `anchor`."""
    with anchor.graph.inserting_before(anchor):
        node = anchor.graph.call_function(op, args, kwargs)
    node.meta.update({key: anchor.meta[key] for key in _INHERITED if key in anchor.meta})
    with V.fake_mode:
        node.meta["val"] = op(*fake(args), **fake(kwargs))
    return node


def copy_backs(graph: torch.fx.Graph) -> list[Node]:
    """The ``copy_`` calls with which a functional graph updates its inputs."""
    copies = graph.find_nodes(op="call_function", target=aten.copy_.default)
    return [node for node in copies if first_input(node).op in ("placeholder", "get_attr")]
