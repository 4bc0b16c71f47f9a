// The first row that holds the extreme, which NaN is.
#ifndef INDUCTOR_NT_POSITION
#define INDUCTOR_NT_POSITION
namespace inductor_nt {

// A state is `width` rows as int64, -1 at first, and then `width` peaks.
template <class T, Combine combine, Weight>
struct Position {
  using Op = Fold<T, combine>;
  static constexpr int64_t ratio = sizeof(int64_t) / sizeof(T);

  static int64_t size(int64_t width) { return ratio * (width + (width + ratio - 1) / ratio); }
  static int64_t* value(T* state, int64_t) { return reinterpret_cast<int64_t*>(state); }

  static void clear(T* state, int64_t width) {
    std::fill_n(value(state, width), width, -1);
    Op::clear(state + ratio * width, width);
  }

  // Vectors find each column's extreme in the block and its place there, which T holds exactly.
  static void absorb(T* state, const T* rows, int64_t first, int64_t count, int64_t width) {
    Op::columns(width, [&](auto kind, int64_t column) {
      using V = decltype(kind);
      V peak = Op::template load<V>(rows + column), place(T(0));
      for (int64_t row = 1; row < count; row++) {
        Op::template prefetch<V>(rows + row * width + column, count * width);
        const V x = Op::template load<V>(rows + row * width + column);
        if constexpr (std::is_same_v<V, T>) {
          if (beats(x, peak)) peak = x, place = T(row);
        } else {
          const V stays = (combine == Combine::max ? x <= peak : x >= peak) | (peak != peak);
          peak = V::blendv(x, peak, stays);
          place = V::blendv(V(T(row)), place, stays);
        }
      }
      constexpr int64_t lanes = sizeof(V) / sizeof(T);
      T peaks[lanes], places[lanes];
      Op::store(peak, peaks);
      Op::store(place, places);
      for (int64_t i = 0; i < lanes; i++) offer(state, column + i, peaks[i], first + int64_t(places[i]), width);
    });
  }

  static void add_state(T* state, const T* other, int64_t width) {
    for (int64_t i = 0; i < width; i++) offer(state, i, other[ratio * width + i], reinterpret_cast<const int64_t*>(other)[i], width);
  }

  // If no row beat the identity, the first one is right.
  static void finish(T* state, int64_t width, Span span, T) {
    int64_t* rows = value(state, width);
    for (int64_t i = 0; i < width; i++) rows[i] = rows[i] < 0 ? 0 : rows[i] - span.start;
  }

 private:
  static bool beats(T x, T peak) { return !(combine == Combine::max ? x <= peak : x >= peak) & (peak == peak); }

  // Rows come in order, so only a better element replaces a peak. Masks, because a branch would be a coin toss.
  static void offer(T* state, int64_t column, T x, int64_t row, int64_t width) {
    T* peak = state + ratio * width + column;
    const T both[] = {*peak, x};
    const int64_t wins = beats(x, *peak);
    *peak = both[wins];
    value(state, width)[column] += (row - value(state, width)[column]) & -wins;
  }
};

}  // namespace inductor_nt
#endif
