/* The checksum of kv_cache/checksum.py, at memory speed. Loaded with ctypes. */
#include <stdint.h>
#include <string.h>

#define LOW 0xFFFFFFFFull
#define STEP 0x9E3779B97F4A7C15ull
#define AHEAD 2048 /* bytes; the hardware's own prefetch starts anew at every page */

/* Each variant sums `words` words at `from` and, if `to` is not NULL, stores the very values that
   it summed there. The source may be changing, so it is read once. */
typedef uint64_t Sum(const uint8_t *from, uint8_t *to, int64_t words, uint64_t mask);

static uint64_t sum_portable(const uint8_t *from, uint8_t *to, int64_t words, uint64_t mask) {
    if (to) from = memcpy(to, from, 8 * (size_t)words);
    uint64_t sum = 0;
    for (int64_t i = 0; i < words; i++, mask += STEP) {
        uint64_t word;
        memcpy(&word, from + 8 * i, 8);
        uint64_t mixed = word ^ mask;
        sum += (mixed & LOW) * (mixed >> 32) + word;
    }
    return sum;
}

#if defined(__x86_64__)
#include <immintrin.h>

__attribute__((target("avx2"))) static uint64_t sum_avx2(const uint8_t *from, uint8_t *to,
                                                         int64_t words, uint64_t mask) {
    if ((uintptr_t)to % 32) return sum_portable(from, to, words, mask);
    __m256i masks = _mm256_setr_epi64x((long long)mask, (long long)(mask + STEP),
                                       (long long)(mask + 2 * STEP), (long long)(mask + 3 * STEP));
    __m256i sums = _mm256_setzero_si256();
    int64_t i = 0;
    for (; i + 4 <= words; i += 4) {
        _mm_prefetch(from + 8 * i + AHEAD, _MM_HINT_T0);
        __m256i word = _mm256_loadu_si256((const __m256i *)(from + 8 * i));
        __asm__("" : "+x"(word)); /* keeps the compiler from loading it a second time */
        /* Past the caches: the old bytes are then never fetched. */
        if (to) _mm256_stream_si256((__m256i *)(to + 8 * i), word);
        __m256i mixed = _mm256_xor_si256(word, masks);
        __m256i product = _mm256_mul_epu32(mixed, _mm256_srli_epi64(mixed, 32));
        sums = _mm256_add_epi64(sums, _mm256_add_epi64(product, word));
        masks = _mm256_add_epi64(masks, _mm256_set1_epi64x((long long)(4 * STEP)));
    }
    uint64_t lanes[4];
    _mm256_storeu_si256((__m256i *)lanes, sums);
    return lanes[0] + lanes[1] + lanes[2] + lanes[3] +
           sum_portable(from + 8 * i, to ? to + 8 * i : NULL, words - i, mask + (uint64_t)i * STEP);
}
#define BEST (__builtin_cpu_supports("avx2") ? sum_avx2 : sum_portable)
#define FINISH_STORES() _mm_sfence()
#else
#define BEST sum_portable
#define FINISH_STORES()
#endif

/* Each job is {source, address, seed, held bytes of each plane}. A source that is not 0 is copied
   to the address on the way, so the sum is always over the bytes that the caller keeps. */
void checksum_units(const uint64_t *jobs, int64_t count, int64_t planes, int64_t plane_bytes,
                    uint64_t *sums) {
    Sum *sum_words = BEST;
    for (int64_t job = 0; job < count; job++, jobs += 4) {
        const uint8_t *source = (const uint8_t *)(uintptr_t)jobs[0];
        uint8_t *unit = (uint8_t *)(uintptr_t)jobs[1];
        int64_t held = (int64_t)jobs[3], whole = held / 8, odd = held % 8;
        uint64_t mask = jobs[2], sum = jobs[2];
        if (held == plane_bytes && !odd) {
            sums[job] = sum + sum_words(source ? source : unit, source ? unit : NULL,
                                        planes * whole, mask);
            continue;
        }
        if (source) memcpy(unit, source, (size_t)(planes * plane_bytes));
        for (int64_t plane = 0; plane < planes; plane++, unit += plane_bytes) {
            sum += sum_words(unit, NULL, whole, mask);
            mask += (uint64_t)whole * STEP;
            if (odd) {
                uint8_t last[8] = {0};
                memcpy(last, unit + 8 * whole, (size_t)odd);
                sum += sum_words(last, NULL, 1, mask);
                mask += STEP;
            }
        }
        sums[job] = sum;
    }
    FINISH_STORES();
}
