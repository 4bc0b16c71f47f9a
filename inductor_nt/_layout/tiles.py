"""How kernels cut sequences into tiles.

A long sequence is cut so that it does not leave one thread with all the work. Tiles are placed with no scan and
no `max_seqlen`, in two numberings. The examples have offsets 0, 3, 13, 14 within 15 rows, and tiles of 4.

Slots, for a result per sequence. A sequence's first tile is folded by the kernel that finishes its result. Its
tile k > 0 is folded beforehand into slot ``start // tile + k``. No two tiles share a slot, there are at most
``N // tile + 1`` slots, and row ``slot * tile`` lies in the sequence, which is how a slot finds it. Partial
results are combined in order, so they do not vary from run to run. In the example only sequence 1 has later
tiles: rows 7 to 10 go to slot 1, and rows 11 and 12 to slot 2.

Spans, for a result per row. Span v is the rows from offset v - 1 up to offset v. Spans 0 and B + 1 are the rows
before and after all sequences, so every row is written. Span v starts at tile ``start // tile + v``, and there
are ``N // tile + B + 2`` tiles, some of them empty. In the example the five spans start at tiles 0, 1, 2, 6 and
7, so sequence 1 fills tiles 2 to 4, and tiles 0 and 5 are empty.
"""

from __future__ import annotations

from .sequences import Sequences, Size


def block(size: int, low: int, high: int) -> int:
    """The power of two that covers `size`, within limits."""
    return max(low, min(high, 1 << (max(size, 1) - 1).bit_length()))


def floor_div(size: Size, by: int) -> Size:
    if isinstance(size, int):
        return size // by
    from torch.utils._sympy.functions import FloorDiv  # Slow to import, and only compiling needs it.

    return FloorDiv(size, by)


def ceil_div(size: Size, by: int) -> Size:
    if isinstance(size, int):
        return -(-size // by)
    from torch.utils._sympy.functions import CeilDiv

    return CeilDiv(size, by)


def at_most(size: Size, most: int) -> Size:
    if isinstance(size, int):
        return min(size, most)
    from torch.utils._sympy.functions import Min

    return Min(size, most)


def slots(sequences: Sequences, tile: int) -> Size:
    return floor_div(sequences.total, tile) + 1


def tiles(sequences: Sequences, tile: int) -> Size:
    return floor_div(sequences.total, tile) + sequences.batch + 2
