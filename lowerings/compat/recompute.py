"""Let the partitioner recompute our gathers in the backward pass.

It takes any op that it does not know to be costly, and would save an (N, D) broadcast of a (B, D) tensor.
"""

from __future__ import annotations

from typing import Any

from torch._functorch import partitioners

from inductor_nt import _primitives
from inductor_nt._plugin.patches import Patches

_CHEAP = (
    _primitives.broadcast,
    _primitives.from_padded,
    _primitives.to_padded,
    _primitives.repack,
    _primitives.row_ids,
)


def install(patches: Patches) -> None:
    stock_op_list = partitioners.get_default_op_list

    def get_default_op_list() -> Any:
        op_types = stock_op_list()
        for op in _CHEAP:
            op_types.fusible_ops.add(op.overloadpacket)
            op_types.recomputable_ops.add(op.overloadpacket)
        return op_types

    patches.set_attribute(partitioners, "get_default_op_list", get_default_op_list)
