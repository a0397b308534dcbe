// The instructions on bytes that unpack quantized weights. Shuffles stay within 16 bytes.
#pragma once

#include "simd.h"

typedef uint8_t ByteVector __attribute__((vector_size(4 * LANES)));
typedef uint16_t ShortVector __attribute__((vector_size(4 * LANES)));

// Sixteen bytes, repeated to fill a vector.
struct alignas(ByteVector) ByteTable {
  uint8_t bytes[sizeof(ByteVector)] = {};
  constexpr ByteTable(const uint8_t (&entries)[16]) {
    for (size_t i = 0; i < sizeof bytes; i++) bytes[i] = entries[i % 16];
  }
};

// The entry for each index's low four bits, or zero if its high bit is set.
INLINE ByteVector look_up(const ByteTable& table, ByteVector indices) {
#if defined(__AVX512F__)
  return ByteVector(_mm512_shuffle_epi8(load<__m512i>(&table), __m512i(indices)));
#elif defined(__AVX2__)
  return ByteVector(_mm256_shuffle_epi8(load<__m256i>(&table), __m256i(indices)));
#elif defined(__aarch64__)
  return ByteVector(vqtbl1q_u8(vld1q_u8(table.bytes), uint8x16_t(indices & 0x8f)));
#else
  ByteVector found{};
  UNROLL for (int i = 0; i < 16; i++)
    found |= ByteVector((indices & 0x8f) == uint8_t(i)) & table.bytes[i];
  return found;
#endif
}

// Joins the first (half 0) or the last eight of each sixteen bytes into 16-bit values.
INLINE ShortVector join_bytes(ByteVector low, ByteVector high, int half) {
#if defined(__AVX512F__)
  __m512i a = __m512i(low), b = __m512i(high);
  return ShortVector(half ? _mm512_unpackhi_epi8(a, b) : _mm512_unpacklo_epi8(a, b));
#elif defined(__AVX2__)
  __m256i a = __m256i(low), b = __m256i(high);
  return ShortVector(half ? _mm256_unpackhi_epi8(a, b) : _mm256_unpacklo_epi8(a, b));
#elif defined(__aarch64__)
  uint8x16_t a = uint8x16_t(low), b = uint8x16_t(high);
  return ShortVector(half ? vzip2q_u8(a, b) : vzip1q_u8(a, b));
#else
  __m128i a = __m128i(low), b = __m128i(high);
  return ShortVector(half ? _mm_unpackhi_epi8(a, b) : _mm_unpacklo_epi8(a, b));
#endif
}

#if defined(__AVX512F__)
// The low byte of each value, in the order that `join_bytes` undoes.
INLINE ByteVector low_bytes(ShortVector first, ShortVector second) {
  return ByteVector(_mm512_packus_epi16(__m512i(first & 0xff), __m512i(second & 0xff)));
}
#endif

// Adds two products of unsigned by signed bytes to each half of a lane, which may wrap around.
// The two products together must fit 16 bits.
INLINE Ints dot_bytes(Ints sum, Words unsigned_bytes, Words signed_bytes) {
#if defined(__AVX2__)
  // Each add follows its multiply, so one register serves all the products. A single statement
  // with two outputs would make the compiler copy the sums.
  Words products;
  asm volatile("vpmaddubsw %2, %1, %0" : "=v"(products) : "v"(unsigned_bytes), "v"(signed_bytes));
  asm volatile("vpaddw %1, %0, %0" : "+v"(sum) : "v"(products));
  return sum;
#else
  typedef int16_t Signed __attribute__((vector_size(4 * LANES)));
  ShortVector a = ShortVector(unsigned_bytes), b = ShortVector(signed_bytes);
  return Ints(ShortVector(sum) + (a & 0xff) * ShortVector(Signed(b << 8) >> 8) +
              (a >> 8) * ShortVector(Signed(b) >> 8));
#endif
}

// Sixteen times the low (half 0) or the high signed byte of each 16 bits. The high byte's result
// has stray bits in its lowest four.
INLINE Words shift_bytes(Words bytes, int half) {
  typedef int16_t Signed __attribute__((vector_size(4 * LANES)));
  if (half) return Words(Signed(bytes) >> 4);
#if defined(__AVX512F__)
  return Words(_mm512_maddubs_epi16(_mm512_set1_epi16(16), __m512i(bytes)));
#else
  return Words(Signed(ShortVector(bytes) << 8) >> 4);
#endif
}

// One byte for each lane.
INLINE Words load_lane_bytes(const char* from) {
#if defined(__AVX512F__)
  return Words(_mm512_cvtepu8_epi32(load<__m128i>(from)));
#elif defined(__AVX2__)
  return Words(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)from)));
#else
  return Words{uint8_t(from[0]), uint8_t(from[1]), uint8_t(from[2]), uint8_t(from[3])};
#endif
}

INLINE Floats widen_float16(Halves v) {
#if defined(__AVX2__)
  Floats wide;  // every processor with AVX2 has F16C, though the set's flags do not say so
  asm("vcvtph2ps %1, %0" : "=v"(wide) : "v"(v));
  return wide;
#else
  Words bits = extend(v), size = bits & 0x7fff;
  Floats subnormal = __builtin_convertvector(Ints(size), Floats) * 0x1p-24f;
  Words wide = size < 0x400 ? Words(subnormal) : (size << 13) + ((127 - 15) << 23);
  return Floats(wide | (bits & 0x8000) << 16);
#endif
}
