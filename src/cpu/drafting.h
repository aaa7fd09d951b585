#pragma once

#include "base/thread_pool.h"
#include "device/drafting.h"

namespace tailrace::cpu {

/// The kernel path's own device adds `write_cache`, since it owns the cache's layout.
class HostDraftOps : public DraftOps {
 public:
  void place_columns(const Rows& input, const Rows& output, int first_column) override;
  void shift_tokens(const Batch& batch, const SlotStep& step, BatchRow* rows) override;
  void begin_pass(const Batch& batch, const SlotStep& step, const DraftPass& pass) override;
  void convolve(const Rows& input, const Convolution& convolution, const Rows& output) override;
  void choose(const SlotStep& step, const DraftChoice& choice) override;
  void adopt(const SlotStep& step, const Rows& drafts, int count, int overruling_match) override;

 private:
  virtual ThreadPool& pool() = 0;
};

}  // namespace tailrace::cpu
