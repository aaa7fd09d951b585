#pragma once

#include "base/thread_pool.h"
#include "device/encoder.h"

namespace tailrace::cpu {

class HostEncoderOps final : public EncoderOps {
 public:
  /// Norms and attention go through the device's own kernels.
  HostEncoderOps(Device& device, ThreadPool& pool) : device_(device), pool_(pool) {}

  void add_places(const Vector& positions, const Vector& types, const BatchRow* rows, const PackedTexts& texts,
                  const Rows& residual) override;
  void add_and_normalize(const Rows& term, const Norm& norm, const Rows& residual, const Rows& rounded) override;
  void attend(const Rows& qkv, const PackedTexts& texts, int heads, const Rows& output) override;
  void pool(const Rows& rows, const PackedTexts& texts, Pooling pooling, const Rows& pooled, int first_column) override;
  void project(const Rows& input, const HeadLayer& layer, const Rows& output) override;

 private:
  Device& device_;
  ThreadPool& pool_;
};

}  // namespace tailrace::cpu
