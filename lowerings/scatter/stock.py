"""Stop Inductor's own re-inplacing where it would change a result. It gets the writes that we leave."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial

from torch._inductor.fx_passes import reinplace
from torch._inductor.fx_utils import get_node_storage
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from inductor_nt._plugin.patches import Patches

from ..passes.fx_nodes import aten, first_input, is_view
from . import ops

# Functional write -> what stock turns it into.
_WRITES = {
    aten.index_put.default: aten.index_put_.default,
    reinplace._generalized_scatter: reinplace._inplace_generalized_scatter,
}


def install(patches: Patches) -> None:
    for op in _WRITES:
        entry = reinplace.inplaceable_ops[op]
        safer = dataclasses.replace(entry, extra_check=partial(_is_safe_and, entry.extra_check))
        patches.set_item(reinplace.inplaceable_ops, op, safer)


def _is_safe_and(stock_check: Callable[[Node], bool], write: Node) -> bool:
    memory = first_input(write)
    while is_view(memory) or memory.target in _WRITES.values():
        memory = first_input(memory)
    # Stock finds a view's other readers with an overlap test that misses some, a diagonal's for one.
    is_ours = any(
        node.target in ops.WRITES for node in (memory, *(u for u in memory.users if u.args[:1] == (memory,)))
    )
    is_unsafe = is_ours or _reads_destination(write) or _returns_passing_version(write, memory)
    return not is_unsafe and stock_check(write)


def _reads_destination(write: Node) -> bool:
    storage = get_node_storage(first_input(write))
    return any(isinstance(x, Node) and get_node_storage(x) == storage for x in tree_leaves(write.args[1:]))


def _returns_passing_version(write: Node, memory: Node) -> bool:
    """Whether the result is an output, and would live in an input that ends up holding something else."""
    users = list(_users_through_views(write))
    return (
        memory.op != "call_function"
        and any(user.op == "output" for user in users)
        and not any(user.target is aten.copy_.default and user.args[0] is memory for user in users)
    )


def _users_through_views(node: Node) -> Iterator[Node]:
    for user in node.users:
        yield from _users_through_views(user) if is_view(user) else [user]
