// The records that native/attention.py writes, field for field.
#pragma once

#include "ops.h"

struct AttentionOp {
  View y, q, k, v;
  Norm q_norm, k_norm;
  const float *cos, *sin;
  i64 positions, pairs, interleaved;
  i64 heads, value_width, group, slot, window;
  double scale;
};
