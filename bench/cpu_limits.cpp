// Prints, as JSON, how fast this machine reads memory and multiplies 8-bit integers: the ceilings for cpu_speed.py.
// Each is the best of several tries, on the threads that the engine would use.
//
//   cpu_limits [THREADS]
#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <functional>
#include <stdexcept>
#include <string>

#include "base/thread_pool.h"
#include "cpu/cpu_device.h"
#include "cpu/memory.h"

namespace {

using tailrace::ThreadPool;

/// Of `work` on every thread at once.
double best_seconds(ThreadPool& pool, const std::function<void(int)>& work) {
  double best = 1e30;
  for (int attempt = 0; attempt < 3; ++attempt) {
    const auto start = std::chrono::steady_clock::now();
    pool.for_each(pool.threads(), [&](int task, int /*thread*/) { work(task); });
    best = std::min(best, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return best;
}

double bytes_a_second(ThreadPool& pool) {
  constexpr std::size_t kLine = 64;
  const std::size_t share = (std::size_t{2} << 30U) / pool.threads() / 4096 * 4096;
  const tailrace::Buffer memory = tailrace::cpu::allocate_pages(share * pool.threads());
  pool.for_each(pool.threads(), [&](int task, int /*thread*/) { std::memset(memory.get() + task * share, 1, share); });
  double best = 1e30;
  // Processors differ in how many streams at once keep the most reads under way.
  for (const std::size_t streams : {1, 2, 4, 8}) {
    best = std::min(best, best_seconds(pool, [&](int task) {
                      const volatile std::byte* start = memory.get() + task * share;
                      const std::size_t length = share / streams;
                      for (std::size_t at = 0; at < length; at += kLine) {
                        for (std::size_t i = at; i < share; i += length)
                          [[maybe_unused]] const std::byte read = start[i];
                      }
                    }));
  }
  return static_cast<double>(share) * pool.threads() / best;
}

double products_a_second(ThreadPool& pool, const std::string& path) {
  constexpr int kRounds = 10'000'000;
  // Enough independent sums to hide any latency.
  constexpr double kSums = 12;
  const auto rate = [&](int products, const auto& round) {
    return kRounds * kSums * products * pool.threads() / best_seconds(pool, [&](int /*task*/) {
             for (int i = 0; i < kRounds; ++i) round();
           });
  };
#if defined(__x86_64__)
#define TAILRACE_FOR_EACH_SUM(text)                                                                                    \
  asm volatile(".irp sum,0,1,2,3,4,5,6,7,8,9,10,11\n" text "\n.endr" ::                                                \
                   : "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11", \
                     "xmm12")
  if (path == "avx512") return rate(64, [] { TAILRACE_FOR_EACH_SUM("vpdpbusd %%zmm13, %%zmm13, %%zmm\\sum"); });
  if (path == "avx2") {
    return rate(32, [] {
      TAILRACE_FOR_EACH_SUM("vpmaddubsw %%ymm13, %%ymm13, %%ymm12\nvpaddw %%ymm12, %%ymm\\sum, %%ymm\\sum");
    });
  }
#elif defined(__aarch64__)
  if (path == "neon") {
    return rate(16, [] {
      asm volatile(
          ".arch_extension dotprod\n.irp sum,16,17,18,19,20,21,22,23,24,25,26,27\n"
          "sdot v\\sum\\().4s, v0.16b, v0.16b\n.endr" ::
              : "v16", "v17", "v18", "v19", "v20", "v21", "v22", "v23", "v24", "v25", "v26", "v27");
    });
  }
#endif
  throw std::runtime_error("This processor runs only the plain kernels, which have no limit to measure.");
}

}  // namespace

int main(int argc, char** argv) try {
  ThreadPool pool(argc > 1 ? std::stoi(argv[1]) : tailrace::cpu::default_thread_count());
  const double bytes = bytes_a_second(pool);
  const double products = products_a_second(pool, tailrace::cpu::kernel_paths().front());
  std::printf("{\"bytes\": %.4g, \"products\": %.4g}\n", bytes, products);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
