"""The two jagged matrix products."""

from __future__ import annotations

import math

from inductor_nt import _primitives
from inductor_nt._plugin.patches import Patches

from ..ir.builder import Node, full, is_empty, view
from ..ir.operand import Operand
from ..ir.registry import install_lowerings
from ..ir.sequences import Sequences
from ..segment.backend import backend_for


def _with_one_head_dim(tensor: Node, matrix_dims: int) -> Operand:
    # A product reads each element many times, so its producer runs first.
    tensor.realize()
    first, *rest = tensor.get_size()
    return Operand(view(tensor, [first, math.prod(rest[:-matrix_dims]), *rest[-matrix_dims:]]))


def matmul(values: Node, dense: Node, offsets: Node, lengths: Node | None) -> Node:
    size = [*values.get_size()[:-1], dense.get_size()[-1]]
    if is_empty(size[0], *dense.get_size()):
        return full(values, size, 0)
    sequences = Sequences(offsets, lengths, size[0])
    operands = _with_one_head_dim(values, 1), _with_one_head_dim(dense, 2)
    return view(backend_for(sequences.device).matmul(*operands, sequences), size)


def contract(left: Node, right: Node, offsets: Node, lengths: Node | None) -> Node:
    total, *rest = left.get_size()
    size = [offsets.get_size()[0] - 1, *rest, right.get_size()[-1]]
    if is_empty(total, *size):
        return full(left, size, 0)
    sequences = Sequences(offsets, lengths, total)
    operands = _with_one_head_dim(left, 1), _with_one_head_dim(right, 1)
    return view(backend_for(sequences.device).contract(*operands, sequences), size)


def install(patches: Patches) -> None:
    install_lowerings(patches, {_primitives.matmul: matmul, _primitives.contract: contract})
