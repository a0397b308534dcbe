// RMS normalization.
#pragma once

#include "product_ops.h"

constexpr i64 TOKENS_PER_TASK = 32;

// Calls body(token) for each token, for ops that do little with one.
template <class Body>
void for_tokens(Context& context, i64 tokens, Body body) {
  context.pool.run(ceil_div(tokens, TOKENS_PER_TASK), 0, [&](i64 task, Worker&) {
    i64 first = task * TOKENS_PER_TASK;
    for (i64 token = first; token < std::min(tokens, first + TOKENS_PER_TASK); token++) body(token);
  });
}

// Writes norm.width values; y may be x.
inline void normalize(float* y, const float* x, const Norm& norm) {
  i64 width = norm.width;
  Floats squares[4] = {};
  for (i64 at = 0; at < width; at += 4 * LANES) UNROLL for (int i = 0; i < 4; i++) {
    Floats v = load_some(x + at + i * LANES, width - at - i * LANES);
    squares[i] = fma(v, v, squares[i]);
  }
  float mean = total((squares[0] + squares[1]) + (squares[2] + squares[3])) / width;
  float factor = 1 / std::sqrt(mean + float(norm.eps));
  for (i64 at = 0; at < width; at += LANES) {
    i64 left = width - at;
    store_some(y + at, load_some(x + at, left) * factor * load_some(norm.weight + at, left), left);
  }
}

inline void run(Context& context, const RmsNormOp& op, i64 tokens, const Batch*) {
  for_tokens(context, tokens, [&](i64 token) {
    float* y = op.y[token];
    normalize(y, op.x[token], op.norm);
    if (op.residual.data)
      for (i64 at = 0; at < op.norm.width; at++) y[at] += op.residual[token][at];
  });
}
