#pragma once

#include "cuda/gpu_queue.h"
#include "cuda/libraries.h"
#include "device/encoder.h"

namespace tailrace::cuda {

class GpuEncoderOps final : public EncoderOps {
 public:
  explicit GpuEncoderOps(GpuQueue& queue) : queue_(queue) {}

  void add_places(const Vector& positions, const Vector& types, const BatchRow* rows, const PackedTexts& texts,
                  const Rows& residual) override;
  void add_and_normalize(const Rows& term, const Norm& norm, const Rows& residual, const Rows& rounded) override;
  void attend(const Rows& qkv, const PackedTexts& texts, int heads, const Rows& output) override;
  void pool(const Rows& rows, const PackedTexts& texts, Pooling pooling, const Rows& pooled, int first_column) override;
  void project(const Rows& input, const HeadLayer& layer, const Rows& output) override;

 private:
  GpuQueue& queue_;
  TensorMaps tensor_maps_;
};

}  // namespace tailrace::cuda
