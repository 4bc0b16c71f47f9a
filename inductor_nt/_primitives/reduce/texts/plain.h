// A sum, product, maximum or minimum.
#ifndef INDUCTOR_NT_PLAIN
#define INDUCTOR_NT_PLAIN
namespace inductor_nt {

template <class T, Combine combine, Weight>
struct Plain : Fold<T, combine> {
  static int64_t size(int64_t width) { return width; }
  static void absorb(T* state, const T* rows, int64_t, int64_t count, int64_t width) { Plain::add_rows(state, rows, count, width); }
  static void finish(T* state, int64_t width, Span span, T empty) {
    if (span.start == span.end) std::fill_n(state, width, empty);
  }
  static T* value(T* state, int64_t) { return state; }
};

}  // namespace inductor_nt
#endif
