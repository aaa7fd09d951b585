#pragma once

#include <cstddef>

#include "base/thread_pool.h"
#include "device/common/arena.h"
#include "device/experts.h"

namespace tailrace::cpu {

/// Sorts rows by expert and gives them to the device's own `linear`, so it serves every kernel path.
class HostExperts final : public ExpertOps {
 public:
  HostExperts(Device& device, ThreadPool& pool) : device_(device), pool_(pool) {}

  static std::size_t scratch_bytes(const Needs& needs);
  void reserve(const Needs& needs);

  void mix(const Rows& residual, const ExpertSet& set, const MixOptions& options) override;
  void log_routes(const Batch& batch, const ExpertSet& set, const Rows& scores, const RouteLog& log,
                  int first_column) override;

 private:
  Device& device_;
  ThreadPool& pool_;
  Buffer memory_;
  Arena scratch_;
};

}  // namespace tailrace::cpu
