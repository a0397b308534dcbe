// Loops that do nothing but arithmetic, or nothing but read: the limits that benchmarks compare to.
#pragma once

#include "ops.h"

// Runs the set's multiply-add on every thread, and returns the operations done (two per product).
template <class Sum, class Step>
i64 spin_arithmetic(Pool& pool, i64 rounds, i64 products, Step step) {
  pool.run(pool.size(), sizeof(Sum), [&](i64, Worker& worker) {
    Sum sums[ACCUMULATORS];
    Words a = splat_word(0x3f803f80), b = splat_word(0x3c003c00);
    UNROLL for (int i = 0; i < ACCUMULATORS; i++) sums[i] = Sum(splat_word(0x3f800000 + i));
    for (i64 round = 0; round < rounds; round++) UNROLL for (int i = 0; i < ACCUMULATORS; i++) {
      asm volatile("");
      keep_in_register(a);
      sums[i] = step(sums[i], a, b);
      keep_in_register(sums[i]);
    }
    UNROLL for (int i = 1; i < ACCUMULATORS; i++) sums[0] += sums[i];
    *worker.scratch.as<Sum>() = sums[0];
  });
  return pool.size() * rounds * ACCUMULATORS * LANES * products * 2;
}

inline i64 spin_arithmetic(Context& context, i64 rounds, bool int8) {
#if defined(AMX)
  if (!int8) {
    rounds = ceil_div(rounds, 4);  // so that it takes about as long as in the other sets
    context.pool.run(context.pool.size(), 0, [&](i64, Worker&) {
      const Words ones = splat_word(0x3f803f80);
      amx::load<4>(&ones, 0), amx::load<5>(&ones, 0);
      for (i64 round = 0; round < rounds; round++)
        amx::dot<0, 4, 5>(), amx::dot<1, 4, 5>(), amx::dot<2, 4, 5>(), amx::dot<3, 4, 5>();
    });
    return context.pool.size() * rounds * 4 * amx::ROWS * amx::WORDS * LANES * OPERAND_VALUES * 2;
  }
#endif
  if (!int8)
    return spin_arithmetic<Floats>(context.pool, rounds, OPERAND_VALUES,
                                   [](Floats sum, Words a, Words b) { return dot(sum, a, b); });
  if (context.vnni)
    return spin_arithmetic<Ints>(context.pool, rounds, 4,
                                 [](Ints sum, Words a, Words b) { return dot_int8(sum, a, b); });
  return spin_arithmetic<Ints>(context.pool, rounds, 2,
                               [](Ints sum, Words a, Words b) { return sum + dot_int16(a, b); });
}

// Each thread reads its share as several streams at once, prefetching `ahead` bytes on if not 0.
// Returns the bytes read.
inline i64 read_memory(Pool& pool, const char* data, i64 bytes, i64 streams, i64 ahead) {
  // An odd number of lines apart, the streams do not compete for the same cache sets.
  i64 length = ((bytes / pool.size() / streams / CACHE_LINE - 1) | 1) * CACHE_LINE;
  pool.run(pool.size(), sizeof(Words), [&](i64 task, Worker& worker) {
    const char* share = data + task * streams * length;
    Words seen{};
    for (i64 at = 0; at < length; at += CACHE_LINE)
      for (i64 stream = 0; stream < streams; stream++) {
        const char* line = share + stream * length + at;
        if (ahead) prefetch(line + ahead);
        UNROLL for (int i = 0; i < CACHE_LINE; i += sizeof seen) seen ^= load<Words>(line + i);
      }
    *worker.scratch.as<Words>() = seen;
  });
  return pool.size() * streams * length;
}
