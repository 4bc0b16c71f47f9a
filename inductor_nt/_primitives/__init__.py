"""The operators that every front end is written in, and that ``inductor_nt.lowerings`` turns into kernels.

Each has a schema, an eager implementation for any device, a fake implementation and a gradient.

They share one layout. Sequence ``b`` is ``values[offsets[b] : offsets[b + 1]]``, or with ``lengths`` its
first ``lengths[b]`` rows. Rows outside every sequence are never read, are written as zero, and get a zero
gradient.
"""

from .gather import broadcast, repack
from .matmul import contract, matmul
from .padding.op import from_padded, to_padded
from .reduce import segment_reduce, segment_ties
from .row_ids.op import fill_outside, inside, positions, row_ids
from .scan import segment_cumsum
from .softmax import segment_softmax

__all__ = [
    "broadcast",
    "contract",
    "fill_outside",
    "from_padded",
    "inside",
    "matmul",
    "positions",
    "repack",
    "row_ids",
    "segment_cumsum",
    "segment_reduce",
    "segment_softmax",
    "segment_ties",
    "to_padded",
]
