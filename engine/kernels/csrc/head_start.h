// Decoding is bound by memory bandwidth, so a thread prefetches while it waits for the others.
#pragma once

#include "simd.h"

// The memory that a job reads: one piece for each of its tasks.
struct Pieces {
  const char* data = nullptr;
  i64 count = 0, bytes = 0;
  const i64* starts = nullptr;  // where each piece starts and the last ends, if their sizes differ

  const char* operator[](i64 piece) const { return data + (starts ? starts[piece] : piece * bytes); }
};

// Fetches the start of what a thread will read in a later job into its L2 cache, bit by bit.
class HeadStart {
  static constexpr i64 MOST = 384 << 10;
  const char* start = nullptr;
  i64 done = 0, bytes = 0;

 public:
  // Sets what to prefetch. If that is the same as before, the progress so far is kept.
  void aim(const char* share, i64 size) {
    if (share != start) start = share, done = 0, bytes = std::min(size, MOST) / GROUP * GROUP;
  }

  // For a caller that fetches the first `size` bytes itself. Null if there is no later job.
  const char* take(i64 size) {
    done += size / GROUP * GROUP;
    return start;
  }

  // Prefetches a few cache lines. Returns false once nothing is left.
  bool advance() {
    if (done >= bytes) return false;
    const char* line = start + done / GROUP * GROUP + done % GROUP / PAGES;
    UNROLL for (i64 page = 0; page < PAGES; page++) prefetch_to_l2(line + page * PAGE);
    done += PAGES * CACHE_LINE;
    return true;
  }
};
