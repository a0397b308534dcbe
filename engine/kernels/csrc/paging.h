// Where a token's K and V lie in the paged cache, and how they get there.
#pragma once

#include <stdexcept>

#include "attention_ops.h"
#include "norm.h"

// One layer's KV of one head of one sequence.
class Pages {
  bf16* base;
  const int32_t* table;
  i64 block_size, width, block_values;

 public:
  i64 value_offset;  // from a key to its value

  Pages(const AttentionOp& op, const Batch& batch, i64 row, i64 head)
      : table(batch.tables + batch.table_starts[row * batch.groups + op.group]),
        block_size(batch.block_size), width(batch.width) {
    i64 layer_values = batch.planes * block_size * width;
    base = batch.cache + (head * batch.layers + op.slot) * layer_values;
    block_values = batch.kv_heads * batch.layers * layer_values;
    value_offset = (batch.planes - 1) * block_size * width;
  }

  bf16* key(i64 position) const {
    return base + table[position / block_size] * block_values + position % block_size * width;
  }

  // Calls visit(first key, count) for each block's share of the positions.
  template <class Visit>
  INLINE void for_runs(i64 position, i64 end, Visit visit) const {
    const int32_t* block = table + position / block_size;
    for (i64 slot = position % block_size; position < end; slot = 0, block++) {
      i64 count = std::min(block_size - slot, end - position);
      visit(base + *block * block_values + slot * width, count);
      position += count;
    }
  }

  bool holds(i64 position, i64 end, i64 blocks) const {
    return std::all_of(table + position / block_size, table + ceil_div(end, block_size),
                       [=](int32_t block) { return 0 <= block && block < blocks; });
  }
};

inline i64 first_visible(const AttentionOp& op, i64 position) {
  return op.window ? std::max<i64>(0, position + 1 - op.window) : 0;
}

// A wrong plan is an error, never a stray read or write.
inline void check_rows(const AttentionOp& op, const Batch& batch) {
  if (op.group >= batch.groups) throw std::out_of_range("a row has no table for a layer's group");
  for (i64 index = 0; index < batch.row_count; index++) {
    const Row& row = batch.rows[index];
    i64 end = row.start + row.count;
    if (row.start < 0 || end > op.positions)
      throw std::out_of_range("a position is outside the rope table");
    if (!Pages(op, batch, index, 0).holds(first_visible(op, row.start), end, batch.blocks))
      throw std::out_of_range("a row needs a block that is not in the cache");
  }
}

// Copies one head of q or k, normalized and rotated.
inline void prepare_head(float* y, const float* x, i64 width, const Norm& norm,
                         const AttentionOp& op, i64 position) {
  std::copy_n(x, width, y);
  if (norm.weight) normalize(y, y, norm);
  i64 pairs = op.pairs;
  const float *cos = op.cos + position * pairs, *sin = op.sin + position * pairs;
  float* tail = y + width - 2 * pairs;
  auto turn = [&](float& a, float& b, i64 i) {
    float turned = a * cos[i] - b * sin[i];
    b = b * cos[i] + a * sin[i];
    a = turned;
  };
  if (op.interleaved)
    for (i64 i = 0; i < pairs; i++) turn(tail[2 * i], tail[2 * i + 1], i);
  else
    for (i64 i = 0; i < pairs; i++) turn(tail[i], tail[pairs + i], i);
}

inline void write_kv(Context& context, const AttentionOp& op, i64 tokens, const Batch& batch) {
  i64 width = batch.width;
  auto write = [=](bf16* to, const float* from) {
    for (i64 at = 0; at < width; at += LANES)
      store_some(to + at, narrow(load_some(from + at, width - at)), width - at);
  };
  context.pool.run(ceil_div(tokens, TOKENS_PER_TASK), width * 4, [&](i64 task, Worker& worker) {
    float* key = worker.scratch.as<float>();
    i64 index = 0, first = task * TOKENS_PER_TASK;
    for (i64 token = first; token < std::min(tokens, first + TOKENS_PER_TASK); token++) {
      while (token >= batch.rows[index].first + batch.rows[index].count) index++;
      i64 position = batch.rows[index].start + token - batch.rows[index].first;
      for (i64 head = 0; head < batch.kv_heads; head++) {
        Pages pages(op, batch, index, head);
        bf16* slot = pages.key(position);
        prepare_head(key, op.k[token] + head * width, width, op.k_norm, op, position);
        write(slot, key);
        if (op.v.data) write(slot + pages.value_offset, op.v[token] + head * width);
      }
    }
  });
}
