// The integer sums of one part of a quantised block, for R rows and C vectors of outputs. They are
// exact in any order, so each kind of instruction has its own way. `start(r)` is what a row's sums
// start from, and `levels(group, weights)` reads a group for each vector.
#pragma once

namespace forerun {
namespace {

template <Dtype dtype>
FORERUN_INLINE const int8_t* group_of(const QuantizedChunk<dtype>& x, int b, int group) {
  return x.quants + b * kBlock + group * 4;
}

#if defined(FORERUN_SHORT_SUMS)

template <int groups, Dtype dtype, int R, int C>
FORERUN_INLINE void dot_groups(const QuantizedChunk<dtype>* x, int b, int first, I (&dots)[R][C], auto start, auto levels) {
  constexpr bool wide = Format<dtype>::kBits == 8;
  constexpr int run = 128 >> Format<dtype>::kBits;  // groups that fit in 16 bits, at 2 * 127 times the top level each
  I running[R][C];
  FORERUN_EACH(r, R) FORERUN_EACH(c, C) running[r][c] = wide ? start(r) : I{};
  FORERUN_EACH(i, groups) {
    U weights[C];
    levels(first + i, weights);
    FORERUN_EACH(c, C) asm("" : "+x"(weights[c]));  // or the compiler loads them for each row
    FORERUN_EACH(r, R) {
      const I inputs = splat(load<int32_t>(group_of(x[r], b, first + i)));
      FORERUN_EACH(c, C) {
        I& sum = running[r][c];
        sum = wide ? dot_q8(sum, weights[c], inputs) : dot_narrow(sum, weights[c], inputs);
        asm("" : "+x"(sum));  // or the compiler regroups the sums, and spills them
        if constexpr (wide) dots[r][c] = sum;
        else if ((i + 1) % run == 0) dots[r][c] = (i < run ? start(r) : dots[r][c]) + widen(sum), sum = I{};
      }
    }
  }
}

#else

template <Dtype dtype, int C>
FORERUN_INLINE void dot_row(const QuantizedChunk<dtype>& x, int b, int group, const U (&weights)[C], I (&dots)[C]) {
  const I four = splat(load<int32_t>(group_of(x, b, group)));
  FORERUN_EACH(c, C) dots[c] = Format<dtype>::kBits == 8 ? dot_q8(dots[c], weights[c], four) : dot_narrow(dots[c], weights[c], four);
}

#if defined(FORERUN_ROW_PAIRS)

template <int groups, Dtype dtype, int R, int C>
FORERUN_INLINE void dot_groups(const QuantizedChunk<dtype>* x, int b, int first, I (&dots)[R][C], auto start, auto levels) {
  RowPair pairs[(R + 1) / 2][C];
  FORERUN_EACH(c, C) {
    FORERUN_EACH(p, R / 2) pairs[p][c] = RowPair::of(start(2 * p), start(2 * p + 1));
    dots[R - 1][c] = start(R - 1);
  }
  FORERUN_EACH(i, groups / 2) {
    const int group = first + 2 * i;
    U weights[2][C];
    FORERUN_EACH(half, 2) {
      levels(group + half, weights[half]);
      if (R % 2) dot_row(x[R - 1], b, group + half, weights[half], dots[R - 1]);
    }
    FORERUN_EACH(p, R / 2) FORERUN_EACH(c, C)
      pairs[p][c].add(weights[0][c], weights[1][c], group_of(x[2 * p], b, group), group_of(x[2 * p + 1], b, group));
  }
  FORERUN_EACH(p, R / 2) FORERUN_EACH(c, C) dots[2 * p][c] = pairs[p][c].first(), dots[2 * p + 1][c] = pairs[p][c].second();
}

#else

template <int groups, Dtype dtype, int R, int C>
FORERUN_INLINE void dot_groups(const QuantizedChunk<dtype>* x, int b, int first, I (&dots)[R][C], auto start, auto levels) {
  FORERUN_EACH(r, R) FORERUN_EACH(c, C) dots[r][c] = start(r);
  FORERUN_EACH(i, groups) {
    U weights[C];
    levels(first + i, weights);
    FORERUN_EACH(r, R) dot_row(x[r], b, first + i, weights, dots[r]);
  }
}

#endif
#endif

}  // namespace
}  // namespace forerun
