// A peak, and the sum of each element's weight against it.
#ifndef INDUCTOR_NT_WEIGHTED
#define INDUCTOR_NT_WEIGHTED
namespace inductor_nt {

template <class T, Combine combine, Weight kind>
struct Weighted : Fold<T, combine, kind> {
  static int64_t size(int64_t width) { return 2 * width; }
  static void absorb(T* state, const T* rows, int64_t, int64_t count, int64_t width) { Weighted::add_rows(state, rows, count, width); }
  static void finish(T*, int64_t, Span, T) {}
  static T* peak(T* state, int64_t) { return state; }
  static T* weight(T* state, int64_t width) { return state + width; }

  // The log of the sum of exponentials, in place of the weight.
  static T* value(T* state, int64_t width) {
    for (int64_t i = 0; i < width; i++) state[width + i] = std::isinf(state[i]) ? state[i] : state[i] + std::log(state[width + i]);
    return state + width;
  }
};

}  // namespace inductor_nt
#endif
