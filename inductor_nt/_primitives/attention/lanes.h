// The compiler's own vectors, on which a mod is written with plain operators. A bool is an int32 of 0 or -1.
#ifndef INDUCTOR_NT_LANES
#define INDUCTOR_NT_LANES
namespace inductor_nt {

template <class T, int count>
struct VectorOf {
  typedef T type __attribute__((vector_size(count * sizeof(T))));
};

// Whatever their type, vectors have as many lanes as ATen's of `Wide`.
template <class Wide>
struct Lanes {
  static constexpr int count = at::vec::Vectorized<Wide>::size();
  template <class T>
  using Of = typename VectorOf<T, count>::type;

  template <class Body>
  static C10_ALWAYS_INLINE auto each(Body body) {
    Of<decltype(body(0))> result{};
    c10::ForcedUnroll<count>{}([&](auto lane) { result[int(lane)] = body(lane); });
    return result;
  }

  template <class T>
  static C10_ALWAYS_INLINE Of<T> all(T x) { return x - Of<T>{}; }

  template <class T>
  static C10_ALWAYS_INLINE Of<T> load(const T* from) {
    Of<T> x;
    std::memcpy(&x, from, sizeof x);
    return x;
  }

  template <class T, class V>
  static C10_ALWAYS_INLINE void store(T* to, V x) { std::memcpy(to, &x, sizeof x); }

  template <class T, class V>
  static C10_ALWAYS_INLINE Of<T> cast(V x) { return __builtin_convertvector(x, Of<T>); }

  template <class V>
  static C10_ALWAYS_INLINE V where(Of<int32_t> condition, V a, V b) {
    return cast<std::conditional_t<sizeof(a[0]) == 4, int32_t, int64_t>>(condition) < 0 ? a : b;
  }

  static bool any(Of<int32_t> flags) {
    int32_t found = 0;
    for (int lane = 0; lane < count; lane++) found |= flags[lane];
    return found;
  }

  // Applies a function of ATen's vectors, of which these lanes may fill half of one, or two.
  template <class V, class Function>
  static C10_ALWAYS_INLINE V map(V a, V b, Function function) {
    using T = std::decay_t<decltype(a[0])>;
    using Vec = at::vec::Vectorized<T>;
    constexpr int size = std::min<int>(Vec::size(), count);
    T first[count], second[count];
    store(first, a);
    store(second, b);
    for (int at = 0; at < count; at += size)
      function(Vec::loadu(first + at, size), Vec::loadu(second + at, size)).store(first + at, size);
    return load(first);
  }

  // ATen's quick exponential, which on its own would turn NaN into a number.
  static C10_ALWAYS_INLINE Of<Wide> exp(Of<Wide> x) {
    return x != x ? x : map(x, x, [](auto a, auto) { return a.exp_u20(); });
  }
};

}  // namespace inductor_nt

#define LANES_MAP(name, x) lanes::map(x, x, [](auto a, auto) { return a.name(); })
#define LANES_MAP2(name, x, y) lanes::map(x, y, [](auto a, auto b) { return a.name(b); })
#endif
