// Reading the offsets, and sharing out the work. _layout/tiles.py explains slots, spans and tiles.
#ifndef INDUCTOR_NT_SEQUENCES
#define INDUCTOR_NT_SEQUENCES
#include <ATen/cpu/vec/vec.h>
#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstring>
#include <exception>
#include <memory>
#include <stdexcept>

namespace inductor_nt {

// Joining std::strings here would cost each kernel half a second of compile time.
[[noreturn]] inline void fail(const char* format, long long a, long long b = 0, long long c = 0) {
  char message[256];
  std::snprintf(message, sizeof message, format, a, b, c);
  throw std::runtime_error(message);
}

struct Span {
  int64_t sequence, start, end, limit;  // Rows from end to limit belong to no sequence.
};

template <class Offset, class Length>
struct Sequences {
  const Offset* offsets;
  const Length* lengths;  // May be null.
  int64_t batch, total;

  // Throws unless the offsets are valid, so nothing later needs to doubt them.
  Sequences(const Offset* offsets, const Length* lengths, int64_t batch, int64_t total)
      : offsets(offsets), lengths(lengths), batch(batch), total(total) {
    if (batch > INT32_MAX) fail("inductor_nt: expected fewer than 2**31 sequences, but got %lld", batch);
    for (int64_t b = 0; b < batch; b++) {
      const int64_t start = offsets[b], limit = offsets[b + 1];
      if (start < 0) fail("inductor_nt: offsets must not be negative, but offsets[%lld] is %lld", b, start);
      if (limit < start)
        fail("inductor_nt: offsets must not decrease, but offsets[%lld] is %lld and the next is %lld", b, start, limit);
      if (limit > total)
        fail("inductor_nt: offsets pass the end of the values: offsets[%lld] is %lld, with %lld rows", b + 1, limit, total);
      if (lengths && (lengths[b] < 0 || lengths[b] > limit - start))
        fail("inductor_nt: lengths must not be negative or overrun the next offset, but lengths[%lld] is %lld, "
             "with room for %lld", b, lengths[b], limit - start);
    }
  }

  // Sequences -1 and `batch` are the rows before and after all others.
  Span span(int64_t b) const {
    if (b < 0) return {b, 0, 0, batch ? int64_t(offsets[0]) : 0};
    const int64_t start = batch ? int64_t(offsets[b]) : 0;
    if (b == batch) return {b, start, start, total};
    return {b, start, lengths ? start + lengths[b] : int64_t(offsets[b + 1]), offsets[b + 1]};
  }

  Span span_of_row(int64_t row) const {
    return span(batch ? std::upper_bound(offsets, offsets + batch + 1, row) - offsets - 1 : 0);
  }

  // Tiles grow with the batch, which bounds the number of partial results that are added one by one.
  int64_t tile_height(int64_t least) const { return std::max(least, total / 512 + 1); }
};

// Grows as needed, and does not keep its contents when it does.
template <class T>
struct Scratch {
  std::unique_ptr<T[]> data;
  int64_t size = 0;

  T* reserve(int64_t count) {
    if (count > size) data.reset(new T[size = count]);
    return data.get();
  }
};

// One thread's view of the loops that all threads share. Each must run the same loops in the same order.
class Team {
  struct Shared {
    std::atomic<int64_t> tickets{0};
    std::exception_ptr error;  // An exception must not leave an OpenMP region, so it waits here.
  };
  Shared& shared;
  const int64_t size;
  int64_t first_ticket = 0;

  Team(Shared& shared, int64_t size) : shared(shared), size(size) {}

  template <class Body>
  C10_NOINLINE static void join(Team team, Body body) { body(team); }

 public:
  // Calls body(team) on each thread. `work` counts elements: for few, even a region of one thread costs more.
  template <class Body>
  static void run(int64_t work, int threads, Body body) {
    Shared shared;
    if (work > 32768) {
#pragma omp parallel num_threads(threads)
      join(Team(shared, omp_get_num_threads()), body);
    } else {
      join(Team(shared, 1), body);
    }
    if (shared.error) std::rethrow_exception(shared.error);
  }

  // A ticket stands for `grain` items. Each thread draws until it gets one too many, then waits for the others.
  template <class Body>
  void each(int64_t count, Body body) {
    const int64_t grain = std::max<int64_t>(1, size > 1 ? count / (32 * size) : count);
    for (int64_t first; (first = (shared.tickets++ - first_ticket) * grain) < count;) {
      try {
        for (int64_t i = first; i < std::min(first + grain, count); i++) body(i);
      } catch (...) {
#pragma omp critical
        shared.error = std::current_exception();
      }
    }
    first_ticket += (count + grain - 1) / grain + size;
    if (size > 1) {
#pragma omp barrier
    }
  }

  // Calls body(slot, span, skipped) for every tile but the first of its span, which starts `skipped` rows in.
  template <class S, class Body>
  void each_later_tile(const S& sequences, int64_t tile, Body body) {
    each(sequences.total / tile + 1, [&](int64_t slot) {
      const Span span = sequences.span_of_row(slot * tile);
      const int64_t skipped = (slot - span.start / tile) * tile;
      if (skipped > 0 && skipped < span.limit - span.start) body(slot, span, skipped);
    });
  }

  // Calls body(span, skipped) for every tile.
  template <class S, class Body>
  void each_tile(const S& sequences, int64_t tile, Body body) {
    each_later_tile(sequences, tile, [&](int64_t, Span span, int64_t skipped) { body(span, skipped); });
    each(sequences.batch + 2, [&](int64_t v) { body(sequences.span(v - 1), 0); });
  }
};

template <class From, class To>
void copy_as(const From* from, To* to, int64_t count) {
  if constexpr (std::is_same_v<From, To>) {
    std::memcpy(to, from, count * sizeof(To));
  } else {
    at::vec::convert(from, to, count);
  }
}

// Zeroes the rows of a tile that belong to no sequence.
template <class T>
void zero_gap(T* rows, int64_t width, Span span, int64_t skipped, int64_t tile) {
  const int64_t first = std::max(span.start + skipped, span.end);
  const int64_t last = std::min(span.start + skipped + tile, span.limit);
  if (first < last) std::memset(static_cast<void*>(rows + first * width), 0, (last - first) * width * sizeof(T));
}

}  // namespace inductor_nt
#endif
