#pragma once

#include "ops.h"

struct SelectOp {
  View y;
};

inline void run(Context&, const SelectOp&, i64, const Batch*) { throw std::logic_error("no such op"); }
