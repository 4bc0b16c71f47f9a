"""Only the CPU has a kernel for the gradient of chosen sequences. Elsewhere it is a fold, which shares out the work
however often one sequence was chosen."""

from __future__ import annotations

from torch.fx import Graph

from inductor_nt._primitives.gather.repeated import sum_copies, sum_copies_by_folding

from ..plain.rewriting import FLOATS, replace
from ..primitives.copies import is_cpp
from .fx_nodes import fake, named_arguments


def fold_copies(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=sum_copies):
        if not is_cpp(fake(node).device) or fake(node).dtype not in FLOATS:
            replace(node, sum_copies_by_folding, **named_arguments(node))
            graph.erase_node(node)
