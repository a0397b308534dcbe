// Paged attention, one path for prefill and decode.
//
// A query walks its keys in tiles that start at multiples of TILE, with a running softmax. Keys
// that it may not see get a weight of exactly zero, and slots that no query of the task may see
// are replaced by zeros, never read. So its result depends on nothing but its own keys and values.
#pragma once

#include "paging.h"

// Some queries of one sequence that share a KV head. They are numbered token by token.
struct AttentionTask {
  i64 row, head, first, count;
};

class Attention {
  static constexpr int TILE = 64 * OPERAND_VALUES, TILE_WORDS = 64;
  static constexpr int ROWS = 6;           // queries in registers at once
  static constexpr int SPAN = 4 * LANES;   // a tile is computed in whole spans of keys
  // The softmax's reference point moves only when a score exceeds it by this power of two.
  static constexpr float HEADROOM = 6;

  const AttentionOp& op;
  const Step& step;
  i64 group_size, key_words, key_rows, value_vectors;

  // Carved from the thread's scratch.
  Word* queries;   // [count / ROWS][key_words][ROWS]
  Word* keys;      // [TILE / SPAN][key_rows][SPAN]
  Word* values;    // [value_vectors / 4][TILE_WORDS][SPAN]
  Floats* sums;    // [count][value_vectors]
  Floats* masses;  // [count], to be added across the lanes
  float* peaks;    // [count]
  i64* positions;  // [count]
  float* head;     // [width]
  bf16* zeros;     // [width]

  // The keys of a tile. The next tile's are listed early, to be prefetched.
  struct Tile {
    const bf16 *keys[TILE], *values[TILE];
  };

 public:
  i64 scratch_bytes = 0;

  Attention(const AttentionOp& op, const Step& step, i64 count, char* scratch)
      : op(op), step(step), group_size(op.heads / step.kv_heads),
        key_words(ceil_div(step.width, OPERAND_VALUES)),
        key_rows(round_up(step.width, 2 * LANES) / OPERAND_VALUES),
        value_vectors(ceil_div(op.value_width, LANES)) {
    auto carve = [&](auto*& array, i64 length) {
      if (scratch) array = reinterpret_cast<std::decay_t<decltype(array)>>(scratch + scratch_bytes);
      scratch_bytes += round_up(length * sizeof *array, CACHE_LINE);
    };
    carve(queries, round_up(count, ROWS) * key_words);
    carve(keys, TILE * key_rows);
    carve(values, round_up(value_vectors, 4) * TILE_WORDS * LANES);
    carve(sums, count * value_vectors);
    carve(masses, count);
    carve(peaks, count);
    carve(positions, count);
    carve(head, step.width);
    carve(zeros, step.width);
  }

  void run(const AttentionTask& task, const AttentionTask& following) {
    begin(task);
    i64 end = positions[task.count - 1] + 1;
    Tile tiles[2], *tile = tiles, *next = tiles + 1;
    list(*tile, task, first_tile(task));
    for (i64 base = first_tile(task); base < end; base += TILE, std::swap(tile, next)) {
      if (base + TILE < end) list(*next, task, base + TILE);
      else list(*next, following, first_tile(following));
      pack(*tile, *next, std::min<i64>(TILE, round_up(end - base, SPAN)));
      for (i64 first = 0; first < task.count; first += ROWS)
        with_constant<ROWS>(task.count - first, [&](auto rows) { attend<rows>(first, base); });
    }
    for (i64 query = 0; query < task.count; query++) {
      float* y = head_of(op.y, op.value_width, task, query);
      float inverse = 1 / total(masses[query]);
      for (i64 v = 0; v < value_vectors; v++)
        store_some(y + v * LANES, sums[query * value_vectors + v] * inverse, op.value_width - v * LANES);
    }
  }

 private:
  i64 position_of(const AttentionTask& task, i64 query) const {
    return step.rows[task.row].start + (task.first + query) / group_size;
  }

  i64 first_tile(const AttentionTask& task) const {
    return first_visible(op, position_of(task, 0)) / TILE * TILE;
  }

  float* head_of(View view, i64 width, const AttentionTask& task, i64 query) const {
    query += task.first;
    return view[step.rows[task.row].first + query / group_size] +
           (task.head * group_size + query % group_size) * width;
  }

  void begin(const AttentionTask& task) {
    i64 width = step.width;
    std::fill_n(zeros, width, 0);
    std::fill_n(sums, task.count * value_vectors, Floats{});
    for (i64 query = 0; query < task.count; query++) {
      masses[query] = Floats{};
      peaks[query] = -1e30f;
      positions[query] = position_of(task, query);
      prepare_head(head, head_of(op.q, width, task, query), width, op.q_norm, op, positions[query]);
      Word* to = queries + query / ROWS * ROWS * key_words + query % ROWS;
      for (i64 word = 0; word < key_words; word += LANES) {
        Floats x[OPERAND_VALUES];
        for (i64 i = 0, at = word * OPERAND_VALUES; i < OPERAND_VALUES; i++, at += LANES)
          x[i] = load_some(head + at, width - at);
        Words operands = to_operands(x);
        for (i64 i = 0; i < std::min<i64>(LANES, key_words - word); i++)
          to[(word + i) * ROWS] = operands[i];
      }
    }
  }

  void list(Tile& tile, const AttentionTask& task, i64 base) const {
    Pages pages(op, step, task.row, task.head);
    i64 from = std::max(base, first_visible(op, position_of(task, 0))) - base;
    i64 to = std::min<i64>(TILE, position_of(task, task.count - 1) + 1 - base);
    if (to - from < TILE)
      for (int i = 0; i < TILE; i++) tile.keys[i] = tile.values[i] = zeros;
    pages.list_keys(tile.keys + from, base + from, base + to);
    for (i64 i = from; i < to; i++) tile.values[i] = tile.keys[i] + pages.value_offset;
  }

  // Makes operands with a key in each lane of `keys`, and a dimension in each lane of `values`.
  void pack(const Tile& tile, const Tile& next, i64 count) {
    const i64 width = step.width, value_width = op.value_width;
    for (i64 first = 0; first < count; first += LANES) {
      Word* to = keys + first / SPAN * key_rows * SPAN + first % SPAN;
      for (i64 at = 0; at < width; at += 2 * LANES) {
        Words pairs[LANES];
        UNROLL for (int i = 0; i < LANES; i++) {
          pairs[i] = load_some<Words>(tile.keys[first + i] + at, width - at);
          if (at * 2 % CACHE_LINE == 0) prefetch(next.keys[first + i] + at);
        }
        transpose(pairs);
        UNROLL for (int i = 0; i < LANES; i++) {
          if constexpr (OPERAND_VALUES == 2) {
            store(to, pairs[i]);
          } else {
            store(to, widen_even(pairs[i]));
            store(to + SPAN, widen_odd(pairs[i]));
          }
          to += 2 / OPERAND_VALUES * SPAN;
        }
      }
      for (i64 key = first; key < first + LANES; key += OPERAND_VALUES) {
        const bf16 *low = tile.values[key], *high = tile.values[key + OPERAND_VALUES - 1];
        to = values + key / OPERAND_VALUES * SPAN;
        for (i64 at = 0; at < value_width; at += LANES) {
          Words operands = extend(load_some<Halves>(high + at, value_width - at)) << 16;
          if (OPERAND_VALUES == 2) operands |= extend(load_some<Halves>(low + at, value_width - at));
          store(to + size_t(at) / SPAN * TILE_WORDS * SPAN + size_t(at) % SPAN, operands);
          if (at * 2 % CACHE_LINE == 0)
            UNROLL for (int i = 0; i < OPERAND_VALUES; i++) prefetch(next.values[key + i] + at);
        }
      }
    }
  }

  // c [R][V] (+)= a [R][words] times b [words][SPAN], of which V vectors are used.
  template <int R, int V, int A_ROW, int A_WORD, bool ADD>
  static INLINE void multiply(Floats* c, i64 c_row, const Word* a, const Word* b, i64 words) {
    Floats sums[R][V];
    UNROLL for (int r = 0; r < R; r++) UNROLL for (int v = 0; v < V; v++)
      sums[r][v] = ADD ? c[r * c_row + v] : Floats{};
    const Word* end = b + words * SPAN;
    do {
      UNROLL for (int r = 0; r < R; r++) UNROLL for (int v = 0; v < V; v++)
        sums[r][v] = dot(sums[r][v], load<Words>(b + v * LANES), splat_word(a[r * A_ROW]));
      a += A_WORD;
    } while ((b += SPAN) < end);
    UNROLL for (int r = 0; r < R; r++) UNROLL for (int v = 0; v < V; v++)
      c[r * c_row + v] = sums[r][v];
  }

  template <int R>
  __attribute__((noinline)) void attend(i64 first, i64 base) {
    constexpr int V = 4 * R <= ACCUMULATORS ? 4 : 2;
    i64 visible = std::min<i64>(TILE, positions[first + R - 1] + 1 - base);
    if (visible <= 0 || first_visible(op, positions[first]) >= base + TILE) return;

    Floats scores[R][TILE / LANES];
    alignas(CACHE_LINE) Word weights[R][TILE_WORDS];
    for (i64 key = 0; key < visible; key += V * LANES)
      multiply<R, V, 1, ROWS, false>(&scores[0][key / LANES], TILE / LANES, queries + first * key_words,
                                     keys + key / SPAN * key_rows * SPAN + key % SPAN, key_words);
    for (int r = 0; r < R; r++) soften(weights[r], scores[r], first + r, base);

    i64 words = ceil_div(visible, OPERAND_VALUES), v = 0;
    auto add = [&](auto width) {
      for (; v + width <= value_vectors; v += width)
        multiply<R, width, TILE_WORDS, 1, true>(sums + first * value_vectors + v, value_vectors,
            weights[0], values + v / 4 * TILE_WORDS * SPAN + v % 4 * LANES, words);
    };
    add(std::integral_constant<int, V>());
    if constexpr (V > 2) add(std::integral_constant<int, 2>());
    add(std::integral_constant<int, 1>());
  }

  // Turns one query's scores into weights, and brings its running softmax up to date.
  INLINE void soften(Word* weights, Floats* scores, i64 query, i64 base) {
    constexpr int VECTORS = TILE / LANES;
    const float scale = op.scale * LOG2_E;
    i64 from = first_visible(op, positions[query]) - base, to = positions[query] + 1 - base;
    if (from > 0 || to < TILE) {
      for (int v = 0; v < VECTORS; v++) {
        Ints key = lane_numbers() + v * LANES;
        scores[v] = (key >= int32_t(from)) & (key < int32_t(to)) ? scores[v] : splat(-INFINITY);
      }
    }
    Floats top = scores[0];
    UNROLL for (int v = 1; v < VECTORS; v++) top = max(top, scores[v]);
    top *= scale;
    if (any_above(top, splat(peaks[query] + HEADROOM))) {
      float peak = largest(top);
      Floats shrink = exp2(splat(peaks[query] - peak));
      peaks[query] = peak;
      masses[query] *= shrink;
      for (i64 v = 0; v < value_vectors; v++) sums[query * value_vectors + v] *= shrink;
    }
    Floats mass = masses[query], shift = splat(-peaks[query]);
    UNROLL for (int v = 0; v < VECTORS; v += OPERAND_VALUES) {
      Floats powers[OPERAND_VALUES];
      UNROLL for (int i = 0; i < OPERAND_VALUES; i++) {
        powers[i] = exp2<OPERAND_VALUES == 2>(fma(scores[v + i], splat(scale), shift));
        mass += powers[i];
      }
      store(weights + v / OPERAND_VALUES * LANES, to_operands(powers));
    }
    masses[query] = mass;
  }
};

inline void run(Context& context, const AttentionOp& op, i64 tokens, const Step* step) {
  check_rows(op, *step);
  write_kv(context, op, tokens, *step);

  // A task packs each tile once for all its queries, so tasks are as large as keeps all threads
  // busy and their sums in the L2 cache.
  i64 group_size = op.heads / step->kv_heads, threads = context.pool.size();
  i64 most = std::clamp<i64>(49152 / step->width, 48, 384);
  if (threads > 1) most = std::min(most, std::max(ceil_div(tokens * op.heads, 4 * threads),
                                                  std::min<i64>(group_size, 6)));
  most = round_up(most, 6);
  std::vector<AttentionTask> tasks;
  for (i64 row = 0; row < step->row_count; row++) {
    i64 queries = step->rows[row].count * group_size;
    for (i64 head = 0; head < step->kv_heads; head++)
      for (i64 end = queries; end > 0; end = (end - 1) / most * most) {  // the dearest first
        i64 first = (end - 1) / most * most;
        tasks.push_back({row, head, first, end - first});
      }
  }
  i64 count = tasks.size(), bytes = Attention(op, *step, most, nullptr).scratch_bytes;
  context.pool.run(count, bytes, [&](i64 index, Worker& worker) {
    Attention attention(op, *step, tasks[index].count, worker.scratch.as<char>());
    attention.run(tasks[index], tasks[std::min(index + 1, count - 1)]);
  });
}
