"""Moves of whole sequences on the CPU. With nothing to fuse, copying runs of rows beats Inductor's loops, which
look up each row's sequence and widen small dtypes to float."""

from __future__ import annotations

import math

import torch
from torch._inductor import config, ir
from torch._inductor.virtualized import V
from torch.fx import Node

from inductor_nt._kernels.launch import Kernel, Output

from ..codegen.launcher import GraphLauncher
from ..ir.builder import Box, Size, full, in_memory, is_empty
from ..ir.operand import GraphOperand
from ..ir.sequences import GraphSequences


def is_cpp(device: torch.device) -> bool:
    return device.type == "cpu" and config.cpu_backend == "cpp"


def _is_only_returned(node: Node) -> bool:
    return all(
        user.op == "output" or (getattr(user.target, "is_view", False) and _is_only_returned(user))
        for user in node.users
    )


def is_plain_copy(source: Box) -> bool:
    """Whether the op that is being lowered has neither a producer nor a consumer to fuse."""
    return (
        is_cpp(source.get_device())
        and _is_only_returned(V.graph.current_node)
        and ir.is_contiguous_storage_and_layout(source)
    )


def copy_runs(source: Box, firsts: Box | None, target: GraphSequences) -> Box:
    """Sequence b is the rows of `source` from ``firsts[b]`` on, or with no `firsts` its row b again and again."""
    (height, *trailing), dtype = source.get_size(), source.get_dtype()
    kernel = Kernel(
        "gather/runs",
        target,
        {"out": Output([target.total, *trailing], dtype)},
        buffers={"source": in_memory(source), "firsts": None if firsts is None else in_memory(firsts)},
        scalars={"height": height, "width": math.prod(trailing)},
        context={"itemsize": dtype.itemsize},
    )
    return GraphLauncher(target.device)(kernel)[0]


def sum_copies(copies: Box, offsets: Box, lengths: Box, index: Box, target: Box, total: Size) -> Box:
    size = [total, *copies.get_size()[1:]]
    if is_empty(total, *copies.get_size(), *lengths.get_size(), *index.get_size()):
        return full(copies, size, 0)
    kernel = Kernel(
        "gather/sum_copies",
        GraphSequences(offsets, lengths, total),
        {"out": Output(size, copies.get_dtype())},
        {"copies": GraphOperand(copies)},
        buffers={"index": in_memory(index), "target": in_memory(target)},
        scalars={"count": index.get_size()[0]},
    )
    return GraphLauncher(copies.get_device())(kernel)[0]
