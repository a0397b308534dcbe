// What all the records of native/ share. Every field takes eight bytes.
#pragma once

#include "pool.h"

struct Context {
  Pool pool;
  bool vnni;
  Scratch shared;
  Context(int threads, bool vnni) : pool(threads), vnni(vnni) {}
};

struct View {
  float* data;  // null where an argument is absent
  i64 stride;
  float* operator[](i64 row) const { return data + row * stride; }
};

struct Norm {
  const float* weight;  // null for none
  i64 width;
  double eps;
};

struct Row {
  i64 first, start, count;
};

struct Batch {
  char* cache;
  i64 blocks, kv_heads, layers, planes, block_size, row_bytes, fp8;
  const int32_t* tokens;
  const Row* rows;
  const int32_t* tables;
  const i64* table_starts;
  const int32_t* states;
  i64 row_count, groups, state_blocks;

  i64 unit_bytes() const { return layers * planes * block_size * row_bytes; }
  char* unit(i64 block, i64 head) const { return cache + (block * kv_heads + head) * unit_bytes(); }
};

enum Kind : i64 { EMBED, LINEAR, LINEAR_HEADS, RMS_NORM, ATTENTION, EXPERTS, SELECT, GATE, DELTA };
