// Matmuls on packed weights, with the norm before and the bias, gate and residual after them fused.
//
// A format packs a row of activations into its tile, multiplies tiles by a panel, and reads back
// one output's weights. This file shares that work among the threads.
#pragma once

#include <stdexcept>

#include "amx_formats.h"
#include "eight_bits.h"
#include "formats.h"
#include "four_bits.h"
#include "norm.h"
#include "twelve_bits.h"

struct Product {
  LinearOp op;
  std::vector<Slice> slices;
  const i64* sources = nullptr;  // the row of x behind each row of y, if they differ
};

inline Pieces panels_of(const Matrix& matrix) {
  i64 values = matrix.scales ? Int8Chunk<true>::VALUES : Bf16Chunk::VALUES;
  return {matrix.data, ceil_div(matrix.outputs, matrix.activation ? PANEL / 2 : PANEL),
          matrix.encoding ? Groups(matrix).panel_bytes
                          : ceil_div(matrix.inputs, values) * CHUNK * ROW_BYTES, matrix.starts};
}

template <class Body>
void with_format(const Matrix& matrix, bool vnni, Body body) {
#if defined(AMX)
  using amx::EightBitFormat, amx::TwelveBitFormat;
#endif
  if (matrix.encoding == FP8_CODES) return body(EightBitFormat<Fp8Codes>(matrix));
  if (matrix.encoding == INT8_CODES) return body(EightBitFormat<Int8Codes>(matrix));
#if defined(TWELVE_BITS)
  if (matrix.starts) return body(TwelveBitFormat(matrix.inputs));
#else
  if (!matrix.encoding && !matrix.scales) return body(ChunkedFormat<Bf16Chunk>(matrix));
#endif
  if constexpr (LANES > 4) {
    if (vnni && matrix.encoding) return body(FourBitFormat<true>(matrix));
    if (vnni) return body(ChunkedFormat<Int8Chunk<true>>(matrix));
  }
  if (matrix.encoding) return body(FourBitFormat<false>(matrix));
  body(ChunkedFormat<Int8Chunk<false>>(matrix));
}

// Cuts the slices into blocks of whole tiles, which stay in the L2 cache while the panels pass,
// unless that leaves fewer than `least_rows` to share each panel.
inline std::vector<Slice> blocks_of(const std::vector<Slice>& slices, i64 tile_rows, i64 tile_bytes,
                                    i64 least_rows, i64 threads) {
  constexpr i64 BLOCK_BYTES = (HAS_AMX ? 768 : LANES == 16 ? 320 : 192) << 10;
  i64 most_tiles = std::max(BLOCK_BYTES / tile_bytes, ceil_div(least_rows, tile_rows));
  std::vector<Slice> blocks;
  for (Slice slice : slices) {
    i64 count = ceil_div(slice.count, most_tiles * tile_rows);
    if (count > 1 && slice.count >= 48 * threads) count = round_up(count, threads);
    i64 height = round_up(ceil_div(slice.count, count), tile_rows);
    for (i64 end = slice.first + slice.count; slice.first < end; slice.first += height) {
      slice.count = std::min(height, end - slice.first);
      blocks.push_back(slice);
    }
  }
  return blocks;
}

// A row of a block as the matrix's columns meet it. `room` is for its inputs and its columns.
inline const float* columns_of(const Product& product, const Slice& block, i64 row, float* room) {
  const LinearOp& op = product.op;
  row += block.first;
  const float* x = op.x[product.sources ? product.sources[row] : row] + block.x_column;
  if (op.norm.weight) normalize(room, x, op.norm), x = room;
  if (!op.matrix.order) return x;
  const int32_t* order = op.matrix.order + block.index * op.matrix.columns;
  room += op.matrix.inputs;
  for (i64 at = 0, end = op.matrix.columns; at < end; at++)
    room[at] = order[at] < 0 ? 0 : x[order[at]];
  return room;
}

template <class Format>
void multiply(Pool& pool, const Product& product, const Format& format) {
  const Matrix& matrix = product.op.matrix;
  const Pieces panels = panels_of(matrix);
  i64 tile_words = format.tile_words(), tallest = 0;
  // Each block decodes twelve-bit weights anew, and their tiles are prefetched from any cache.
  i64 least_rows = matrix.starts ? 132 : 48;
  std::vector<Slice> blocks =
      blocks_of(product.slices, Format::ROWS, tile_words * 4, least_rows, pool.size());
  for (const Slice& block : blocks) tallest = std::max(tallest, block.count);
  // The scratch holds a panel's sums, its decoded weights, the tiles, and the row being packed.
  i64 decoded_at = tallest * PANEL;
  i64 decoded_columns = matrix.starts ? round_up(matrix.inputs, amx::CHUNK_COLUMNS) : 0;
  i64 tiles_at = decoded_at + decoded_columns * PANEL / 2;
  i64 row_at = tiles_at + round_up(ceil_div(tallest, Format::ROWS) * tile_words, CACHE_LINE / 4);
  i64 scratch_bytes = (row_at + matrix.inputs + matrix.columns) * 4;
  pool.run(blocks.size() * panels.count, scratch_bytes, [&](i64 task, Worker& worker) {
    i64 number = task / panels.count, panel = task % panels.count;
    const Slice& block = blocks[number];
    Tiles<Format::ROWS> tiles{worker.scratch.as<Word>() + tiles_at, tile_words, block.count};
    // Each thread packs the rows for itself, which costs less than waiting for another to do it.
    for (i64 tile = 0; worker.holds != number && tile < tiles.count(); tile++) {
      i64 first = tiles.start(tile), rows = tiles.start(tile + 1) - first;
      for (i64 row = 0; row < rows; row++)
        format.pack(tiles[tile], row, rows,
                    columns_of(product, block, first + row, worker.scratch.as<float>() + row_at));
    }
    worker.holds = number;
    // The weights after a thread's last panel are prefetched by the thread that uses them.
    i64 stored = block.index * panels.count + panel, bytes = panels[stored + 1] - panels[stored];
    const char* then = task + 1 == worker.end ? worker.head_start.take(bytes) : nullptr;
    const float* scales = matrix.scales ? matrix.scales + stored * PANEL : nullptr;
    format.multiply(tiles, {panels[stored], bytes, then, worker.scratch.as<Floats>(),
                            worker.scratch.as<Word>() + decoded_at,
                            {product.op, block, panel, scales}});
  });
}

inline void multiply(Context& context, const Product& product) {
  with_format(product.op.matrix, context.vnni,
              [&](const auto& format) { multiply(context.pool, product, format); });
}

inline void run(Context& context, const LinearOp& op, i64 tokens, const Batch*) {
  multiply(context, {op, {{0, 0, tokens}}});
}

inline void run(Context& context, const LinearHeadsOp& op, i64 tokens, const Batch*) {
  const Matrix& matrix = op.matrix;
  i64 x_width = matrix.inputs + op.rest, y_width = matrix.outputs + op.rest;
  Product product{{op.y, op.x, {}, matrix, {}}, {}};
  for (i64 head = 0; head < matrix.count; head++)
    product.slices.push_back({head, 0, tokens, head * x_width, head * y_width});
  multiply(context, product);
  if (!op.rest) return;
  for_tokens(context, tokens, [&](i64 token) {
    for (const Slice& head : product.slices)
      std::copy_n(op.x[token] + head.x_column + matrix.inputs, op.rest,
                  op.y[token] + head.y_column + matrix.outputs);
  });
}

inline void run(Context& context, const EmbedOp& op, i64 tokens, const Batch* batch) {
  const Matrix& matrix = op.matrix;
  for (i64 token = 0; token < tokens; token++)
    if (batch->tokens[token] < 0 || batch->tokens[token] >= matrix.outputs)
      throw std::out_of_range("a token id is outside the vocabulary");
  const Pieces panels = panels_of(matrix);
  i64 tasks = ceil_div(tokens, TOKENS_PER_TASK);
  context.pool.run(tasks, matrix.columns * sizeof(float), [&](i64 task, Worker& worker) {
    float* row = worker.scratch.as<float>();
    i64 first = task * TOKENS_PER_TASK;
    for (i64 token = first; token < std::min(tokens, first + TOKENS_PER_TASK); token++) {
      i64 id = batch->tokens[token];
      with_format(matrix, false, [&](const auto& format) {
        format.read(row, panels[id / PANEL], id % PANEL);
      });
      float *y = op.y[token], scale = matrix.scales ? matrix.scales[id] : 1;
      for (i64 at = 0; at < matrix.columns; at++)
        if (i64 input = matrix.order ? matrix.order[at] : at; input >= 0)
          y[input] = row[at] * scale * float(op.scale);
    }
  });
}
