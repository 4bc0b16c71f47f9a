"""Lower ``masked_scatter``: the k-th true element of the mask takes the k-th element of the source.

Neither Metal nor C++ has a scan, so ranks come from reductions. The mask is packed into 32-bit words, and an
element's rank is the count before its word plus the bits below it. Trailing dims over which the mask is
broadcast are not counted: they make one row, which is taken whole.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch._inductor import ir, lowering
from torch._inductor.utils import sympy_product
from torch._inductor.virtualized import V, ops
from torch.fx import Node
from torch.utils._sympy.functions import CeilDiv, FloorDiv, ModularIndexing

from inductor_nt._plugin import decisions

from ..ir.builder import Index, as_index, pointwise, scalar, typical
from .checks import after, raise_if
from .stores import Destination, scatter_into, store_into

_WORD = 32
# Up to this many counts, summing all the earlier ones for each is cheaper than another level of tiles.
_DIRECT = 512
# Levels of tiles that reach any size, for a mask whose size cannot be guarded on.
_MAX_LEVELS = 5
# Rows shorter than this gain nothing from being looked up.
_MIN_ROW = 64
# Slots that take the table's unwanted stores. With one, all threads would queue for it.
_SPARE = 1024


class _Mask:
    """A mask broadcast to `size`, as one flag for each row."""

    def __init__(self, mask: Any, node: Node, size: Index) -> None:
        value = node.meta["val"]
        varies = [
            not any(isinstance(n, int) and n == repeated for n, repeated in ((length, 1), (stride, 0)))
            for length, stride in zip(value.shape, value.stride())
        ]
        split = len(size) - (varies[::-1].index(True) if any(varies) else len(size))
        self.leading, self.trailing = list(size[:split]), list(size[split:])
        self.rows, self.row_size = sympy_product(self.leading), sympy_product(self.trailing)
        self.device = mask.get_device()
        # C++ vector code reads flags and gathers lane by lane, slower than a scalar loop. It has no int16.
        self._narrow = torch.int16 if self.device.type == "cpu" and not self.trailing else torch.int32
        load = lowering.expand(mask, size).make_loader()
        self.flag = lambda leading: load([*leading, *[sympy.S.Zero] * len(self.trailing)])

        def bit(row: sympy.Expr) -> Any:
            flag = ops.to_dtype(self.flag(_unflatten(row, self.leading)), self._narrow, src_dtype=torch.bool)
            return ops.to_dtype(flag, torch.int32, src_dtype=self._narrow)

        def shifted(word: sympy.Expr, lane: sympy.Expr) -> Any:
            flag = _in_tile(bit, word, lane, self.rows)
            return ops.bitwise_left_shift(flag, scalar(lane, torch.int32))

        words = CeilDiv(self.rows, _WORD)
        self._words = _sums(self.device, torch.int32, words, _WORD, shifted).make_loader()
        counts = _sums(
            self.device, torch.int32, words, _WORD, lambda w, lane: _in_tile(bit, w, lane, self.rows)
        )
        counts = lowering.to_dtype(counts, torch.int64)
        self._before = _exclusive_sums(counts).make_loader()
        self.count = lowering.sum_(counts)

    def rank(self, row: sympy.Expr) -> Any:
        """The number of true flags before `row`."""
        word, lane = FloorDiv(row, _WORD), scalar(ModularIndexing(row, 1, _WORD), torch.int32)
        below = ops.bitwise_not(ops.bitwise_left_shift(scalar(-1, torch.int32), lane))
        bits = _count_bits(ops.bitwise_and(self._words([word]), below))
        bits = ops.to_dtype(bits, self._narrow, src_dtype=torch.int32)
        return ops.add(self._before([word]), ops.to_dtype(bits, torch.int64, src_dtype=self._narrow))

    def check(self, source: Any) -> list[str]:
        def is_short(count: Any) -> Any:
            return ops.gt(ops.mul(count, scalar(self.row_size)), scalar(source.get_numel()))

        short = lowering.make_pointwise(is_short, override_return_dtype=torch.bool)(self.count)
        message = "inductor_nt: the source of masked_scatter has fewer elements than the mask has true ones"
        return raise_if(short, RuntimeError, message)


def lower_masked_scatter(x: Any, mask: Any, source: Any) -> Any:
    node = V.graph.current_node
    decisions.lowered(node.target, "one pass over the result", node)
    x, _ = lowering.broadcast_tensors(x, mask)
    if x.is_zero_elements():
        return lowering.clone(x)
    rows = _Mask(mask, node.args[1], x.get_size())
    rows.check(source)
    return _merged(x, rows, source)


def lower_masked_scatter_(base: Any, region: Any, mask: Any, source: Any) -> Any:
    destination = Destination(base)
    (region,) = destination.regions
    if region.is_zero_elements():
        return destination.base
    source = destination.stored(source)
    rows = _Mask(destination.operand(mask), V.graph.current_node.args[2], region.get_size())
    checks = rows.check(source)
    is_sparse = typical(rows.row_size) >= _MIN_ROW and 2 * typical(source.get_numel()) <= typical(
        region.get_numel()
    )
    with after(checks), destination.writing():
        if is_sparse:
            _store_rows(region, rows, source)
        else:
            store_into(region, _merged(region, rows, source))
    return destination.base


def _merged(x: Any, mask: _Mask, source: Any) -> Any:
    """Every element of the result."""
    if source.is_zero_elements():
        return lowering.clone(x)
    old, new, size = x.make_loader(), lowering.view(source, [-1]).make_loader(), source.get_numel()
    split = len(mask.leading)

    def taken(index: Index) -> Any:
        start = ops.mul(mask.rank(_flatten(index[:split], mask.leading)), scalar(mask.row_size))
        position = ops.add(start, scalar(_flatten(index[split:], mask.trailing)))
        return new([as_index(ops.minimum(position, scalar(size - 1)), size)])

    def element(index: Index) -> Any:
        is_taken = mask.flag(index[:split])
        if not V.graph.sizevars.statically_known_gt(size, 0):
            is_taken = ops.logical_and(is_taken, ops.gt(scalar(size), scalar(0)))
        elif mask.device.type == "cpu":  # Loading always beats a branch that cannot be predicted.
            return ops.where(is_taken, taken(index), old(index))
        return ops.where(is_taken, ops.masked(is_taken, lambda: taken(index), 0), old(index))

    return pointwise(x, x.get_size(), element)


def _store_rows(region: Any, mask: _Mask, source: Any) -> None:
    """Loop over the source's rows instead, and look up where each goes."""
    capacity = FloorDiv(source.get_numel(), mask.row_size)
    table = lowering.empty_strided([capacity + _SPARE], None, dtype=torch.int64, device=mask.device)

    def slot(index: Index) -> Index:
        row = _flatten(index, mask.leading)
        rank = mask.rank(row)
        is_taken = ops.logical_and(mask.flag(index), ops.lt(rank, scalar(capacity)))
        spare = scalar(capacity + ModularIndexing(row, 1, _SPARE))
        return [as_index(ops.where(is_taken, rank, spare), capacity + _SPARE)]

    scatter_into(table, mask.leading, slot, lambda index: scalar(_flatten(index, mask.leading)))
    row_of, count = table.make_loader(), mask.count.make_loader()
    old, new = region.make_loader(), lowering.view(source, [-1]).make_loader()

    # A store cannot be masked. Source rows that are left over store the last one again, and with no true flag
    # at all, row 0 is stored as it was.
    def source_row(row: sympy.Expr) -> sympy.Expr:
        last = ops.maximum(ops.sub(count([]), scalar(1)), scalar(0))
        return as_index(ops.minimum(scalar(row), last), capacity)

    def position(index: Index) -> Index:
        row = ops.where(ops.gt(count([]), scalar(0)), row_of([source_row(index[0])]), scalar(0))
        return [*_unflatten(as_index(row, mask.rows), mask.leading), *index[1:]]

    def element(index: Index) -> Any:
        value = new([source_row(index[0]) * mask.row_size + _flatten(index[1:], mask.trailing)])
        unchanged = old([*[sympy.S.Zero] * len(mask.leading), *index[1:]])
        return ops.where(ops.gt(count([]), scalar(0)), value, unchanged)

    scatter_into(region, [capacity, *mask.trailing], position, element)


def _exclusive_sums(counts: Any, level: int = 1) -> Any:
    """For each count, the sum of those before it."""
    (size,), device, load = counts.get_size(), counts.get_device(), counts.make_loader()

    def count(position: sympy.Expr) -> Any:
        return load([position])

    def if_before(a: sympy.Expr, b: sympy.Expr, value: Any) -> Any:
        return ops.where(ops.lt(scalar(a), scalar(b)), value, scalar(0))

    if level == _MAX_LEVELS or V.graph.sizevars.guard_or_false(sympy.Le(size, _DIRECT)):
        return _sums(device, torch.int64, size, size, lambda i, j: if_before(j, i, count(j)))

    tiles = _sums(device, torch.int64, CeilDiv(size, _WORD), _WORD, lambda t, j: _in_tile(count, t, j, size))
    before_tile = _exclusive_sums(tiles, level + 1).make_loader()

    def earlier_in_tile(i: sympy.Expr, lane: sympy.Expr) -> Any:
        return if_before(lane, ModularIndexing(i, 1, _WORD), _in_tile(count, FloorDiv(i, _WORD), lane, size))

    within = _sums(device, torch.int64, size, _WORD, earlier_in_tile).make_loader()
    result = ir.Pointwise.create(
        device=device,
        dtype=torch.int64,
        inner_fn=lambda index: ops.add(before_tile([FloorDiv(index[0], _WORD)]), within(index)),
        ranges=[size],
    )
    result.realize()
    return result


def _sums(device: torch.device, dtype: torch.dtype, size: Any, terms: Any, term: Callable[..., Any]) -> Any:
    """For each i below `size`, the sum of ``term(i, j)`` over j below `terms`."""
    result = ir.Reduction.create(
        device=device,
        dst_dtype=dtype,
        src_dtype=dtype,
        inner_fn=lambda index, reduced: term(index[0], reduced[0]),
        ranges=[sympy.sympify(size)],
        reduction_ranges=[sympy.sympify(terms)],
        reduction_type="sum",
    )
    result.realize()
    return result


def _in_tile(load: Callable[[sympy.Expr], Any], tile: sympy.Expr, lane: sympy.Expr, size: sympy.Expr) -> Any:
    """An element of a tile, or zero past the end."""
    position = tile * _WORD + lane
    if V.graph.sizevars.statically_known_multiple_of(size, _WORD):
        return load(position)
    return ops.masked(ops.lt(scalar(position), scalar(size)), lambda: load(position), 0)


def _count_bits(word: Any) -> Any:
    """The number of set bits in an int32 that is not negative."""

    def shifted(value: Any, by: int) -> Any:
        return ops.bitwise_right_shift(value, scalar(by, torch.int32))

    def only(value: Any, bits: int) -> Any:
        return ops.bitwise_and(value, scalar(bits, torch.int32))

    pairs = ops.sub(word, only(shifted(word, 1), 0x55555555))
    nibbles = ops.add(only(pairs, 0x33333333), only(shifted(pairs, 2), 0x33333333))
    sums = only(ops.add(nibbles, shifted(nibbles, 4)), 0x0F0F0F0F)
    for by in (8, 16):
        sums = ops.add(sums, shifted(sums, by))
    return only(sums, 0x3F)


def _flatten(index: Index, size: Index) -> sympy.Expr:
    strides = ir.FlexibleLayout.contiguous_strides(size)
    return sum((i * stride for i, stride in zip(index, strides)), sympy.S.Zero)


def _unflatten(position: sympy.Expr, size: Index) -> list[sympy.Expr]:
    if len(size) == 1:
        return [position]
    strides = ir.FlexibleLayout.contiguous_strides(size)
    return [ModularIndexing(position, stride, length) for stride, length in zip(strides, size)]
