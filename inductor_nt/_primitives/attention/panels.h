// Attention on the CPU works on panels: a few queries, which are the lanes of its vectors. Scores are transposed, a
// row for each key, so the softmax needs no reduction across lanes, and keys and values need no transposing.
#ifndef INDUCTOR_NT_PANELS
#define INDUCTOR_NT_PANELS
namespace inductor_nt {

// Which keys the queries of one sequence see: query i sees i + behind to i + ahead.
struct Band {
  int64_t keys, behind, ahead;

  int64_t low(int64_t query) const { return std::max<int64_t>(query + behind, 0); }
  int64_t high(int64_t query) const { return std::min(query + ahead + 1, keys); }
};

// The span that has tile number `item`, and how many of its rows come before that tile.
template <class S>
std::pair<Span, int64_t> find_tile(const S& sequences, int64_t item, int64_t tile) {
  int64_t found = 0;
  for (int64_t remaining = sequences.batch + 2; remaining > 1; remaining -= remaining / 2) {
    const int64_t probe = found + remaining / 2;
    if (sequences.offsets[probe - 1] / tile + probe <= item) found = probe;
  }
  const Span span = sequences.span(found - 1);
  return {span, (item - found - span.start / tile) * tile};
}

// One head of a tensor, from some row on.
template <class T>
struct Rows {
  T* data;
  int64_t stride, width;

  Rows from(int64_t row) const { return {data + row * stride, stride, width}; }

  // The rest of each row of `to` is zero.
  template <class Wide>
  void read(Wide* to, int64_t to_stride, int64_t count) const {
    for (int64_t row = 0; row < count; row++, to += to_stride) {
      copy_as(data + row * stride, to, width);
      std::fill(to + width, to + to_stride, Wide(0));
    }
  }

  // Rows become the first `count` of `columns` columns, and the other columns are zero.
  template <int columns, class Wide>
  void read_transposed(Wide* to, int64_t count, Wide factor) const {
    if (count < columns) std::fill_n(to, width * columns, Wide(0));
    for (int64_t row = 0; row < count; row++)
      for (int64_t at = 0; at < width; at++) to[at * columns + row] = Wide(data[row * stride + at]) * factor;
  }

  template <class Wide>
  void write(const Wide* from, int64_t from_stride, int64_t count) const {
    for (int64_t row = 0; row < count; row++) copy_as(from + row * from_stride, data + row * stride, width);
  }

  template <int columns, class Wide, class Factor>
  void write_transposed(const Wide* from, int64_t count, Factor factor_of) const {
    for (int64_t row = 0; row < count; row++) {
      const Wide factor = factor_of(row);
      for (int64_t at = 0; at < width; at++) data[row * stride + at] = T(from[at * columns + row] * factor);
    }
  }

  // The inner product of each row with that of `others`.
  template <class Wide>
  void each_product(const Wide* others, int64_t others_stride, int64_t count, Wide* results) const {
    std::fill_n(results, count, Wide(0));
    for (int64_t at = 0; at < width; at++)
      for (int64_t row = 0; row < count; row++) results[row] += Wide(data[row * stride + at]) * others[row * others_stride + at];
  }

  void clear(int64_t first, int64_t end) const {
    for (int64_t row = first; row < end; row++) std::fill_n(data + row * stride, width, T(0));
  }
};

// `count` elements that start on a cache line.
template <class T>
T* reserve_aligned(Scratch<T>& scratch, int64_t count) {
  return reinterpret_cast<T*>((reinterpret_cast<uintptr_t>(scratch.reserve(count + 64)) + 63) / 64 * 64);
}

template <class T>
struct Products {
  using Block = Gemm<T, 2>;
  static constexpr int block = Block::panel_width;

  static constexpr int64_t padded(int64_t size) { return (size + block - 1) / block * block; }

  // A row of keys or values. With a power of two, the rows would compete for a few sets of the cache.
  static constexpr int64_t spread(int64_t size) { return size % 32 ? size : size + 16; }

  // c (m, n) = or += a (m, k) @ b (k, n), where the rows of b and c are padded. b stays in the cache, and a and c
  // pass through it once.
  __attribute__((noinline, flatten)) static void multiply(Block whole, int64_t m, int64_t n, int64_t k, bool accumulate) {
    for (const int64_t height = n > block ? 6 : m; m > 0; m -= height, whole.a += height * whole.a_row, whole.c += height * whole.c_row) {
      for (int64_t done = 0; done < n; done += block) {
        Block part = whole;
        part.b += done, part.c += done;
        part.template rows<6>(std::min(m, height), block, k, accumulate);
      }
    }
  }
};

template <class T>
C10_ALWAYS_INLINE void add_to(T* target, T x, bool is_shared) {
  if (is_shared) atomic_add(target, x); else *target += x;
}

// See dropout.py.
template <class V>
C10_ALWAYS_INLINE V scramble(V x) {
  x = (x ^ (x >> 16)) * 0x21F0AAADu;
  return (x ^ (x >> 15)) * 0x735A2D97u;
}

}  // namespace inductor_nt
#endif
