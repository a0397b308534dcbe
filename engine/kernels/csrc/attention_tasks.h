// How an attention op is shared among threads. No way of sharing it changes a result.
#pragma once

#include "key_tiles.h"

namespace kv {

// Keys are summed in segments that start at multiples of this, and those are then merged in order.
constexpr i64 SEGMENT = 1024;

// Some queries of one sequence that share a KV head and a list of keys, numbered token by token.
struct AttentionTask {
  i64 row, head, first, count;
  i64 from, to;  // the keys that it reads
  // If its queries' segments are tasks of their own: where this one's softmaxes wait for the merge.
  i64 part = -1;

  i64 first_tile() const { return from / TILE * TILE; }
  i64 segments() const { return ceil_div(to, SEGMENT) - from / SEGMENT; }
};

inline i64 last_key(const AttentionOp& op, i64 position) {
  return op.top_k ? std::min(position, op.top_k - 1) : position;
}

// A task reads each key once for all its queries, so large tasks are cheaper. A prompt is cut by
// its queries. A short row, which is bound by memory, is cut by its keys where that is needed.
class AttentionTasks {
  static constexpr i64 SHORT_ROW = 16, TASKS_PER_THREAD = 4;
  static constexpr i64 PART_VALUES = 16 << 20;  // the most that wait for a merge, roughly
  const AttentionOp& op;
  const Batch& batch;
  const i64 group_size;

 public:
  std::vector<AttentionTask> tasks;
  std::vector<AttentionTask> merges;  // each one's parts follow one another, segment by segment
  i64 most_queries = 0, parts = 0;

  AttentionTasks(const AttentionOp& op, const Batch& batch, i64 tokens, i64 threads)
      : op(op), batch(batch), group_size(op.heads / batch.kv_heads) {
    const i64 wanted = threads > 1 ? TASKS_PER_THREAD * threads : 1;
    const i64 cached = std::clamp<i64>(49152 / op.width, 48, 384);  // queries that fit in L2
    i64 keys = 0, segments = 0;
    for (i64 row = 0; row < batch.row_count; row++) {
      AttentionTask whole = task_of(row, 0, 0, batch.rows[row].count * group_size);
      keys += batch.kv_heads * (whole.to - whole.from);
      segments += batch.kv_heads * whole.segments();
    }
    for (i64 row = 0; row < batch.row_count; row++) {
      const i64 count = batch.rows[row].count;
      const i64 own_parts = count * op.heads * task_of(row, 0, 0, count * group_size).segments();
      const bool is_short = count <= SHORT_ROW && (parts + own_parts) * op.width <= PART_VALUES;
      i64 most = is_short ? ceil_div(count * group_size, ceil_div(threads, segments))
                          : ceil_div(tokens * op.heads, wanted);
      most = round_up(std::min(most, cached), ATTENDING);
      add_row(row, most, is_short ? keys / wanted : keys);
    }
  }

 private:
  AttentionTask task_of(i64 row, i64 head, i64 first, i64 count) const {
    i64 start = batch.rows[row].start, last = start + (first + count - 1) / group_size;
    i64 from = first_visible(op.window, start + first / group_size);
    return {row, head, first, count, from, last_key(op, last) + 1};
  }

  void add_row(i64 row, i64 most, i64 most_keys) {
    auto [_, start, count] = batch.rows[row];
    i64 dense = op.top_k ? std::clamp<i64>(op.top_k - start, 0, count) : count;
    for (i64 head = 0; head < batch.kv_heads; head++) {
      auto cut = [&](i64 from, i64 to) {  // the longest tasks first
        for (i64 first; to > from; to = first) {
          first = from + (to - from - 1) / most * most;
          add(task_of(row, head, first, to - first), most_keys);
        }
      };
      for (i64 token = dense; token < count; token++)
        cut(token * group_size, (token + 1) * group_size);
      cut(0, dense * group_size);
    }
  }

  void add(AttentionTask task, i64 most_keys) {
    most_queries = std::max(most_queries, task.count);
    if (task.to - task.from <= std::max(most_keys, SEGMENT)) return tasks.push_back(task);
    task.part = parts;
    merges.push_back(task);
    for (const i64 end = task.to; task.from < end; task.from = task.to, task.part = parts) {
      task.to = std::min(end, (task.from / SEGMENT + 1) * SEGMENT);
      tasks.push_back(task);
      parts += task.count;
    }
  }
};

}  // namespace kv
