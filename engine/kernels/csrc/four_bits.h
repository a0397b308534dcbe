// int4 and fp4 groups. Their values are small integers, or halves of them, so the activations are
// rounded to int8, with a scale for each span. The integer sums are exact, and so are the same
// with and without VNNI.
//
// A word holds eight columns of one output: the first four in its low nibbles, the rest in its
// high ones. For each span, a tile of activations holds [columns / 8][rows][2 words], and then
// [rows][the offset, the scale]. The offset cancels the zero points.
#pragma once

#include "groups.h"

template <bool VNNI>
class FourBitFormat {
  // Twice each fp4 value, plus 12.
  static constexpr ByteTable FP4{{12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0}};
  static constexpr int LONGEST_SPAN = 4, FEW_ROWS = 2;

  const Groups groups;
  const bool fp4;
  const int zero;  // of the codes, unless the groups have their own
  // Half of a span's products are summed in 16 bits. That holds 32 x 127 x 8, or 16 x 127 x 16.
  const i64 span_pieces, spans;

 public:
  static constexpr int ROWS = LANES == 16 ? 8 : 5;

  explicit FourBitFormat(const Matrix& matrix)
      : groups(matrix), fp4(matrix.encoding == FP4_CODES), zero(fp4 ? 12 : 8),
        span_pieces(fp4 || groups.has_zeros ? LONGEST_SPAN / 2 : LONGEST_SPAN),
        spans(groups.count_spans(span_pieces)) {}

  i64 tile_words() const { return ROWS * (groups.pieces * PIECE_COLUMNS / 4 + 2 * spans); }

  void pack(Word* tile, i64 row, i64 rows, const float* x) const {
    typedef int8_t Rounded __attribute__((vector_size(LANES)));
    tile += 2 * row;
    groups.split(span_pieces, [] {}, [&](i64 first, i64 pieces) {
      i64 at = first * PIECE_COLUMNS, count = pieces * PIECE_COLUMNS;
      Floats values[LONGEST_SPAN * PIECE_COLUMNS / LANES], top{}, sum{};
      for (i64 i = 0; i < count / LANES; i++) {
        values[i] = load_some(x + at + i * LANES, groups.columns - at - i * LANES);
        top = max(top, max(values[i], -values[i]));
      }
      float scale = std::max(largest(top) / 127, 1e-30f), inverse = 1 / scale;
      int8_t bytes[LONGEST_SPAN * PIECE_COLUMNS];
      for (i64 i = 0; i < count / LANES; i++) {
        Floats rounded = fma(values[i], splat(inverse), splat(ROUNDER)) - ROUNDER;
        sum += rounded;
        store(bytes + i * LANES,
              __builtin_convertvector(__builtin_convertvector(rounded, Ints), Rounded));
      }
      for (i64 i = 0; i < count; i += 8, tile += 2 * rows) memcpy(tile, bytes + i, 8);
      store(tile, offset(sum));
      store(tile + 1, fp4 ? scale / 2 : scale);
      tile += 2 * rows;
    });
  }

  void multiply(const Tiles<ROWS>& tiles, const PanelTask& task) const {
    i64 count = tiles.count(), width = tiles.rows <= FEW_ROWS ? STRIPS_AT_ONCE : 1;
    i64 passes = count * (PANEL / STRIP / width);
    const char* ahead = task.weights + NEAR_BYTES + (passes > 1 ? groups.panel_bytes : 0);
    Fetcher fetcher = groups.fetcher(task.ahead ? task.ahead : ahead, spans, passes);
    for (i64 tile = 0; tile < count; tile++) {
      i64 first = tiles.start(tile), rows = tiles.start(tile + 1) - first;
      for (i64 strip = 0; strip < PANEL; strip += width * STRIP) {
        if (count > 1) task.outputs.fetch(first, rows, strip);
        if (width > 1)
          with_constant<FEW_ROWS>(rows, [&](auto r) {
            sum_tile<r, 2 * STRIPS_AT_ONCE>(task.sums, tiles[tile], task.weights, strip, fetcher);
          });
        else
          with_constant<ROWS>(rows, [&](auto r) {
            sum_tile<r, 2>(task.sums, tiles[tile], task.weights, strip, fetcher);
          });
        for (i64 i = 0; i < width; i++)
          task.outputs.finish(task.sums + 2 * rows * i, first, rows, strip + i * STRIP);
      }
    }
  }

  // The weights of one output of a panel.
  void read(float* to, const char* panel, i64 output) const {
    i64 vector = output / LANES * LANES, lane = output % LANES;
    groups.for_spans(panel, span_pieces, [&](const Span& span) {
      float scale = groups.scales(span, vector)[lane], unit = fp4 ? 0.5f : 1;
      int point = groups.has_zeros ? groups.zeros(span, vector)[2 * lane] : zero;
      i64 first = span.first * PIECE_COLUMNS;
      for (i64 i = 0; i < std::min(span.pieces * PIECE_COLUMNS, groups.columns - first); i++) {
        int code = span.codes[i / 8 * ROW_BYTES + 4 * output + i % 4] >> i % 8 / 4 * 4 & 15;
        to[first + i] = ((fp4 ? FP4.bytes[code] : code) - point) * unit * scale;
      }
    });
  }

 private:
  // Minus the sums of each word's first two and last two activations, times the common zero point.
  Word offset(Floats sum) const {
    int32_t factor = groups.has_zeros ? -1 : -zero;
    Floats first = (lane_numbers() & 2) == 0 ? sum : Floats{};
    Word low = factor * int32_t(total(first)), high = factor * int32_t(total(sum - first));
    return VNNI && !groups.has_zeros ? low + high : (low & 0xffff) | high << 16;
  }

  // The totals are [strips][R][2].
  template <int R, int V>
  __attribute__((noinline)) void sum_tile(Floats* totals, const Word* x, const char* panel,
                                          i64 strip, Fetcher& from) const {
    Fetcher fetcher = from;
    const bool has_table = fp4;
    if (V * LANES == PANEL) strip = 0;  // as a constant, it saves registers
    UNROLL for (int i = 0; i < R * V; i++) totals[i] = Floats{};
    groups.for_spans(panel, span_pieces, [&](const Span& span) INLINE_LAMBDA {
      groups.fetch_header<R>(fetcher);
      const Word* end = x + span.pieces * PIECE_COLUMNS / 4 * R;
      Ints exact[R * V];  // without VNNI, each half of a lane has its own sum
      UNROLL for (int i = 0; i < R * V; i++) exact[i] = Ints(splat_word(end[i / V * 2]));
      if (groups.has_zeros) {
        UNROLL for (int i = 0; i < R * V; i++) {
          ShortVector points = groups.zeros(span, strip + i % V * LANES);
          exact[i] = VNNI ? dot_int16(Words(exact[i]), Words(points))
                          : Ints(ShortVector(exact[i]) * points);
        }
      }
      for (const char* codes = span.codes + 4 * strip; x < end; x += 2 * R, codes += ROW_BYTES) {
        UNROLL for (int step = 0; step < 2; step++) {
          Words w[V];
          UNROLL for (int v = 0; v < V; v++) {
            w[v] = load<Words>(codes + v * sizeof(Words)) >> 4 * step & 0x0f0f0f0f;
            if (has_table) w[v] = Words(look_up(FP4, ByteVector(w[v])));
          }
          UNROLL for (int i = 0; i < R * V; i++) {
            Words a = splat_word(x[i / V * 2 + step]);
            exact[i] = VNNI ? dot_int8(exact[i], w[i % V], a) : dot_bytes(exact[i], w[i % V], a);
          }
        }
        fetcher.advance<R>();
      }
      // Without this the compiler keeps the totals in registers, and spills the sums instead.
      if (R * V > 2) asm volatile("" : "+r"(totals));
      Floats scales[V];
      UNROLL for (int v = 0; v < V; v++) scales[v] = groups.scales(span, strip + v * LANES);
      UNROLL for (int i = 0; i < R * V; i++) {
        Ints whole = VNNI ? exact[i] : dot_int16(Words(exact[i]), splat_word(0x10001));
        Floats scale = scales[i % V] * Floats(splat_word(end[i / V * 2 + 1]));
        Floats& total = totals[(i % V / 2 * R + i / V) * 2 + i % 2];
        total = fma(__builtin_convertvector(whole, Floats), scale, total);
      }
      x = end + 2 * R;
    });
    from = fetcher;
  }
};
