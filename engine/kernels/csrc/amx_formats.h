// The products of bf16 and 8-bit weights on AMX, for any number of rows.
//
// Weights are decoded into chunks of 32 columns, laid out as plain bf16 is in formats.h.
// A tile of activations is [chunks][16 rows][16 words]. A pass takes two tiles through a panel.
#pragma once

#include "eight_bits.h"
#include "twelve_bits.h"

#if defined(AMX)

namespace amx {

constexpr int LEFT_WORDS = ROWS * WORDS, RIGHT_WORDS = WORDS * PANEL;  // of a chunk

// Packs a row's `count` values, times `factor`, into a tile's chunks from `to` on.
INLINE void pack_row(Word* to, i64 row, const float* x, i64 count, float factor) {
  for (i64 at = 0; at < count; at += CHUNK_COLUMNS, to += LEFT_WORDS) {
    Floats values[2];
    UNROLL for (int i = 0; i < 2; i++)
      values[i] = load_some(x + at + i * LANES, count - at - i * LANES) * factor;
    ::store(to + row * WORDS, to_operands(values));
  }
}

// The sums of one or two tiles with a panel. They stay in the first four registers.
template <int TILES>
class Pass {
  const Tiles<ROWS>& tiles;
  const i64 first;
  const Word *upper, *lower;

 public:
  INLINE Pass(const Tiles<ROWS>& tiles, i64 first)
      : tiles(tiles), first(first), upper(tiles[first]), lower(tiles[first + TILES - 1]) {
    clear<0>(), clear<1>();
    if (TILES == 2) clear<2>(), clear<3>();
  }

  INLINE void add(i64 chunk, const Word* weights) const {
    stream<4>(upper + chunk * LEFT_WORDS, WORDS);
    load<6>(weights, PANEL), dot<0, 4, 6>();
    load<7>(weights + WORDS, PANEL), dot<1, 4, 7>();
    if (TILES == 2) stream<5>(lower + chunk * LEFT_WORDS, WORDS), dot<2, 5, 6>(), dot<3, 5, 7>();
  }

  // Calls use(sums, first row, rows) for each tile. The sums are [rows][2].
  template <class Use>
  INLINE void end(Use use) const {
    Floats sums[TILES][2 * ROWS];
    store<0>(sums[0], PANEL), store<1>(sums[0] + 1, PANEL);
    if (TILES == 2) store<2>(sums[TILES - 1], PANEL), store<3>(sums[TILES - 1] + 1, PANEL);
    for (i64 i = 0, row = tiles.start(first); i < TILES; i++) {
      const i64 next = tiles.start(first + i + 1);
      use(sums[i], row, next - row);
      row = next;
    }
  }

  INLINE void fetch(const PanelOutputs& outputs) const {
    outputs.fetch(tiles.start(first), tiles.start(first + TILES) - tiles.start(first), 0);
  }
};

// Calls body(pass, its number) for each pass.
template <class Body>
INLINE void for_passes(const Tiles<ROWS>& tiles, Body body) {
  i64 first = 0;
  for (; first + 2 <= tiles.count(); first += 2) body(Pass<2>(tiles, first), first / 2);
  if (first < tiles.count()) body(Pass<1>(tiles, first), first / 2);
}

// Prefetches as many bytes as a panel has, a little with each chunk of each pass.
class Lookahead {
  const char *next, *until;
  const i64 step;

 public:
  INLINE Lookahead(const PanelTask& task, i64 chunks, i64 passes)
      : step(ceil_div(task.bytes, chunks * passes)) {
    const i64 distance = std::max(NEAR_BYTES, passes > 1 ? task.bytes : 0);
    next = until = task.ahead ? task.ahead : task.weights + distance;
  }

  INLINE void advance() {
    for (until += step; next < until; next += CACHE_LINE) prefetch_to_l2(next);
  }
};

class TwelveBitFormat : public TwelveBits {
  static constexpr int CHUNK_UNITS = CHUNK_COLUMNS / UNIT_COLUMNS;
  // A register cannot load what is still being stored, so the products follow this many chunks
  // behind. If no later pass needs the chunks, they are kept in a ring that fits the L1 cache.
  static constexpr i64 LAG = 2, PLACES = 4;

  const i64 chunks;

 public:
  static constexpr int ROWS = amx::ROWS;

  explicit TwelveBitFormat(i64 inputs)
      : TwelveBits(inputs), chunks(ceil_div(inputs, CHUNK_COLUMNS)) {}

  i64 tile_words() const { return chunks * LEFT_WORDS; }

  void pack(Word* tile, i64 row, i64, const float* x) const { pack_row(tile, row, x, inputs, 1); }

  void multiply(const Tiles<ROWS>& tiles, const PanelTask& task) const {
    const i64 passes = ceil_div(tiles.count(), 2), place_mask = passes == 1 ? PLACES - 1 : -1;
    auto place = [&](i64 chunk) { return task.decoded + (chunk & place_mask) * RIGHT_WORDS; };
    Lookahead lookahead(task, chunks, passes);
    for_passes(tiles, [&](const auto& pass, i64 number) INLINE_LAMBDA {
      if (tiles.count() > 1) pass.fetch(task.outputs);
      i64 chunk = 0, decoded = 0;
      if (number == 0)
        for_spans(task.weights, [&](const Span& span) INLINE_LAMBDA {
          Reader reader(span);
          for (i64 left = span.units; left > 0; left -= CHUNK_UNITS) {
            lookahead.advance();
            decode((Unit*)place(decoded++), reader, left);
            if (decoded > LAG) pass.add(chunk, place(chunk)), chunk++;
          }
        });
      for (; chunk < chunks; chunk++) {
        if (number) lookahead.advance();
        pass.add(chunk, place(chunk));
      }
      pass.end([&](Floats* sums, i64 first, i64 rows) {
        task.outputs.finish(sums, first, rows, 0);
      });
    });
  }

 private:
  static INLINE void decode(Unit* chunk, Reader& reader, i64 units) {
    UNROLL for (int i = 0; i < CHUNK_UNITS; i++) keep(chunk[i], i < units ? reader.next() : Unit{});
  }
};

// Each span begins a chunk, and is padded with zeros.
template <class Codes>
class EightBitFormat : public EightBits<Codes> {
  using Base = EightBits<Codes>;
  using Base::groups, Base::SPAN;

  i64 chunks = 0;

  static i64 chunks_of(i64 pieces) { return ceil_div(pieces * PIECE_COLUMNS, CHUNK_COLUMNS); }

 public:
  static constexpr int ROWS = amx::ROWS;

  explicit EightBitFormat(const Matrix& matrix) : Base(matrix) {
    groups.split(SPAN, [] {}, [&](i64, i64 pieces) { chunks += chunks_of(pieces); });
  }

  i64 tile_words() const { return chunks * LEFT_WORDS; }

  void pack(Word* tile, i64 row, i64, const float* x) const {
    groups.split(SPAN, [] {}, [&](i64 first, i64 pieces) {
      const i64 at = first * PIECE_COLUMNS;
      const i64 count = std::min(pieces * PIECE_COLUMNS, groups.columns - at);
      pack_row(tile, row, x + at, count, Codes::LIFT);
      tile += chunks_of(pieces) * LEFT_WORDS;
    });
  }

  void multiply(const Tiles<ROWS>& tiles, const PanelTask& task) const {
    std::fill_n(task.sums, 2 * tiles.rows, Floats{});
    Lookahead lookahead(task, chunks, ceil_div(tiles.count(), 2));
    i64 first_chunk = 0;
    groups.for_spans(task.weights, SPAN, [&](const Span& span) {
      const i64 count = chunks_of(span.pieces), pairs = span.pieces * PIECE_COLUMNS / 2;
      StripOperands decoded[SPAN * PIECE_COLUMNS / 2];
      this->decode_strip(decoded, span, 0);
      if (pairs % WORDS) memset(decoded + pairs, 0, WORDS / 2 * sizeof(StripOperands));
      const Floats scales[] = {this->scales(span, 0), this->scales(span, LANES)};
      for_passes(tiles, [&](const auto& pass, i64) INLINE_LAMBDA {
        for (i64 chunk = 0; chunk < count; chunk++) {
          lookahead.advance();
          pass.add(first_chunk + chunk, (const Word*)decoded + chunk * RIGHT_WORDS);
        }
        pass.end([&](const Floats* sums, i64 first, i64 rows) {
          Floats* totals = task.sums + 2 * first;
          for (i64 i = 0; i < 2 * rows; i += 2)
            UNROLL for (int v = 0; v < 2; v++)
              totals[i + v] = fma(sums[i + v], scales[v], totals[i + v]);
        });
      });
      first_chunk += count;
    });
    task.outputs.finish(task.sums, 0, tiles.rows, 0);
  }
};

}  // namespace amx

#endif
