#pragma once

#include <algorithm>
#include <cstddef>

#include "base/arithmetic.h"
#include "base/error.h"
#include "cpu/memory.h"

namespace tailrace::cpu {

/// An op's working memory, in floats: one part for all threads and one for each.
struct ScratchSize {
  std::size_t shared = 0;
  std::size_t per_thread = 0;

  std::size_t bytes(int threads) const { return sizeof(float) * (aligned(shared) + aligned(per_thread) * threads); }

  void cover(const ScratchSize& other) {
    shared = std::max(shared, other.shared);
    per_thread = std::max(per_thread, other.per_thread);
  }

  /// To whole cache lines.
  static std::size_t aligned(std::size_t floats) { return round_up(floats, 16); }
};

class Scratch {
 public:
  Scratch() = default;
  Scratch(const ScratchSize& size, int threads) : size_(size), memory_(allocate_pages(size.bytes(threads))) {}

  void check_holds(const ScratchSize& needed, const char* op, int rows) const {
    if (needed.shared > size_.shared || needed.per_thread > size_.per_thread) {
      throw DeviceError(concat("A step's ", op, " over ", rows, " rows is larger than the memory plan reserved for."));
    }
  }

  float* shared() const { return reinterpret_cast<float*>(memory_.get()); }
  float* of_thread(int thread) const {
    return shared() + ScratchSize::aligned(size_.shared) + ScratchSize::aligned(size_.per_thread) * thread;
  }

 private:
  ScratchSize size_;
  Buffer memory_;
};

}  // namespace tailrace::cpu
