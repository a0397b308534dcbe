// Paged attention, one path for prefill and decode.
//
// A query walks its keys in tiles that start at multiples of TILE, with a running softmax. Keys
// that it may not see get a weight of exactly zero, and slots that no query of the task may see
// are replaced by zeros, never read. So its result depends on nothing but its own keys and values.
//
// Keys are numbered by their positions. Past top_k, a token of sparse attention has a list of
// keys of its own, which are numbered by their places in that list.
#pragma once

#include "key_tiles.h"

namespace kv {

// Some queries of one sequence that share a KV head and a list of keys, numbered token by token.
struct AttentionTask {
  i64 row, head, first, count;
};

// Values in fp8, read from their rows in the cache.
struct ValueCodes {
  static constexpr int STEPS = 2, FETCHES = std::max(1, STEPS * LANES / 16);
  const char* const* rows;
  i64 column;
  INLINE Words at(int step, int v, i64 count = LANES) const {
    return operand_of([&](int i) {
      return load_codes(rows[step * OPERAND_VALUES + i] + column + v * LANES, count);
    });
  }
  INLINE void advance() { rows += STEPS * OPERAND_VALUES; }
};

class Attention : public KeyTiles {
  // The softmax's reference point moves only when a score exceeds it by this power of two.
  static constexpr float HEADROOM = 6, LOWEST = -1e30f;
  // So few queries decode fp8 as they multiply, since storing its operands would take longer.
  static constexpr int DIRECT_ROWS = std::min(ROWS, ACCUMULATORS / 3);

  const AttentionOp& op;
  const i64 group_size, value_vectors;
  const i64 split;  // in fp8, the words of a key from here on have a second scale

  // These arrays lie in the thread's scratch memory.
  Word* values;    // [value_vectors / 4][TILE_WORDS][SPAN]
  Floats* sums;    // [count][value_vectors]
  Floats* masses;  // [count], to be added across the lanes
  float* peaks;    // [count]
  i64* last_keys;  // [count]

  const char *key_of[TILE], *value_of[TILE];
  Floats key_scales[2][TILE_VECTORS], value_scales[TILE_VECTORS];

 public:
  Attention(const AttentionOp& op, const Batch& batch, i64 count, char* scratch)
      : KeyTiles(batch, op.width, count, scratch), op(op), group_size(op.heads / batch.kv_heads),
        value_vectors(ceil_div(op.value_width, LANES)),
        split(batch.fp8 && op.value_width < width ? op.value_width / OPERAND_VALUES : key_words) {
    carve(values, round_up(value_vectors, 4) * TILE_WORDS * LANES);
    carve(sums, count * value_vectors);
    carve(masses, count);
    carve(peaks, count);
    carve(last_keys, count);
  }

  void run(const AttentionTask& task, const AttentionTask& following) {
    begin(task);
    const bool direct = batch.fp8 && task.count <= DIRECT_ROWS && op.value_width % LANES == 0;
    i64 end = last_keys[task.count - 1] + 1;
    for (i64 base = first_tile(task); base < end; base += TILE) {
      if (base + TILE < end) look_ahead(task, base + TILE);
      else look_ahead(following, first_tile(following));
      i64 listed = list_rows(task, base);
      if (batch.fp8 && (width | op.value_width) % SPAN) pack_fp8<false>(listed, direct);
      else if (batch.fp8) pack_fp8<true>(listed, direct);
      else if ((width | op.value_width) % (2 * LANES)) pack_bf16<false>(listed);
      else pack_bf16<true>(listed);
      if (direct)
        with_constant<DIRECT_ROWS>(task.count, [&](auto rows) { attend<rows, true>(0, base); });
      else
        for (i64 first = 0; first < task.count; first += ROWS)
          with_constant<ROWS>(task.count - first, [&](auto rows) { attend<rows>(first, base); });
      finish_fetches();  // after a short tile
    }
    for (i64 query = 0; query < task.count; query++) {
      float* y = op.y[token_of(task, query)] + head_of(task, query) * op.value_width;
      float inverse = (batch.fp8 ? BOOST : 1) / total(masses[query]);
      const Floats* sum = sums + query * value_vectors;
      for (i64 at = 0; at < op.value_width; at += LANES)
        store_some(y + at, *sum++ * inverse, op.value_width - at);
    }
  }

 private:
  i64 token_of(const AttentionTask& task, i64 query) const {
    return batch.rows[task.row].first + (task.first + query) / group_size;
  }

  i64 head_of(const AttentionTask& task, i64 query) const {
    return task.head * group_size + (task.first + query) % group_size;
  }

  i64 position_of(const AttentionTask& task, i64 query) const {
    return batch.rows[task.row].start + (task.first + query) / group_size;
  }

  i64 last_key(i64 position) const {
    return op.top_k ? std::min(position, op.top_k - 1) : position;
  }

  bool is_sparse(const AttentionTask& task) const {
    return op.top_k && position_of(task, 0) >= op.top_k;
  }

  i64 first_tile(const AttentionTask& task) const {
    return first_visible(op.window, position_of(task, 0)) / TILE * TILE;
  }

  void begin(const AttentionTask& task) {
    std::fill_n(sums, task.count * value_vectors, Floats{});
    for (i64 query = 0; query < task.count; query++) {
      i64 position = position_of(task, query), own = head_of(task, query);
      last_keys[query] = last_key(position);
      masses[query] = Floats{};
      peaks[query] = LOWEST;
      if (op.sinks) masses[query][0] = 1, peaks[query] = std::max(LOWEST, op.sinks[own] * LOG2_E);
      const float* q = op.q[token_of(task, query)] + own * width;
      prepare_head(head, q, width, op.q_norm, op.rope, position);
      if (op.query_gains) {
        float gain = op.query_gains[position / op.gain_span];
        for (i64 at = 0; at < width; at++) head[at] *= gain;
      }
      set_query(query);
    }
  }

  // The keys of a tile that any query of the task sees.
  std::pair<i64, i64> seen(const AttentionTask& task, i64 base) const {
    return {std::max(base, first_visible(op.window, position_of(task, 0))),
            std::min(base + TILE, last_key(position_of(task, task.count - 1)) + 1)};
  }

  // Calls visit(row) for these keys of a sparse task. A wrong list cannot leave the sequence.
  template <class Visit>
  void for_chosen(const AttentionTask& task, const Pages& pages, i64 from, i64 to, Visit visit) {
    const float* chosen = op.chosen[token_of(task, 0)];
    const float own = position_of(task, 0);
    for (i64 key = from; key < to; key++)
      visit(pages.key(std::max(0.0f, std::min(own, chosen[key]))));
  }

  void look_ahead(const AttentionTask& task, i64 base) {
    Pages pages(op.place, batch, task.row, task.head);
    auto [from, to] = seen(task, base);
    Fetch* end = fetches;
    const i64 planes = batch.planes, row_bytes = batch.row_bytes;
    if (is_sparse(task)) {
      i64 bytes = batch.fp8 ? scales_offset(width) + 8 : 2 * width;
      for_chosen(task, pages, from, to, [&](Fetch key) { end = list_fetches(end, key, bytes); });
    } else if (PAGES_IN_TURN && to - from == TILE && TILE % batch.block_size == 0) {
      // The tile is whole blocks, in each of which the planes follow one another.
      i64 blocks = TILE / batch.block_size, bytes = planes * batch.block_size * row_bytes;
      Fetch* first = fetches;
      pages.for_runs(from, to, [&](Fetch key, i64) {
        Fetch* entry = first++;
        for (i64 at = 0; at < bytes; at += FETCH_BYTES, entry += blocks) *entry = key + at;
      });
      end += blocks * ceil_div(bytes, FETCH_BYTES);
    } else {
      pages.for_runs(from, to, [&](Fetch key, i64 count) {
        for (i64 plane = 0; plane < planes; plane++, key += pages.value_offset)
          for (i64 at = 0; at < count * row_bytes; at += FETCH_BYTES) *end++ = key + at;
      });
    }
    start_fetches(end);
  }

  // Fills `key_of` and `value_of`, and returns where the rows that are seen end.
  i64 list_rows(const AttentionTask& task, i64 base) {
    Pages pages(op.place, batch, task.row, task.head);
    auto [from, to] = seen(task, base);
    if (to - from < TILE)
      for (int i = 0; i < TILE; i++) key_of[i] = value_of[i] = zeros;
    i64 listed = from - base;
    auto list = [&, row_bytes = batch.row_bytes](const char* key, i64 count = 1) {
      for (; count--; listed++, key += row_bytes)
        key_of[listed] = key, value_of[listed] = key + pages.value_offset;
    };
    if (is_sparse(task)) for_chosen(task, pages, from, to, list);
    else pages.for_runs(from, to, list);
    return listed;
  }

  Word* value_at(i64 key, i64 column) const {
    return values + (column / SPAN * TILE_WORDS + key / OPERAND_VALUES) * SPAN + column % SPAN;
  }

  // Makes operands with a key in each lane of `keys`, and a dimension in each lane of `values`.
  // WHOLE says that no row ends inside a vector.
  template <bool WHOLE>
  __attribute__((noinline)) void pack_bf16(i64 listed) {
    const i64 value_width = op.value_width;
    auto rows = reinterpret_cast<const bf16* const*>(value_of);
    for (i64 first = 0; first < listed; first += LANES) {
      pack_keys<WHOLE>(key_of, first);
      for (i64 at = 0; at < value_width; at += 2 * LANES) {
        const Fetch* ahead = take_fetches(PACK_FETCHES);
        i64 left = WHOLE ? 2 * LANES : value_width - at;
        Word* out = value_at(first, at);
        UNROLL for (int i = 0; i < LANES; i += OPERAND_VALUES, out += SPAN) {
          Words operands[2];
          rows_to_operands(operands, rows + first + i, at, left);
          store(out, operands[0]);
          store(out + LANES, operands[1]);
          if (i % PACK_FETCH_EVERY == 0) fetch(*ahead++);
        }
      }
    }
  }

  // The scales are applied to scores and weights, so the operands are the codes' exact values.
  template <bool WHOLE>
  __attribute__((noinline)) void pack_fp8(i64 listed, bool direct) {
    const i64 value_width = op.value_width, scales = scales_offset(width);
    for (i64 first = 0; first < listed; first += LANES) {
      pack_codes<WHOLE>(key_of, first);
      if (direct) continue;
      decode_keys(first);
      for (i64 at = 0; at < value_width; at += LANES) {
        Word* out = value_at(first, at);
        ValueCodes from{value_of + first, at};
        UNROLL for (int step = 0; step < LANES / OPERAND_VALUES; step++, out += SPAN)
          store(out, from.at(step, 0, WHOLE ? LANES : value_width - at));
      }
    }
    gather_scales(key_scales[0], key_of, scales);
    if (split < key_words) gather_scales(key_scales[1], key_of, scales + 4);
    gather_scales(value_scales, value_of, scales);
  }

  template <int R, bool DIRECT = false>
  __attribute__((noinline)) void attend(i64 first, i64 base) {
    constexpr int V = 4 * R <= ACCUMULATORS ? 4 : 2;
    i64 visible = std::min<i64>(TILE, last_keys[first + R - 1] + 1 - base);
    if (visible <= 0 || first_visible(op.window, last_keys[first]) >= base + TILE) return;

    Floats scores[2][R][TILE_VECTORS];  // of the words before `split`, and of the rest
    alignas(CACHE_LINE) Word weights[R][TILE_WORDS];
    for (i64 part = 0, from = 0, to = split; from < to; part++, from = to, to = key_words) {
      for (i64 key = 0; key < visible; key += V * LANES) {
        auto score = [&](auto cursor) __attribute__((always_inline)) {
          multiply<R, V, false>(&scores[part][0][key / LANES], TILE_VECTORS,
                                queries + first * key_rows + from, key_rows, cursor, to - from);
        };
        if constexpr (DIRECT) score(coded_keys(key, from));
        else score(packed_keys(key, from));
      }
    }
    for (int r = 0; r < R; r++) {
      if (DIRECT || batch.fp8)
        soften<true>(weights[r], scores[0][r], scores[1][r], first + r, base);
      else
        soften<false>(weights[r], scores[0][r], nullptr, first + r, base);
    }

    i64 words = ceil_div(visible, OPERAND_VALUES), v = 0;
    auto add = [&](auto width) __attribute__((always_inline)) {
      for (; v + width <= value_vectors; v += width) {
        Floats* sum = sums + first * value_vectors + v;
        if constexpr (DIRECT)
          multiply<R, width, true>(sum, value_vectors, weights[0], TILE_WORDS,
              ValueCodes{value_of, v * LANES}, round_up(words, ValueCodes::STEPS));
        else
          multiply<R, width, true>(sum, value_vectors, weights[0], TILE_WORDS,
              Packed{value_at(0, v * LANES)}, words);
      }
    };
    add(std::integral_constant<int, V>());
    if constexpr (V > 2) add(std::integral_constant<int, 2>());
    add(std::integral_constant<int, 1>());
  }

  // Turns one query's scores into weights, and brings its running softmax up to date.
  template <bool FP8>
  INLINE void soften(Word* weights, Floats* scores, const Floats* rest, i64 query, i64 base) {
    if constexpr (FP8) {
      UNROLL for (int v = 0; v < TILE_VECTORS; v++) scores[v] *= key_scales[0][v] * BOOST;
      if (split < key_words)
        for (int v = 0; v < TILE_VECTORS; v++)
          scores[v] = fma(rest[v], key_scales[1][v] * BOOST, scores[v]);
    }
    const float scale = op.scale * LOG2_E;
    i64 from = first_visible(op.window, last_keys[query]) - base, to = last_keys[query] + 1 - base;
    if (from > 0 || to < TILE) {
      for (int v = 0; v < TILE_VECTORS; v++) {
        Ints key = lane_numbers() + v * LANES;
        scores[v] = (key >= int32_t(from)) & (key < int32_t(to)) ? scores[v] : splat(-INFINITY);
      }
    }
    Floats top = scores[0];
    UNROLL for (int v = 1; v < TILE_VECTORS; v++) top = max(top, scores[v]);
    top *= scale;
    if (any_above(top, splat(peaks[query] + HEADROOM))) {
      float peak = largest(top);
      Floats shrink = exp2(splat(peaks[query] - peak));
      peaks[query] = peak;
      masses[query] *= shrink;
      for (i64 v = 0; v < value_vectors; v++) sums[query * value_vectors + v] *= shrink;
    }
    Floats mass = masses[query], shift = splat(-peaks[query]);
    UNROLL for (int v = 0; v < TILE_VECTORS; v += OPERAND_VALUES) {
      Floats powers[OPERAND_VALUES];
      UNROLL for (int i = 0; i < OPERAND_VALUES; i++) {
        powers[i] = exp2<OPERAND_VALUES == 2>(fma(scores[v + i], splat(scale), shift));
        mass += powers[i];
        if constexpr (FP8) powers[i] *= value_scales[v + i] * BOOST;
      }
      store(weights + v / OPERAND_VALUES * LANES, to_operands(powers));
    }
    masses[query] = mass;
  }
};

// A task packs each tile once for all its queries, so large tasks are cheaper. Their size is
// limited so that every thread gets one, and so that a task's sums fit in the L2 cache.
inline i64 task_size(const AttentionOp& op, i64 tokens, i64 group_size, i64 threads) {
  i64 most = std::clamp<i64>(49152 / op.width, 48, 384);
  if (threads > 1) most = std::min(most, std::max(ceil_div(tokens * op.heads, 4 * threads),
                                                  std::min<i64>(group_size, ROWS)));
  return round_up(most, ROWS);
}

inline std::vector<AttentionTask> list_tasks(const AttentionOp& op, const Batch& batch, i64 most) {
  std::vector<AttentionTask> tasks;
  i64 group_size = op.heads / batch.kv_heads;
  for (i64 row = 0; row < batch.row_count; row++) {
    auto [_, start, count] = batch.rows[row];
    i64 dense = op.top_k ? std::clamp<i64>(op.top_k - start, 0, count) : count;
    for (i64 head = 0; head < batch.kv_heads; head++) {
      auto add = [&](i64 from, i64 to) {  // the longest tasks first
        for (i64 first; to > from; to = first) {
          first = from + (to - from - 1) / most * most;
          tasks.push_back({row, head, first, to - first});
        }
      };
      for (i64 token = dense; token < count; token++)
        add(token * group_size, (token + 1) * group_size);
      add(0, dense * group_size);
    }
  }
  return tasks;
}

}  // namespace kv

inline void run(Context& context, const AttentionOp& op, i64 tokens, const Batch* batch) {
  kv::check_rows(op.place, op.rope, op.window, *batch);
  kv::write_kv(context, op, tokens, *batch);
  i64 most = kv::task_size(op, tokens, op.heads / batch->kv_heads, context.pool.size());
  auto tasks = kv::list_tasks(op, *batch, most);
  i64 count = tasks.size(), bytes = kv::Attention(op, *batch, most, nullptr).scratch_bytes;
  context.pool.run(count, bytes, [&](i64 index, Worker& worker) {
    kv::Attention attention(op, *batch, tasks[index].count, worker.scratch.as<char>());
    attention.run(tasks[index], tasks[std::min(index + 1, count - 1)]);
  });
}
