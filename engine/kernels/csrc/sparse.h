// The indexer of sparse attention: it caches a small key for each token, and chooses by it.
#pragma once

#include <numeric>

#include "key_tiles.h"

namespace kv {

// The best `top_k` of a stream of scores, in the order of their positions. Ties go to the earlier
// position. The result does not depend on when the losers are dropped.
class Shortlist {
  int32_t *ranks, *positions;  // a rank is a score as an integer of the same order
  i64 top_k, held = 0;

 public:
  static i64 capacity(i64 top_k) { return round_up(top_k + std::max<i64>(top_k, 2048), TILE); }

  Shortlist() = default;
  Shortlist(int32_t* room, i64 top_k)
      : ranks(room), positions(room + capacity(top_k)), top_k(top_k) {}

  // Adds the first `count` of a tile's scores.
  void add(const Floats* scores, i64 base, i64 count) {
    if (held + TILE > capacity(top_k)) drop_losers();
    for (int v = 0; v < TILE_VECTORS; v++) {
      Ints bits = Ints(scores[v] + 0.0f);  // the sum turns -0 into 0
      store(ranks + held + v * LANES, bits ^ (bits >> 31 & INT32_MAX));
      store(positions + held + v * LANES, lane_numbers() + int32_t(base + v * LANES));
    }
    held += count;
  }

  // At least `top_k` scores must have been added.
  void write(float* y) {
    drop_losers();
    std::copy_n(positions, top_k, y);
  }

 private:
  int32_t count_above(int32_t rank) const {
    int32_t count = 0;
    for (i64 i = 0; i < held; i++) count += ranks[i] > rank;
    return count;
  }

  void drop_losers() {
    // Bit by bit, find a rank that at least top_k reach and at most top_k exceed.
    i64 cut = INT32_MIN, reached = held;
    for (i64 bit = i64(1) << 31; bit && reached > top_k; bit /= 2)
      if (i64 count = count_above(cut + bit - 1); count >= top_k) cut += bit, reached = count;
    i64 ties = top_k - count_above(cut), kept = 0;
    for (i64 i = 0, end = held; i < end; i++) {
      int32_t rank = ranks[i];
      ranks[kept] = rank, positions[kept] = positions[i];
      kept += rank > cut;
      if (__builtin_expect(rank == cut, 0) && ties-- > 0) kept++;
    }
    held = kept;
  }
};

// Neighbouring tokens of a row, all past top_k.
struct IndexerTask {
  static constexpr i64 MOST = 8;
  i64 row, first, count;
};

// Its memory does not grow with the context, since a tile's scores go straight to the shortlists.
class Indexer : public KeyTiles {
  const SelectOp& op;
  int32_t* room;  // for the shortlists
  Floats key_scales[TILE_VECTORS];

 public:
  Indexer(const SelectOp& op, const Batch& batch, i64 count, char* scratch)
      : KeyTiles(batch, op.k_norm.width, count * op.heads, scratch), op(op) {
    carve(room, count * 2 * Shortlist::capacity(op.top_k));
  }

  void run(const IndexerTask& task) {
    const Row& row = batch.rows[task.row];
    const i64 first = row.first + task.first, start = row.start + task.first;
    const i64 end = start + task.count, heads = op.heads;
    Shortlist best[IndexerTask::MOST];
    for (i64 i = 0; i < task.count; i++) {
      best[i] = Shortlist(room + i * 2 * Shortlist::capacity(op.top_k), op.top_k);
      for (i64 own = 0; own < heads; own++) {
        prepare_head(head, op.q[first + i] + own * width, width, Norm{}, op.rope, start + i);
        set_query(i * heads + own);
      }
    }
    Pages pages(op.place, batch, task.row, 0);
    for (i64 base = 0; base < end; base += TILE) {
      fetches.advance([&] {
        for_keys(pages, base + 2 * TILE, end,
                 [&](const char* key) { fetches.add(key, batch.row_bytes - op.offset); });
      });
      pack(pages, base, end);
      for (i64 i = std::max<i64>(0, base - start); i < task.count; i++) {
        Floats scores[TILE_VECTORS] = {};
        for (i64 own = 0; own < heads; own += ROWS)
          with_constant<ROWS>(heads - own, [&](auto rows) {
            add_heads<rows>(scores, i * heads + own, op.weights[first + i] + own);
          });
        if (batch.fp8)
          for (int v = 0; v < TILE_VECTORS; v++) scores[v] *= key_scales[v];
        best[i].add(scores, base, std::min<i64>(TILE, start + i + 1 - base));
      }
      fetches.finish();
    }
    for (i64 i = 0; i < task.count; i++) best[i].write(op.y[first + i]);
  }

 private:
  // Calls visit(index key) for the positions of a tile that are before `end`.
  template <class Visit>
  INLINE void for_keys(const Pages& pages, i64 base, i64 end, Visit visit) const {
    pages.for_runs(base, std::min(end, base + TILE), [&](const char* row, i64 count) {
      for (; count--; row += batch.row_bytes) visit(row + op.offset);
    });
  }

  __attribute__((noinline)) void pack(const Pages& pages, i64 base, i64 end) {
    const char** next = rows;
    for_keys(pages, base, end, [&](const char* key) { *next++ = key; });
    std::fill(next, rows + TILE, rows[0]);
    for (i64 first = 0; first < TILE; first += LANES)
      batch.fp8 ? pack_keys<Fp8Row, false, false>(first) : pack_keys<Bf16Row, false, false>(first);
    if (batch.fp8) gather_scales(key_scales, scales_offset(width));
  }

  template <int R>
  __attribute__((noinline)) void add_heads(Floats* scores, i64 query, const float* weights) {
    constexpr int V = 4 * R <= ACCUMULATORS ? 4 : 2;
    for (int first = 0; first < TILE_VECTORS; first += V) {
      Floats products[R][V];
      multiply<R, V, false>(products[0], V, queries + query * key_rows, key_rows,
                            packed_keys<Decoded>(first * LANES, 0), key_words);
      UNROLL for (int v = 0; v < V; v++) {
        Floats score = scores[first + v];
        UNROLL for (int r = 0; r < R; r++)
          score = fma(max(products[r][v], Floats{}), splat(weights[r]), score);
        scores[first + v] = score;
      }
    }
  }
};

inline void write_index(Context& context, const SelectOp& op, i64 tokens, const Batch& batch) {
  i64 width = op.k_norm.width;
  for_positions(context, tokens, batch, width, [&](i64 token, i64 row, i64 position, float* key) {
    const float* k = op.k[token];
    float mean = std::accumulate(k, k + width, 0.0f) / width;
    for (i64 at = 0; at < width; at++) key[at] = k[at] - mean;
    normalize(key, key, op.k_norm);
    for (i64 at = 0; at < width; at++) key[at] += op.k_bias[at];
    rotate(key, width, op.rope, position);
    char* slot = Pages(op.place, batch, row, 0).key(position) + op.offset;
    write_vector(slot, key, width, width, batch.fp8);
  });
}

inline void choose_tokens(Context& context, const SelectOp& op, i64 tokens, const Batch& batch) {
  for_positions(context, tokens, batch, 0, [&](i64 token, i64, int32_t position, float*) {
    if (position >= op.top_k) return;
    float* y = op.y[token];
    for (int32_t key = 0, top_k = op.top_k; key < top_k; key++) y[key] = key <= position ? key : -1;
  });
  i64 most = std::min(IndexerTask::MOST, ceil_div(tokens, context.pool.size()));
  std::vector<IndexerTask> tasks;
  for (i64 row = 0; row < batch.row_count; row++) {
    auto [_, start, count] = batch.rows[row];
    for (i64 first = std::max<i64>(0, op.top_k - start); first < count; first += most)
      tasks.push_back({row, first, std::min(most, count - first)});
  }
  i64 bytes = Indexer(op, batch, most, nullptr).scratch_bytes;
  context.pool.run(tasks.size(), bytes, [&](i64 index, Worker& worker) {
    Indexer(op, batch, tasks[index].count, worker.scratch.as<char>()).run(tasks[index]);
  });
}

}  // namespace kv

inline void run(Context& context, const SelectOp& op, i64 tokens, const Batch* batch) {
  kv::check_rows(op.place, op.rope, 0, *batch);
  if (op.k.data) kv::write_index(context, op, tokens, *batch);
  if (op.q.data) kv::choose_tokens(context, op, tokens, *batch);
}
