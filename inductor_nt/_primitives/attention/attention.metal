// Attention with one thread per row and head. Neighbouring threads hold neighbouring rows, so they read the
// same row of the other side at the same time. Every bound is clamped: no offsets can lead outside a tensor.
//
// metal.py defines Element, QueryOffset, QueryLength, KeyOffset, KeyLength, HEADS, GROUP, WIDTH, VALUE_WIDTH,
// CAUSAL, DROPOUT, QUERY_HOLES and KEY_HOLES. All tensors are contiguous.

#define KEY_HEADS (HEADS / GROUP)

struct Span {
    long start;
    long length;
};

inline long bounded(long x, long low, long high) {
    return x < low ? low : (x > high ? high : x);
}

// The last sequence that starts at or before a row, or else the first.
template <typename Offset>
inline long sequence_of(device const Offset* offsets, long batch, long row) {
    long found = 0;
    long beyond = batch;
    while (beyond - found > 1) {
        long middle = (found + beyond) / 2;
        if (long(offsets[middle]) <= row) {
            found = middle;
        } else {
            beyond = middle;
        }
    }
    return found;
}

template <typename Offset, typename Length>
inline Span span_of(device const Offset* offsets, device const Length* lengths, bool holes, long b, long rows) {
    Span span;
    span.start = bounded(long(offsets[b]), 0, rows);
    span.length = bounded(long(offsets[b + 1]), span.start, rows) - span.start;
    if (holes) {
        span.length = bounded(long(lengths[b]), 0, span.length);
    }
    return span;
}

// How many keys the query at a position of its sequence sees.
inline long keys_seen(Span queries, Span keys, long position) {
    if (position < 0 || position >= queries.length) {
        return 0;
    }
    return CAUSAL && position + 1 < keys.length ? position + 1 : keys.length;
}

inline uint scramble(uint x) {
    x = (x ^ (x >> 16)) * 0x21F0AAADu;
    return (x ^ (x >> 15)) * 0x735A2D97u;
}

// What dropout multiplies a weight by; see dropout.py.
inline float kept(device const int* seed, long threshold, long head, long row, long position) {
    if (!DROPOUT) {
        return 1.0f;
    }
    uint stream = scramble((scramble(uint(row) ^ uint(seed[0])) + uint(head)) ^ uint(seed[1]));
    uint bits = scramble(stream ^ (uint(position) * 0x3C6EF35Fu));
    return long(bits >> 8) >= threshold ? 16777216.0f / float(16777216 - threshold) : 0.0f;
}

inline float inner(device const Element* a, device const Element* b, int width) {
    float sum = 0.0f;
    for (int d = 0; d < width; ++d) {
        sum += float(a[d]) * float(b[d]);
    }
    return sum;
}

kernel void attention_forward(
    device Element* out,
    device float* lse,
    device const Element* query,
    device const Element* key,
    device const Element* value,
    device const QueryOffset* query_offsets,
    device const QueryLength* query_lengths,
    device const KeyOffset* key_offsets,
    device const KeyLength* key_lengths,
    device const int* seed,
    constant long& batch,
    constant long& query_rows,
    constant long& key_rows,
    constant long& threshold,
    constant float& scale,
    uint2 index [[thread_position_in_grid]]
) {
    long row = index.x;
    long head = index.y;
    long b = sequence_of(query_offsets, batch, row);
    Span queries = span_of(query_offsets, query_lengths, QUERY_HOLES, b, query_rows);
    Span keys = span_of(key_offsets, key_lengths, KEY_HOLES, b, key_rows);
    long count = keys_seen(queries, keys, row - queries.start);
    long mine = row * HEADS + head;

    float result[VALUE_WIDTH];
    for (int d = 0; d < VALUE_WIDTH; ++d) {
        result[d] = 0.0f;
    }
    float top = 0.0f;
    float total = count > 0 ? 0.0f : 1.0f;
    for (long j = 0; j < count; ++j) {
        long theirs = (keys.start + j) * KEY_HEADS + head / GROUP;
        float score = scale * inner(query + mine * WIDTH, key + theirs * WIDTH, WIDTH);
        float new_top = j == 0 || score > top ? score : top;
        float decay = j == 0 ? 0.0f : metal::precise::exp(top - new_top);
        float weight = metal::precise::exp(score - new_top);
        top = new_top;
        total = total * decay + weight;
        weight *= kept(seed, threshold, head, row, j);
        for (int d = 0; d < VALUE_WIDTH; ++d) {
            result[d] = result[d] * decay + weight * float(value[theirs * VALUE_WIDTH + d]);
        }
    }
    for (int d = 0; d < VALUE_WIDTH; ++d) {
        out[mine * VALUE_WIDTH + d] = static_cast<Element>(result[d] / total);
    }
    lse[head * query_rows + row] = top + metal::precise::log(total);
}

// Also writes delta = sum(grad_out * out), for attention_backward_keys.
kernel void attention_backward_queries(
    device Element* grad_query,
    device float* delta,
    device const Element* out,
    device const float* lse,
    device const Element* grad_out,
    device const Element* query,
    device const Element* key,
    device const Element* value,
    device const QueryOffset* query_offsets,
    device const QueryLength* query_lengths,
    device const KeyOffset* key_offsets,
    device const KeyLength* key_lengths,
    device const int* seed,
    constant long& batch,
    constant long& query_rows,
    constant long& key_rows,
    constant long& threshold,
    constant float& scale,
    uint2 index [[thread_position_in_grid]]
) {
    long row = index.x;
    long head = index.y;
    long b = sequence_of(query_offsets, batch, row);
    Span queries = span_of(query_offsets, query_lengths, QUERY_HOLES, b, query_rows);
    Span keys = span_of(key_offsets, key_lengths, KEY_HOLES, b, key_rows);
    long count = keys_seen(queries, keys, row - queries.start);
    long mine = row * HEADS + head;
    float log_total = lse[head * query_rows + row];
    float mean = inner(grad_out + mine * VALUE_WIDTH, out + mine * VALUE_WIDTH, VALUE_WIDTH);
    delta[head * query_rows + row] = mean;

    float result[WIDTH];
    for (int d = 0; d < WIDTH; ++d) {
        result[d] = 0.0f;
    }
    for (long j = 0; j < count; ++j) {
        long theirs = (keys.start + j) * KEY_HEADS + head / GROUP;
        float score = scale * inner(query + mine * WIDTH, key + theirs * WIDTH, WIDTH);
        float grad_weight = inner(grad_out + mine * VALUE_WIDTH, value + theirs * VALUE_WIDTH, VALUE_WIDTH);
        grad_weight *= kept(seed, threshold, head, row, j);
        float grad_score = metal::precise::exp(score - log_total) * (grad_weight - mean);
        for (int d = 0; d < WIDTH; ++d) {
            result[d] += grad_score * float(key[theirs * WIDTH + d]);
        }
    }
    for (int d = 0; d < WIDTH; ++d) {
        grad_query[mine * WIDTH + d] = static_cast<Element>(result[d] * scale);
    }
}

kernel void attention_backward_keys(
    device Element* grad_key,
    device Element* grad_value,
    device const float* delta,
    device const float* lse,
    device const Element* grad_out,
    device const Element* query,
    device const Element* key,
    device const Element* value,
    device const QueryOffset* query_offsets,
    device const QueryLength* query_lengths,
    device const KeyOffset* key_offsets,
    device const KeyLength* key_lengths,
    device const int* seed,
    constant long& batch,
    constant long& query_rows,
    constant long& key_rows,
    constant long& threshold,
    constant float& scale,
    uint2 index [[thread_position_in_grid]]
) {
    long row = index.x;
    long key_head = index.y;
    long b = sequence_of(key_offsets, batch, row);
    Span queries = span_of(query_offsets, query_lengths, QUERY_HOLES, b, query_rows);
    Span keys = span_of(key_offsets, key_lengths, KEY_HOLES, b, key_rows);
    long position = row - keys.start;
    bool is_key = position >= 0 && position < keys.length;
    long first = queries.start + (CAUSAL ? position : 0);
    long end = is_key ? queries.start + queries.length : first;
    long mine = row * KEY_HEADS + key_head;

    float key_result[WIDTH];
    float value_result[VALUE_WIDTH];
    for (int d = 0; d < WIDTH; ++d) {
        key_result[d] = 0.0f;
    }
    for (int d = 0; d < VALUE_WIDTH; ++d) {
        value_result[d] = 0.0f;
    }
    for (long head = key_head * GROUP; head < (key_head + 1) * GROUP; ++head) {
        // Backwards, because under a causal mask the threads of a sequence end together but start apart.
        for (long i = end - 1; i >= first; --i) {
            long theirs = i * HEADS + head;
            float score = scale * inner(query + theirs * WIDTH, key + mine * WIDTH, WIDTH);
            float weight = metal::precise::exp(score - lse[head * query_rows + i]);
            float keep = kept(seed, threshold, head, i, position);
            float grad_weight = inner(grad_out + theirs * VALUE_WIDTH, value + mine * VALUE_WIDTH, VALUE_WIDTH);
            float grad_score = weight * (keep * grad_weight - delta[head * query_rows + i]);
            for (int d = 0; d < WIDTH; ++d) {
                key_result[d] += grad_score * float(query[theirs * WIDTH + d]);
            }
            for (int d = 0; d < VALUE_WIDTH; ++d) {
                value_result[d] += weight * keep * float(grad_out[theirs * VALUE_WIDTH + d]);
            }
        }
    }
    for (int d = 0; d < WIDTH; ++d) {
        grad_key[mine * WIDTH + d] = static_cast<Element>(key_result[d] * scale);
    }
    for (int d = 0; d < VALUE_WIDTH; ++d) {
        grad_value[mine * VALUE_WIDTH + d] = static_cast<Element>(value_result[d]);
    }
}
