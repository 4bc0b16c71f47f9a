"""Which nodes share a tensor's memory, and which nodes read it."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from ..passes.fx_nodes import aten, is_view
from . import ops
from .regions import Region, View

_SHAPE_QUERIES = frozenset(
    {aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default, aten.sym_storage_offset.default}
)


def aliases_of(version: Node, region: Region) -> dict[Node, Region]:
    """`version`, which covers `region`, and every view of it."""
    found, pending = {version: region}, [version]
    while pending:
        parent = pending.pop()
        for user in parent.users:
            if user in found or not _shares_memory(user, parent):
                continue
            if is_view(user) and "unbacked_bindings" not in user.meta:
                found[user] = found[parent].through(View.of(user))
            else:
                found[user] = Region(region.whole, None)
            pending.append(user)
    return found


def reads_of(aliases: dict[Node, Region]) -> Iterator[tuple[Node, Node]]:
    """Each (reader, alias) where the reader needs the alias's elements."""
    for alias in aliases:
        for user in alias.users:
            if user not in aliases and alias in operands(user):
                yield user, alias


def operands(node: Node) -> list[Node]:
    """The inputs whose elements `node` reads, apart from the region of a write."""
    if node.target in _SHAPE_QUERIES:
        return []
    if node.target in ops.WRITES:
        return _nodes(node.args[2:])
    if node.target in (aten.copy.default, aten.copy_.default):
        return _nodes(node.args[1])
    return node.all_input_nodes


def regions_written(write: Node) -> list[Node]:
    return _nodes(write.args[1])


def _nodes(arguments: Any) -> list[Node]:
    found: list[Node] = []
    torch.fx.node.map_arg(arguments, found.append)
    return found


def _shares_memory(user: Node, parent: Node) -> bool:
    if user.op == "output" or user.target in ops.WRITES or user.target is aten.copy_.default:
        return False
    if is_view(user):
        return user.args[0] is parent
    if user.target is operator.getitem:
        return True
    return not _storages(user).isdisjoint(_storages(parent))


def _storages(node: Node) -> set[int]:
    tensors = [leaf for leaf in tree_leaves(node.meta.get("val")) if isinstance(leaf, torch.Tensor)]
    return {tensor.untyped_storage()._cdata for tensor in tensors if torch._C._has_storage(tensor)}
