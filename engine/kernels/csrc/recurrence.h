#pragma once

#include "ops.h"

struct GateOp {
  View y;
};

inline void run(Context&, const GateOp&, i64, const Batch*) { throw std::logic_error("no such op"); }

struct DeltaOp {
  View y;
};

inline void run(Context&, const DeltaOp&, i64, const Batch*) { throw std::logic_error("no such op"); }
