"""Moves of whole sequences, and their gradient. On the CPU with nothing to fuse, copying runs of rows beats Inductor's
loops, which look up each row's sequence and widen small dtypes to float."""

from __future__ import annotations

import math

import torch
from torch._inductor import config, ir
from torch._inductor.virtualized import V
from torch.fx import Node

from inductor_nt._kernels.launch import Kernel, Output
from inductor_nt._primitives.gather.plan import SUM_GROUPS

from ..codegen.launcher import GraphLauncher
from ..ir.builder import Box, Size, full, in_memory, is_empty, view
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


def sum_groups(
    copies: Box, offsets: Box, lengths: Box, firsts: Box, starts: Box, spare: Box, tile: Size, total: Size
) -> Box:
    size, (chosen,) = [total, *copies.get_size()[1:]], starts.get_size()
    if is_empty(total, chosen, *copies.get_size(), *lengths.get_size()):
        return full(copies, size, 0)
    sequences = GraphSequences(offsets, lengths, total)
    groups = {"firsts": in_memory(firsts), "starts": in_memory(starts), "spare": in_memory(spare)}
    launch = GraphLauncher(sequences.device)
    return view(SUM_GROUPS(launch, sequences, GraphOperand(copies), chosen, tile, **groups), size)
