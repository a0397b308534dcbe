// How a key or a value is stored: as bf16, or as e4m3 codes and scales. See kv_cache/layout.py.
#pragma once

#include "simd_bytes.h"

namespace kv {

typedef int8_t Codes __attribute__((vector_size(LANES)));

// A code's bits, moved to a float's lowest exponent bits, give its value times 2^-120. Rather than
// undo that for every code, attention multiplies a query or a weight by BOOST, and the result too.
constexpr float BOOST = 0x1p60f;
constexpr Word CODE_BITS = 0x87f00000;

// Byte `index` of each word.
INLINE Floats decode(Words codes, int index) {
  return Floats(Words(Ints(codes << (24 - 8 * index)) >> 4) & CODE_BITS);
}

// The first `count` codes, one in each lane. The rest is zero, and is not read.
INLINE Floats load_codes(const char* from, i64 count) {
  if (count >= LANES) return decode(load_lane_bytes(from), 0);
  char some[LANES];
  store(some, load_some<Codes>(from, count));
  return decode(load_lane_bytes(some), 0);
}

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
