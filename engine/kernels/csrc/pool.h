// The compute threads. Which thread runs a task never changes its result.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#if defined(__linux__)
#include <sched.h>
#endif

#include "head_start.h"

// Memory that is reused from op to op, and grows to the largest op's need.
class Scratch {
  struct alignas(CACHE_LINE) Line { char bytes[CACHE_LINE]; };
  std::vector<Line> lines;

 public:
  void reserve(i64 bytes) {
    if (ceil_div(bytes, CACHE_LINE) > i64(lines.size()))
      lines = std::vector<Line>(ceil_div(bytes, CACHE_LINE));
  }
  template <class T>
  T* as() { return reinterpret_cast<T*>(lines.data()); }
};

struct alignas(CACHE_LINE) Worker {
  // This thread's range of tasks. Idle threads steal from the back, which it has not prefetched.
  std::atomic<i64> left{0}, back{0};
  i64 front = 0, end = 0;
  alignas(CACHE_LINE) Scratch scratch;
  HeadStart head_start;
  i64 holds = -1;  // for a job to note what it left in the scratch
  std::atomic<int> core{-1};  // where it last ran
};

// The caller works too, and waits only for threads that have joined the job. So a thread that is
// asleep or has no core delays nothing.
class Pool {
 public:
  explicit Pool(int size) : workers(size) {
    try {
      for (int index = 1; index < size; index++) threads.emplace_back([=] { serve(index); });
    } catch (...) {
      stop();
      throw;
    }
  }
  ~Pool() { stop(); }

  i64 size() const { return workers.size(); }

  // What a later job will read. Threads fetch their shares of it while they wait.
  Pieces upcoming;

  // Calls body(task, worker) once for each task. The body must not throw.
  template <class Body>
  void run(i64 tasks, i64 scratch_bytes, Body body) {
    i64 team = tasks > 1 ? size() : 1;
    for (i64 index = 0; index < team; index++) {
      Worker& worker = workers[index];
      worker.scratch.reserve(scratch_bytes);
      worker.holds = -1;
      worker.front = ceil_div(tasks * index, team);
      worker.end = ceil_div(tasks * (index + 1), team);
      worker.back.store(worker.end, std::memory_order_relaxed);
      worker.left.store(worker.end - worker.front, std::memory_order_relaxed);
    }
    if (team == 1) {
      for (i64 task = 0; task < tasks; task++) body(task, workers[0]);
      return;
    }
    note_core(0);
    job = &body;
    call = [](void* job, i64 task, Worker& worker) { (*static_cast<Body*>(job))(task, worker); };
    epoch++;
    if (sleepers) wake();
    work(0);
    epoch++;
    for (int spins = 0; joined;)
      if (!workers[0].head_start.advance()) relax(spins++);
  }

 private:
  // Long enough to bridge the gap between two steps.
  static constexpr std::chrono::microseconds STAY_AWAKE{500};
  static constexpr std::chrono::milliseconds SPREAD_EVERY{10};

  std::vector<Worker> workers;
  std::vector<std::thread> threads;
  std::mutex mutex;
  std::condition_variable woken;
  std::atomic<bool> stopping{false};
  std::atomic<int> sleepers{0};
  alignas(CACHE_LINE) std::atomic<uint64_t> epoch{0};  // odd while a job is open
  std::atomic<int> joined{0};
  void* job = nullptr;
  void (*call)(void*, i64, Worker&) = nullptr;

  // After a few microseconds, waiting gives the core to whoever else wants it.
  static void relax(int spins) { spins < 256 ? spin_hint() : std::this_thread::yield(); }

  void wake() {
    std::lock_guard<std::mutex> lock(mutex);
    woken.notify_all();
  }

  void stop() {
    stopping = true;
    wake();
    for (std::thread& thread : threads) thread.join();
  }

  void note_core([[maybe_unused]] int self) {
#if defined(__linux__)
    workers[self].core.store(sched_getcpu(), std::memory_order_relaxed);
#endif
  }

  // Linux may wake a thread on its waker's core and leave it there for seconds, since a thread that
  // yields seems to need little time. So the thread moves to another core, and then unpins itself.
  void spread([[maybe_unused]] int self) {
#if defined(__linux__)
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed)) return;
    cpu_set_t vacant = allowed;
    for (int other = 0; other < size(); other++)
      if (int core = workers[other].core; other != self && core >= 0) CPU_CLR(core, &vacant);
    if (CPU_COUNT(&vacant) && !CPU_ISSET(sched_getcpu(), &vacant) &&
        !sched_setaffinity(0, sizeof vacant, &vacant))
      sched_setaffinity(0, sizeof allowed, &allowed);
    note_core(self);
#endif
  }

  void work(int self) {
    auto share = [&](i64 index) { return upcoming[ceil_div(upcoming.count * index, size())]; };
    workers[self].head_start.aim(share(self), share(self + 1) - share(self));
    for (i64 offset = 0; offset < size(); offset++) {
      Worker& owner = workers[(self + offset) % size()];
      while (owner.left.load(std::memory_order_relaxed) > 0 &&
             owner.left.fetch_sub(1, std::memory_order_relaxed) > 0)
        call(job, offset ? --owner.back : owner.front++, workers[self]);
    }
  }

  void serve(int self) {
    [[maybe_unused]] FloatMode mode;
    using Clock = std::chrono::steady_clock;
    Clock::time_point next_spread;
    for (uint64_t seen = 0; !stopping;) {
      auto changed = [&] { return epoch != seen || stopping; };
      while (!changed() && workers[self].head_start.advance()) continue;
      auto now = Clock::now(), bedtime = now + STAY_AWAKE;
      for (int spins = 0; !changed(); spins++) {
        relax(spins);
        if (spins % 16 == 15 && (now = Clock::now()) > bedtime) {
          std::unique_lock<std::mutex> lock(mutex);
          sleepers++;
          woken.wait(lock, changed);
          sleepers--;
          now = Clock::now();
        }
      }
      if (now >= next_spread) spread(self), next_spread = now + SPREAD_EVERY;
      seen = epoch;
      if (seen % 2 == 0) continue;
      joined++;
      if (epoch == seen) work(self);  // else the job closed first, and its fields may be changing
      joined--;
    }
  }
};
