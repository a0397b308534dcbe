// The gated delta rule, and the sigmoid gate. interface/recurrence.py says where a state lies.
//
// Tokens are taken one after another in prefill too, so chunks cannot change a result.
#pragma once

#include <stdexcept>

#include "norm.h"

constexpr i64 LINE_VALUES = 32, LINE_BYTES = LINE_VALUES * sizeof(float);

// The records that native/recurrence.py writes, field for field.
struct GateOp {
  View y, x, gates, residual;
  i64 width, gates_width;
};

struct DeltaOp {
  View y, qkv, z, b, a;
  Norm norm;
  const float *convolution, *rate, *step_bias;
  i64 slot, key_heads, values, key_dim, value_dim, taps;
  i64 key_tail, value_tail, value_lines, head_lines;
  double l2_eps;
};

INLINE Floats logistic(Floats x) { return 1 / (1 + exp2(x * -LOG2_E)); }

// log(1 + e^x), by the series of atanh. libm's last bit would differ between machines.
INLINE Floats softplus(Floats x) {
  Floats small = exp2(max(x, -x) * -LOG2_E), s = small / (2 + small), series{};
  UNROLL for (int power = 15; power > 0; power -= 2)
    series = fma(series, s * s, splat(2.0f / power));
  return fma(series, s, max(x, Floats{}));
}

inline void run(Context& context, const GateOp& op, i64 tokens, const Batch*) {
  for_tokens(context, tokens, [&](i64 token) {
    const float* gates = op.gates[token];
    Floats open = logistic(splat(gates[0]));
    for (i64 at = 0; at < op.width; at += LANES) {
      i64 left = op.width - at;
      if (op.gates_width > 1) open = logistic(load_some(gates + at, left));
      Floats y = load_some(op.x[token] + at, left) * open;
      if (op.residual.data) y += load_some(op.residual[token] + at, left);
      store_some(op.y[token] + at, y, left);
    }
  });
}

// One KV head's share of one row's state, from some line on.
class StateLines {
  const Batch* batch;
  const int32_t* block;
  i64 kv_head, per_unit, offset = 0;

 public:
  StateLines(const Batch& batch, i64 row, i64 kv_head)
      : batch(&batch), block(batch.states + row * batch.state_blocks), kv_head(kv_head),
        per_unit(batch.unit_bytes() / LINE_BYTES) {}

  StateLines operator+(i64 lines) const {
    StateLines later = *this;
    later.block += (offset + lines) / per_unit;
    later.offset = (offset + lines) % per_unit;
    return later;
  }

  // Calls visit(address, first, end) for each unit's share of the next `count` lines.
  template <class Visit>
  INLINE void for_runs(i64 count, Visit visit) const {
    const int32_t* next = block;
    for (i64 first = 0, skipped = offset; first < count; skipped = 0) {
      i64 end = std::min(count, first + per_unit - skipped);
      char* line = batch->unit(*next++, kv_head) + skipped * LINE_BYTES;
      visit(reinterpret_cast<float*>(line), first, end);
      first = end;
    }
  }
};

// Takes one row through one key head and its value heads, a tile of tokens at a time.
class DeltaRule {
  static constexpr i64 TILE = 64;
  static constexpr int VECTORS = 2;  // of columns at a time: their sums just hide an fma's latency

  const DeltaOp& op;
  i64 key_width, value_width;  // padded to whole strips
  // The tile's tokens, in the scratch. The outputs take the place of the values.
  float *decays, *betas, *queries, *keys, *values, *inputs;
  i64 first = 0, count = 0;

 public:
  DeltaRule(const DeltaOp& op, float* scratch)
      : op(op), key_width(round_up(op.key_dim, LINE_VALUES)),
        value_width(round_up(op.value_dim, LINE_VALUES)), decays(scratch), betas(decays + TILE),
        queries(betas + TILE), keys(queries + TILE * key_width), values(keys + TILE * key_width),
        inputs(values + TILE * value_width) {}

  static i64 scratch_bytes(const DeltaOp& op) {
    i64 widest = round_up(std::max(op.key_dim, op.value_dim), LINE_VALUES);
    return (2 * TILE + (4 * TILE + op.taps - 1) * widest) * sizeof(float);
  }

  void run(const Row& row, i64 key_head, StateLines state) {
    i64 all_keys = op.key_heads * op.key_dim, end = row.first + row.count;
    for (first = row.first; first < end; first += TILE) {
      count = std::min(TILE, end - first);
      convolve(queries, key_head * op.key_dim, op.key_dim, state);
      convolve(keys, all_keys + key_head * op.key_dim, op.key_dim, state + op.key_tail);
      set_length(queries, 1 / std::sqrt(float(op.key_dim)));
      set_length(keys, 1);
      for (i64 index = 0; index < op.values; index++) {
        i64 head = key_head * op.values + index;
        StateLines tail = state + (2 * op.key_tail + index * op.value_lines);
        convolve(values, 2 * all_keys + head * op.value_dim, op.value_dim, tail);
        read_gates(head);
        for (i64 column = 0; column < op.value_dim; column += VECTORS * LANES)
          advance(tail + (op.value_tail + column / LINE_VALUES * op.key_dim), column);
        write_outputs(head);
      }
    }
  }

 private:
  // silu of the causal convolution over `size` columns of qkv. The tail moves on past the tile.
  void convolve(float* y, i64 column, i64 size, StateLines tail) {
    i64 width = round_up(size, LINE_VALUES), taps = op.taps;
    i64 lines = (taps - 1) * width / LINE_VALUES;
    i64 channels = op.key_heads * (2 * op.key_dim + op.values * op.value_dim);
    tail.for_runs(lines, [&](float* line, i64 from, i64 to) {
      memcpy(inputs + from * LINE_VALUES, line, (to - from) * LINE_BYTES);
    });
    for (i64 token = 0; token < count; token++) {
      const float* x = op.qkv[first + token] + column;
      float* newest = inputs + (taps - 1 + token) * width;
      for (i64 at = 0; at < width; at += LANES) store(newest + at, load_some(x + at, size - at));
    }
    const float* weights = op.convolution + column;
    for (i64 token = 0; token < count; token++)
      for (i64 at = 0; at < width; at += LANES) {
        Floats sum{};
        for (i64 tap = 0; tap < taps; tap++)
          sum = fma(load(inputs + (token + tap) * width + at),
                    load_some(weights + tap * channels + at, size - at), sum);
        store(y + token * width + at, sum * logistic(sum));
      }
    tail.for_runs(lines, [&](float* line, i64 from, i64 to) {
      memcpy(line, inputs + count * width + from * LINE_VALUES, (to - from) * LINE_BYTES);
    });
  }

  void set_length(float* heads, float length) {
    for (float* x = heads; x < heads + count * key_width; x += key_width) {
      Floats squares{};
      for (i64 at = 0; at < key_width; at += LANES)
        squares = fma(load(x + at), load(x + at), squares);
      float factor = length / std::sqrt(total(squares) + float(op.l2_eps));
      for (i64 at = 0; at < key_width; at += LANES) store(x + at, load(x + at) * factor);
    }
  }

  void read_gates(i64 head) {
    for (i64 token = 0; token < count; token++) {
      decays[token] = op.a[first + token][head] + op.step_bias[head];
      betas[token] = op.b[first + token][head];
    }
    for (i64 at = 0; at < count; at += LANES) {
      store(decays + at, exp2(softplus(load(decays + at)) * (op.rate[head] * -LOG2_E)));
      store(betas + at, logistic(load(betas + at)));
    }
  }

  // Takes a few columns of S through the tile, while they stay in the L1 cache. One pass over them
  // adds a token, reads its output, and recalls what S holds for the next token's key.
  __attribute__((noinline)) void advance(StateLines strip, i64 column) {
    const i64 key_dim = op.key_dim, within = column % LINE_VALUES;
    Floats recalled[VECTORS] = {};
    strip.for_runs(key_dim, [&, k = keys](float* line, i64 i, i64 end) {
      for (line += within; i < end; i++, line += LINE_VALUES)
        UNROLL for (int c = 0; c < VECTORS; c++) {
          prefetch_to_l2(line + c * LANES + PAGE / sizeof(float));
          recalled[c] = fma(splat(k[i]), load(line + c * LANES), recalled[c]);
        }
    });
    for (i64 token = 0; token < count; token++) {
      const float *q = queries + token * key_width, *k = keys + token * key_width;
      const float* next_k = token + 1 < count ? k + key_width : k;
      float* v = values + token * value_width + column;
      Floats decay = splat(decays[token]), change[VECTORS], output[VECTORS] = {};
      UNROLL for (int c = 0; c < VECTORS; c++) {
        change[c] = (load(v + c * LANES) - decay * recalled[c]) * betas[token];
        recalled[c] = Floats{};
      }
      strip.for_runs(key_dim, [&](float* line, i64 i, i64 end) {
        line += within;
        _Pragma("GCC unroll 4") for (; i < end; i++, line += LINE_VALUES) {
          Floats key = splat(k[i]), query = splat(q[i]), next_key = splat(next_k[i]);
          UNROLL for (int c = 0; c < VECTORS; c++) {
            Floats s = fma(key, change[c], decay * load(line + c * LANES));
            store(line + c * LANES, s);
            output[c] = fma(query, s, output[c]);
            recalled[c] = fma(next_key, s, recalled[c]);
          }
        }
      });
      UNROLL for (int c = 0; c < VECTORS; c++) store(v + c * LANES, output[c]);
    }
  }

  void write_outputs(i64 head) {
    i64 size = op.value_dim;
    for (i64 token = 0; token < count; token++) {
      float *output = values + token * value_width, *y = op.y[first + token] + head * size;
      normalize(output, output, op.norm);
      for (i64 at = 0; at < size; at += LANES) {
        Floats z = load_some(op.z[first + token] + head * size + at, size - at);
        store_some(y + at, load(output + at) * (z * logistic(z)), size - at);
      }
    }
  }
};

// A wrong plan is an error, never a stray read or write.
inline void check_states(const Batch& batch, i64 lines) {
  if (lines > batch.state_blocks * (batch.unit_bytes() / LINE_BYTES))
    throw std::out_of_range("a row has too few blocks for its recurrent state");
  if (!std::all_of(batch.states, batch.states + batch.row_count * batch.state_blocks,
                   [&](int32_t block) { return 0 <= block && block < batch.blocks; }))
    throw std::out_of_range("a row's state needs a block that is not in the cache");
}

inline void clear_new_states(Context& context, const Batch& batch) {
  for (i64 row = 0; row < batch.row_count; row++)
    if (batch.rows[row].start == 0)
      context.pool.run(batch.state_blocks, 0, [&](i64 index, Worker&) {
        i64 block = batch.states[row * batch.state_blocks + index];
        memset(batch.unit(block, 0), 0, batch.kv_heads * batch.unit_bytes());
      });
}

inline void run(Context& context, const DeltaOp& op, i64, const Batch* batch) {
  i64 carried = op.key_heads / batch->kv_heads, rows = batch->row_count;
  check_states(*batch, (op.slot + 1) * carried * op.head_lines);
  if (op.slot == 0) clear_new_states(context, *batch);
  i64 bytes = DeltaRule::scratch_bytes(op);
  // Tasks go head by head, so that each thread's range has a share of the long rows.
  context.pool.run(op.key_heads * rows, bytes, [&](i64 task, Worker& worker) {
    i64 head = task / rows, row = task % rows;
    StateLines state(*batch, row, head / carried);
    DeltaRule(op, worker.scratch.as<float>())
        .run(batch->rows[row], head, state + (op.slot * carried + head % carried) * op.head_lines);
  });
}
