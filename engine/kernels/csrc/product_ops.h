// The records that native/products.py writes, field for field.
#pragma once

#include "ops.h"

enum Activation : i64 { NO_ACTIVATION, SILU, GELU_TANH, CLAMPED_SWIGLU };
enum Encoding : i64 { NO_CODES, FP8_CODES, INT8_CODES, FP4_CODES, INT4_CODES };
enum ScaleType : i64 { FLOAT32_SCALES, BF16_SCALES, FLOAT16_SCALES, E8M0_SCALES };

struct Matrix {
  const char* data;     // see formats.h, or groups.h for codes
  const float* scales;  // per packed output; null unless float weights were rounded to int8
  const float* bias;    // [count][outputs], or [count][gate and up][outputs]
  const int32_t* order;  // [count][columns]: the input behind each column, or -1; null for none
  const i64* starts;    // of the panels of twelve_bits.h, which differ in size; else null
  i64 outputs, inputs, columns, count;
  Activation activation;
  Encoding encoding;
  ScaleType scale_type;
  i64 group, has_zeros;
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
  i64 experts, first;  // of all the experts, the stacks hold those from `first` on
  i64 top_k, sigmoid, groups, top_groups, group_top, normalize;
  double scale;
};
