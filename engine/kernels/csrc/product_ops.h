// The records that native/products.py writes, field for field.
#pragma once

#include "ops.h"

enum Activation : i64 { NO_ACTIVATION, SILU, GELU_TANH };

struct Matrix {
  const Word* data;     // see formats.h
  const float* scales;  // per packed column; null unless int8
  const float* bias;
  i64 outputs, inputs, count;
  Activation activation;
};

struct EmbedOp {
  View y;
  Matrix matrix;
  double scale;
};

struct LinearOp {
  View y, x, residual;
  Matrix matrix;
  Norm norm;
};

struct LinearHeadsOp {
  View y, x;
  Matrix matrix;
  i64 rest;
};

struct RmsNormOp {
  View y, x, residual;
  Norm norm;
};

struct ExpertsOp {
  View y, x, logits, residual;
  Matrix gate_up, down;
  const float* bias;
  i64 top_k, sigmoid, groups, top_groups, group_top, normalize;
  double scale;
};
