"""Reading the nodes of a traced graph. Nothing here adds a guard, except `same_size` and `size_groups`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import SymInt
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import _disable_current_modes

aten = torch.ops.aten
Size = int | SymInt
SYMBOLS = (SymInt, torch.SymFloat, torch.SymBool)

if TYPE_CHECKING:

    class Proxy(torch.fx.Proxy):
        """FX adds the operators at run time, where a type checker does not see them."""

        def __getattr__(self, name: str) -> Any: ...
        def __getitem__(self, index: Any) -> Proxy: ...
        def __invert__(self) -> Proxy: ...
        def __and__(self, other: Any) -> Proxy: ...
        def __or__(self, other: Any) -> Proxy: ...
        def __eq__(self, other: Any) -> Proxy: ...  # type: ignore[override]
        def __ne__(self, other: Any) -> Proxy: ...  # type: ignore[override]
        def __add__(self, other: Any) -> Proxy: ...
        def __mul__(self, other: Any) -> Proxy: ...
        def __mod__(self, other: Any) -> Proxy: ...

else:
    Proxy = torch.fx.Proxy


class Place(NamedTuple):
    """Where a layout's B and S are: among a node's factors, or the dims of a real tensor. A B of 1 is nowhere."""

    layout: int
    batch: int | None
    position: int


class Factor(NamedTuple):
    dim: int
    size: Size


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


def add_call(graph: Graph, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Node:
    """FX would warn of the symbolic sizes among the arguments. No such graph is ever turned into code."""
    node = graph.call_function(op)
    node.args, node.kwargs = tuple(args), kwargs
    return node


def ops(names: str) -> frozenset[Any]:
    """Those that this torch has."""
    return frozenset(getattr(aten, name) for name in names.split() if hasattr(aten, name))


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


def is_tuple(node: Node) -> bool:
    return isinstance(node.meta.get("val"), (list, tuple))


def is_float(node: Node) -> bool:
    return value(node).is_floating_point() or value(node).is_complex()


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
    return size is other or (hint(size) == hint(other) and statically_known_true(size == other))


def is_shaped_as(a: Node, b: Node) -> bool:
    return rank(a) == rank(b) and all(map(is_size, shape(a), shape(b)))


def same_size(size: Size, other: Size) -> bool:
    """As `is_size`, but if they are equal now, Dynamo is told to guard on it. Only for use while it compiles."""
    return size is other or (hint(size) == hint(other) and bool(size == other))


def size_groups(old: Sequence[Size], new: Sequence[Size]) -> Iterator[tuple[range, range]]:
    """The shortest runs of dims, before and after a reshape, that hold the same elements."""
    start = stop = (0, 0)
    while stop != (len(old), len(new)):
        (i, j), (a, b) = stop, start
        old_is_behind = math.prod(map(hint, old[a:i])) <= math.prod(map(hint, new[b:j]))
        i, j = stop = (i + 1, j) if j == len(new) or (i < len(old) and old_is_behind) else (i, j + 1)
        if stop == (len(old), len(new)) or same_size(math.prod(old[a:i]), math.prod(new[b:j])):
            yield range(a, i), range(b, j)
            start = stop


def elements(node: Node) -> int:
    """In the call that was traced."""
    return math.prod(map(hint, shape(node)))


def wide_dims(node: Node) -> frozenset[int]:
    return frozenset(dim for dim, size in enumerate(shape(node)) if not is_size(size, 1))


def stride_order(x: torch.Tensor) -> list[int]:
    """The dims from the outermost in memory to the innermost."""
    return sorted(range(x.dim()), key=lambda dim: -hint(x.stride()[dim]))


def constant(operand: Any) -> float | None:
    """The number that an argument stands for on every call, if there is one. A tensor's has passed through its dtype."""
    if not isinstance(operand, Node):
        return operand if isinstance(operand, (int, float)) else None
    if not is_tensor(operand) or rank(operand) != 0 or value(operand).is_complex():
        return None
    number = None
    with unset_fake_temporarily(), _disable_current_modes():
        if operand.op == "get_attr":
            number = getattr(operand.graph.owning_module, str(operand.target)).item()
        elif op_of(operand) in (aten.full, aten.scalar_tensor):
            number = constant(operand.args[-1])
        elif op_of(operand) in _SAME_NUMBER:
            number = constant(operand.args[0])
        if number is None:
            return None
        exact = torch.tensor(number, dtype=torch.float64 if isinstance(number, float) else None, device="cpu")
        return exact.to(value(operand).dtype).item()


_SAME_NUMBER = ops("lift_fresh_copy detach alias to")
