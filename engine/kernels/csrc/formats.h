// bf16 weights, and those that were rounded to int8 while they loaded.
//
// Weights are Word [count][panels][words][PANEL]: a word holds 2 (bf16) or 4 (int8, plus 128)
// consecutive inputs of one output.
// A tile of activations is [chunks][ROWS][ROW_WORDS]: a chunk faces CHUNK words of weights.
#pragma once

#include "tiles.h"

constexpr int CHUNK = 16;

// Reads a panel's weights for one tile, and prefetches that tile's share of later weights.
// SPREAD fetches the same lines in the order of DETOURS.
template <bool SPREAD>
struct Stream {
  const Word* weights;
  const char* ahead;
  i64 ahead_step;

  INLINE Words vector(int index) const { return load<Words>(weights + index * LANES); }

  template <int R, int VECTORS>
  INLINE void advance() {
    const char* next = ahead + (SPREAD ? DETOURS[uintptr_t(ahead) % GROUP / ROW_BYTES] : 0);
    UNROLL for (int at = 0; at < VECTORS * LANES * 4; at += CACHE_LINE)
      prefetch_weights<R>(next + at);
    ahead += ahead_step;
    weights += PANEL;
  }
};

struct Bf16Chunk {
  static constexpr int VALUES = 2 * CHUNK, ROWS = ACCUMULATORS / 2;
  static constexpr int ROW_WORDS = VALUES / OPERAND_VALUES;

  static INLINE void pack(Word* to, const Floats* x) {
    UNROLL for (int i = 0; i < ROW_WORDS / LANES; i++)
      store(to + i * LANES, to_operands(x + i * OPERAND_VALUES));
  }

  template <int R, int V, bool SPREAD>
  static INLINE void multiply(Floats (&sums)[R][V], const Word* x, Stream<SPREAD>& stream) {
    constexpr int STEPS = 2 / OPERAND_VALUES;
    _Pragma("GCC unroll 2") for (int word = 0; word < CHUNK; word++) {
      UNROLL for (int step = 0; step < STEPS; step++) {
        Words w[V];
        UNROLL for (int v = 0; v < V; v++) {
          w[v] = stream.vector(v);
          if (STEPS == 2) w[v] = Words(step ? widen_odd(w[v]) : widen_even(w[v]));
        }
        UNROLL for (int r = 0; r < R; r++) {
          Words a = splat_word(x[r * ROW_WORDS + word * STEPS + step]);
          UNROLL for (int v = 0; v < V; v++) sums[r][v] = dot(sums[r][v], w[v], a);
        }
        // Without this the compiler keeps the pairs in registers, and spills the sums instead.
        if (STEPS == 2 && R * V == ACCUMULATORS) asm("" : "+r"(stream.weights));
      }
      stream.template advance<R, V>();
    }
  }
};

// Each chunk of a token's activations has its own scale, so an outlier coarsens only its chunk.
// The integer sums are exact, so the result is the same with and without VNNI.
template <bool VNNI>
struct Int8Chunk {
  static constexpr int VALUES = 4 * CHUNK, ROWS = LANES == 16 ? 6 : 4;
  // The values (bytes, or else int16), then the scale, then what cancels the weights' 128.
  static constexpr int SCALE = VNNI ? CHUNK : 2 * CHUNK, OFFSET = SCALE + 1, ROW_WORDS = SCALE + 2;

  static INLINE void pack(Word* to, const Floats* x) {
    using Value = std::conditional_t<VNNI, int8_t, int16_t>;
    Floats top{}, sum{};
    UNROLL for (int i = 0; i < VALUES / LANES; i++) top = max(top, max(x[i], -x[i]));
    float scale = std::max(largest(top) / 127, 1e-30f), inverse = 1 / scale;
    int32_t whole[VALUES];
    UNROLL for (int i = 0; i < VALUES / LANES; i++) {
      Floats rounded = fma(x[i], splat(inverse), splat(ROUNDER)) - ROUNDER;
      sum += rounded;
      Ints ints = __builtin_convertvector(rounded, Ints);
      if (!VNNI) {  // even bytes of the weights are multiplied first, then odd ones
        Ints plain = ints;
        UNROLL for (int j = 0; j < LANES; j += 4)
          ints[j + 1] = plain[j + 2], ints[j + 2] = plain[j + 1];
      }
      store(whole + i * LANES, ints);
    }
    for (int i = 0; i < VALUES; i++) reinterpret_cast<Value*>(to)[i] = whole[i];
    store(to + SCALE, scale);
    store(to + OFFSET, -128 * int32_t(total(sum)));
  }

  template <int R, int V, bool SPREAD>
  static INLINE void multiply(Floats (&sums)[R][V], const Word* x, Stream<SPREAD>& stream) {
    constexpr int STEPS = VNNI ? 1 : 2;
    Ints exact[R][V];
    UNROLL for (int r = 0; r < R; r++) UNROLL for (int v = 0; v < V; v++)
      exact[r][v] = Ints(splat_word(x[r * ROW_WORDS + OFFSET]));
    _Pragma("GCC unroll 16") for (int word = 0; word < CHUNK; word++) {
      UNROLL for (int step = 0; step < STEPS; step++) {
        Words w[V];
        UNROLL for (int v = 0; v < V; v++)
          w[v] = VNNI ? stream.vector(v) : stream.vector(v) >> 8 * step & 0x00ff00ff;
        UNROLL for (int r = 0; r < R; r++) {
          Words a = splat_word(x[r * ROW_WORDS + word * STEPS + step]);
          UNROLL for (int v = 0; v < V; v++) {
            exact[r][v] = VNNI ? dot_int8(exact[r][v], w[v], a) : exact[r][v] + dot_int16(w[v], a);
            keep_in_register(exact[r][v]);
          }
        }
      }
      stream.template advance<R, V>();
    }
    UNROLL for (int r = 0; r < R; r++) UNROLL for (int v = 0; v < V; v++) {
      Floats scale = Floats(splat_word(x[r * ROW_WORDS + SCALE]));
      sums[r][v] = fma(__builtin_convertvector(exact[r][v], Floats), scale, sums[r][v]);
    }
  }
};

template <class Chunk>
class ChunkedFormat {
  static constexpr int FEW_ROWS = 2, CHUNK_WORDS = Chunk::ROWS * Chunk::ROW_WORDS;

  const i64 inputs, chunks;

 public:
  static constexpr int ROWS = Chunk::ROWS;

  explicit ChunkedFormat(const Matrix& matrix)
      : inputs(matrix.inputs), chunks(ceil_div(inputs, Chunk::VALUES)) {}

  i64 tile_words() const { return chunks * CHUNK_WORDS; }

  void pack(Word* tile, i64 row, i64, const float* x) const {
    Word* to = tile + row * Chunk::ROW_WORDS;
    for (i64 at = 0, end = inputs; at < end; at += Chunk::VALUES, to += CHUNK_WORDS) {
      Floats values[Chunk::VALUES / LANES];
      UNROLL for (int i = 0; i < Chunk::VALUES / LANES; i++)
        values[i] = load_some(x + at + i * LANES, end - at - i * LANES);
      Chunk::pack(to, values);
    }
  }

  void multiply(const Tiles<ROWS>& tiles, const PanelTask& task) const {
    i64 count = tiles.count(), width = tiles.rows <= FEW_ROWS ? STRIPS_AT_ONCE : 1;
    i64 passes = count * (PANEL / STRIP / width);
    // Each pass fetches its share of the next panel, so that memory and arithmetic overlap.
    const char* next = task.weights + (passes == 1 ? NEAR_BYTES : chunks * CHUNK * ROW_BYTES);
    Stream<false> stream{nullptr, task.ahead ? task.ahead : next, ceil_div(PANEL * 4, passes)};
    Floats sums[2 * ROWS];
    for (i64 tile = 0; tile < count; tile++) {
      i64 first = tiles.start(tile), rows = tiles.start(tile + 1) - first;
      const Word* x = tiles[tile];
      for (i64 strip = 0; strip < PANEL; strip += width * STRIP) {
        stream.weights = (const Word*)task.weights + strip;
        if (count > 1) task.outputs.fetch(first, rows, strip);
        Stream<PAGES_IN_TURN> lone{stream.weights, stream.ahead, stream.ahead_step};
        if (width > 1)
          with_constant<FEW_ROWS>(rows,
                                  [&](auto r) { sum_tile<r, 2 * STRIPS_AT_ONCE>(sums, x, lone); });
        else if (count == 1)
          with_constant<ROWS>(rows, [&](auto r) { sum_tile<r, 2>(sums, x, lone); });
        else
          with_constant<ROWS>(rows, [&](auto r) { sum_tile<r, 2>(sums, x, stream); });
        stream.ahead += stream.ahead_step * chunks * CHUNK;
        for (i64 i = 0; i < width; i++)
          task.outputs.finish(sums + 2 * rows * i, first, rows, strip + i * STRIP);
      }
    }
  }

  // The weights of one output of a panel, before int8's scale.
  void read(float* to, const char* panel, i64 output) const {
    constexpr int PER_WORD = Chunk::VALUES / CHUNK;
    for (size_t at = 0; at < size_t(inputs); at++) {
      Word bits = ((const Word*)panel)[at / PER_WORD * PANEL + output];
      bits = bits >> at % PER_WORD * (32 / PER_WORD) << (32 - 32 / PER_WORD);
      to[at] = PER_WORD == 2 ? load<float>(&bits) : int(bits >> 24) - 128;
    }
  }

 private:
  // The result is [strips][R][2].
  template <int R, int V, class S>
  __attribute__((noinline)) void sum_tile(Floats* result, const Word* x, const S& from) const {
    S stream = from;
    Floats sums[R][V];
    UNROLL for (int r = 0; r < R; r++) UNROLL for (int v = 0; v < V; v++) sums[r][v] = Floats{};
    for (const Word* end = x + chunks * CHUNK_WORDS; x < end; x += CHUNK_WORDS)
      Chunk::multiply(sums, x, stream);
    UNROLL for (int r = 0; r < R; r++) UNROLL for (int v = 0; v < V; v++)
      result[(v / 2 * R + r) * 2 + v % 2] = sums[r][v];
  }
};
