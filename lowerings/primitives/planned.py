"""The lowering of any primitive that is a plan."""

from __future__ import annotations

from typing import Any

import torch
from torch._inductor.virtualized import V

from inductor_nt._kernels.launch import Decline
from inductor_nt._primitives.planned import Planned

from ..codegen.launcher import run
from ..ir.builder import Box, full, is_empty, size_of, view
from ..ir.sequences import GraphSequences


def sequences_of(values: Box, offsets: Box, lengths: Box | None) -> GraphSequences:
    if values.get_dtype() == torch.uint64:
        raise Decline("uint64 does not fit the int64 accumulator")
    return GraphSequences(offsets, lengths, values.get_size()[0])


def lower(planned: Planned, *arguments: Any) -> Box:
    tensors, offsets, lengths, options = planned.split(arguments)
    result = V.graph.current_node.meta["val"]
    size = size_of(result)
    if is_empty(offsets.get_size()[0] - 1, *size, *(extent for x in tensors for extent in x.get_size())):
        return full(tensors[0], size, 0, result.dtype)
    sequences = sequences_of(tensors[0], offsets, lengths)
    return view(run(planned.plan, sequences, [sequences.operand(x) for x in tensors], **options), size)
