// Paged attention, with the same arithmetic in prefill and in decode.
//
// A query walks its keys in tiles that start at multiples of TILE, with a running softmax for each
// SEGMENT of them. Keys that it may not see get a weight of exactly zero, and slots that no query
// of the task may see are never read. So its result depends on nothing but its own keys and values.
//
// Keys are numbered by their positions. Past top_k, a token of sparse attention has a list of
// keys of its own, which are numbered by their places in that list.
#pragma once

#include "attention_tasks.h"
#include "softmax.h"

namespace kv {

// A cursor over values where they lie in the cache, `offset` bytes from their keys.
template <class Type>
struct ValueRows {
  static constexpr int STEPS = 1, FETCHES = 1;
  const char* const* rows;
  i64 offset;
  INLINE Words at(int, int v, i64 count = 2 * LANES) const {
    return Type::values(rows, offset + v / 2 * 2 * LANES * Type::BYTES, v % 2, count);
  }
  INLINE void advance() { rows += OPERAND_VALUES; }
};

class Attention : public KeyTiles {
  // The softmax's reference point moves only when a score exceeds it by this power of two.
  static constexpr float HEADROOM = 6;
  // So few queries decode a tile as they multiply, since storing its operands would take longer.
  static constexpr int DIRECT_ROWS = std::min(ROWS, ACCUMULATORS / 3);

  static constexpr i64 TRANSLATED_KEYS = 512;

  using Scores = Floats[TILE_VECTORS];
  using Weights = Word[TILE_WORDS];

  const AttentionOp& op;
  const i64 group_size, value_vectors, value_offset;
  const i64 split;  // in fp8, the words of a key from here on have a second scale

  // These arrays lie in the thread's scratch memory.
  Word* values;    // [value_vectors / 4][TILE_WORDS][SPAN]
  Floats* room;    // [2][count] softmaxes: of the segments so far, and of this one
  i64* last_keys;  // [count]

  Softmax running{nullptr, 0};
  Scores key_scales[2], value_scales;

 public:
  Attention(const AttentionOp& op, const Batch& batch, i64 count, char* scratch)
      : KeyTiles(batch, op.width, count, scratch), op(op), group_size(op.heads / batch.kv_heads),
        value_vectors(vectors_of(op)), value_offset(Pages::value_offset(batch)),
        split(batch.fp8 && op.value_width < width ? op.value_width / OPERAND_VALUES : key_words) {
    carve(values, round_up(value_vectors, 4) * TILE_WORDS * LANES);
    carve(room, 2 * count * Softmax::size(value_vectors));
    carve(last_keys, count);
  }

  static i64 vectors_of(const AttentionOp& op) { return 2 * ceil_div(op.value_width, 2 * LANES); }

  // `following` is the task that this thread will most likely run next.
  void run(const AttentionTask& task, const AttentionTask& following, Softmax parts) {
    look_ahead(task, task.first_tile(), following);
    fetches.finish();
    set_queries(task);
    look_ahead(task, task.first_tile() + TILE, following);
    if (task.part >= 0) return read_segment(task, task.from, following, parts[task.part]);
    Softmax segment = Softmax(room, value_vectors)[task.count];
    write_outputs(task, [&](i64 index) {
      i64 from = std::max(task.from, (task.from / SEGMENT + index) * SEGMENT);
      read_segment(task, from, following, segment);
      return segment;
    });
  }

  // Ends a task whose segments were tasks of their own.
  void merge(const AttentionTask& task, Softmax parts) {
    write_outputs(task, [&](i64 index) { return parts[task.part + index * task.count]; });
  }

 private:
  // Calls visit(query, its token's place in the row, its head) for each query.
  template <class Visit>
  INLINE void for_queries(const AttentionTask& task, Visit visit) const {
    i64 token = task.first / group_size, member = task.first % group_size;
    for (i64 query = 0; query < task.count; query++) {
      visit(query, token, task.head * group_size + member);
      if (++member == group_size) member = 0, token++;
    }
  }

  void set_queries(const AttentionTask& task) {
    const Row& row = batch.rows[task.row];
    for_queries(task, [&](i64 query, i64 token, i64 own) {
      const i64 position = row.start + token;
      last_keys[query] = last_key(op, position);
      const float* q = op.q[row.first + token] + own * width;
      fetch_head(q + TOKENS_AHEAD * op.q.stride, width);
      prepare_head(head, q, width, op.q_norm, op.rope, position);
      if (op.query_gains) {
        float gain = op.query_gains[position / op.gain_span];
        for (i64 at = 0; at < width; at++) head[at] *= gain;
      }
      set_query(query);
    });
  }

  // segment(i) gives the queries' softmaxes over the task's segment number i.
  template <class Segment>
  INLINE void write_outputs(const AttentionTask& task, Segment segment) {
    const Softmax whole(room, value_vectors);
    for_queries(task, [&](i64 query, i64, i64 own) {
      whole[query].clear();
      if (op.sinks) whole[query].add_sink(op.sinks[own] * LOG2_E);
    });
    for (i64 index = 0; index < task.segments(); index++) {
      const Softmax part = segment(index);
      for (i64 query = 0; query < task.count; query++) whole[query].merge(part[query]);
    }
    for_queries(task, [&, first = batch.rows[task.row].first](i64 query, i64 token, i64 own) {
      float* y = op.y[first + token] + own * op.value_width;
      fetch_head(y + TOKENS_AHEAD * op.y.stride, op.value_width);
      whole[query].write(y, op.value_width, batch.fp8 ? BOOST : 1);
    });
  }

  void read_segment(const AttentionTask& task, i64 from, const AttentionTask& following,
                    Softmax into) {
    running = into;
    for (i64 query = 0; query < task.count; query++) running[query].clear();
    const i64 end = std::min(task.to, (from / SEGMENT + 1) * SEGMENT);
    for (i64 base = from / TILE * TILE; base < end; base += TILE) {
      look_ahead(task, base + 2 * TILE, following);
      const i64 listed = list_rows(task, base);
      if (batch.fp8) read_tile<Fp8Row>(task.count, base, listed);
      else read_tile<Bf16Row>(task.count, base, listed);
      fetches.finish();  // after a short tile
    }
  }

  template <class Type>
  INLINE void read_tile(i64 count, i64 base, i64 listed) {
    const bool whole = Type::BYTES * width % (4 * LANES) == 0 && op.value_width % (2 * LANES) == 0;
#if defined(AMX)
    listed = round_up(listed, 2 * amx::WORDS);
    whole ? pack<Type, false, true>(listed) : pack<Type, false, false>(listed);
    for (i64 first = 0; first < count; first += ATTENDING)
      attend_on_amx(first, std::min<i64>(ATTENDING, count - first), base);
#else
    if (whole && count <= DIRECT_ROWS) {
      pack<Type, true, true>(listed);
      return with_constant<DIRECT_ROWS>(count, [&](auto few) { attend<few, Type>(0, base); });
    }
    whole ? pack<Type, false, true>(listed) : pack<Type, false, false>(listed);
    for (i64 first = 0; first < count; first += ROWS)
      with_constant<ROWS>(count - first, [&](auto some) { attend<some, Decoded>(first, base); });
#endif
  }

  bool is_sparse(const AttentionTask& task) const {
    return op.top_k && batch.rows[task.row].start + task.first / group_size >= op.top_k;
  }

  // Calls visit(row) for these keys of a sparse task. A wrong list cannot leave the sequence.
  template <class Visit>
  void for_chosen(const AttentionTask& task, const Pages& pages, i64 from, i64 to, Visit visit) {
    const i64 token = task.first / group_size;
    const float* chosen = op.chosen[batch.rows[task.row].first + token];
    const float own = batch.rows[task.row].start + token;
    for (i64 key = from; key < to; key++)
      visit(pages.key(std::max(0.0f, std::min(own, chosen[key]))));
  }

  // Lists the tile at `base` for prefetching. Past the task's end, it goes on in the following one.
  void look_ahead(const AttentionTask& task, i64 base, const AttentionTask& following) {
    const i64 past = base - round_up(task.to, TILE);
    fetches.advance([&] {
      if (past < 0) list_fetches(task, base);
      else list_fetches(following, following.first_tile() + past);
    });
  }

  void list_fetches(const AttentionTask& task, i64 base) {
    Pages pages(op.place, batch, task.row, task.head);
    const i64 from = std::max(base, task.from), to = std::min(base + TILE, task.to);
    if (is_sparse(task)) {
      const i64 bytes = batch.fp8 ? scales_offset(width) + 8 : 2 * width;
      return for_chosen(task, pages, from, to, [&](const char* key) { fetches.add(key, bytes); });
    }
    // Each block lies in pages of its own. Their addresses are translated side by side if they are
    // asked for together.
    if (from == task.from || base % TRANSLATED_KEYS == 0)
      pages.for_runs(from, std::min(task.to, round_up(base + 1, TRANSLATED_KEYS)),
                     [](const char* key, i64) { prefetch_to_l2(key); });
    pages.for_runs(from, to, [&](const char* key, i64 count) {
      const i64 bytes = count * batch.row_bytes;
      const bool adjoin = bytes == value_offset;
      fetches.add(key, adjoin ? 2 * bytes : bytes);
      if (value_offset && !adjoin) fetches.add(key + value_offset, bytes);
    });
  }

  // Fills `rows`, and returns where those that are seen end.
  i64 list_rows(const AttentionTask& task, i64 base) {
    Pages pages(op.place, batch, task.row, task.head);
    const i64 from = std::max(base, task.from), to = std::min(base + TILE, task.to);
    const char** next = rows + (from - base);
    auto list = [&, row_bytes = batch.row_bytes](const char* key, i64 count = 1) {
      next = list_addresses(next, key, row_bytes, count);
    };
    if (is_sparse(task)) for_chosen(task, pages, from, to, list);
    else pages.for_runs(from, to, list);
    if (to - from < TILE) {
      std::fill(rows, rows + (from - base), next[-1]);
      std::fill(next, rows + TILE, next[-1]);
    }
    return to - base;
  }

  Word* value_at(i64 key, i64 column) const {
    return values + (column / SPAN * TILE_WORDS + key / OPERAND_VALUES) * SPAN + column % SPAN;
  }

  template <class Type>
  ValueRows<Type> value_rows(i64 key, i64 column) const {
    return {rows + key, value_offset + column * Type::BYTES};
  }

  // Makes operands with a key in each lane of `keys`, and a dimension in each lane of `values`.
  // RAW leaves the values in the cache. Scales are applied to scores and weights, so the operands
  // of fp8 are the codes' exact values.
  template <class Type, bool RAW, bool WHOLE>
  __attribute__((noinline)) void pack(i64 listed) {
    const i64 value_width = op.value_width;
    for (i64 first = 0; first < listed; first += LANES) {
      pack_keys<Type, RAW, WHOLE>(first);
      for (i64 at = 0; !RAW && at < value_width; at += 2 * LANES) {
        FetchList::Share ahead = fetches.take(PACK_FETCHES);
        const i64 left = WHOLE ? 2 * LANES : value_width - at;
        ValueRows<Type> from = value_rows<Type>(first, at);
        Word* out = value_at(first, at);
        UNROLL for (int i = 0; i < LANES; i += OPERAND_VALUES, out += SPAN, from.advance()) {
          Words even = from.at(0, 0, left), odd = from.at(0, 1, left);
          store(out, even);
          store(out + LANES, odd);
          if (i % (LANES / PACK_FETCHES) == 0) ahead.fetch();
        }
      }
    }
    if constexpr (std::is_same_v<Type, Fp8Row>) {
      const i64 scales = scales_offset(width);
      gather_scales(key_scales[0], scales);
      if (split < key_words) gather_scales(key_scales[1], scales + 4);
      gather_scales(value_scales, value_offset + scales);
    }
  }

  // Where the keys of a tile end that some of these queries see, or 0 if they see none.
  INLINE i64 visible_to(i64 first, i64 count, i64 base) const {
    if (first_visible(op.window, last_keys[first]) >= base + TILE) return 0;
    return std::clamp<i64>(last_keys[first + count - 1] + 1 - base, 0, TILE);
  }

#if defined(AMX)
  // As `attend`, for up to a register's rows of queries.
  __attribute__((noinline)) void attend_on_amx(i64 first, i64 count, i64 base) {
    const i64 visible = visible_to(first, count, base);
    if (!visible) return;

    Scores scores[2][ATTENDING];
    alignas(CACHE_LINE) Weights weights[ATTENDING];
    for (i64 part = 0, from = 0, to = split; from < to; part++, from = to, to = key_words)
      multiply_on_amx<4>(scores[part][0], queries + first * key_rows, key_rows, keys, from, to);
    if (batch.fp8) soften<true>(weights, scores[0], scores[1], first, count, base);
    else soften<false>(weights, scores[0], nullptr, first, count, base);

    const i64 words = round_up(ceil_div(visible, OPERAND_VALUES), amx::WORDS);
    const Softmax softmaxes = running[first];
    for (i64 v = 0; v < value_vectors; v += 4)
      with_constant<2>((value_vectors - v) / 2, [&](auto pairs) INLINE_LAMBDA {
        constexpr int V = 2 * pairs;
        Floats added[ATTENDING][V];  // a register stores all of its rows, also past `count`
        multiply_on_amx<V>(added[0], weights[0], TILE_WORDS, value_at(0, v * LANES), 0, words);
        for (i64 r = 0; r < count; r++)
          UNROLL for (int i = 0; i < V; i++) softmaxes[r].sums()[v + i] += added[r][i];
      });
  }
#endif

  // Takes R queries through a tile that was packed as Type.
  template <int R, class Type>
  __attribute__((noinline)) void attend(i64 first, i64 base) {
    constexpr bool DECODED = std::is_same_v<Type, Decoded>;
    constexpr int V = 4 * R <= ACCUMULATORS - (DECODED ? 0 : 4) ? 4 : 2;  // decoding needs some
    const i64 visible = visible_to(first, R, base);
    if (!visible) return;

    Scores scores[2][R];  // of the words before `split`, and of the rest
    alignas(CACHE_LINE) Weights weights[R];
    for (i64 part = 0, from = 0, to = split; from < to; part++, from = to, to = key_words)
      for (i64 key = 0; key < visible; key += V * LANES)
        multiply<R, V, false>(&scores[part][0][key / LANES], TILE_VECTORS,
                              queries + first * key_rows + from, key_rows,
                              packed_keys<Type>(key, from), to - from);
    if (batch.fp8) soften<true>(weights, scores[0], scores[1], first, R, base);
    else soften<false>(weights, scores[0], nullptr, first, R, base);

    const i64 words = ceil_div(visible, OPERAND_VALUES), stride = Softmax::size(value_vectors);
    i64 v = 0;
    auto add = [&](auto width) INLINE_LAMBDA {
      for (; v + width <= value_vectors; v += width) {
        Floats* sums = running[first].sums() + v;
        if constexpr (DECODED)
          multiply<R, width, true>(sums, stride, weights[0], TILE_WORDS,
                                   Packed<Decoded>{value_at(0, v * LANES)}, words);
        else
          multiply<R, width, true>(sums, stride, weights[0], TILE_WORDS,
                                   value_rows<Type>(0, v * LANES), words);
      }
    };
    add(std::integral_constant<int, V>());
    if constexpr (V > 2) add(std::integral_constant<int, 2>());
  }

  // Turns some queries' scores into weights, and brings their running softmaxes up to date.
  template <bool FP8>
  __attribute__((noinline)) void soften(Weights* weights, Scores* scores, const Scores* rest,
                                        i64 first, i64 count, i64 base) {
    if constexpr (FP8) {
      for (i64 r = 0; r < count; r++)
        UNROLL for (int v = 0; v < TILE_VECTORS; v++) scores[r][v] *= key_scales[0][v];
      for (i64 r = 0; split < key_words && r < count; r++)
        for (int v = 0; v < TILE_VECTORS; v++)
          scores[r][v] = fma(rest[r][v], key_scales[1][v], scores[r][v]);
    }
    const i64* last = last_keys + first;
    if (last[0] + 1 < base + TILE || first_visible(op.window, last[count - 1]) > base)
      for (i64 r = 0; r < count; r++)
        mask(scores[r], first_visible(op.window, last[r]) - base, last[r] + 1 - base);

    const Floats scale = splat(op.scale * LOG2_E);
    const Softmax softmaxes = running[first];
    for (i64 r = 0; r < count; r++) {
      const Softmax softmax = softmaxes[r];
      Floats top = scores[r][0];
      UNROLL for (int v = 1; v < TILE_VECTORS; v++) top = max(top, scores[r][v]);
      if (__builtin_expect(any_above(fma(top, scale, splat(-HEADROOM)), softmax.peak()), 0))
        softmax.raise_peak(largest(top * scale));
      Floats mass = softmax.mass(), shift = -softmax.peak();
      UNROLL for (int v = 0; v < TILE_VECTORS; v += OPERAND_VALUES) {
        Floats powers[OPERAND_VALUES];
        UNROLL for (int i = 0; i < OPERAND_VALUES; i++) {
          powers[i] = exp2<OPERAND_VALUES == 2>(fma(scores[r][v + i], scale, shift));
          mass += powers[i];
          if constexpr (FP8) powers[i] *= value_scales[v + i];
        }
        store(weights[r] + v / OPERAND_VALUES * LANES, to_operands(powers));
      }
      softmax.mass() = mass;
    }
  }

  static INLINE void mask(Scores& scores, int32_t from, int32_t to) {
    for (int v = 0; v < TILE_VECTORS; v++) {
      Ints key = lane_numbers() + v * LANES;
      scores[v] = (key >= from) & (key < to) ? scores[v] : splat(-INFINITY);
    }
  }
};

}  // namespace kv

inline void run(Context& context, const AttentionOp& op, i64 tokens, const Batch* batch) {
  using namespace kv;
  check_rows(op.place, op.rope, op.window, *batch);
  write_kv(context, op, tokens, *batch);
  const AttentionTasks plan(op, *batch, tokens, context.pool.size());
  const i64 vectors = Attention::vectors_of(op), count = plan.tasks.size();
  const i64 bytes = Attention(op, *batch, plan.most_queries, nullptr).scratch_bytes;
  context.shared.reserve(plan.parts * Softmax::size(vectors) * sizeof(Floats));
  const Softmax parts(context.shared.as<Floats>(), vectors);
  context.pool.run(count, bytes, [&](i64 index, Worker& worker) {
    const AttentionTask& task = plan.tasks[index];
    Attention(op, *batch, task.count, worker.scratch.as<char>())
        .run(task, plan.tasks[std::min(index + 1, count - 1)], parts);
  });
  context.pool.run(plan.merges.size(), bytes, [&](i64 index, Worker& worker) {
    const AttentionTask& task = plan.merges[index];
    Attention(op, *batch, task.count, worker.scratch.as<char>()).merge(task, parts);
  });
}
