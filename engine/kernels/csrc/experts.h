// A mixture of experts: each token is routed alone, and each expert runs once over its tokens.
#pragma once

#include <numeric>

#include "matmul.h"

constexpr i64 ABSENT = -1;  // another rank holds the expert

struct Choice {
  i64 expert, row;  // the row of the grouped matmuls, or ABSENT
  float weight;
};

// Finds the first highest value, and marks it as taken. The index is valid even among NaNs.
inline i64 take_best(float* values, i64 count) {
  i64 best = std::max_element(values, values + count) - values;
  values[best] = -INFINITY;
  return best;
}

// The scratch holds four floats per expert.
inline void route(const ExpertsOp& op, const float* logits, Choice* choices, float* scratch) {
  i64 experts = op.experts, size = experts / op.groups;
  float *scores = scratch, *biased = scores + experts, *eligible = biased + experts;
  float *merits = eligible + experts, top = *std::max_element(logits, logits + experts);
  for (i64 at = 0; at < experts; at += LANES) {
    Floats x = load_some(logits + at, experts - at);
    Floats score = op.sigmoid ? 1 / (1 + exp2(x * -LOG2_E)) : exp2((x - top) * LOG2_E);
    store_some(scores + at, score, experts - at);
  }
  float sum = op.sigmoid ? 1 : std::accumulate(scores, scores + experts, 0.0f);
  for (i64 expert = 0; expert < experts; expert++) {
    scores[expert] /= sum;
    eligible[expert] = biased[expert] = scores[expert] + (op.bias ? op.bias[expert] : 0);
  }
  if (op.groups > 1) {
    for (i64 group = 0; group < op.groups; group++) {
      merits[group] = 0;
      for (i64 i = 0; i < std::min(op.group_top, size); i++)
        merits[group] += biased[group * size + take_best(eligible + group * size, size)];
    }
    std::fill_n(eligible, experts, -INFINITY);
    for (i64 i = 0; i < op.top_groups; i++) {
      i64 first = take_best(merits, op.groups) * size;
      std::copy_n(biased + first, size, eligible + first);
    }
  }
  float chosen = 1e-20f;
  for (i64 i = 0; i < op.top_k; i++) {
    i64 expert = take_best(eligible, experts);
    choices[i] = {expert, ABSENT, scores[expert]};
    chosen += scores[expert];
  }
  for (i64 i = 0; i < op.top_k; i++) choices[i].weight *= op.scale / (op.normalize ? chosen : 1);
}

inline void run(Context& context, const ExpertsOp& op, i64 tokens, const Batch*) {
  i64 experts = op.experts, rows = 0, width = op.down.outputs;
  std::vector<Choice> choices(tokens * op.top_k);
  context.pool.run(tokens, 4 * experts * sizeof(float), [&](i64 token, Worker& worker) {
    route(op, op.logits[token], &choices[token * op.top_k], worker.scratch.as<float>());
  });

  std::vector<i64> counts(experts), next(experts, ABSENT), sources(choices.size());
  std::vector<Slice> slices;
  for (const Choice& choice : choices) counts[choice.expert]++;
  for (i64 expert = op.first; expert < op.first + op.down.count; rows += counts[expert++]) {
    next[expert] = rows;
    if (counts[expert]) slices.push_back({expert - op.first, rows, counts[expert]});
  }
  for (i64 i = 0; i < tokens * op.top_k; i++) {
    if (next[choices[i].expert] == ABSENT) continue;
    choices[i].row = next[choices[i].expert]++;
    sources[choices[i].row] = i / op.top_k;
  }

  context.shared.reserve(rows * (op.gate_up.outputs + width) * sizeof(float));
  View inner{context.shared.as<float>(), op.gate_up.outputs}, outer{inner[rows], width};
  if (rows) {
    multiply(context, {{inner, op.x, {}, op.gate_up, {}}, slices, sources.data()});
    multiply(context, {{outer, inner, {}, op.down, {}}, slices});
  }

  // A token's experts are added in the order in which it chose them.
  for_tokens(context, tokens, [&](i64 token) {
    for (i64 at = 0; at < width; at += LANES) {
      Floats sum = op.residual.data ? load_some(op.residual[token] + at, width - at) : Floats{};
      for (i64 i = token * op.top_k; i < (token + 1) * op.top_k; i++) {
        if (choices[i].row == ABSENT) continue;
        sum = fma(load_some(outer[choices[i].row] + at, width - at), splat(choices[i].weight), sum);
      }
      store_some(op.y[token] + at, sum, width - at);
    }
  });
}
