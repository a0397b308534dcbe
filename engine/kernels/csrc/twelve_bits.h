// bf16 weights, held exactly in about twelve bits each, since decoding is bound by memory.
//
// A weight's high byte is its sign and all but the last bit of its exponent. Nearly all weights of
// a span lie within a factor of 65,536, so that byte is the span's base plus one of 16 codes.
//
// A panel holds the headers of its spans, padded to cache lines, and then its units. A unit is four
// columns in three or four lines: the low bytes of two columns, those of the next two, and then
// the codes of all four. If a weight has no code, the unit is plain, and ends with two lines of
// high bytes instead. A line's bytes are in the order that `join_bytes` undoes.
#pragma once

#include <utility>

#include "simd_bytes.h"
#include "tiles.h"

// The other sets must also widen each weight. With both, their prefill would be slower.
#if defined(__AVX512BF16__)
#define TWELVE_BITS 1

class TwelveBits {
 protected:
  static constexpr int UNIT_COLUMNS = 4, UNIT_WEIGHTS = UNIT_COLUMNS * PANEL, UNIT_WORDS = 2;
  static constexpr int SPAN_UNITS = 64;
  // The first two columns' codes are these bits of each byte. The others' fill the bits between.
  static constexpr Word CODE_BITS = 0x87878787;

  struct Header {
    uint64_t plain;  // a bit for each unit
    Word base;       // in each byte
  };

  struct Span {
    Header header;
    const char* lines;
    i64 index, units;
  };

  struct Unit {
    Words words[UNIT_WORDS][2];  // for each pair of columns, two vectors of outputs
  };

  const i64 inputs, units, spans, header_bytes;

 public:
  explicit TwelveBits(i64 inputs)
      : inputs(inputs), units(ceil_div(inputs, UNIT_COLUMNS)), spans(ceil_div(units, SPAN_UNITS)),
        header_bytes(round_up(spans * sizeof(Header), CACHE_LINE)) {}

  // The weights of one output of a panel.
  void read(float* to, const char* panel, i64 output) const {
    i64 column = 0;
    for_spans(panel, [&](const Span& span) {
      Reader reader(span);
      for (i64 count = 0; count < span.units; count++) {
        Unit unit = reader.next();
        for (int i = 0; i < UNIT_COLUMNS && column < inputs; i++) {
          Word pair = unit.words[i / 2][output / LANES][output % LANES];
          store(to + column++, pair >> i % 2 * 16 << 16);
        }
      }
    });
  }

  i64 most_panel_bytes() const { return header_bytes + units * 4 * CACHE_LINE; }

  // Writes a panel that is laid out as in formats.h. Returns the end of what it wrote.
  char* write(char* to, const bf16* weights) const {
    Header *headers = (Header*)to, header{};
    to += header_bytes;
    for (i64 unit = 0; unit < units; unit++, weights += UNIT_WEIGHTS) {
      if (unit % SPAN_UNITS == 0)
        *headers++ = header = choose_base(weights, std::min<i64>(SPAN_UNITS, units - unit));
      auto append = [&](auto line) { store(to, line), to += CACHE_LINE; };
      Words high[UNIT_WORDS];
      UNROLL for (int word = 0; word < UNIT_WORDS; word++) {
        ShortVector first = load<ShortVector>(weights + 2 * word * PANEL);
        ShortVector second = load<ShortVector>(weights + (2 * word + 1) * PANEL);
        append(low_bytes(first, second));
        high[word] = Words(low_bytes(first >> 8, second >> 8));
      }
      Words a = high[0] - header.base, b = high[1] - header.base;
      if (header.plain >> unit % SPAN_UNITS & 1)
        append(high[0]), append(high[1]);
      else
        append(a | b >> 4 | b << 28);
    }
    return to;
  }

 protected:
  // The base that leaves the fewest units plain.
  static Header choose_base(const bf16* weights, i64 count) {
    constexpr int LAST_BASE = 127 - 7;
    int lowest[SPAN_UNITS], highest[SPAN_UNITS];  // the bases that suit each unit
    uint8_t suited[LAST_BASE + 1] = {};
    for (i64 unit = 0; unit < count; unit++, weights += UNIT_WEIGHTS) {
      int16_t least = LAST_BASE, most = 7;
      for (int i = 0; i < UNIT_WEIGHTS; i++) {
        int16_t size = weights[i] >> 8 & 127;
        least = std::min(least, size), most = std::max(most, size);
      }
      lowest[unit] = most - 7, highest[unit] = least;
      for (int base = lowest[unit]; base <= highest[unit]; base++) suited[base]++;
    }
    int base = std::max_element(std::begin(suited), std::end(suited)) - suited;
    Header header{0, base * 0x01010101u};
    for (i64 unit = 0; unit < count; unit++)
      header.plain |= uint64_t(base < lowest[unit] || base > highest[unit]) << unit;
    return header;
  }

  // Decodes a span's units in order.
  struct Reader {
    const char* lines;
    uint64_t plain;
    Words base;

    INLINE explicit Reader(const Span& span)
        : lines(span.lines), plain(span.header.plain), base(splat_word(span.header.base)) {}

    // For a tile of R rows, each line that it takes prefetches the one `ahead` bytes on.
    template <int R = 0>
    INLINE Unit next(i64 ahead = 0) {
      auto take = [&]() INLINE_LAMBDA {
        if (R) prefetch_weights<R>(lines + ahead);
        return load<Words>(std::exchange(lines, lines + CACHE_LINE));
      };
      Words low[] = {take(), take()}, codes = take();
      Words rotated = codes << 4 | codes >> 28;
      Words high[] = {(codes & CODE_BITS) + base, (rotated & CODE_BITS) + base};
      if (__builtin_expect(plain & 1, 0)) high[0] = codes, high[1] = take();
      plain >>= 1;
      Unit unit;
      UNROLL for (int word = 0; word < UNIT_WORDS; word++) UNROLL for (int v = 0; v < 2; v++)
        unit.words[word][v] = Words(join_bytes(ByteVector(low[word]), ByteVector(high[word]), v));
      return unit;
    }
  };

  template <class Body>
  INLINE void for_spans(const char* panel, Body body) const {
    const char* lines = panel + header_bytes;
    for (i64 index = 0; index < spans; index++) {
      Span span{((const Header*)panel)[index], lines, index,
                std::min<i64>(SPAN_UNITS, units - index * SPAN_UNITS)};
      body(span);
      lines += (3 * span.units + __builtin_popcountll(span.header.plain)) * CACHE_LINE;
    }
  }

  static INLINE void keep(Unit& to, const Unit& unit) {
    UNROLL for (int i = 0; i < 4; i++) to.words[i / 2][i % 2] = unit.words[i / 2][i % 2];
  }
};

// The products in vector registers. A tile of activations is [spans][ROWS][ROW_WORDS].
class TwelveBitFormat : public TwelveBits {
  static constexpr int ROW_WORDS = SPAN_UNITS * UNIT_WORDS;

  // Where a tile gets its weights: it decodes them, it also keeps them, or an earlier tile did.
  enum Source { CODES, CODES_TO_KEEP, KEPT };

 public:
  static constexpr int ROWS = ACCUMULATORS / 2;

  using TwelveBits::TwelveBits;

  i64 tile_words() const { return spans * ROWS * ROW_WORDS; }

  void pack(Word* tile, i64 row, i64, const float* x) const {
    for (size_t word = 0, end = inputs; 2 * word < end; word += LANES) {
      Floats values[2];
      UNROLL for (int i = 0; i < 2; i++)
        values[i] = load_some(x + 2 * word + i * LANES, end - 2 * word - i * LANES);
      store(tile + (word / ROW_WORDS * ROWS + row) * ROW_WORDS + word % ROW_WORDS,
            to_operands(values));
    }
  }

  void multiply(const Tiles<ROWS>& tiles, const PanelTask& task) const {
    for (i64 tile = 0, count = tiles.count(); tile < count; tile++) {
      i64 first = tiles.start(tile), rows = tiles.start(tile + 1) - first;
      if (count > 1) task.outputs.fetch(first, rows, 0);
      with_constant<ROWS>(rows, [&](auto r) {
        // For a few tiles, decoding again costs less than storing.
        if (count <= 3) return sum_tile<r, CODES>(tiles[tile], task);
        if (tile == 0) return sum_tile<r, CODES_TO_KEEP>(tiles[tile], task);
        sum_tile<r, KEPT>(tiles[tile], task);
      });
      task.outputs.finish(task.sums, first, rows, 0);
    }
  }

 private:
  template <int R>
  static INLINE void add_unit(Floats (&sums)[R][2], const Word* x, const Unit& unit) {
    UNROLL for (int word = 0; word < UNIT_WORDS; word++) {
      Words w[] = {unit.words[word][0], unit.words[word][1]};
      UNROLL for (int r = 0; r < R; r++) {
        Words a = splat_word(x[r * ROW_WORDS + word]);
        UNROLL for (int v = 0; v < 2; v++) sums[r][v] = dot(sums[r][v], w[v], a);
      }
    }
  }

  // Sums the whole panel into task.sums, which is [R][2].
  template <int R, Source SOURCE>
  __attribute__((noinline)) void sum_tile(const Word* tile, const PanelTask& task) const {
    i64 ahead = task.ahead ? task.ahead - task.weights : NEAR_BYTES;
    for (i64 at = 0; SOURCE != KEPT && at < header_bytes; at += CACHE_LINE)
      prefetch_weights<R>(task.weights + ahead + at);
    Unit* kept = (Unit*)task.decoded;
    Floats sums[R][2];
    UNROLL for (int i = 0; i < 2 * R; i++) sums[i / 2][i % 2] = Floats{};
    for_spans(task.weights, [&](const Span& span) INLINE_LAMBDA {
      Reader reader(span);
      const Word *x = tile + span.index * ROWS * ROW_WORDS, *end = x + span.units * UNIT_WORDS;
      const Word* next_x = x + ROWS * ROW_WORDS;
      do {
        if constexpr (SOURCE == KEPT) {
          add_unit(sums, x, *kept++);
        } else {
          Unit unit = reader.next<R>(ahead);
          add_unit(sums, x, unit);
          if (SOURCE == CODES_TO_KEEP) keep(*kept++, unit);
        }
        if (SOURCE != CODES) prefetch(next_x), prefetch(next_x + CACHE_LINE / 4);
        next_x += R * UNIT_WORDS;
      } while ((x += UNIT_WORDS) < end);
    });
    Floats* result = task.sums;
    UNROLL for (int i = 0; i < 2 * R; i++) result[i] = sums[i / 2][i % 2];
  }
};

#endif
