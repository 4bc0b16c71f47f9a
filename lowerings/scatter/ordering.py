"""Keep each read on the right side of each write.

In a functional graph a node may read an old version at any time. Once the versions share memory, it has to run
before the next write to what it reads, or read a copy.
"""

from __future__ import annotations

import operator

import torch
from torch.fx import Graph, Node

from inductor_nt._primitives.windows.op import read_padded

from ..passes.fx_nodes import VIEW_SCATTERS, aten, copy_backs, first_input, insert, viewed
from . import ops
from .aliases import aliases_of, operands, reads_of, regions_written
from .regions import Region

# Calls that read each input only at the position that they compute, besides those tagged pointwise.
_ELEMENTWISE = frozenset({ops.cast, torch.ops.prims.convert_element_type.default, aten.copy.default})
# Calls that read their first input that way.
_OVERLAYS = frozenset({*VIEW_SCATTERS, read_padded})


def copy_overwritten_sources(graph: Graph) -> None:
    """After ``a.copy_(b); b.mul_(2)``, Inductor drops the copy as redundant and updates `a` from the new `b`."""
    copies, overwritten = sorted(copy_backs(graph)), set()
    for copy in copies:
        destination, source = copy.args[:2]
        overwritten.add(destination)
        if isinstance(source, Node) and source is not destination and viewed(source) in overwritten:
            _hoist(source, copies[0])
            copy.update_arg(1, insert(copies[0], aten.clone.default, source))


def order_reads(root: Node, writes: list[Node], may_alias: set[int]) -> None:
    """`may_alias` holds the positions of the outputs that are views of an input in eager too."""
    whole = Region.all_of(root.meta["val"])
    versions = [aliases_of(version, whole) for version in (root, *writes)]
    aliases = {alias: region for version in versions for alias, region in version.items()}
    written = {write: [aliases[node] for node in regions_written(write)] for write in writes}

    for number, version in enumerate(versions):
        for reader, alias in list(reads_of(version)):
            later = (w for w in writes[number:] if not all(map(version[alias].misses, written[w])))
            write = next(later, None)
            if reader.op == "output" and root.op != "call_function":
                _protect_output(reader, alias, write, may_alias)
            elif write is not None and write < reader and not _hoist(reader, write):
                _read_copy(reader, alias, write)

    for write, previous in zip(writes, (root, *writes)):
        _protect_operands(write, previous, written[write], aliases)


def _protect_output(output: Node, alias: Node, write: Node | None, may_alias: set[int]) -> None:
    results = output.args[0]
    assert isinstance(results, (list, tuple))
    for position, result in enumerate(results):
        # The other outputs are saved for backward, and the next call may overwrite the input before that.
        is_visible = position in output.meta.get("user_visible_output_idxs", ())
        if result is alias and is_visible and position in may_alias:
            # The functional version may have had other strides, which Inductor would copy the view to match.
            if strides := output.meta.get("original_output_strides"):
                strides[position] = alias.meta["val"].stride()
        elif result is alias:
            stand_in = insert(output, aten.clone.default, alias)
            if write is not None and not _hoist(stand_in, write):
                _read_copy(stand_in, alias, write)
            results = (*results[:position], stand_in, *results[position + 1 :])
    output.update_arg(0, results)


def _read_copy(reader: Node, alias: Node, write: Node) -> None:
    while not (isinstance(alias.meta["val"], torch.Tensor) and _hoist(alias, write)):
        reader, alias = alias, first_input(alias)
    copy = insert(write, aten.clone.default, alias)
    if reader.target in ops.WRITES:  # It may write to the alias too.
        swapped = torch.fx.node.map_arg(reader.args[2:], lambda node: copy if node is alias else node)
        reader.args = (*reader.args[:2], *swapped)
    else:
        reader.replace_input_with(alias, copy)


def _hoist(node: Node, write: Node) -> bool:
    """Move `node` and what it needs before `write`, if that is possible."""
    late, pending = set(), [node]
    while pending:
        needed = pending.pop()
        if needed < write or needed in late:
            continue
        if not _is_movable(needed):
            return False
        late.add(needed)
        pending += needed.all_input_nodes
    for needed in sorted(late):
        write.prepend(needed)
    return True


def _is_movable(node: Node) -> bool:
    op = node.target
    if node.op != "call_function":
        return node.op == "get_attr"
    if not isinstance(op, torch._ops.OpOverload):
        return op is operator.getitem or isinstance(node.meta.get("val"), (torch.SymInt, torch.SymBool))
    return (
        op.namespace in ("aten", "prims", "inductor_nt")
        and not op._schema.is_mutable
        and torch.Tag.nondeterministic_seeded not in op.tags
        and "unbacked_bindings" not in node.meta
    )


def _protect_operands(
    write: Node, previous: Node, regions: list[Region], aliases: dict[Node, Region]
) -> None:
    """A source is computed inside the kernel that stores it, so it must not read what other threads store."""
    base = first_input(write)

    def protected(operand: Node, own: Region | None = None) -> Node:
        if _reads_elsewhere(operand, own, regions, previous, aliases):
            return insert(write, ops.read_first, operand, base)
        return operand

    if write.target is ops.store_:
        write.update_arg(2, [protected(source, own) for source, own in zip(operands(write), regions)])
    else:
        write.args = (*write.args[:2], *torch.fx.node.map_arg(write.args[2:], protected))


def _reads_elsewhere(
    operand: Node, own: Region | None, regions: list[Region], previous: Node, aliases: dict[Node, Region]
) -> bool:
    """Whether `operand` depends on an element of `regions` other than the one of `own` that it replaces."""
    seen, pending = set(), [(operand, own is not None)]
    while pending:
        node, is_aligned = item = pending.pop()
        if item in seen:
            continue
        seen.add(item)
        if node in aliases:
            is_own = is_aligned and own is not None and aliases[node].equals(own)
            if not is_own and not all(map(aliases[node].misses, regions)):
                return True
        # A write puts in memory whatever had read the tensor before it.
        elif viewed(node) > previous:
            for position, parent in enumerate(operands(node)):
                is_background = position == 0 and node.target in _OVERLAYS and parent is not node.args[1]
                pending.append((parent, is_aligned and (is_background or _is_elementwise(node))))
    return False


def _is_elementwise(node: Node) -> bool:
    op = node.target
    return op in _ELEMENTWISE or (isinstance(op, torch._ops.OpOverload) and torch.Tag.pointwise in op.tags)
