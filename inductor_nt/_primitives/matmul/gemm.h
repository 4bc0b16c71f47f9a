// A register-blocked matrix product for one thread.
#ifndef INDUCTOR_NT_GEMM
#define INDUCTOR_NT_GEMM
#include <c10/util/Unroll.h>
namespace inductor_nt {

// c (m, n) = or += a (m, k) @ b (k, n). Rows of b and c are contiguous; a has any strides.
// Six rows of so many vectors fill most of the 16 registers of AVX2, or the 32 of AVX-512 and NEON.
template <class T, int vectors = sizeof(at::vec::Vectorized<T>) == 32 ? 2 : 4>
struct Gemm {
  using Vec = at::vec::Vectorized<T>;
  static constexpr int panel_width = vectors * Vec::size();
  static constexpr int64_t panel_depth = 128;

  const T* a;
  int64_t a_row, a_step;
  const T* b;
  int64_t b_row;
  T* c;
  int64_t c_row;

  // Unless it is flattened, GCC keeps the sums of the tallest block on the stack, at half the speed.
  [[gnu::noinline, gnu::flatten]] void run(int64_t m, int64_t n, int64_t k, bool accumulate) const {
    alignas(64) T packed[panel_depth * panel_width];
    for (int64_t done = 0; done < k; done += panel_depth) {
      const int64_t depth = std::min(panel_depth, k - done);
      for (int64_t column = 0; column < n; column += panel_width) {
        const int64_t width = std::min<int64_t>(panel_width, n - column);
        Gemm panel{a + done * a_step, a_row, a_step, b + done * b_row + column, b_row, c + column, c_row};
        if (m > 6 || width < panel_width) {
          for (int64_t i = 0; i < depth; i++) {
            if (width == panel_width) {
              std::memcpy(packed + i * panel_width, panel.b + i * b_row, panel_width * sizeof(T));
            } else {
              for (int j = 0; j < panel_width; j++) packed[i * panel_width + j] = j < width ? panel.b[i * b_row + j] : 0;
            }
          }
          panel.b = packed;
          panel.b_row = panel_width;
        }
        panel.template rows<6>(m, width, depth, accumulate || done > 0);
      }
    }
  }

  template <int height>
  void rows(int64_t m, int64_t width, int64_t depth, bool accumulate) {
    for (; m >= height; m -= height, a += height * a_row, c += height * c_row) {
      Vec sums[height * vectors];
      c10::ForcedUnroll<height * vectors>{}([&](auto i) { sums[i] = Vec(T(0)); });
      for (int64_t step = 0; step < depth; step++) {
        Vec right[vectors];
        c10::ForcedUnroll<vectors>{}([&](auto j) { right[j] = Vec::loadu(b + step * b_row + j * Vec::size()); });
        c10::ForcedUnroll<height>{}([&](auto i) {
          const Vec left(a[i * a_row + step * a_step]);
          c10::ForcedUnroll<vectors>{}([&](auto j) {
            sums[i * vectors + j] = at::vec::fmadd(left, right[j], sums[i * vectors + j]);
          });
        });
      }
      if (width == panel_width) {
        c10::ForcedUnroll<height * vectors>{}([&](auto i) {
          T* to = c + i / vectors * c_row + i % vectors * Vec::size();
          (accumulate ? sums[i] + Vec::loadu(to) : sums[i]).store(to);
        });
        continue;
      }
      T edge[height * panel_width];
      c10::ForcedUnroll<height * vectors>{}([&](auto i) { sums[i].store(edge + i * Vec::size()); });
      for (int i = 0; i < height; i++)
        for (int j = 0; j < width; j++) c[i * c_row + j] = edge[i * panel_width + j] + (accumulate ? c[i * c_row + j] : 0);
    }
    if constexpr (height > 1) rows<height == 6 ? 4 : height / 2>(m, width, depth, accumulate);
  }
};

}  // namespace inductor_nt
#endif
