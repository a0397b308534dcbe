// What a kernel set exports. This file is compiled once per set, each time with that set's flags.

#include <string>

#include "attention.h"
#include "experts.h"
#include "probes.h"
#include "recurrence.h"
#include "sparse.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#define EXPORT extern "C" __attribute__((visibility("default")))

struct Record {
  void (*run)(Context&, const char*, i64, const Batch*);
  i64 bytes;
};

template <class Op>
static constexpr Record RECORD = {
    [](Context& context, const char* op, i64 tokens, const Batch* batch) {
      run(context, load<Op>(op), tokens, batch);
    },
    sizeof(Kind) + sizeof(Op)};

static constexpr Record BY_KIND[] = {RECORD<EmbedOp>,   RECORD<LinearOp>,    RECORD<LinearHeadsOp>,
                                     RECORD<RmsNormOp>, RECORD<AttentionOp>, RECORD<ExpertsOp>,
                                     RECORD<SelectOp>,  RECORD<GateOp>,      RECORD<DeltaOp>};

// The weights of the first matmul from `at` on.
static Pieces first_weights(const char* at, const char* end) {
  for (; at < end; at += BY_KIND[load<Kind>(at)].bytes)
    if (load<Kind>(at) == LINEAR) return panels_of(load<LinearOp>(at + sizeof(Kind)).matrix);
  return {};
}

EXPORT i64 kernels_lanes() { return LANES; }

#if defined(TWELVE_BITS)
EXPORT i64 kernels_most_compressed(i64 inputs) { return TwelveBits(inputs).most_panel_bytes(); }

// Appends `count` panels of `size` bytes at data + starts[0], and fills in the next starts.
EXPORT void kernels_compress(char* data, i64* starts, const char* panels, i64 count, i64 size,
                             i64 inputs) {
  const TwelveBits format(inputs);
  for (i64 panel = 0; panel < count; panel++, panels += size)
    starts[panel + 1] = format.write(data + starts[panel], (const bf16*)panels) - data;
}
#endif

// Linux lets a process use the matrix registers only once it has asked, and only from 5.16 on.
EXPORT bool kernels_request_amx() {
#if defined(__x86_64__) && defined(__linux__)
  constexpr int REQUEST_PERMISSION = 0x1023, TILE_DATA = 18;
  return syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
#else
  return false;
#endif
}

// Python calls this in the portable library, to learn which others it may load.
EXPORT bool kernels_cpu_has([[maybe_unused]] const char* feature) {
#if defined(__x86_64__)
  std::string name = feature;
  unsigned eax = 0, edx = 0, unused;
  __get_cpuid_count(7, 0, &unused, &unused, &unused, &edx);
  __get_cpuid_count(7, 1, &eax, &unused, &unused, &unused);
  bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (name == "avx2") return avx2;
  if (name == "avx_vnni") return avx2 && eax >> 4 & 1;
  if (name == "avx512") return avx512;
  if (name == "avx512_vnni") return avx512 && __builtin_cpu_supports("avx512vnni");
  bool bf16 = avx512 && eax >> 5 & 1;
  if (name == "avx512_bf16") return bf16;
  if (name == "amx") return bf16 && edx >> 22 & 1;
#endif
  return false;
}

// Returns null if the threads cannot be started.
EXPORT Context* kernels_open(i64 threads, bool vnni) {
  if (HAS_AMX) kernels_request_amx();
  try {
    return new Context(threads, vnni);
  } catch (const std::exception&) {
    return nullptr;
  }
}

EXPORT void kernels_close(Context* context) { delete context; }

// Runs a program: a list of records, each preceded by its Kind. Returns null or an error message.
EXPORT const char* kernels_run(Context* context, const char* program, i64 bytes, i64 tokens,
                               const Batch* batch) {
  [[maybe_unused]] FloatMode mode;
  try {
    for (const char *at = program, *end = program + bytes; tokens > 0 && at < end;) {
      const Record& record = BY_KIND[load<Kind>(at)];
      context->pool.upcoming = first_weights(at + record.bytes, end);
      record.run(*context, at + sizeof(Kind), tokens, batch);
      at += record.bytes;
    }
    return nullptr;
  } catch (const std::exception& error) {
    static thread_local std::string message;
    return (message = error.what()).c_str();
  }
}

EXPORT i64 kernels_spin(Context* context, i64 rounds, bool int8) {
  [[maybe_unused]] FloatMode mode;
  return spin_arithmetic(*context, rounds, int8);
}

EXPORT i64 kernels_read(Context* context, const char* data, i64 bytes, i64 streams, i64 ahead) {
  return read_memory(context->pool, data, bytes, streams, ahead);
}
