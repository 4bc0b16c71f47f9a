// Sums of rows weighted by a softmax, which is never finished until the end.
#ifndef INDUCTOR_NT_POOL
#define INDUCTOR_NT_POOL
#include <ATen/cpu/vec/functional.h>
#include <numeric>
namespace inductor_nt {

// The sum of each of `count` runs of `depth` terms.
template <int64_t depth, class T>
void sum_runs(const T* terms, T* sums, int64_t count) {
  using Vec = at::vec::Vectorized<T>;
  for (int64_t i = 0; i < count; i++, terms += depth) {
    Vec lanes(T(0));
    int64_t done = 0;
    for (; done + Vec::size() <= depth; done += Vec::size()) lanes = lanes + Vec::loadu(terms + done);
    sums[i] = done ? at::vec::vec_reduce_all<T>([](Vec& a, Vec& b) { return a + b; }, lanes) : T(0);
    for (; done < depth; done++) sums[i] += terms[done];
  }
}

// A state is each head's `width` sums, then each head's peak, then each head's weight.
template <class T, int64_t width>
struct Pool {
  using Op = Fold<T, Combine::add>;
  int64_t heads;

  int64_t size() const { return heads * (width + 2); }

  void clear(T* state) const {
    std::fill_n(state, size(), T(0));
    std::fill_n(state + heads * width, heads, -std::numeric_limits<T>::infinity());
  }

  // `shares` has room for the scores.
  void absorb(T* state, const T* scores, const T* rows, int64_t count, T* shares) const {
    for (int64_t head = 0; head < heads; head++) {
      T top = scores[head];
      for (int64_t row = 1; row < count; row++) top = std::max(top, scores[row * heads + head]);
      add(state, head, top, count, [&](T shift) {
        for (int64_t row = 0; row < count; row++) shares[row] = scores[row * heads + head] - shift;
        at::vec::map([](at::vec::Vectorized<T> x) { return x.exp(); }, shares, shares, count);
        return std::accumulate(shares, shares + count, T(0));
      }, shares, rows + head * width);
    }
  }

  void add_state(T* state, const T* other) const {
    for (int64_t head = 0; head < heads; head++) {
      const T* peak = other + heads * width + head;
      T share;
      add(state, head, *peak, 1, [&](T shift) { return (share = std::exp(*peak - shift)) * peak[heads]; }, &share, other + head * width);
    }
  }

  void finish(T* state) const {
    for (int64_t head = 0; head < heads; head++) {
      Op::columns(width, [&](auto kind, int64_t column) {
        using V = decltype(kind);
        T* sums = state + head * width + column;
        Op::template store<V>(Op::template load<V>(sums) / V(state[heads * (width + 1) + head]), sums);
      });
    }
  }

 private:
  // Adds `count` rows, whose highest score is `top`. weigh(shift) sets their `shares` and returns their weight.
  template <class Weigh>
  void add(T* state, int64_t head, T top, int64_t count, Weigh weigh, const T* shares, const T* rows) const {
    T &peak = state[heads * width + head], &weight = state[heads * (width + 1) + head];
    top = std::max(peak, top);
    // Shifting by no less than the lowest finite value keeps -inf minus -inf from giving NaN.
    const T shift = std::max(top, std::numeric_limits<T>::lowest()), decay = std::exp(peak - shift);
    peak = top;
    weight = weight * decay + weigh(shift);
    Op::columns(width, [&](auto sum, int64_t column) {
      using V = decltype(sum);
      for (int64_t row = 0; row < count; row++) sum = sum + V(shares[row]) * Op::template load<V>(rows + row * heads * width + column);
      T* sums = state + head * width + column;
      Op::template store<V>(Op::template load<V>(sums) * V(decay) + sum, sums);
    });
  }
};

}  // namespace inductor_nt
#endif
