// The mean and the sum of squared deviations from it. Each block takes two passes, and joins by Chan's update.
#ifndef INDUCTOR_NT_MOMENTS
#define INDUCTOR_NT_MOMENTS
namespace inductor_nt {

// A state is the squares, the mean less an origin, that origin, and one count. The origin comes from the first
// block met: its first or its last row, whichever is nearer to 0.
template <class T, Combine, Weight>
struct Moments {
  using Op = Fold<T, Combine::add>;

  static int64_t size(int64_t width) { return 3 * width + 1; }
  static void clear(T* state, int64_t width) { std::fill_n(state, size(width), T(0)); }

  static void absorb(T* state, const T* rows, int64_t, int64_t count, int64_t width) {
    join(state, rows, rows + (count - 1) * width, T(count), width, [&](auto origin, int64_t column) {
      using V = decltype(origin);
      V sum(T(0)), squares(T(0));
      for (int64_t at = column; at < count * width; at += width) sum = sum + (Op::template load<V>(rows + at) - origin);
      const V mean = sum * V(T(1) / T(count));
      for (int64_t at = column; at < count * width; at += width) {
        Op::template prefetch<V>(rows + at, count * width);
        const V step = Op::template load<V>(rows + at) - origin - mean;
        squares = squares + step * step;
      }
      return std::pair(mean, squares);
    });
  }

  static void add_state(T* state, const T* other, int64_t width) {
    if (other[3 * width] == 0) return;
    join(state, other + 2 * width, other + 2 * width, other[3 * width], width, [&](auto origin, int64_t column) {
      using V = decltype(origin);
      const V mean = Op::template load<V>(other + 2 * width + column) - origin + Op::template load<V>(other + width + column);
      return std::pair(mean, Op::template load<V>(other + column));
    });
  }

  static void finish(T* state, int64_t width, Span, T) { Op::add_state(state + width, state + 2 * width, width); }
  static T* squares(T* state, int64_t) { return state; }
  static T* mean(T* state, int64_t width) { return state + width; }

 private:
  // body(origin, column) gives the mean, less that origin, and the squares of `added` more rows.
  template <class Body>
  static void join(T* state, const T* first, const T* last, T added, int64_t width, Body body) {
    const T before = state[3 * width], share = added / (before + added);
    for (int64_t i = 0; before == 0 && i < width; i++) state[2 * width + i] = (std::abs(last[i]) < std::abs(first[i]) ? last : first)[i];
    state[3 * width] += added;
    Op::columns(width, [&](auto kind, int64_t column) {
      using V = decltype(kind);
      const auto [mean, squares] = body(Op::template load<V>(state + 2 * width + column), column);
      const V own = Op::template load<V>(state + width + column), step = mean - own;
      Op::template store<V>(own + step * V(share), state + width + column);
      Op::template store<V>(Op::template load<V>(state + column) + squares + step * (step * V(before * share)), state + column);
    });
  }
};

}  // namespace inductor_nt
#endif
