#pragma once

#include <cstdint>

#include "base/thread_pool.h"
#include "device/grid.h"

namespace tailrace::cpu {

class HostGridOps final : public GridOps {
 public:
  explicit HostGridOps(ThreadPool& pool) : pool_(pool) {}

  void cut_patches(const std::uint8_t* pixels, const PatchGrid& grid, const PatchFormat& format, int first_row,
                   const Rows& patches) override;
  void apply_rope(const Rows& qkv, const GridRope& rope) override;

 private:
  ThreadPool& pool_;
};

}  // namespace tailrace::cpu
