"""Tiled attention in Triton.

A program owns one head of one tile of rows, and loops over the other side of that tile's sequence. Nothing is
accumulated across programs, so results are reproducible.

The offsets cut the rows into B + 2 spans: span 0 lies before the first sequence, span b + 1 starts with
sequence b, and span B + 1 lies after the last. The first tile of span s is number ``start // TILE + s``, so
there are ``rows // TILE + B + 2`` tiles and a binary search finds a tile's span. Rows of a span past its
sequence are written as zeros. Every bound is clamped, so no offsets can lead outside a tensor.

Inputs come with a row stride and a head stride. Results are contiguous.
"""

# mypy: allow-untyped-defs
import triton
import triton.language as tl

from ..._layout.checks import BAD_OFFSETS

_BAD_OFFSETS = tl.constexpr(BAD_OFFSETS)
_LOG2_E = tl.constexpr(1.4426950408889634)
_LN_2 = tl.constexpr(0.6931471805599453)

# These change with every batch, and must not cause a compilation.
_SIZES = ["batch", "query_rows", "key_rows", "done_queries", "done_keys", "threshold"]


@triton.jit(do_not_specialize=["batch", "rows"], debug=True)
def check(offsets, lengths, batch, rows, BLOCK: tl.constexpr):
    """A kernel of its own, because a call to the assertion handler would slow the matrix products down."""
    b = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    start = tl.load(offsets + b, mask=b < batch, other=0).to(tl.int64)
    limit = tl.load(offsets + b + 1, mask=b < batch, other=0).to(tl.int64)
    valid = (start >= 0) & (start <= limit) & (limit <= rows)
    if lengths is not None:
        length = tl.load(lengths + b, mask=b < batch, other=0)
        valid &= (length >= 0) & (length <= limit - start)
    tl.device_assert(valid, _BAD_OFFSETS)


@triton.jit
def _span(offsets, lengths, span, batch, rows):
    """The first row of a span, its number of rows, and how many of them are a sequence."""
    start = tl.load(offsets + span - 1, mask=span > 0, other=0)
    end = tl.load(offsets + span, mask=span <= batch, other=rows)
    start = tl.minimum(tl.maximum(start, 0), rows).to(tl.int32)
    size = tl.minimum(tl.maximum(end, start), rows).to(tl.int32) - start
    is_sequence = (span > 0) & (span <= batch)
    if lengths is None:
        length = tl.where(is_sequence, size, 0)
    else:
        given = tl.load(lengths + span - 1, mask=is_sequence, other=0)
        length = tl.minimum(tl.maximum(given, 0), size).to(tl.int32)
    return start, size, length


@triton.jit
def _locate(offsets, lengths, tile, batch, rows, TILE: tl.constexpr):
    """The span that owns a tile, that span's bounds, and the position of the tile in it."""
    span = tile * 0
    beyond = span + batch + 2
    while beyond - span > 1:
        middle = span + (beyond - span) // 2
        reached = tl.load(offsets + middle - 1) // TILE + middle <= tile
        span = tl.where(reached, middle, span)
        beyond = tl.where(reached, beyond, middle)
    start, size, length = _span(offsets, lengths, span, batch, rows)
    return (
        span,
        start,
        size,
        length,
        tl.minimum(tl.maximum(tile - span - start // TILE, 0), rows // TILE + 1) * TILE,
    )


@triton.jit
def _is_done(queries, keys, done_queries, done_keys):
    """Whether another kernel has already computed a sequence of these lengths."""
    return (queries > 0) & (queries <= done_queries) & (keys > 0) & (keys <= done_keys)


@triton.jit
def _load(x, row, head, row_stride, head_stride, count, TILE: tl.constexpr, WIDTH: tl.constexpr):
    """`count` rows of one head, padded with zeros to a block that `tl.dot` accepts."""
    i = tl.arange(0, TILE)[:, None]
    j = tl.arange(0, _padded(WIDTH))[None, :]
    x += row.to(tl.int64) * row_stride + head.to(tl.int64) * head_stride
    return tl.load(x + (i * row_stride + j), mask=(i < count) & (j < WIDTH), other=0.0)


@triton.jit
def _store(x, block, row, head, count, valid, HEADS: tl.constexpr, WIDTH: tl.constexpr):
    """Write `count` rows of one head: the first `valid` from `block`, then zeros."""
    i = tl.arange(0, block.shape[0])[:, None]
    j = tl.arange(0, block.shape[1])[None, :]
    x += (row.to(tl.int64) * HEADS + head) * WIDTH
    block = tl.where(i < valid, block, 0.0).to(x.dtype.element_ty)
    tl.store(x + (i * (HEADS * WIDTH) + j), block, mask=(i < count) & (j < WIDTH))


@triton.constexpr_function
def _padded(width):
    return max(16, 1 << (width - 1).bit_length())


@triton.jit
def _mix(x):
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    return (x ^ (x >> 15)) * 0x735A2D97


@triton.jit
def _kept(seed, threshold, head, row, position):
    """Which weights dropout keeps; see dropout.py."""
    stream = _mix(row.to(tl.uint32) ^ tl.load(seed).to(tl.uint32)) + head.to(tl.uint32)
    stream = _mix(stream ^ tl.load(seed + 1).to(tl.uint32))
    return (_mix(stream ^ (position.to(tl.uint32) * 0x3C6EF35F)) >> 8).to(tl.int32) >= threshold


@triton.jit
def _factors(scale, threshold, WIDE: tl.constexpr):
    """The scale, and the gain that makes up for dropout."""
    if WIDE.is_fp64():  # A float argument has only 32 bits.
        scale = tl.load(scale)
    return scale, 16777216.0 / tl.maximum(16777216 - threshold, 1).to(WIDE)


@triton.jit(do_not_specialize=_SIZES)
def forward(
    query, query_row, query_head, key, key_row, key_head, value, value_row, value_head,
    out, lse,
    query_offsets, query_lengths, key_offsets, key_lengths,
    batch, query_rows, key_rows, done_queries, done_keys, scale, seed, threshold,
    HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr,
    CAUSAL: tl.constexpr, PRECISION: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    WIDE: tl.constexpr = lse.dtype.element_ty
    tile, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    span, start, size, queries, first = _locate(query_offsets, query_lengths, tile, batch, query_rows, TILE)
    key_start, _, keys = _span(key_offsets, key_lengths, span, batch, key_rows)
    if (first >= size) | _is_done(queries, keys, done_queries, done_keys):
        return
    scale, gain = _factors(scale, threshold, WIDE)
    row, i = start + first, tl.arange(0, TILE)
    valid = tl.where(keys > 0, queries - first, 0)
    end = tl.where(valid > 0, tl.minimum(keys, first + TILE) if CAUSAL else keys, 0)

    q = _load(query, row, head, query_row, query_head, valid, TILE, WIDTH)
    top = tl.full([TILE], float("-inf"), WIDE)
    total = tl.zeros([TILE], WIDE)
    result = tl.zeros([TILE, _padded(VALUE_WIDTH)], WIDE)
    last = tl.minimum(first + i, keys - 1)[:, None] if CAUSAL else keys - 1
    for at in range(0, end, STEP):
        k = _load(key, key_start + at, head // GROUP, key_row, key_head, end - at, STEP, WIDTH)
        v = _load(value, key_start + at, head // GROUP, value_row, value_head, end - at, STEP, VALUE_WIDTH)
        position = at + tl.arange(0, STEP)[None, :]
        scores = tl.dot(q, tl.trans(k), input_precision=PRECISION, out_dtype=WIDE) * (scale * _LOG2_E)
        scores = tl.where(position <= last, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        decay = tl.exp2(top - new_top)
        weights = tl.exp2(scores - new_top[:, None])
        top = new_top
        total = total * decay + tl.sum(weights, 1)
        if seed is not None:
            weights = tl.where(_kept(seed, threshold, head, row + i[:, None], position), weights, 0.0)
        result = tl.dot(weights.to(v.dtype), v, result * decay[:, None], PRECISION, out_dtype=WIDE)

    total = tl.where(i < valid, total, 1.0)
    _store(out, result * (gain / total)[:, None], row, head, size - first, valid, HEADS, VALUE_WIDTH)
    lse += head.to(tl.int64) * query_rows + row
    tl.store(lse + i, tl.where(i < valid, (top + tl.log2(total)) * _LN_2, 0.0), mask=i < size - first)


@triton.jit(do_not_specialize=_SIZES)
def backward_queries(
    query, query_row, query_head, key, key_row, key_head, value, value_row, value_head,
    grad_out, grad_row, grad_head, out, lse, delta, grad_query,
    query_offsets, query_lengths, key_offsets, key_lengths,
    batch, query_rows, key_rows, done_queries, done_keys, scale, seed, threshold,
    HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr,
    CAUSAL: tl.constexpr, PRECISION: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Writes `grad_query`, and `delta` = sum(grad_out * out) for `backward_keys`."""
    WIDE: tl.constexpr = lse.dtype.element_ty
    tile, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    span, start, size, queries, first = _locate(query_offsets, query_lengths, tile, batch, query_rows, TILE)
    key_start, _, keys = _span(key_offsets, key_lengths, span, batch, key_rows)
    if (first >= size) | _is_done(queries, keys, done_queries, done_keys):
        return
    scale, gain = _factors(scale, threshold, WIDE)
    row, i = start + first, tl.arange(0, TILE)
    valid = tl.where(keys > 0, queries - first, 0)
    end = tl.where(valid > 0, tl.minimum(keys, first + TILE) if CAUSAL else keys, 0)

    q = _load(query, row, head, query_row, query_head, valid, TILE, WIDTH)
    g = _load(grad_out, row, head, grad_row, grad_head, valid, TILE, VALUE_WIDTH)
    o = _load(out, row, head, HEADS * VALUE_WIDTH, VALUE_WIDTH, valid, TILE, VALUE_WIDTH)
    statistics = head.to(tl.int64) * query_rows + row + i
    log_total = tl.load(lse + statistics, mask=i < valid, other=0.0) * _LOG2_E
    mean = tl.sum(g.to(WIDE) * o.to(WIDE), 1)
    tl.store(delta + statistics, mean, mask=i < valid)

    result = tl.zeros([TILE, _padded(WIDTH)], WIDE)
    last = tl.minimum(first + i, keys - 1)[:, None] if CAUSAL else keys - 1
    for at in range(0, end, STEP):
        k = _load(key, key_start + at, head // GROUP, key_row, key_head, end - at, STEP, WIDTH)
        v = _load(value, key_start + at, head // GROUP, value_row, value_head, end - at, STEP, VALUE_WIDTH)
        position = at + tl.arange(0, STEP)[None, :]
        scores = tl.dot(q, tl.trans(k), input_precision=PRECISION, out_dtype=WIDE) * (scale * _LOG2_E)
        weights = tl.exp2(tl.where(position <= last, scores - log_total[:, None], float("-inf")))
        grad_weights = tl.dot(g, tl.trans(v), input_precision=PRECISION, out_dtype=WIDE)
        if seed is not None:
            kept = _kept(seed, threshold, head, row + i[:, None], position)
            grad_weights = tl.where(kept, grad_weights * gain, 0.0)
        grad_scores = weights * (grad_weights - mean[:, None])
        result = tl.dot(grad_scores.to(k.dtype), k, result, PRECISION, out_dtype=WIDE)
    _store(grad_query, result * scale, row, head, size - first, valid, HEADS, WIDTH)


@triton.jit(do_not_specialize=_SIZES)
def backward_keys(
    query, query_row, query_head, key, key_row, key_head, value, value_row, value_head,
    grad_out, grad_row, grad_head, lse, delta, grad_key, grad_value,
    query_offsets, query_lengths, key_offsets, key_lengths,
    batch, query_rows, key_rows, done_queries, done_keys, scale, seed, threshold,
    HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr,
    CAUSAL: tl.constexpr, PRECISION: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Writes `grad_key` and `grad_value`. Scores are transposed here: keys down, queries across."""
    WIDE: tl.constexpr = lse.dtype.element_ty
    KEY_HEADS: tl.constexpr = HEADS // GROUP
    tile, shared = tl.program_id(0) // KEY_HEADS, tl.program_id(0) % KEY_HEADS
    span, start, size, keys, first = _locate(key_offsets, key_lengths, tile, batch, key_rows, TILE)
    query_start, _, queries = _span(query_offsets, query_lengths, span, batch, query_rows)
    if (first >= size) | _is_done(queries, keys, done_queries, done_keys):
        return
    scale, gain = _factors(scale, threshold, WIDE)
    row, valid = start + first, keys - first
    position = first + tl.arange(0, TILE)[:, None]
    end = tl.where(valid > 0, queries, 0)

    k = _load(key, row, shared, key_row, key_head, valid, TILE, WIDTH)
    v = _load(value, row, shared, value_row, value_head, valid, TILE, VALUE_WIDTH)
    key_result = tl.zeros([TILE, _padded(WIDTH)], WIDE)
    value_result = tl.zeros([TILE, _padded(VALUE_WIDTH)], WIDE)
    for member in range(GROUP):
        head = shared * GROUP + member
        for at in range(first if CAUSAL else 0, end, STEP):
            q = _load(query, query_start + at, head, query_row, query_head, end - at, STEP, WIDTH)
            g = _load(grad_out, query_start + at, head, grad_row, grad_head, end - at, STEP, VALUE_WIDTH)
            i = at + tl.arange(0, STEP)
            statistics = head.to(tl.int64) * query_rows + query_start + i
            # Past the last query, an infinite denominator makes the weights 0.
            log_total = tl.load(lse + statistics, mask=i < end, other=float("inf")) * _LOG2_E
            mean = tl.load(delta + statistics, mask=i < end, other=0.0)
            scores = tl.dot(k, tl.trans(q), input_precision=PRECISION, out_dtype=WIDE) * (scale * _LOG2_E)
            scores -= log_total[None, :]
            if CAUSAL:
                scores = tl.where(position <= i[None, :], scores, float("-inf"))
            weights = tl.exp2(scores)
            used = weights
            grad_weights = tl.dot(v, tl.trans(g), input_precision=PRECISION, out_dtype=WIDE)
            if seed is not None:
                kept = _kept(seed, threshold, head, query_start + i[None, :], position)
                used = tl.where(kept, weights, 0.0)
                grad_weights = tl.where(kept, grad_weights * gain, 0.0)
            grad_scores = weights * (grad_weights - mean[None, :])
            value_result = tl.dot(used.to(g.dtype), g, value_result, PRECISION, out_dtype=WIDE)
            key_result = tl.dot(grad_scores.to(q.dtype), q, key_result, PRECISION, out_dtype=WIDE)
    _store(grad_key, key_result * scale, row, shared, size - first, valid, KEY_HEADS, WIDTH)
    _store(grad_value, value_result * gain, row, shared, size - first, valid, KEY_HEADS, VALUE_WIDTH)
