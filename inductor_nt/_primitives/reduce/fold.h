// Folding blocks of rows. Vectors are explicit, because Inductor turns the compiler's loop vectoriser off.
#ifndef INDUCTOR_NT_FOLD
#define INDUCTOR_NT_FOLD
namespace inductor_nt {

enum class Combine { add, mul, max, min };
enum class Weight { none, exp, equal };

// A state is `width` results, followed for a paired fold by `width` weights.
template <class T, Combine combine, Weight weight = Weight::none>
struct Fold {
  using Wide = at::vec::VectorizedN<T, 4>;
  using Narrow = at::vec::VectorizedN<T, 1>;
  static constexpr bool paired = weight != Weight::none;
  static constexpr int64_t parts = paired ? 2 : 1, lanes = Narrow::size();

  static void clear(T* state, int64_t width) {
    using Limits = std::numeric_limits<T>;
    const T highest = Limits::has_infinity ? Limits::infinity() : Limits::max();
    const T lowest = Limits::has_infinity ? -highest : Limits::lowest();
    const T identity = combine == Combine::max ? lowest : combine == Combine::min ? highest : T(combine == Combine::mul);
    columns(width, [&](auto kind, int64_t column) {
      using V = decltype(kind);
      store(V(identity), state + column);
      if constexpr (paired) store(V(T(0)), state + width + column);
    });
  }

  // Folds `count` > 0 contiguous rows into the state.
  static void add_rows(T* state, const T* rows, int64_t count, int64_t width) {
    // Rows too narrow for a vector are taken `lanes` at a time, as one wide row.
    if (width < lanes && count >= 4 * lanes) {
      T packed[parts * lanes * lanes];
      clear(packed, lanes * width);
      add_block<false>(packed, rows, nullptr, count / lanes, lanes * width);
      add_block<true>(state, packed, packed + lanes * width, lanes, width);
      rows += count / lanes * lanes * width;
      count %= lanes;
    }
    if (count > 0) add_block<false>(state, rows, nullptr, count, width);
  }

  static void add_state(T* state, const T* other, int64_t width) { add_block<true>(state, other, other + width, 1, width); }

  template <class Body>
  static void columns(int64_t width, Body body) {
    int64_t column = 0;
    for (; column + Wide::size() <= width; column += Wide::size()) body(Wide(T(0)), column);
    for (; column + lanes <= width; column += lanes) body(Narrow(T(0)), column);
    for (; column < width; column++) body(T(0), column);
  }

  template <class V>
  static V load(const T* from) {
    if constexpr (std::is_same_v<V, T>) return *from; else return V::loadu(from);
  }

  // Asks for the vector `ahead` elements on, which the next block reads. Arithmetic then overlaps the wait for it.
  template <class V>
  static void prefetch(const T* from, int64_t ahead) {
#if defined(__GNUC__)
    for (size_t at = 0; at < sizeof(V) && sizeof(V) >= 64; at += 64)
      __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(from) + ahead * sizeof(T) + at));
#endif
  }

  template <class V>
  static void store(V value, T* to) {
    if constexpr (std::is_same_v<V, T>) *to = value; else value.store(to);
  }

 private:
  template <class V>
  static V larger(V a, V b) {
    if constexpr (std::is_same_v<V, T>) return a > b || a != a ? a : b; else return at::vec::maximum(a, b);
  }

  template <class V>
  static V combined(V a, V b) {
    if constexpr (combine == Combine::add) return a + b;
    else if constexpr (combine == Combine::mul) return a * b;
    else if constexpr (combine == Combine::max) return larger(a, b);
    else if constexpr (std::is_same_v<V, T>) return a < b || a != a ? a : b;
    else return at::vec::minimum(a, b);
  }

  template <class V>
  static V weight_of(V element, V peak) {
    constexpr bool scalar = std::is_same_v<V, T>;
    if constexpr (weight == Weight::exp) {
      if constexpr (scalar) return std::exp(element - peak); else return (element - peak).exp();
    } else {
      if constexpr (scalar) return element == peak || element != element;
      else return larger(element.eq(peak), element.ne(element));
    }
  }

  // The rows are folded on their own first, which keeps a long sum accurate.
  template <bool weighted>
  static void add_block(T* state, const T* rows, const T* weights, int64_t count, int64_t width) {
    columns(width, [&](auto kind, int64_t column) {
      using V = decltype(kind);
      V folded = load<V>(rows + column);
      for (int64_t row = 1; row < count; row++) folded = combined(folded, load<V>(rows + row * width + column));
      const V before = load<V>(state + column);
      V peak = combined(before, folded);
      store(peak, state + column);
      if constexpr (paired) {
        // Shifting by no less than the lowest finite value keeps -inf minus -inf from giving NaN.
        if constexpr (weight == Weight::exp) peak = larger(peak, V(std::numeric_limits<T>::lowest()));
        V sum(T(0));
        for (int64_t at = column; at < count * width; at += width) {
          const V share = weight_of(load<V>(rows + at), peak);
          if constexpr (weighted) sum = sum + share * load<V>(weights + at); else sum = sum + share;
        }
        store(sum + load<V>(state + width + column) * weight_of(before, peak), state + width + column);
      }
    });
  }
};

// Rows per block, so that a block stays in the first-level cache, and rows per tile.
inline int64_t block_height(int64_t width) { return std::clamp<int64_t>(4096 / std::max<int64_t>(width, 1), 8, 1024); }
inline int64_t least_tile_height(int64_t width) { return 16 * block_height(width); }

}  // namespace inductor_nt
#endif
