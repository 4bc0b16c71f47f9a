// Adding up rows that lie anywhere in a table. The time goes into cache misses, so later rows are fetched ahead.
#ifndef INDUCTOR_NT_BAG
#define INDUCTOR_NT_BAG
#include <ATen/cpu/vec/functional.h>
#include <c10/util/Unroll.h>
namespace inductor_nt {

template <class Wide, class Stored, class Index, class Weight>
struct Bag {
  using Vec = at::vec::Vectorized<Wide>;
  static constexpr int64_t lanes = Vec::size(), ahead = 32, line = 64 / sizeof(Stored);
  // Entries that are summed on their own first. Few, so that all their columns are read while their pages are hot.
  static constexpr int64_t piece = 16;

  const Stored* table;
  int64_t height, width;
  const Index* rows;
  const Weight* weights;  // May be null.
  int64_t total, lowest;

  // Returns false if an entry is below `lowest`, or past the end of the table.
  bool sum(Wide* state, int64_t start, int64_t end) const {
    bool is_valid = true;
    for (int64_t first = start; first == start || first < end; first += piece) {
      const int64_t last = std::min(first + piece, end), column = add_vectors<8>(state, 0, first, last, first > start, is_valid);
      if (column == width) continue;
      if (first == start) std::fill(state + column, state + width, Wide(0));
      is_valid &= each(column, width - column, first, last, [&](const Stored* row, Wide weight) {
        for (int64_t i = 0; i < width - column; i++) state[column + i] += Wide(row[i]) * weight;
      });
    }
    return is_valid;
  }

 private:
  bool has(int64_t row) const { return uint64_t(row) < uint64_t(height); }

  // Calls body(`count` elements of the entry's row from `column` on, its weight) for each entry, and returns what
  // `sum` does.
  template <class Body>
  C10_ALWAYS_INLINE bool each(int64_t column, int64_t count, int64_t first, int64_t last, Body body) const {
    bool is_valid = true;
    for (int64_t entry = first; entry < last; entry++) {
#if defined(__GNUC__)
      if (const int64_t later = rows[std::min(entry + ahead, total - 1)]; has(later))
        for (int64_t i = 0; i < count; i += line) __builtin_prefetch(table + later * width + column + i);
#endif
      if (has(rows[entry])) body(table + rows[entry] * width + column, weights ? Wide(weights[entry]) : Wide(1));
      else if (rows[entry] < lowest || rows[entry] >= height) is_valid = false;
    }
    return is_valid;
  }

  // Takes `count` vectors of columns at a time, in registers, and then fewer. Returns the first column left.
  template <int count>
  int64_t add_vectors(Wide* state, int64_t column, int64_t first, int64_t last, bool adds, bool& is_valid) const {
    for (; column + count * lanes <= width; column += count * lanes) {
      Vec sums[count];
      c10::ForcedUnroll<count>{}([&](auto i) { sums[i] = Vec(0); });
      is_valid &= each(column, count * lanes, first, last, [&](const Stored* row, Wide weight) {
        c10::ForcedUnroll<count>{}([&](auto i) { sums[i] = at::vec::fmadd(load(row + i * lanes), Vec(weight), sums[i]); });
      });
      Wide* to = state + column;
      c10::ForcedUnroll<count>{}([&](auto i) { (adds ? Vec::loadu(to + i * lanes) + sums[i] : sums[i]).store(to + i * lanes); });
    }
    if constexpr (count > 1) return add_vectors<count / 2>(state, column, first, last, adds, is_valid); else return column;
  }

  static Vec load(const Stored* from) {
    Vec loaded;
    if constexpr (std::is_same_v<Stored, Wide>) loaded = Vec::loadu(from); else at::vec::load_to_float(from, loaded);
    return loaded;
  }
};

}  // namespace inductor_nt
#endif
