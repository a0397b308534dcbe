// One query's softmax over some of its keys, with the weighted sum of their values.
#pragma once

#include "simd.h"

namespace kv {

// A view of `size(value_vectors)` vectors. A key weighs 2^(its score - peak).
class Softmax {
  static constexpr float LOWEST = -1e30f;
  Floats* at;
  i64 vectors;

 public:
  static constexpr i64 size(i64 value_vectors) { return 2 + value_vectors; }

  Softmax(Floats* at, i64 value_vectors) : at(at), vectors(value_vectors) {}
  Softmax operator[](i64 index) const { return {at + index * size(vectors), vectors}; }

  Floats& peak() const { return at[0]; }  // the same in every lane
  Floats& mass() const { return at[1]; }  // to be added across the lanes
  Floats* sums() const { return at + 2; }  // in pairs: a vector of even columns, and one of odd

  void clear() const {
    peak() = splat(LOWEST);
    for (i64 i = 1; i < size(vectors); i++) at[i] = Floats{};
  }

  // A sink is a score that has no value. It must come before all keys.
  void add_sink(float score) const { peak() = splat(std::max(LOWEST, score)), mass()[0] = 1; }

  INLINE void raise_peak(float score) const {
    Floats shrink = exp2(peak() - score);
    peak() = splat(score);
    for (i64 i = 1; i < size(vectors); i++) at[i] *= shrink;
  }

  // Takes in the softmax of later keys. One of no keys changes no bit.
  INLINE void merge(Softmax later) const {
    Floats rise = later.peak() - peak(), shrink = exp2(-max(rise, -rise));
    Floats own = rise > 0 ? shrink : splat(1), other = rise > 0 ? splat(1) : shrink;
    peak() = max(peak(), later.peak());
    for (i64 i = 1; i < size(vectors); i++) at[i] = fma(later.at[i], other, at[i] * own);
  }

  // Writes the weighted mean of the values, times `gain`.
  INLINE void write(float* y, i64 width, float gain) const {
    const float factor = gain / total(mass());
    const Floats* pair = sums();
    for (i64 column = 0; column < width; column += 2 * LANES, pair += 2)
      UNROLL for (int half = 0; half < 2; half++) {
        i64 first = column + half * LANES;
        store_some(y + first, interleave(pair[0], pair[1], half) * factor, width - first);
      }
  }
};

}  // namespace kv
