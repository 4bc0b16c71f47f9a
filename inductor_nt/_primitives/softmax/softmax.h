// Applying one row of statistics to a block of rows.
#ifndef INDUCTOR_NT_SOFTMAX
#define INDUCTOR_NT_SOFTMAX
#include <numeric>
namespace inductor_nt {

template <class V>
V exponential(V x) {
  if constexpr (std::is_floating_point_v<V>) return std::exp(x); else return x.exp();
}

template <class V>
V logarithm(V x) {
  if constexpr (std::is_floating_point_v<V>) return std::log(x); else return x.log();
}

// A row, repeated until it fills whole vectors. Rows of any width are then mapped at full speed.
template <class T>
struct Repeated {
  using Op = Fold<T, Combine::add>;
  const int64_t width, period;
  Scratch<T> scratch;

  explicit Repeated(int64_t width) : width(width), period(width < 16 * Op::lanes ? std::lcm(width, Op::lanes) : width) {}

  template <class Body>
  void set(const T* row, Body body) {
    T* data = scratch.reserve(period);
    Op::columns(width, [&](auto kind, int64_t column) {
      Op::store(body(Op::template load<decltype(kind)>(row + column)), data + column);
    });
    for (int64_t at = width; at < period; at++) data[at] = data[at - width];
  }

  void set(const T* row) { set(row, [](auto x) { return x; }); }

  // to = body(from, the row), for `count` rows.
  template <class Body>
  void map(const T* from, T* to, int64_t count, Body body) const {
    const T* row = scratch.data.get();
    for (int64_t at = 0; at < count * width; at += period) {
      Op::columns(std::min(period, count * width - at), [&](auto kind, int64_t column) {
        using V = decltype(kind);
        Op::template store<V>(body(Op::template load<V>(from + at + column), Op::template load<V>(row + column)), to + at + column);
      });
    }
  }
};

}  // namespace inductor_nt
#endif
