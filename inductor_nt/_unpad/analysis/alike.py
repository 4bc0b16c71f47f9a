"""What the rows of a node follow from, so that positions can be told to be alike ahead of the model.

A *key* is a (B, S, K) tensor, where B or S may be 1. Rows come from other rows, from weights, and from operands that
are taken position by position. Those operands are the keys.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ..dims import Dims
from ..emit.custom import custom_function
from ..nodes import Proxy, is_size, name_of, shape, value
from ..rule import rule_of
from .rewrite import Rewrite


class Unlike(Exception):
    """Positions with equal keys may still differ. The message says why."""


def has_own_gradient(node: Node) -> bool:
    """ATen's gradients are linear in the one that they are given. A custom one, which may clip, need not be."""
    return node.target is custom_function and node.meta["modes"].grad


class Keys:
    def __init__(self, rewrite: Rewrite) -> None:
        self.rewrite, self.values = rewrite, rewrite.values
        self._ahead: dict[Node, bool] = {}
        self._found: dict[tuple[Node, Node, Dims], list[Proxy]] = {}

    def of(self, node: Node) -> tuple[list[Node], list[Proxy]]:
        """The packed operands and the keys of a node that runs on rows as its dims say."""
        rewrite = self.rewrite
        if rule_of(node).is_random:
            raise Unlike(f"{name_of(node)} draws anew for each position")
        if has_own_gradient(node):
            raise Unlike("a custom autograd.Function may treat a sum of gradients otherwise than its terms")
        if node.op == "placeholder":
            raise Unlike("the rows come from an earlier graph")
        if node in rewrite.fused or (plans := rewrite.plans(node)) is None:
            raise Unlike(f"{name_of(node)} mixes positions")
        packed = [x for x, _, has_rows in plans if has_rows and rewrite.is_packed(x, node)]
        taken = [(x, dims) for x, dims, has_rows in plans if has_rows and x not in packed]
        return packed, [key for x, dims in taken for key in self._taken(x, node, dims)]

    def _taken(self, x: Node, node: Node, dims: Dims) -> list[Proxy]:
        if (x, node, dims) not in self._found:
            found = self._find(x, node, dims)
            self._found[x, node, dims] = list({key.node: key for key in found}.values())
        return self._found[x, node, dims]

    def _find(self, x: Node, node: Node, dims: Dims) -> list[Proxy]:
        """The keys of a dense value, whose `dims` line up with those of the node."""
        values, at, rule = self.values, self.values.geometry(node), rule_of(x)
        factors: list[tuple[int | None, Any]] = []
        for size, dim in zip(shape(x), dims):
            indices = [] if is_size(size, 1) else values.in_dim(node, dim)
            factors += [(index, at.sizes[index]) for index in indices] if indices else [(None, size)]
        places = {index: place for place, (index, _) in enumerate(factors) if index is not None}
        batch, position = places.get(at.batch), places.get(at.position)  # type: ignore[arg-type]
        if batch is None and position is None:
            return []
        if self.is_ahead(x):
            return [values.call(as_key, values.dense(x), [size for _, size in factors], batch, position)]
        if batch is None:
            return [self.columns(node)]
        if x.op == "placeholder":
            raise Unlike("an input wants a gradient for each sequence")
        lead = [dims.index(at.dims[index]) for index in at.lead if index in places]
        is_apart = rule.dims is not None and all(any(dim in own for own in rule.dims) for dim in lead)
        if (
            not is_apart
            or rule.is_random
            or rule.is_pinned
            or has_own_gradient(x)
            or not rule.runs_on_rows(lead[-1])
            or x in values.rows
        ):
            raise Unlike(f"{name_of(x)} gives a value for each sequence")
        return [
            key
            for y, own in zip(rule.operands, rule.dims or ())
            for key in self._taken(y, node, tuple(None if dim is None else dims[dim] for dim in own))
        ]

    def columns(self, node: Node) -> Proxy:
        """The key of anything that all sequences have in common."""
        width = self.values.extent(node, self.values.places[node][0])[1]
        device = node.meta.get("device", value(node).device)
        return self.values.call(torch.arange, width, device=device)[None, :, None]

    def is_ahead(self, node: Node) -> bool:
        """Whether it follows from the call's arguments with little work, and takes no gradient."""
        return node in self.rewrite.known or self._is_free_of_weights(node)

    def _is_free_of_weights(self, node: Node) -> bool:
        if node not in self._ahead:
            rewrite, rule = self.rewrite, rule_of(node)
            if node.op == "placeholder":
                is_own = node in rewrite.known and not node.meta.get("is_parameter")
            else:
                is_plain = getattr(node.target, "namespace", "aten") == "aten" and not rule.is_random
                is_own = node in rewrite.known or (is_plain and not rule.is_pinned)
            is_own = is_own and node not in rewrite.fused and not rewrite.doubts.has(node)
            self._ahead[node] = is_own and all(map(self._is_free_of_weights, node.all_input_nodes))
        return self._ahead[node]

    @functools.cached_property
    def effects(self) -> list[Proxy]:
        """The writes that keys may rely on."""
        return [effect for node, effect in self.rewrite.effects.items() if node in self.rewrite.known]


def as_key(x: Tensor, sizes: Sequence[Any], batch: int | None, position: int | None) -> Tensor:
    x = x.reshape([*sizes, 1, 1, 1])
    return x.movedim((-2 if batch is None else batch, -1 if position is None else position), (0, 1)).flatten(
        2
    )
