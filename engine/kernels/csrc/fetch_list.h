// Prefetches the next two tiles of the cache bit by bit, so that memory and arithmetic overlap.
#pragma once

#include <utility>

#include "simd.h"

namespace kv {

// Lists `count` addresses, `step` apart, and returns the list's new end. It writes whole vectors.
constexpr int ADDRESSES = sizeof(Words) / sizeof(char*);
INLINE const char** list_addresses(const char** end, const char* first, i64 step, i64 count) {
  typedef i64 Addresses __attribute__((vector_size(sizeof(Words))));
  static const i64 numbers[] = {0, 1, 2, 3, 4, 5, 6, 7};
  Addresses some = load<Addresses>(numbers) * step + i64(first);
  for (i64 at = 0; at < count; at += ADDRESSES, some += ADDRESSES * step) store(end + at, some);
  return end + count;
}

// Blocks are too short and too scattered for the hardware's prefetcher. A tile's lines are asked
// for twice, two tiles early and again one tile early, since Zen drops a prefetch to L2 when its
// queue is full. Prefetches to L1 are never dropped, but far fewer of them can be under way.
class FetchList {
  using Entry = const char*;
  Entry *far = nullptr, *near = nullptr, *listed = nullptr;
  i64 done = 0, length = 0, far_length = 0, padding = 0;

 public:
  static constexpr int ENTRY_BYTES = CACHE_LINE * OPERAND_VALUES;

  // Some entries of both tiles.
  struct Share {
    const Entry *far, *near;
    INLINE void fetch() {
      Entry first = *near++, second = *far++;
      UNROLL for (int at = 0; at < ENTRY_BYTES; at += CACHE_LINE) prefetch_to_l2(first + at);
      UNROLL for (int at = 0; at < ENTRY_BYTES; at += CACHE_LINE) prefetch_to_l2(second + at);
    }
  };

  // The lists are padded by the largest share, so that the inner loops need no branch.
  static i64 room_for(i64 entries, i64 padding) { return 2 * (entries + padding + ADDRESSES); }

  FetchList() = default;
  FetchList(Entry* room, i64 entries, i64 padding)
      : far(room), near(room + room_for(entries, padding) / 2), padding(padding) {}

  // Moves on by a tile. list() must `add` the bytes of the new one.
  template <class List>
  INLINE void advance(List list) {
    std::swap(far, near);
    listed = far;
    list();
    const i64 near_length = std::exchange(far_length, listed - far);
    done = 0, length = std::max(near_length, far_length);
    list_addresses(far + far_length, Entry(this), 0, length + padding - far_length);
    list_addresses(near + near_length, Entry(this), 0, length + padding - near_length);
  }

  INLINE void add(const char* data, i64 bytes) {
    const i64 before = uintptr_t(data) % CACHE_LINE;
    const i64 count = ceil_div(before + bytes, ENTRY_BYTES);
    listed = list_addresses(listed, data - before, ENTRY_BYTES, count);
  }

  INLINE Share take(i64 count) {
    const i64 first = std::exchange(done, std::min(done + count, length));
    return {far + first, near + first};
  }

  INLINE void fetch(i64 most) {
    const i64 count = std::min(most, length - done);
    Share share = take(count);
    for (i64 i = 0; i < count; i++) share.fetch();
  }

  void finish() { fetch(length); }
};

}  // namespace kv
