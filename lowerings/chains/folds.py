"""Finds folds that share a read, and the elementwise ops that follow from them.

Those ops work on a value for each sequence or, after a broadcast, on a value for each row. The latter join only
where their result is stored anyway. Otherwise they fuse into whatever reads them, which costs no write.
"""

from __future__ import annotations

import operator

from torch.fx import Graph

from inductor_nt import _primitives
from inductor_nt._kernels.launch import Language
from inductor_nt._plugin import decisions
from inductor_nt._primitives.reduce.plan import keeps_rows_in_cache

from ..passes.fx_nodes import is_mutation, is_stored, is_view
from . import lower
from .elementwise import Node, is_bulky, is_plain, is_pointwise, reshaped, row_shape, same, sources, value
from .recipe import Recipe, call, settle
from .support import language_for, mean_length

FOLD_OPS = (_primitives.segment_reduce, _primitives.segment_moments, *lower.PER_ROW)
# Each part of a fold's state takes registers, and on Metal one of a kernel's 31 buffers.
_MOST_PARTS = {"triton": 8, "cpp": 12, "metal": 7}
_MOST_METAL_OUTPUTS = 6
_MOST_STEPS = 256  # In one formula, written out as a tree.


class _Group:
    """Grows from one fold, in the order of the graph."""

    def __init__(self, first: Node, language: Language) -> None:
        self.first, self.language, self.layout = first, language, first.args[1:3]
        self.total, self.row = value(first.args[0]).shape[0], row_shape(first.args[0])
        self.takes_rows = keeps_rows_in_cache(language, mean_length(first))
        self.members: list[Node] = []
        self.per_row: dict[Node, bool] = {}  # For each node of the group, in order.
        self._steps: dict[Node, int] = {}
        self._read: set[Node] = set()
        self._inputs: set[Node] = set()
        later: set[Node] = set()  # All that has to wait for a member.
        node = first
        while node.op != "output" and not is_mutation(node):
            waits_for = [x for x in node.all_input_nodes if x in later]
            joins = self._takes_step(node, waits_for) if waits_for else self._takes_fold(node)
            if joins or waits_for:
                later.add(node)
            node = node.next

    def _takes_fold(self, node: Node) -> bool:
        if node.target not in FOLD_OPS or node.args[1:3] != self.layout or not is_plain(node.args[0]):
            return False
        if node.target in lower.PER_ROW and not self.takes_rows:
            return False
        if not same((value(node.args[0]).shape[0], *row_shape(node.args[0])), (self.total, *self.row)):
            return False
        read, parts = (
            sources(node.args[0], self.total),
            sum(len(lower.fold_of(x).parts) for x in (*self.members, node)),
        )
        if node is not self.first and (read.isdisjoint(self._read) or parts > _MOST_PARTS[self.language]):
            return False
        if not self._has_room_for(node):
            return False
        self._read |= read
        self.members.append(node)
        self.per_row[node], self._steps[node] = node.target in lower.PER_ROW, 1
        return True

    def _takes_step(self, node: Node, inner: list[Node]) -> bool:
        if any(x not in self.per_row for x in inner):
            return False
        per_row = self.per_row[inner[0]]
        if node.target is _primitives.broadcast:
            fits = (
                self.takes_rows and not per_row and inner == [node.args[0]] and node.args[1:3] == self.layout
            )
            fits, per_row = fits and same(value(node).shape[0], self.total), True
        elif is_pointwise(node):
            fits = all(self.per_row[x] == per_row and same(value(x).shape, value(node).shape) for x in inner)
            if per_row and self.language == "triton":  # Inductor's own kernel has the registers to spare.
                fits = fits and not is_bulky(node, self.total)
        else:
            fits = node.target is operator.getitem or inner == [reshaped(node)]
        steps = 1 + sum(self._steps[x] for x in node.args if x in inner) if fits else 0
        if fits and steps <= _MOST_STEPS and self._has_room_for(node):
            self.per_row[node], self._steps[node] = per_row, steps
        return node in self.per_row

    def _has_room_for(self, node: Node) -> bool:
        operands = node.all_input_nodes if is_pointwise(node) else [reshaped(node) or node.args[0]]
        inputs = self._inputs.union(x for x in operands if x not in self.per_row)
        if self.language == "metal" and len(inputs) > lower.MOST_METAL_INPUTS:
            return False
        self._inputs = inputs
        return True

    def outputs(self) -> list[Node]:
        """What the kernel stores. Any other node that the rest of the graph needs stays in the graph."""
        needed: set[Node] = set()
        found = []
        for node, per_row in reversed(self.per_row.items()):
            if all(user in self.per_row and user not in needed for user in node.users):
                continue
            is_whole = not is_view(node) and is_plain(node) and value(node).is_contiguous()
            if is_whole and (not per_row or is_stored(node)):
                found.append(node)
            else:
                needed.add(node)
        return sorted(found, key=lambda node: not self.per_row[node])  # Rows first.

    def behind(self, outputs: list[Node]) -> list[Node]:
        wanted = set(outputs)
        for node in reversed(self.per_row):
            if node in wanted:
                wanted.update(x for x in node.all_input_nodes if x in self.per_row)
        return [node for node in self.per_row if node in wanted]


def _is_worth_it(group: _Group, nodes: list[Node], outputs: list[Node]) -> bool:
    members = [node for node in nodes if node in group.members]
    if group.language == "metal" and len(outputs) > _MOST_METAL_OUTPUTS:
        return False
    if len(members) != 1:
        return len(members) > 1
    if members[0].target is _primitives.segment_softmax and outputs == members:
        return False  # It has kernels of its own.
    if group.per_row[outputs[0]]:
        return True
    # Inductor itself fuses the consumers of a fold with one result, and more kinds of them, but not on Metal.
    has_steps = any(map(is_pointwise, nodes))
    return has_steps and (group.language == "metal" or len(lower.fold_of(members[0]).results) > 1)


def fuse_folds(graph: Graph) -> int:
    fused = 0
    for first in [node for node in graph.nodes if node.target in FOLD_OPS]:
        if first._erased or (language := language_for(first)) is None:
            continue
        group = _Group(first, language)
        nodes = group.behind(outputs := group.outputs())
        if not _is_worth_it(group, nodes, outputs):
            continue
        recipe = Recipe(lower.folds)
        for node in nodes:
            if node in group.members:
                recipe.add(node, node.args[0], None, None, *node.args[3:])
                decisions.lowered(node.target, f"one pass with {len(nodes) - 1} other ops", node)
            else:
                recipe.add(node, *(node.args[:1] if node.target is _primitives.broadcast else ()))
        recipe.graph.output([recipe.copy_of(node) for node in outputs])
        for node, result in zip(outputs, call(recipe, first, group.layout, outputs)):
            node.replace_all_uses_with(result)
        settle(graph, list(group.per_row))
        fused += 1
    return fused
