// What attention and its indexer share: products of queries with a tile of cached keys.
#pragma once

#include <utility>

#include "paging.h"

namespace kv {

constexpr int TILE = 64, TILE_WORDS = TILE / OPERAND_VALUES, TILE_VECTORS = TILE / LANES;
constexpr int ROWS = 6;          // queries in registers at once
constexpr int SPAN = 4 * LANES;  // keys or dimensions in registers at once

// One operand from value(0) and, where it holds two values, value(1). Both must be exact in bf16.
template <class Value>
INLINE Words operand_of(Value value) {
  if constexpr (OPERAND_VALUES == 2) return Words(value(0)) >> 16 | Words(value(1));
  else return Words(value(0));
}

// The right side of a product is read through a cursor. In each turn it gives STEPS lines of up to
// four vectors of operands, and FETCHES pieces of the next tile are prefetched.

// Operands that are ready, as [words][SPAN].
struct Packed {
  static constexpr int STEPS = 1, FETCHES = 1;
  const Word* line;
  INLINE Words at(int, int v) const { return load<Words>(line + v * LANES); }
  INLINE void advance() { line += SPAN; }
};

// Keys in fp8, with four codes of a key in each lane, as [width / 4][SPAN].
struct KeyCodes {
  static constexpr int STEPS = 4 / OPERAND_VALUES, FETCHES = std::max(1, STEPS * LANES / 16);
  const Word* line;
  INLINE Words at(int step, int v) const {
    Words codes = load<Words>(line + v * LANES);
    return operand_of([&](int i) { return decode(codes, step * OPERAND_VALUES + i); });
  }
  INLINE void advance() { line += SPAN; }
};

class KeyTiles {
 public:
  i64 scratch_bytes = 0;

 protected:
  const Batch& batch;
  const i64 width, key_words, key_rows;

  // These arrays lie in the thread's scratch memory.
  Word* queries;  // [count][key_rows]
  Word* keys;     // [TILE / SPAN][key_rows][SPAN]
  Word* codes;    // [TILE / SPAN][code_rows][SPAN], for fp8
  float* head;    // [width]
  char* zeros;    // [row_bytes], which stand in for the rows that must not be read

  // The next tile is prefetched bit by bit while this one is computed, so memory and arithmetic
  // overlap. The list is padded, so that the inner loops need no branch.
  static constexpr int FETCH_BYTES = CACHE_LINE * OPERAND_VALUES;
  using Fetch = const char*;
  Fetch *fetches, *next_fetch, *fetches_end;

  // Without `scratch`, it only counts `scratch_bytes`.
  KeyTiles(const Batch& batch, i64 width, i64 count, char* scratch)
      : batch(batch), width(width),
        key_words(ceil_div(batch.fp8 ? round_up(width, 4) : width, OPERAND_VALUES)),
        key_rows(round_up(width, 2 * LANES) / OPERAND_VALUES), scratch(scratch),
        code_rows(round_up(width, SPAN) / 4) {
    carve(queries, count * key_rows);
    carve(keys, TILE * key_rows);
    carve(codes, batch.fp8 ? TILE * code_rows : 0);
    carve(head, width);
    carve(zeros, batch.row_bytes);
    i64 most_fetches = TILE * batch.planes * (ceil_div(batch.row_bytes, FETCH_BYTES) + 1);
    carve(fetches, most_fetches + key_words + TILE_WORDS);
    if (scratch) std::fill_n(zeros, batch.row_bytes, 0);
  }

  template <class T>
  void carve(T*& array, i64 length) {
    if (scratch) array = reinterpret_cast<T*>(scratch + scratch_bytes);
    scratch_bytes += round_up(length * sizeof(T), CACHE_LINE);
  }

  static INLINE void fetch(Fetch address) {
    UNROLL for (int at = 0; at < FETCH_BYTES; at += CACHE_LINE) prefetch(address + at);
  }

  // Claims at most max(key_words, TILE_WORDS) entries.
  INLINE const Fetch* take_fetches(i64 count) {
    return std::exchange(next_fetch, std::min(next_fetch + count, fetches_end));
  }

  // Lists the lines of one row, and returns the list's new end.
  static Fetch* list_fetches(Fetch* end, const char* row, i64 bytes) {
    for (Fetch at = row - uintptr_t(row) % CACHE_LINE; at < row + bytes; at += FETCH_BYTES)
      *end++ = at;
    return end;
  }

  void start_fetches(Fetch* end) {
    std::fill_n(end, std::max<i64>(key_words, TILE_WORDS), zeros);
    next_fetch = fetches, fetches_end = end;
  }

  void finish_fetches() {
    while (next_fetch < fetches_end) fetch(*next_fetch++);
  }

  // Makes `head` a query.
  void set_query(i64 query) {
    const float boost = batch.fp8 ? BOOST : 1;
    for (i64 word = 0; word < key_words; word += LANES) {
      Floats x[OPERAND_VALUES];
      for (i64 i = 0, at = word * OPERAND_VALUES; i < OPERAND_VALUES; i++, at += LANES)
        x[i] = load_some(head + at, width - at) * boost;
      store(queries + query * key_rows + word, to_operands(x));
    }
  }

  // The tile's keys from `key` on, and their dimensions from `word` on.
  Packed packed_keys(i64 key, i64 word) const { return {key_at(key) + word * SPAN}; }
  KeyCodes coded_keys(i64 key, i64 word) const {
    return {codes_at(key) + word / KeyCodes::STEPS * SPAN};
  }

  // Packing fetches half as much as it reads, and the multiplies the other half.
  static constexpr int PACK_FETCHES = std::max(1, 2 * LANES * LANES / FETCH_BYTES);
  static constexpr int PACK_FETCH_EVERY = LANES / PACK_FETCHES;

  // Puts the bf16 rows from `first` on into `keys`, one in each lane. WHOLE says that no row ends
  // inside a vector.
  template <bool WHOLE>
  INLINE void pack_keys(const char* const* rows, i64 first) {
    Word* out = key_at(first);
    for (i64 at = 0, bytes = 2 * width; at < bytes; at += 4 * LANES) {
      Words pairs[LANES];
      load_transposed(pairs, rows + first, at, WHOLE ? 4 * LANES : bytes - at);
      UNROLL for (int i = 0; i < LANES; i++, out += 2 / OPERAND_VALUES * SPAN) {
        if constexpr (OPERAND_VALUES == 2) {
          store(out, pairs[i]);
        } else {
          store(out, widen_even(pairs[i]));
          store(out + SPAN, widen_odd(pairs[i]));
        }
      }
    }
  }

  // The same for fp8 rows, into `codes`.
  template <bool WHOLE>
  INLINE void pack_codes(const char* const* rows, i64 first) {
    Word* out = codes_at(first);
    for (i64 at = 0, bytes = width; at < bytes; at += 4 * LANES) {
      Words fours[LANES];
      load_transposed(fours, rows + first, at, WHOLE ? 4 * LANES : bytes - at);
      UNROLL for (int i = 0; i < LANES; i++, out += SPAN) store(out, fours[i]);
    }
  }

  // Decodes into `keys` what pack_codes has made.
  INLINE void decode_keys(i64 first) {
    KeyCodes from = coded_keys(first, 0);
    for (Word *out = key_at(first), *end = out + key_words * SPAN; out < end; from.advance())
      UNROLL for (int step = 0; step < KeyCodes::STEPS; step++, out += SPAN)
        store(out, from.at(step, 0));
  }

  // The scales that lie at `offset` in a tile's rows.
  static INLINE void gather_scales(Floats* scales, const char* const* rows, i64 offset) {
    for (int i = 0; i < TILE; i++)
      store(reinterpret_cast<Word*>(scales) + i, load<Word>(rows[i] + offset));
  }

  // c [R][V] (+)= a [R][words] times `words` lines of b, of which V vectors are used.
  template <int R, int V, bool ADD, class Cursor>
  INLINE void multiply(Floats* c, i64 c_row, const Word* a, i64 a_row, Cursor b, i64 words) {
    const Fetch* ahead = take_fetches(words / Cursor::STEPS * Cursor::FETCHES);
    Floats sums[R][V];
    UNROLL for (int r = 0; r < R; r++) UNROLL for (int v = 0; v < V; v++)
      sums[r][v] = ADD ? c[r * c_row + v] : Floats{};
    const Word* end = a + words;
    do {
      UNROLL for (int step = 0; step < Cursor::STEPS; step++, a++) {
        UNROLL for (int i = 0; i < R * V; i++) {  // the shorter side stays in registers
          int r = R < V ? i % R : i / V, v = R < V ? i / R : i % V;
          sums[r][v] = dot(sums[r][v], b.at(step, v), splat_word(a[r * a_row]));
        }
        if (step < Cursor::FETCHES) fetch(*ahead++);
      }
      b.advance();
    } while (a < end);
    UNROLL for (int r = 0; r < R; r++) UNROLL for (int v = 0; v < V; v++)
      c[r * c_row + v] = sums[r][v];
  }

 private:
  char* const scratch;
  const i64 code_rows;

  Word* key_at(i64 key) const { return keys + key / SPAN * key_rows * SPAN + key % SPAN; }
  Word* codes_at(i64 key) const { return codes + key / SPAN * code_rows * SPAN + key % SPAN; }

  INLINE void load_transposed(Words (&words)[LANES], const char* const* rows, i64 at, i64 bytes) {
    const Fetch* ahead = take_fetches(PACK_FETCHES);
    UNROLL for (int i = 0; i < LANES; i++) {
      words[i] = load_some<Words>(rows[i] + at, bytes);
      if (i % PACK_FETCH_EVERY == 0) fetch(*ahead++);
    }
    transpose(words);
  }
};

}  // namespace kv
