"""The gradient of chosen sequences. The CPU's kernel finds each sequence's copies itself. A GPU sorts them first."""

from __future__ import annotations

from torch.fx import Graph

from inductor_nt._primitives.gather.repeated import sum_by_folding, sum_copies, sum_in_groups

from ..plain.rewriting import FLOATS, replace
from ..primitives.copies import is_cpp
from .fx_nodes import fake, named_arguments


def group_copies(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=sum_copies):
        device, is_float = fake(node).device, fake(node).dtype in FLOATS
        if not (is_cpp(device) and is_float):
            has_kernel = is_float and device.type in ("cuda", "xpu")
            replace(node, sum_in_groups if has_kernel else sum_by_folding, **named_arguments(node))
            graph.erase_node(node)
