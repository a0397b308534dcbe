// One vector type, as wide as the compiler's flags allow. Only simd*.h name instructions.
//
// The library is built without floating-point contraction, so the source fixes every rounding.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "simd_amx.h"

#if defined(AMX)
constexpr bool HAS_AMX = true;
#else
constexpr bool HAS_AMX = false;
#endif

#define INLINE inline __attribute__((always_inline))
#define INLINE_LAMBDA __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")

using i64 = int64_t;
using bf16 = uint16_t;
using Word = uint32_t;  // one lane: a float, two bf16 or four int8

#if defined(__AVX512BF16__)
constexpr int LANES = 16, ACCUMULATORS = 24;
#elif defined(__AVX512F__)
// Widening the weights competes with the multiplies, so as many rows as possible share it.
constexpr int LANES = 16, ACCUMULATORS = 28;
#elif defined(__AVX2__)
constexpr int LANES = 8, ACCUMULATORS = 12;
#else
constexpr int LANES = 4, ACCUMULATORS = 12;
#endif
constexpr int CACHE_LINE = 64;
constexpr i64 PAGE = 4096, PAGES = 8, GROUP = PAGES * PAGE;  // the pages that are fetched in turn

// Ice Lake and Zen 3 cores read memory faster from several pages in turn than in address order.
#if defined(__AVX2__) && !defined(__AVX512BF16__)
constexpr bool PAGES_IN_TURN = true;
#else
constexpr bool PAGES_IN_TURN = false;
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef Word Words __attribute__((vector_size(4 * LANES)));
typedef bf16 Halves __attribute__((vector_size(2 * LANES)));

constexpr i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
constexpr i64 round_up(i64 a, i64 b) { return ceil_div(a, b) * b; }

// Calls body with `count`, which is 1 to MOST, as a compile-time constant.
template <int MOST, class Body>
INLINE void with_constant(i64 count, Body body) {
  if constexpr (MOST > 1) {
    if (count < MOST) return with_constant<MOST - 1>(count, body);
  }
  body(std::integral_constant<int, MOST>());
}

template <class V = Floats>
INLINE V load(const void* from) {
  V v;
  memcpy(&v, from, sizeof v);
  return v;
}

template <class V>
INLINE void store(void* to, V v) { memcpy(to, &v, sizeof v); }

// The first `count` values, which may be none or more than fit. The rest is zero, and is not read.
template <class V = Floats, class T>
INLINE V load_some(const T* from, i64 count) {
  i64 bytes = std::max<i64>(count, 0) * sizeof(T);
  if (__builtin_expect(bytes >= i64(sizeof(V)), 1)) return load<V>(from);
#if defined(__AVX512F__)
  __m512i masked = _mm512_maskz_loadu_epi8((1ull << bytes) - 1, from);
  return load<V>(&masked);
#else
  V v{};
  memcpy(&v, from, bytes);
  return v;
#endif
}

template <class V, class T>
INLINE void store_some(T* to, V v, i64 count) {
  if (__builtin_expect(count * i64(sizeof(T)) >= i64(sizeof v), 1)) return store(to, v);
  V copy = v;  // so that v itself can stay in a register
  if (count > 0) memcpy(to, &copy, count * sizeof(T));
}

INLINE Floats splat(float x) { return x - Floats{}; }
INLINE Words splat_word(Word x) { return x + Words{}; }
INLINE Ints lane_numbers() {
  static const int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(numbers);
}

// GCC drops a call to a function that only prefetches, unless it also holds an `asm`.
template <int LOCALITY = 3>
INLINE void prefetch(const void* address) {
  __builtin_prefetch(address, 0, LOCALITY);
  asm volatile("");
}
INLINE void prefetch_to_l2(const void* address) { prefetch<2>(address); }

#if defined(__AVX512F__)

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE float total(Floats v) { return _mm512_reduce_add_ps(v); }
INLINE float largest(Floats v) { return _mm512_reduce_max_ps(v); }
INLINE bool any_above(Floats a, Floats b) { return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ); }
INLINE Words extend(Halves v) { return Words(_mm512_cvtepu16_epi32(__m256i(v))); }
INLINE Ints dot_int16(Words a, Words b) { return Ints(_mm512_madd_epi16(__m512i(a), __m512i(b))); }

INLINE void transpose(Words (&v)[LANES]) {
  __m512i a[16], b[16];
  UNROLL for (int i = 0; i < 16; i += 2) {
    a[i] = _mm512_unpacklo_epi32(__m512i(v[i]), __m512i(v[i + 1]));
    a[i + 1] = _mm512_unpackhi_epi32(__m512i(v[i]), __m512i(v[i + 1]));
  }
  UNROLL for (int i = 0; i < 16; i += 4) UNROLL for (int j = 0; j < 2; j++) {
    b[i + 2 * j] = _mm512_unpacklo_epi64(a[i + j], a[i + j + 2]);
    b[i + 2 * j + 1] = _mm512_unpackhi_epi64(a[i + j], a[i + j + 2]);
  }
  UNROLL for (int i = 0; i < 16; i += 8) UNROLL for (int j = i; j < i + 4; j++) {
    a[j] = _mm512_shuffle_i32x4(b[j], b[j + 4], 0x88);
    a[j + 4] = _mm512_shuffle_i32x4(b[j], b[j + 4], 0xdd);
  }
  UNROLL for (int j = 0; j < 8; j++) {
    v[j] = Words(_mm512_shuffle_i32x4(a[j], a[j + 8], 0x88));
    v[j + 8] = Words(_mm512_shuffle_i32x4(a[j], a[j + 8], 0xdd));
  }
}

#elif defined(__AVX2__)

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE float total(Floats v) {
  return ((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7]));
}
INLINE float largest(Floats v) {
  v = max(v, _mm256_permute2f128_ps(v, v, 1));
  v = max(v, _mm256_permute_ps(v, 0x4e));
  return std::max(v[0], v[1]);
}
INLINE bool any_above(Floats a, Floats b) { return _mm256_movemask_ps(Floats(a > b)); }
INLINE Words extend(Halves v) { return Words(_mm256_cvtepu16_epi32(__m128i(v))); }
INLINE Ints dot_int16(Words a, Words b) { return Ints(_mm256_madd_epi16(__m256i(a), __m256i(b))); }

INLINE void transpose(Words (&v)[LANES]) {
  __m256i a[8], b[8];
  UNROLL for (int i = 0; i < 8; i += 2) {
    a[i] = _mm256_unpacklo_epi32(__m256i(v[i]), __m256i(v[i + 1]));
    a[i + 1] = _mm256_unpackhi_epi32(__m256i(v[i]), __m256i(v[i + 1]));
  }
  UNROLL for (int i = 0; i < 8; i += 4) UNROLL for (int j = 0; j < 2; j++) {
    b[i + 2 * j] = _mm256_unpacklo_epi64(a[i + j], a[i + j + 2]);
    b[i + 2 * j + 1] = _mm256_unpackhi_epi64(a[i + j], a[i + j + 2]);
  }
  UNROLL for (int j = 0; j < 4; j++) {
    v[j] = Words(_mm256_permute2x128_si256(b[j], b[j + 4], 0x20));
    v[j + 4] = Words(_mm256_permute2x128_si256(b[j], b[j + 4], 0x31));
  }
}

#else

INLINE Floats fma(Floats a, Floats b, Floats c) {
#if defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}
INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }
INLINE float total(Floats v) { return (v[0] + v[2]) + (v[1] + v[3]); }
INLINE float largest(Floats v) { return std::max({v[0], v[1], v[2], v[3]}); }
INLINE bool any_above(Floats a, Floats b) { return largest(a - b) > 0; }
INLINE Words extend(Halves v) { return __builtin_convertvector(v, Words); }
INLINE Ints dot_int16(Words a, Words b) {
#if defined(__x86_64__)
  return Ints(_mm_madd_epi16(__m128i(a), __m128i(b)));
#else
  return (Ints(a << 16) >> 16) * (Ints(b << 16) >> 16) + (Ints(a) >> 16) * (Ints(b) >> 16);
#endif
}

INLINE void transpose(Words (&v)[LANES]) {
  Words a = v[0], b = v[1], c = v[2], d = v[3];
  UNROLL for (int j = 0; j < 4; j++) v[j] = Words{a[j], b[j], c[j], d[j]};
}

#endif

INLINE Floats widen(Halves v) { return Floats(extend(v) << 16); }
INLINE Floats widen_even(Words pairs) { return Floats(pairs << 16); }
INLINE Floats widen_odd(Words pairs) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  // The mask stays in memory: a matmul's tile has no register for it, and would spill a sum.
  static const Words mask = Words{} + 0xffff0000;
  asm("vpand %1, %0, %0" : "+x"(pairs) : "m"(mask));
  return Floats(pairs);
#else
  return Floats(pairs & 0xffff0000);
#endif
}

// The first (half 0) or the last half of a[0], b[0], a[1], b[1]...
INLINE Floats interleave(Floats a, Floats b, int half) {
  Floats mixed;
  UNROLL for (int i = 0; i < LANES; i++) mixed[i] = (i % 2 ? b : a)[half * LANES / 2 + i / 2];
  return mixed;
}

// Rounds to the nearest bf16, ties to even.
INLINE Halves narrow(Floats v) {
  Words bits = Words(v);
  return __builtin_convertvector((bits + 0x7fff + (bits >> 16 & 1)) >> 16, Halves);
}

// An operand is what one lane multiplies in one instruction: two bf16 values, or else one float.
#if defined(__AVX512BF16__)
constexpr int OPERAND_VALUES = 2;
INLINE Words to_operands(const Floats* v) { return Words(_mm512_cvtne2ps_pbh(v[1], v[0])); }
// Operands of the 16-bit values `first`, `first + STEP`... of as many rows as an operand holds.
template <int STEP, class Row>
INLINE Words across_rows(Row row, int first) {
  Words index = (Words(lane_numbers()) * STEP + first) * 0x10001 + (32 << 16);
  auto whole = [&](int i) {
    if constexpr (STEP == 2) return __m512i(row(i));
    else return _mm512_castsi256_si512(__m256i(row(i)));
  };
  return Words(_mm512_permutex2var_epi16(whole(0), __m512i(index), whole(1)));
}
INLINE Floats dot(Floats sum, Words a, Words b) {
  return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
}
#else
constexpr int OPERAND_VALUES = 1;
INLINE Words to_operands(const Floats* v) { return Words(v[0]); }
template <int STEP, class Row>
INLINE Words across_rows(Row row, int first) {
  if constexpr (STEP == 2) return Words(first ? widen_odd(row(0)) : widen_even(row(0)));
  else return Words(widen(row(0)));
}
INLINE Floats dot(Floats sum, Words a, Words b) {
#if defined(__AVX2__)
  // A tile needs every register, and the compiler spills sums if it may reorder or rename these.
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#else
  return fma(Floats(a), Floats(b), sum);
#endif
}
#endif

// Adds four products of unsigned by signed bytes to each lane. It is assembly so that the compiler
// cannot put VNNI anywhere else: only processors that have it get here.
INLINE Ints dot_int8(Ints sum, Words unsigned_bytes, Words signed_bytes) {
#if defined(__AVX512F__)
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(unsigned_bytes), "v"(signed_bytes));
#elif defined(__AVX2__)
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(unsigned_bytes), "x"(signed_bytes));
#else
  __builtin_trap();
#endif
  return sum;
}

constexpr float LOG2_E = 1.44269504f;
constexpr float ROUNDER = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits

// 2^x, and exactly 0 at -inf. The rough form is for results that get rounded to bf16.
template <bool ROUGH = false>
INLINE Floats exp2(Floats x) {
#if defined(__AVX512F__)
  Floats f = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
#else
  x = max(splat(-126.75f), x > 127.0f ? splat(127) : x);
  Floats whole = (x - 0.5f) + ROUNDER, f = x - (whole - ROUNDER);
#endif
  Floats p;  // minimax polynomials on [0, 1]
  if constexpr (ROUGH) {
    p = fma(fma(splat(0.078024521f), f, splat(0.22606716f)), f, splat(0.69583356f));
    p = fma(p, f, splat(0.9999252f));
  } else {
    p = fma(fma(splat(0.0018775767f), f, splat(0.0089893397f)), f, splat(0.055826318f));
    p = fma(fma(fma(p, f, splat(0.24015361f)), f, splat(0.69315308f)), f, splat(0.99999994f));
  }
#if defined(__AVX512F__)
  return _mm512_scalef_ps(p, x);
#else
  return p * Floats((Words(whole) + 127) << 23);
#endif
}

// Fixes the rounding mode and flushes denormals, which are slow, on this thread for a while.
class FloatMode {
#if defined(AMX)
  amx::Mode matrix_registers;
#endif
#if defined(__x86_64__)
  unsigned saved = _mm_getcsr();

 public:
  FloatMode() { _mm_setcsr(_MM_MASK_MASK | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON); }
  ~FloatMode() { _mm_setcsr(saved); }
#else
 public:
  FloatMode() {}
#endif
};

// Hides a value's origin, so that the compiler neither reorders sums around it nor folds it away.
template <class V>
INLINE void keep_in_register([[maybe_unused]] V& v) {
#if defined(__x86_64__)
  asm("" : "+v"(v));
#elif defined(__aarch64__)
  asm("" : "+w"(v));
#endif
}

INLINE void spin_hint() {
#if defined(__x86_64__)
  _mm_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}
