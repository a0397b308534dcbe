// What attention and its indexer share: products of queries with a tile of cached keys.
#pragma once

#include "fetch_list.h"
#include "paging.h"

namespace kv {

constexpr int TILE = 64, TILE_WORDS = TILE / OPERAND_VALUES, TILE_VECTORS = TILE / LANES;
constexpr int ROWS = 6;          // queries in registers at once
constexpr int ATTENDING = HAS_AMX ? amx::ROWS : ROWS;  // queries that attend at once
constexpr int SPAN = 4 * LANES;  // keys or dimensions in registers at once

// In place of a row's type: words that have been decoded already.
struct Decoded {
  static constexpr int STEPS = 1;
  static INLINE Words key(Words operands, int) { return operands; }
};

// The right side of a product is read through a cursor. In each turn it gives STEPS lines of up to
// four vectors of operands, and FETCHES pieces of the next tile are prefetched.

// A cursor over words that were packed as [words][SPAN].
template <class Type>
struct Packed {
  static constexpr int STEPS = Type::STEPS, FETCHES = std::min(STEPS, 2 / OPERAND_VALUES);
  const Word* line;
  INLINE Words at(int step, int v) const { return Type::key(load<Words>(line + v * LANES), step); }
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
  float* head;    // [width]

  // The tile's keys in the cache. One that may be read stands in for each that may not.
  const char* rows[TILE + ADDRESSES];

  FetchList fetches;

  // Without `scratch`, it only counts `scratch_bytes`.
  KeyTiles(const Batch& batch, i64 width, i64 count, char* scratch)
      : batch(batch), width(width),
        key_words(round_up(width, batch.fp8 ? 4 : 2) / OPERAND_VALUES),
        key_rows(round_up(width, (batch.fp8 ? 4 : 2) * LANES) / OPERAND_VALUES), scratch(scratch) {
    carve(queries, round_up(count, ATTENDING) * key_rows);
    carve(keys, TILE * key_rows);
    carve(head, width);
    const i64 row_entries = ceil_div(batch.row_bytes, FetchList::ENTRY_BYTES) + 1;
    const i64 entries = TILE * batch.planes * row_entries;
    const i64 padding = std::max<i64>(key_words, TILE_WORDS);
    const char** lists = nullptr;
    carve(lists, FetchList::room_for(entries, padding));
    if (scratch) fetches = FetchList(lists, entries, padding);
  }

  template <class T>
  void carve(T*& array, i64 length) {
    if (scratch) array = reinterpret_cast<T*>(scratch + scratch_bytes);
    scratch_bytes += round_up(length * sizeof(T), CACHE_LINE);
  }

  // Makes `head` a query.
  void set_query(i64 query) {
    for (i64 word = 0; word < key_words; word += LANES) {
      Floats x[OPERAND_VALUES];
      for (i64 i = 0, at = word * OPERAND_VALUES; i < OPERAND_VALUES; i++, at += LANES) {
        x[i] = load_some(head + at, width - at);
        if (batch.fp8) x[i] = Fp8Row::in_key_order(x[i]) * BOOST;
      }
      store(queries + query * key_rows + word, to_operands(x));
    }
  }

  // The tile's keys from `key` on, and their operands from `word` on.
  template <class Type>
  Packed<Type> packed_keys(i64 key, i64 word) const {
    return {key_at(key) + word / Type::STEPS * SPAN};
  }

  // For each vector's worth of rows that it reads, packing makes this many fetches.
  static constexpr int PACK_FETCHES = std::max(1, 2 * LANES * LANES / FetchList::ENTRY_BYTES);

  // Puts the rows from `first` on into `keys`, one in each lane: as they are stored if RAW, or else
  // decoded. WHOLE says that no row ends inside a vector.
  template <class Type, bool RAW, bool WHOLE>
  INLINE void pack_keys(i64 first) {
    // Raw keys are all that is packed, so they make the values' fetches too.
    constexpr int FETCHES = RAW && LANES == 16 ? Type::BYTES * PACK_FETCHES : PACK_FETCHES;
    Word* out = key_at(first);
    for (i64 at = 0, bytes = Type::BYTES * width; at < bytes; at += 4 * LANES) {
      FetchList::Share ahead = fetches.take(FETCHES);
      Words words[LANES];
      UNROLL for (int i = 0; i < LANES; i++)
        words[i] = load_some<Words>(rows[first + i] + at, WHOLE ? 4 * LANES : bytes - at);
      transpose(words);
      UNROLL for (int i = 0; i < LANES; i++) {
        UNROLL for (int step = 0; step < (RAW ? 1 : Type::STEPS); step++, out += SPAN)
          store(out, RAW ? words[i] : Type::key(words[i], step));
        if (i % (LANES / FETCHES) == 0) ahead.fetch();
      }
    }
  }

  // The scales that lie at `offset` from a tile's rows, times BOOST.
  INLINE void gather_scales(Floats* scales, i64 offset) const {
    for (int v = 0; v < TILE_VECTORS; v++) {
      Floats some;
      UNROLL for (int i = 0; i < LANES; i++) some[i] = load<float>(rows[v * LANES + i] + offset);
      scales[v] = some * BOOST;
    }
  }

  // c [R][V] (+)= a [R][words] times `words` lines of b, of which V vectors are used.
  template <int R, int V, bool ADD, class Cursor>
  INLINE void multiply(Floats* c, i64 c_row, const Word* a, i64 a_row, Cursor b, i64 words) {
    FetchList::Share ahead = fetches.take(words / Cursor::STEPS * Cursor::FETCHES);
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
        if (step < Cursor::FETCHES) ahead.fetch();
      }
      b.advance();
    } while (a < end);
    UNROLL for (int r = 0; r < R; r++) UNROLL for (int v = 0; v < V; v++)
      c[r * c_row + v] = sums[r][v];
  }

#if defined(AMX)
  // c [16][V] = words `from` to `to` of a [16][a_row], times those lines of b [words][SPAN].
  // It reads whole registers, so the lines of b around them must be finite.
  template <int V>
  INLINE void multiply_on_amx(Floats* c, const Word* a, i64 a_row, const Word* b, i64 from,
                              i64 to) {
    amx::clear<0>(), amx::clear<1>();
    if (V == 4) amx::clear<2>(), amx::clear<3>();
    for (i64 word = from / amx::WORDS * amx::WORDS; word < to; word += amx::WORDS) {
      if (__builtin_expect(from <= word && word + amx::WORDS <= to, 1)) {
        amx::load<4>(a + word, a_row);
      } else {
        const Ints own = lane_numbers() + int32_t(word);
        const Ints wanted = (own >= int32_t(from)) & (own < int32_t(to));
        Words inside[amx::ROWS];
        for (int r = 0; r < amx::ROWS; r++)
          inside[r] = wanted ? load<Words>(a + r * a_row + word) : Words{};
        amx::load<4>(inside, LANES);
      }
      const Word* lines = b + word * SPAN;
      amx::load<5>(lines, SPAN), amx::dot<0, 4, 5>();
      amx::load<6>(lines + LANES, SPAN), amx::dot<1, 4, 6>();
      if (V == 4) {
        amx::load<7>(lines + 2 * LANES, SPAN), amx::dot<2, 4, 7>();
        amx::load<5>(lines + 3 * LANES, SPAN), amx::dot<3, 4, 5>();
      }
      fetches.fetch(amx::WORDS);
    }
    amx::store<0>(c, V * LANES), amx::store<1>(c + 1, V * LANES);
    if (V == 4) amx::store<2>(c + 2, V * LANES), amx::store<3>(c + 3, V * LANES);
  }
#endif

 private:
  char* const scratch;

  Word* key_at(i64 key) const { return keys + key / SPAN * key_rows * SPAN + key % SPAN; }
};

}  // namespace kv
