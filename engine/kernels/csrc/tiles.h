// What every format's loops work on: tiles of packed activations, and one panel of outputs.
//
// A matrix is stored as panels of 32 outputs. A panel is multiplied in strips of two vectors: both
// of outputs, or one of gates and one of ups. A lane is one output, summed over the inputs in an
// order that no shape of tile can change.
#pragma once

#include <array>

#include "product_ops.h"

constexpr int PANEL = 32, STRIP = 2 * LANES;
// With few rows, two strips run at once, so that no add waits for the one before it.
constexpr int STRIPS_AT_ONCE = STRIP < PANEL ? 2 : 1;

// Zen 4 overlaps memory and arithmetic best if prefetches start early, and stop at its L2 cache.
constexpr bool WEIGHTS_TO_L2 = OPERAND_VALUES == 2;
// How far ahead weights are fetched when they are read only once.
constexpr i64 NEAR_BYTES = PAGES_IN_TURN ? GROUP : WEIGHTS_TO_L2 ? 4 * PAGE : PAGE;

// Reorders the prefetches within a group of pages, to take a row of words from each page in turn.
// An entry is the distance from a row to the one that is prefetched instead. Each page starts at
// another offset, so that the pages neither share cache sets nor all begin at once.
constexpr i64 ROW_BYTES = PANEL * sizeof(Word);
constexpr auto DETOURS = [] {
  std::array<int32_t, GROUP / ROW_BYTES> detours{};
  for (i64 row = 0; row < GROUP / ROW_BYTES; row++) {
    i64 page = row % PAGES, into = row / PAGES * ROW_BYTES + page * PAGE / PAGES;
    detours[row] = into / PAGE * GROUP + page * PAGE + into % PAGE - row * ROW_BYTES;
  }
  return detours;
}();

// For a tile of R rows. With few, memory is saturated, and the core drops some prefetches to L2.
// So each line is asked for twice, which makes one stream a fifth faster.
template <int R>
INLINE void prefetch_weights(const char* line) {
  prefetch<WEIGHTS_TO_L2 ? 2 : 3>(line);
  if (WEIGHTS_TO_L2 && R <= 3) prefetch_to_l2(line + NEAR_BYTES);
}

// Consecutive rows that are multiplied by the same matrix of a stack.
struct Slice {
  i64 index, first, count;
  i64 x_column = 0, y_column = 0;
};

// A block's rows, packed in tiles of up to ROWS.
template <int ROWS>
struct Tiles {
  Word* data;
  i64 tile_words, rows;

  i64 count() const { return ceil_div(rows, ROWS); }
  // Tiles share the rows evenly: two of 8 rows run faster than one of 12 and one of 4.
  i64 start(i64 tile) const { return uint32_t(rows * tile) / uint32_t(count()); }
  Word* operator[](i64 tile) const { return data + tile * tile_words; }
};

INLINE Floats gated(Floats gate, Floats up, Activation activation) {
  if (activation == CLAMPED_SWIGLU) {
    gate = gate > 7.0f ? splat(7) : gate;
    up = (up > 7.0f ? splat(7) : max(splat(-7), up)) + 1;
  }
  // Each is gate * sigmoid(z), since 1 + tanh(z / 2) = 2 sigmoid(z).
  Floats z = gate;
  if (activation == GELU_TANH) z *= fma(gate * gate, splat(0.0713548163f), splat(1.59576912f));
  if (activation == CLAMPED_SWIGLU) z *= 1.702f;
  return gate / (1 + exp2(z * -LOG2_E)) * up;
}

// Where a panel's sums go. `first` is a row of the block, and `strip` a column of the panel.
struct PanelOutputs {
  const LinearOp& op;
  const Slice& block;
  i64 panel;
  const float* scales;  // the panel's, if its format leaves the scaling to the end

  // Rows of y lie too far apart for the hardware to prefetch them.
  void fetch(i64 first, i64 rows, i64 strip) const {
    i64 vectors = op.matrix.activation ? 1 : 2;
    i64 column = block.y_column + (panel * PANEL + strip) / 2 * vectors;
    for (i64 row = block.first + first; rows--; row++)
      for (i64 at = column; at < column + vectors * LANES; at += CACHE_LINE / 4) {
        prefetch(op.y[row] + at);
        if (op.residual.data) prefetch(op.residual[row] + at);
      }
  }

  // The sums are [rows][2].
  void finish(Floats* sums, i64 first, i64 rows, i64 strip) const {
    if (scales)
      for (i64 i = 0; i < 2 * rows; i++) sums[i] *= load(scales + strip + i % 2 * LANES);
    const Matrix& matrix = op.matrix;
    const Activation activation = matrix.activation;
    const View y = op.y, residual = op.residual;
    first += block.first;
    for (int v = 0, vectors = activation ? 1 : 2; v < vectors; v++) {
      i64 column = (panel * PANEL + strip) / 2 * vectors + v * LANES;
      i64 left = matrix.outputs - column;
      Floats bias{}, up_bias{};
      if (matrix.bias) {
        const float* own = matrix.bias + block.index * matrix.outputs * (activation ? 2 : 1);
        bias = load_some(own + column, left);
        if (activation) up_bias = load_some(own + matrix.outputs + column, left);
      }
      column += block.y_column;
      for (i64 r = 0; r < rows; r++) {
        Floats value = sums[2 * r + v] + bias;
        if (activation) value = gated(value, sums[2 * r + 1] + up_bias, activation);
        if (residual.data) value += load_some(residual[first + r] + column, left);
        store_some(y[first + r] + column, value, left);
      }
    }
  }
};

// One panel, times one block of rows.
struct PanelTask {
  const char* weights;
  i64 bytes;
  const char* ahead;  // what to prefetch meanwhile, or null for the weights that follow
  Floats* sums;       // room for the block's
  Word* decoded;      // room for a panel of twelve-bit weights, as bf16
  PanelOutputs outputs;
};
