// Where a token's rows lie in the paged cache, and how they get there.
#pragma once

#include <stdexcept>

#include "attention_ops.h"
#include "kv_rows.h"
#include "norm.h"

namespace kv {

// One layer's rows of one head of one sequence.
class Pages {
  char* base;
  const int32_t* table;
  i64 block_size, row_bytes, block_bytes;

 public:
  // From a key to its value.
  static i64 value_offset(const Batch& batch) {
    return (batch.planes - 1) * batch.block_size * batch.row_bytes;
  }

  Pages(Place place, const Batch& batch, i64 row, i64 head)
      : table(batch.tables + batch.table_starts[row * batch.groups + place.group]),
        block_size(batch.block_size), row_bytes(batch.row_bytes) {
    base = batch.unit(0, head) + place.slot * batch.planes * block_size * row_bytes;
    block_bytes = batch.kv_heads * batch.unit_bytes();
  }

  char* key(uint32_t position) const {
    uint32_t size = block_size;  // dividing 64 bits takes several times as long
    return base + table[position / size] * block_bytes + position % size * row_bytes;
  }

  // Calls visit(first key, count) for each block's share of the positions.
  template <class Visit>
  INLINE void for_runs(i64 position, i64 end, Visit visit) const {
    const int32_t* block = table + uint32_t(position) / uint32_t(block_size);
    for (i64 slot = uint32_t(position) % uint32_t(block_size); position < end; slot = 0, block++) {
      i64 count = std::min(block_size - slot, end - position);
      visit(base + *block * block_bytes + slot * row_bytes, count);
      position += count;
    }
  }

  bool holds(i64 position, i64 end, i64 blocks) const {
    return std::all_of(table + position / block_size, table + ceil_div(end, block_size),
                       [=](int32_t block) { return 0 <= block && block < blocks; });
  }
};

inline i64 first_visible(i64 window, i64 position) {
  return window ? std::max<i64>(0, position + 1 - window) : 0;
}

// A wrong plan is an error, never a stray read or write.
inline void check_rows(Place place, const Rope& rope, i64 window, const Batch& batch) {
  if (place.group >= batch.groups)
    throw std::out_of_range("a row has no table for a layer's group");
  for (i64 index = 0; index < batch.row_count; index++) {
    const Row& row = batch.rows[index];
    i64 end = row.start + row.count;
    if (row.start < 0 || end > rope.positions)
      throw std::out_of_range("a position is outside the rope table");
    if (!Pages(place, batch, index, 0).holds(first_visible(window, row.start), end, batch.blocks))
      throw std::out_of_range("a row needs a block that is not in the cache");
  }
}

inline void rotate(float* head, i64 width, const Rope& rope, i64 position) {
  i64 pairs = rope.pairs;
  const float *cos = rope.cos + position * pairs, *sin = rope.sin + position * pairs;
  float* part = rope.leading ? head : head + width - 2 * pairs;
  auto turn = [&](float& a, float& b, i64 i) {
    float turned = a * cos[i] - b * sin[i];
    b = b * cos[i] + a * sin[i];
    a = turned;
  };
  if (rope.interleaved)
    for (i64 i = 0; i < pairs; i++) turn(part[2 * i], part[2 * i + 1], i);
  else
    for (i64 i = 0; i < pairs; i++) turn(part[i], part[pairs + i], i);
}

// One token's activations lie too far from the next's for the hardware to prefetch them.
constexpr i64 TOKENS_AHEAD = 4;
INLINE void fetch_head(const float* x, i64 width) {
  for (i64 at = 0; at < width; at += CACHE_LINE / sizeof(float)) prefetch(x + at);
}

// Copies one head of q or k, normalized and rotated.
inline void prepare_head(float* y, const float* x, i64 width, const Norm& norm, const Rope& rope,
                         i64 position) {
  std::copy_n(x, width, y);
  if (norm.weight) normalize(y, y, norm);
  rotate(y, width, rope, position);
}

// Calls body(token, its row, its position, room for `width` floats) for each token.
template <class Body>
void for_positions(Context& context, i64 tokens, const Batch& batch, i64 width, Body body) {
  context.pool.run(ceil_div(tokens, TOKENS_PER_TASK), width * 4, [&](i64 task, Worker& worker) {
    i64 index = 0, first = task * TOKENS_PER_TASK;
    for (i64 token = first; token < std::min(tokens, first + TOKENS_PER_TASK); token++) {
      while (token >= batch.rows[index].first + batch.rows[index].count) index++;
      i64 position = batch.rows[index].start + token - batch.rows[index].first;
      body(token, index, position, worker.scratch.as<float>());
    }
  });
}

inline void write_kv(Context& context, const AttentionOp& op, i64 tokens, const Batch& batch) {
  i64 width = op.width;
  for_positions(context, tokens, batch, width, [&](i64 token, i64 row, i64 position, float* key) {
    for (i64 head = 0; head < batch.kv_heads; head++) {
      char* slot = Pages(op.place, batch, row, head).key(position);
      fetch_head(op.k[token + TOKENS_AHEAD] + head * width, width);
      prepare_head(key, op.k[token] + head * width, width, op.k_norm, op.rope, position);
      write_vector(slot, key, width, op.value_width, batch.fp8);
      if (op.v.data) {
        const float* value = op.v[token] + head * width;
        fetch_head(value + TOKENS_AHEAD * op.v.stride, width);
        write_vector(slot + Pages::value_offset(batch), value, width, width, batch.fp8);
      }
      std::fill_n(slot + batch.row_bytes - op.blank_bytes, op.blank_bytes, 0);
    }
  });
}

}  // namespace kv
