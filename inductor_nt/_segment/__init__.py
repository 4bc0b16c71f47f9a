"""Kernels that loop over the rows of each sequence: how they tile, and their Triton form.

Compiled code and eager mode on CUDA run the same Triton templates. The C++ and Metal forms, and all that ties a
kernel to Inductor, are in ``inductor_nt.lowerings.segment``.

Long sequences are cut into tiles, so that a heavy tail does not leave one thread with all the work, and
without a scan or `max_seqlen` to place the tiles. There are two numberings.

Reductions: a sequence's first tile is reduced by the kernel that also finishes its result. Its tile k > 0 is
reduced beforehand into slot ``start // tile + k``. No two tiles share a slot, there are at most
``N // tile + 1`` slots, and row ``slot * tile`` lies in the sequence, which is how a slot finds it.
Partial results are combined in order, so results do not vary from run to run.

Ops with a result per row: span v is the rows from offset v - 1 up to offset v. Spans 0 and B + 1 are the rows
before and after all sequences, so every row is written. Span v starts at tile ``start // tile + v``, and
there are ``N // tile + B + 2`` tiles, some of them empty.
"""
