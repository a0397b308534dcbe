// The records that native/attention.py writes, field for field.
#pragma once

#include "ops.h"

struct Rope {
  const float *cos, *sin;
  i64 positions, pairs, interleaved, leading;
};

// Where a layer's rows lie in the paged cache.
struct Place {
  i64 group, slot;
};

struct AttentionOp {
  View y, q, k, v, chosen;
  Norm q_norm, k_norm;
  Rope rope;
  Place place;
  const float *sinks, *query_gains;  // null for none
  i64 gain_span, heads, width, value_width;
  i64 window, top_k;  // 0 for none
  i64 blank_bytes;    // to be zeroed at the end of each row
  double scale;
};

// With k, it writes the index keys. With q and weights, it chooses tokens.
struct SelectOp {
  View y, q, k, weights;
  Norm k_norm;
  Rope rope;
  Place place;
  const float* k_bias;
  i64 heads, top_k;
  i64 offset;  // of the index key in a row, in bytes
};
