/* The checksum of kv_cache/checksum.py, at memory speed. Loaded with ctypes. */
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__) && defined(__GLIBC__)
#define PER_CPU __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define PER_CPU
#endif

#define LOW 0xFFFFFFFFull
#define STEP 0x9E3779B97F4A7C15ull

PER_CPU static uint64_t sum_words(const uint8_t *bytes, int64_t words, uint64_t mask) {
    uint64_t sum = 0;
    for (int64_t i = 0; i < words; i++, mask += STEP) {
        uint64_t word;
        memcpy(&word, bytes + 8 * i, 8);
        uint64_t mixed = word ^ mask;
        sum += (mixed & LOW) * (mixed >> 32) + word;
    }
    return sum;
}

/* Each job is {source, address, seed, held bytes of each plane}. A source that is not 0 is first
   copied to the address, so the sum is always over the bytes that the caller keeps. */
void checksum_units(const uint64_t *jobs, int64_t count, int64_t planes, int64_t plane_bytes,
                    uint64_t *sums) {
    for (int64_t job = 0; job < count; job++, jobs += 4) {
        const uint8_t *source = (const uint8_t *)(uintptr_t)jobs[0];
        uint8_t *unit = (uint8_t *)(uintptr_t)jobs[1];
        int64_t whole = (int64_t)jobs[3] / 8, odd = (int64_t)jobs[3] % 8, words = whole + (odd > 0);
        uint64_t sum = jobs[2];
        for (int64_t plane = 0; plane < planes; plane++) {
            uint8_t *bytes = unit + plane * plane_bytes;
            if (source) memcpy(bytes, source + plane * plane_bytes, (size_t)plane_bytes);
            uint64_t mask = jobs[2] + (uint64_t)(plane * words) * STEP;
            sum += sum_words(bytes, whole, mask);
            if (odd) {
                uint8_t last[8] = {0};
                memcpy(last, bytes + 8 * whole, (size_t)odd);
                sum += sum_words(last, 1, mask + (uint64_t)whole * STEP);
            }
        }
        sums[job] = sum;
    }
}
