// How a key or a value is stored: as bf16, or as e4m3 codes and scales. See kv_cache/layout.py.
#pragma once

#include "simd_bytes.h"

namespace kv {

typedef int8_t Codes __attribute__((vector_size(LANES)));

// A code's bits, moved to a float's lowest exponent bits, give its value times 2^-120. Rather than
// undo that for every code, attention multiplies a query or a weight by BOOST, and the result too.
constexpr float BOOST = 0x1p60f;

// A row's type turns its stored bytes into operands. A word of a key gives STEPS of them. Two
// vectors' worth of a value's columns give two vectors of them: the even columns, and the odd.
// `values` reads no more than `count` columns, from as many rows as an operand holds.

struct Bf16Row {
  static constexpr int BYTES = 2, STEPS = 2 / OPERAND_VALUES;
  static INLINE Words key(Words pairs, int step) {
    return STEPS == 1 ? pairs : Words(step ? widen_odd(pairs) : widen_even(pairs));
  }
  static INLINE Words values(const char* const* rows, i64 at, int odd, i64 count) {
    return across_rows<2>([&](int i) { return load_some<Words>(rows[i] + at, 2 * count); }, odd);
  }
};

// A key's four codes are multiplied in the order 0, 2, 1, 3.
struct Fp8Row {
  static constexpr int BYTES = 1, STEPS = 4 / OPERAND_VALUES;
  static INLINE Words decode(Words codes, int odd) { return shift_bytes(codes, odd) & 0x87f087f0; }
  static INLINE Floats in_key_order(Floats query) {
    Floats ordered;
    UNROLL for (int i = 0; i < LANES; i++) ordered[i] = query[i / 4 * 4 + i % 2 * 2 + i % 4 / 2];
    return ordered;
  }
  static INLINE Words key(Words codes, int step) {
    return Bf16Row::key(decode(codes, step / Bf16Row::STEPS), step % Bf16Row::STEPS);
  }
  static INLINE Words values(const char* const* rows, i64 at, int odd, i64 count) {
    auto row = [&](int i) { return load_some<Halves>(rows[i] + at, count); };
    return decode(across_rows<1>(row, 0), odd);
  }
};

// Rounds to nearest, ties to even. What would be subnormal becomes zero.
INLINE Codes encode(Floats x) {
  Ints bits = Ints(x), size = bits & 0x7fffffff;
  Ints code = ((size + 0x7ffff + (size >> 20 & 1)) >> 20) - (120 << 3);
  return __builtin_convertvector((code | (bits >> 24 & 0x80)) & (size >= 121 << 23), Codes);
}

constexpr i64 scales_offset(i64 width) { return round_up(width, 4); }

// Writes `count` codes, and returns their scale.
inline float write_codes(char* to, const float* x, i64 count) {
  constexpr float LARGEST = 448, FLOOR = 0x1p-40f;
  Floats sizes = splat(FLOOR);
  for (i64 at = 0; at < count; at += LANES)
    sizes = max(sizes, Floats(load_some<Words>(x + at, count - at) & 0x7fffffff));
  float top = largest(sizes), factor = LARGEST / top;
  for (i64 at = 0; at < count; at += LANES)
    store_some(to + at, encode(load_some(x + at, count - at) * factor), count - at);
  return top / LARGEST;
}

// In fp8, the values from `split` on have a scale of their own.
inline void write_vector(char* to, const float* x, i64 width, i64 split, bool fp8) {
  if (fp8) {
    char* scales = to + scales_offset(width);
    std::fill(to + width, scales, 0);
    store(scales, write_codes(to, x, split));
    if (split < width) store(scales + 4, write_codes(to + split, x + split, width - split));
  } else {
    bf16* values = reinterpret_cast<bf16*>(to);
    for (i64 at = 0; at < width; at += LANES)
      store_some(values + at, narrow(load_some(x + at, width - at)), width - at);
  }
}

}  // namespace kv
