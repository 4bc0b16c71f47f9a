"""Which layers can run on a few spare rows, so that one CUDA graph serves many batches, and how rows get in and out.

Such layers treat all rows alike, and attention ignores those beyond the last sequence.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ..._primitives.attention.choice import wants_flash
from .builder import reached
from .pieces import Piece
from .runtime import picked

Values = dict[Node, Any]
# Adds the results of the layers to the values that it is given.
Run = Callable[[Values], None]

_HINTS = ("max_seqlen", "key_max_seqlen")
_AROUND_ATTENTION = {"transpose", "flatten", "reshape", "to", getattr}


def rounded(rows: int, bits: int = 4) -> int:
    """Up by at most one part in 2 ** `bits`, or to a multiple of 16."""
    step = 1 << max(rows.bit_length() - 1 - bits, 4)
    return -(-rows // step) * step


class Edges(NamedTuple):
    """What some nodes take and give."""

    device: torch.device
    total: Node  # The number of rows.
    integers: set[Node]  # The others that the results depend on.
    hints: set[Node]
    weights: list[Node]
    taken: list[Node]  # All other tensors: offsets, and rows.
    given: Sequence[Node]
    # For rows, the dim along which they lie, and their number. Shared prefixes have a second one for their keys.
    dims: dict[Node, tuple[int, Node]]

    def sizes(self, values: Values) -> Values:
        """The integers of a call, with its rows rounded. More keys cost only their copies, so they round coarsely."""
        found = {x: values[x] for x in self.integers}
        for _, total in self.dims.values():
            found[total] = rounded(values[total], 4 if total is self.total else 2)
        if wants_flash(self.device):  # Only then do they choose a kernel.
            found |= {x: 1 << (values[x] - 1).bit_length() for x in self.hints}
        return found

    def key(self, values: Values, sizes: Values) -> Hashable:
        return *sizes.values(), *(len(values[x]) for x in self.taken if x not in self.dims)

    def empty(self, x: Node, like: Tensor, sizes: Values) -> Tensor:
        """With so many rows, and the strides that the layers were compiled for."""
        shape = list(like.shape)
        if x in self.dims:
            shape[self.dims[x][0]] = sizes[self.dims[x][1]]
        order = list(x.meta.get("order") or range(len(shape)))
        return torch.empty_permuted(shape, order, dtype=like.dtype, device=self.device)

    def filled(self, tensors: Sequence[Tensor], values: Values) -> Sequence[Tensor]:
        """One for each that is taken. Spare rows repeat the first ones, so they are as finite, or as much in range."""
        for x, own in zip(self.taken, tensors):
            real, dim = values[x].detach(), self.dims[x][0] if x in self.dims else 0
            times, rest = divmod(own.shape[dim], real.shape[dim])
            torch.cat([real] * times + [real.narrow(dim, 0, rest)] * bool(rest), dim, out=own)
        return tensors

    def padded(self, values: Values, sizes: Values) -> Sequence[Tensor]:
        return self.filled([self.empty(x, values[x], sizes) for x in self.taken], values)

    def results(self, run: Run, values: Values, tensors: Sequence[Tensor] = ()) -> list[Tensor]:
        """With these in the place of those that are taken."""
        run(own := values | dict(zip(self.taken, tensors)))
        return [own[x] for x in self.given]

    def cut_all(self, results: Sequence[Tensor], values: Values) -> Values:
        return {x: self.cut(x, rows, values) for x, rows in zip(self.given, results)}

    def cut(self, x: Node, rows: Tensor, values: Values) -> Tensor:
        """A copy without the spare rows."""
        dim, total = self.dims[x]
        return self.empty(x, rows, values).copy_(rows.narrow(dim, 0, values[total]))


def edges_of(piece: Piece, nodes: Sequence[Node], given: Sequence[Node], inputs: Values) -> Edges | None:
    """None unless spare rows can do these nodes no harm, and a CUDA graph can hold them."""
    if not given or not all(map(_is_harmless, nodes)):
        return None
    meta, inside = piece.traced.meta, set(nodes)
    totals = {x for x in piece.inputs if _role(x) == "total"}
    needed = dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in inside)
    tensors = [x for x in needed if not x.meta["is_size"]]
    weights = [x for x in tensors if x.meta.get("key") in meta["static"]]
    taken = [x for x in tensors if x not in weights]
    rows = [x for x in taken if _role(x) != "offsets"]
    dims = {x: found for x in (*rows, *given) if (found := _row_dim(x, totals))}
    if not dims.keys() >= {*rows, *given}:
        return None
    total = dims[given[0]][1]
    own = [x for x in rows if _role(x) != "owners"]
    if not (
        all(dims[x][1] is total for x in (*own, *given))
        and all((inputs[x].dtype if x in inputs else x.meta["dtype"]).is_floating_point for x in own)
        and all(type(inputs[x]) in (Tensor, torch.nn.Parameter) for x in weights)
        and {inputs[x].device for x in tensors if x in inputs} == {meta["device"]}
    ):
        return None
    used, hints = set[Node](), set[Node]()
    for node in nodes:
        named = {name: x for name, x in node.kwargs.items() if name not in _HINTS or not _is_attention(node)}
        torch.fx.node.map_arg((node.args, named), used.add)
        hints.update(node.all_input_nodes)
    used, hints = (reached((x for x in own if x.meta["is_size"]), _operands) for own in (used, hints))
    others = inputs.keys() - {total for _, total in dims.values()}
    return Edges(meta["device"], total, used & others, (hints - used) & others, weights, taken, given, dims)


def _role(x: Node) -> Any:
    """What an input of a layout is to it."""
    return x.meta["key"][0] if x.op == "placeholder" and isinstance(x.meta["key"], tuple) else None


def _row_dim(x: Node, totals: set[Node]) -> tuple[int, Node] | None:
    sizes = x.meta["form"][0] if "form" in x.meta else []
    found = [(dim, size) for dim, size in enumerate(sizes) if type(size) is not int]
    return found[0] if len(found) == 1 and found[0][1] in totals else None


def _operands(node: Node) -> list[Node]:
    return node.all_input_nodes


def _is_attention(node: Node) -> bool:
    return getattr(node.target, "__name__", "") == "attend" and not node.kwargs["dropout_p"]


def _is_harmless(node: Any) -> bool:
    if node.target is picked:
        return _role(node.args[1]) == "owners"
    return _is_attention(node) or node.meta.get("is_plain") or node.target in _AROUND_ATTENTION
