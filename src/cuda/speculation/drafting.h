#pragma once

#include "cuda/attention/attention.h"
#include "cuda/gpu_queue.h"
#include "device/drafting.h"

namespace tailrace::cuda {

class GpuDraftOps final : public DraftOps {
 public:
  GpuDraftOps(GpuQueue& queue, Attention& attention) : queue_(queue), attention_(attention) {}

  void place_columns(const Rows& input, const Rows& output, int first_column) override;
  void shift_tokens(const Batch& batch, const SlotStep& step, BatchRow* rows) override;
  void write_cache(const Rows& keys_and_values, const Batch& batch, KvCache& cache, const PagedLayer& layer,
                   const Rope& rope) override;
  void begin_pass(const Batch& batch, const SlotStep& step, const DraftPass& pass) override;
  void convolve(const Rows& input, const Convolution& convolution, const Rows& output) override;
  void choose(const SlotStep& step, const DraftChoice& choice) override;
  void adopt(const SlotStep& step, const Rows& drafts, int count, int overruling_match) override;

 private:
  Launcher& launcher() const {
    queue_.select();
    return queue_.launcher();
  }

  GpuQueue& queue_;
  Attention& attention_;
};

}  // namespace tailrace::cuda
