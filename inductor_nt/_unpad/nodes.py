"""Reading the nodes of a traced graph. Nothing here adds a guard, except `same_size`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import SymInt
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.multiprocessing.reductions import StorageWeakRef

aten = torch.ops.aten
Size = int | SymInt

if TYPE_CHECKING:

    class Proxy(torch.fx.Proxy):
        """FX adds the operators at run time, where a type checker does not see them."""

        def __getattr__(self, name: str) -> Any: ...
        def __getitem__(self, index: Any) -> Proxy: ...
        def __invert__(self) -> Proxy: ...
        def __and__(self, other: Any) -> Proxy: ...
        def __or__(self, other: Any) -> Proxy: ...
        def __mul__(self, other: Any) -> Proxy: ...
        def __mod__(self, other: Any) -> Proxy: ...

else:
    Proxy = torch.fx.Proxy


class Unsupported(Exception):
    """The whole graph has to run padded. The message says why."""

    def __init__(self, reason: str, node: Node | None = None) -> None:
        super().__init__(reason)
        self.stack_trace = node.meta.get("stack_trace") if node else None


class Note(NamedTuple):
    """Why something ran padded."""

    op: str
    stack_trace: str | None
    reason: str

    @staticmethod
    def at(node: Node, reason: str) -> Note:
        return Note(name_of(node), node.meta.get("stack_trace"), reason)


def ops(names: str) -> frozenset[Any]:
    return frozenset(getattr(aten, name) for name in names.split())


def op_of(node: Node) -> Any:
    return getattr(node.target, "overloadpacket", node.target)


def name_of(node: Node) -> str:
    return getattr(op_of(node), "__name__", str(node.target))


def has_tag(node: Node, tag: torch.Tag) -> bool:
    return tag in getattr(node.target, "tags", ())


def value(node: Node) -> Any:
    """The node's fake tensor. An op with several results is represented by its first."""
    result = node.meta.get("val")
    return result[0] if isinstance(result, (list, tuple)) and result else result


def is_tensor(node: object) -> bool:
    return isinstance(node, Node) and isinstance(value(node), torch.Tensor)


def memory(node: Node) -> StorageWeakRef:
    return StorageWeakRef(value(node).untyped_storage())


def shape(node: Node) -> tuple[Size, ...]:
    return tuple(value(node).shape)


def rank(node: Node) -> int:
    return value(node).dim()


def arguments(node: Node) -> dict[str, Any]:
    """Every argument of an ATen op by its name in the schema, with the defaults."""
    schema = node.target._schema.arguments  # type: ignore[union-attr]
    given = dict(zip((argument.name for argument in schema), node.args)) | node.kwargs
    return {argument.name: given.get(argument.name, argument.default_value) for argument in schema}


def operands(node: Node) -> list[Node]:
    """The nodes among the arguments, in order and with repeats."""
    found: list[Node] = []
    torch.fx.node.map_arg((node.args, node.kwargs), found.append)
    return found


def first(node: Node) -> Node:
    return operands(node)[0]


def hint(size: Size) -> int:
    return size if isinstance(size, int) else size.node.hint


def is_size(size: Size, other: Size) -> bool:
    """Whether the two are equal on every call."""
    return statically_known_true(size == other)


def is_shaped_as(a: Node, b: Node) -> bool:
    return rank(a) == rank(b) and all(map(is_size, shape(a), shape(b)))


def same_size(size: Size, other: Size) -> bool:
    """As `is_size`, but if they are equal now, Dynamo is told to guard on it. Only for use while it compiles."""
    return hint(size) == hint(other) and bool(size == other)


def constant(operand: Any) -> float | None:
    """The number that an argument stands for on every call, if there is one."""
    if not isinstance(operand, Node):
        return operand if isinstance(operand, (int, float)) else None
    if not is_tensor(operand) or rank(operand) != 0:
        return None
    if operand.op == "get_attr":
        return getattr(operand.graph.owning_module, str(operand.target)).item()
    if op_of(operand) in (aten.full, aten.scalar_tensor):
        return constant(operand.args[-1])
    if op_of(operand) in ops("lift_fresh_copy detach alias to") and value(operand).is_floating_point():
        return constant(operand.args[0])
    return None
