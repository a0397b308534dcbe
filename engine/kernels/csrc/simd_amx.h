// Intel's AMX: eight matrix registers of 16 rows, and one instruction that multiplies two of them.
//
// A row of a product depends only on that row of the left side. So rows that are not in use may
// hold anything, and a token's sums do not depend on the other tokens.
#pragma once

#include <cstdint>

namespace amx {

constexpr int ROWS = 16, WORDS = 16;  // of a register
constexpr int CHUNK_COLUMNS = 2 * WORDS;  // the bf16 values in one of its rows

#if defined(AMX)

// Sets up this thread's registers for a while. Other libraries may use them in between.
class Mode {
  struct alignas(64) Config {
    uint8_t palette = 1, reserved[15] = {};
    uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
    uint8_t rows[16] = {ROWS, ROWS, ROWS, ROWS, ROWS, ROWS, ROWS, ROWS};
  };

 public:
  Mode() {
    static constexpr Config config;
    asm volatile("ldtilecfg %0" ::"m"(config));
  }
  ~Mode() { asm volatile("tilerelease"); }
};

// GCC's own intrinsics do not say which memory they use, and take no register by a template.
#define AMX_INLINE inline __attribute__((always_inline))

template <int R>
AMX_INLINE void clear() { asm volatile("tilezero %%tmm%c0" ::"i"(R)); }

// The rows lie `words` apart.
template <int R>
AMX_INLINE void load(const void* from, int64_t words) {
  asm volatile("tileloadd (%0,%1,4), %%tmm%c2" ::"r"(from), "r"(words), "i"(R) : "memory");
}

// As `load`, for what should not stay in the L1 cache.
template <int R>
AMX_INLINE void stream(const void* from, int64_t words) {
  asm volatile("tileloaddt1 (%0,%1,4), %%tmm%c2" ::"r"(from), "r"(words), "i"(R) : "memory");
}

template <int R>
AMX_INLINE void store(void* to, int64_t words) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,4)" ::"r"(to), "r"(words), "i"(R) : "memory");
}

// SUMS [16][16] += LEFT [16][16 pairs] times RIGHT [16 pairs][16].
template <int SUMS, int LEFT, int RIGHT>
AMX_INLINE void dot() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(SUMS), "i"(LEFT), "i"(RIGHT));
}

#endif

}  // namespace amx
