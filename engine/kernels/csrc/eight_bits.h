// fp8 and int8 groups. A code's value is exactly a bf16, so these multiply as bf16 weights do.
//
// The codes of two columns are [strips][LANES / 4][2 vectors][4 outputs][2 columns], which is the
// order that `join_bytes` undoes. A tile of activations is [columns / 4][rows][4 columns].
#pragma once

#include "groups.h"

// The operands of two columns, for each vector of a strip.
constexpr int PAIR_STEPS = 2 / OPERAND_VALUES;
using StripOperands = Words[PAIR_STEPS][2];

// The sign bit is stored inverted. A code's bits move into a bf16 as they are, with no bias added
// to the exponent, so zero stays zero and every value is UNIT times what it stands for.
struct Fp8Codes {
  static constexpr float UNIT = 0x1p-105f;
  static constexpr float LIFT = 0x1p64f;  // of the activations, so that no product underflows

  static INLINE void decode(StripOperands& out, ByteVector codes, const ShortVector*) {
    // Adding 120 leaves the high bit clear only in subnormals. The table normalizes those, since
    // the processor would read a subnormal float as zero.
    static constexpr ByteTable NORMALIZE({0, 0, 0, 0, 0, 0, 0, 0, 120, 17, 10, 7, 4, 3, 2, 1});
    static constexpr ByteTable SIGN({8, 8, 8, 8, 8, 8, 8, 8, 8, 8, 8, 8, 8, 8, 8, 8});
    ByteVector sizes = (codes & 0x7f) + 120, signs = look_up(SIGN, codes);
    sizes -= look_up(NORMALIZE, sizes);
    UNROLL for (int v = 0; v < 2; v++) {
      Words joined = Words(join_bytes(sizes, signs, v));
      out[0][v] = joined << (PAIR_STEPS == 1 ? 4 : 20);
      // One multiply shifts the odd column and clears the even one.
      if constexpr (PAIR_STEPS == 2)
        out[PAIR_STEPS - 1][v] = Words(ShortVector(joined) * ShortVector(splat_word(16 << 16)));
    }
  }
};

struct Int8Codes {
  static constexpr float UNIT = 0x1p16f, LIFT = 1;

  static INLINE void decode(StripOperands& out, ByteVector codes, const ShortVector* zeros) {
    UNROLL for (int v = 0; v < 2; v++) {
      Words values = Words(join_bytes(codes, ByteVector{}, v) - zeros[v]);
      Words even = Words(__builtin_convertvector(Ints(widen_even(values)), Floats));
      Words odd = Words(__builtin_convertvector(Ints(widen_odd(values)), Floats));
      out[PAIR_STEPS - 1][v] = PAIR_STEPS == 1 ? odd | even >> 16 : odd;
      if (PAIR_STEPS == 2) out[0][v] = even;
    }
  }
};

// Adds a span's products to the totals, which are [STRIPS][R][2]. strip(room, pair, s) gives the
// operands of a pair of columns. Every size of batch sums through this, and so in one order.
template <int R, int STRIPS, class Strip>
INLINE void add_span(Floats* totals, const Word* x, i64 pieces, const Floats* scales,
                     Fetcher& fetcher, Strip strip) {
  Floats sums[STRIPS * R][2];
  UNROLL for (int i = 0; i < STRIPS * R; i++) sums[i][0] = sums[i][1] = Floats{};
  i64 pair = 0;
  do {
    UNROLL for (int i = 0; i < 2; i++) UNROLL for (int s = 0; s < STRIPS; s++) {
      StripOperands room;
      const StripOperands& operands = strip(room, pair + i, s);
      UNROLL for (int step = 0; step < PAIR_STEPS; step++) {
        Words w[2] = {operands[step][0], operands[step][1]};
        UNROLL for (int r = 0; r < R; r++) {
          Words a = splat_word(x[(2 * r + i) * PAIR_STEPS + step]);
          UNROLL for (int v = 0; v < 2; v++) sums[s * R + r][v] = dot(sums[s * R + r][v], w[v], a);
        }
      }
    }
    fetcher.advance<R>();
    x += R * 2 * PAIR_STEPS;
  } while ((pair += 2) < pieces * PIECE_COLUMNS / 2);
  UNROLL for (int i = 0; i < STRIPS * R; i++) UNROLL for (int v = 0; v < 2; v++)
    totals[2 * i + v] = fma(sums[i][v], scales[i / R * 2 + v], totals[2 * i + v]);
}

template <int R>
__attribute__((noinline)) void add_decoded(Floats* totals, const Word* x, i64 pieces,
                                           const Floats* scales, Fetcher& from,
                                           const StripOperands* decoded) {
  Fetcher fetcher = from;
  add_span<R, 1>(totals, x, pieces, scales, fetcher,
                 [&](auto&, i64 pair, int) INLINE_LAMBDA -> auto& { return decoded[pair]; });
  from = fetcher;
}

// The decoding that all products share.
template <class Codes>
class EightBits {
 public:
  explicit EightBits(const Matrix& matrix) : groups(matrix) {}

  // The weights of one output of a panel.
  void read(float* to, const char* panel, i64 output) const {
    i64 strip = output / STRIP * STRIP, v = output % STRIP / LANES, lane = output % LANES;
    groups.for_spans(panel, SPAN, [&](const Span& span) {
      float scale = groups.scales(span, strip + v * LANES)[lane];
      StripOperands decoded[SPAN * PIECE_COLUMNS / 2];
      decode_strip(decoded, span, strip);
      i64 first = span.first * PIECE_COLUMNS;
      for (i64 i = 0; i < std::min(span.pieces * PIECE_COLUMNS, groups.columns - first); i++) {
        Word bits = decoded[i / 2][i % PAIR_STEPS][v][lane];
        if (PAIR_STEPS == 1) bits = bits >> i % 2 * 16 << 16;
        to[first + i] = load<float>(&bits) * (1 / Codes::UNIT) * scale;
      }
    });
  }

 protected:
  static constexpr int SPAN = 8;  // pieces: so few that they fit the L1 cache once decoded

  const Groups groups;

  INLINE Floats scales(const Span& span, i64 output) const {
    return groups.scales(span, output) * (1 / (Codes::UNIT * Codes::LIFT));
  }

  INLINE ShortVector zeros(const Span& span, i64 output) const {
    return groups.has_zeros ? groups.zeros(span, output) : ShortVector{} + 128;
  }

  static INLINE ByteVector codes(const Span& span, i64 pair, i64 strip) {
    return load<ByteVector>(span.codes + 2 * (pair * PANEL + strip));
  }

  __attribute__((noinline)) void decode_strip(StripOperands* to, Span span, i64 strip) const {
    ShortVector points[2] = {zeros(span, strip), zeros(span, strip + LANES)};
    for (i64 pair = 0; pair < span.pieces * PIECE_COLUMNS / 2; pair++)
      Codes::decode(to[pair], codes(span, pair, strip), points);
  }
};

// A few rows decode the weights in registers. More rows share each span, decoded once into memory.
template <class Codes>
class EightBitFormat : public EightBits<Codes> {
  using Base = EightBits<Codes>;
  using Base::codes, Base::decode_strip, Base::groups, Base::scales, Base::SPAN, Base::zeros;

  static constexpr int FEW_ROWS = OPERAND_VALUES == 2 ? 8 : LANES == 16 ? 4 : 2;
  static constexpr int PIECE_WORDS = PIECE_COLUMNS / OPERAND_VALUES;

  const i64 spans;

 public:
  static constexpr int ROWS = ACCUMULATORS / 2;

  explicit EightBitFormat(const Matrix& matrix) : Base(matrix), spans(groups.count_spans(SPAN)) {}

  i64 tile_words() const { return ROWS * groups.pieces * PIECE_WORDS; }

  void pack(Word* tile, i64 row, i64 rows, const float* x) const {
    constexpr int WORDS = 2 * PAIR_STEPS, VALUES = LANES * OPERAND_VALUES;
    i64 end = groups.pieces * PIECE_COLUMNS;
    for (i64 at = 0; at < end; at += VALUES) {
      Floats values[OPERAND_VALUES];
      UNROLL for (int i = 0; i < OPERAND_VALUES; i++)
        values[i] = load_some(x + at + i * LANES, groups.columns - at - i * LANES) * Codes::LIFT;
      Word operands[LANES];
      store(operands, to_operands(values));
      UNROLL for (int i = 0; i < VALUES / 4; i++)
        if (at + 4 * i < end)
          memcpy(tile + ((at / 4 + i) * rows + row) * WORDS, operands + i * WORDS, 4 * WORDS);
    }
  }

  void multiply(const Tiles<ROWS>& tiles, const PanelTask& task) const {
    i64 rows = tiles.rows;  // the sums are [strips][rows][2]
    std::fill_n(task.sums, rows * PANEL / LANES, Floats{});
    if (rows <= FEW_ROWS)
      with_constant<FEW_ROWS>(rows, [&](auto r) { sum_few<r>(tiles.data, task); });
    else
      sum_many(tiles, task);
    for (i64 strip = 0; strip < PANEL; strip += STRIP)
      task.outputs.finish(task.sums + strip / LANES * rows, 0, rows, strip);
  }

 private:
  template <int R>
  __attribute__((noinline)) void sum_few(const Word* x, const PanelTask& task) const {
    constexpr int VECTORS = 2 * STRIPS_AT_ONCE, PASSES = PANEL / LANES / VECTORS;
    const char* ahead = task.weights + NEAR_BYTES + (PASSES > 1 ? groups.panel_bytes : 0);
    Fetcher fetcher = groups.fetcher(task.ahead ? task.ahead : ahead, spans, PASSES);
    for (i64 strip = 0; strip < PANEL; strip += VECTORS * LANES)
      groups.for_spans(task.weights, SPAN, [&](const Span& span) INLINE_LAMBDA {
        Floats factors[VECTORS];
        ShortVector points[VECTORS];
        UNROLL for (int v = 0; v < VECTORS; v++)
          factors[v] = scales(span, strip + v * LANES), points[v] = zeros(span, strip + v * LANES);
        groups.template fetch_header<R>(fetcher);
        add_span<R, STRIPS_AT_ONCE>(
            task.sums + strip / LANES * R, x + span.first * PIECE_WORDS * R, span.pieces, factors,
            fetcher, [&](auto& room, i64 pair, int s) INLINE_LAMBDA -> auto& {
              Codes::decode(room, codes(span, pair, strip + s * STRIP), points + 2 * s);
              return room;
            });
      });
  }

  void sum_many(const Tiles<ROWS>& tiles, const PanelTask& task) const {
    i64 count = tiles.count();
    const char* ahead = task.ahead ? task.ahead : task.weights + 2 * NEAR_BYTES;
    Fetcher fetcher = groups.fetcher(ahead, spans, count * (PANEL / STRIP));
    groups.for_spans(task.weights, SPAN, [&](const Span& span) {
      bool last = span.first + span.pieces == groups.pieces;
      for (i64 strip = 0; strip < PANEL; strip += STRIP) {
        StripOperands decoded[SPAN * PIECE_COLUMNS / 2];
        decode_strip(decoded, span, strip);
        Floats factors[2] = {scales(span, strip), scales(span, strip + LANES)};
        for (i64 tile = 0, first = 0, rows; tile < count; tile++, first += rows) {
          rows = tiles.start(tile + 1) - first;
          if (last) task.outputs.fetch(first, rows, strip);
          groups.template fetch_header<ROWS>(fetcher);
          Floats* totals = task.sums + strip / LANES * tiles.rows + 2 * first;
          const Word* x = tiles[tile] + span.first * PIECE_WORDS * rows;
          with_constant<ROWS>(rows, [&](auto r) {
            add_decoded<r>(totals, x, span.pieces, factors, fetcher, decoded);
          });
        }
      }
    });
  }
};
