#pragma once

#include "cpu/wide_attention.h"

namespace tailrace::cpu {

/// A unit holds a row of floats for each token.
class PlainWideOps final : public HostWideOps {
 public:
  using HostWideOps::HostWideOps;

 private:
  void store(const WideHead& head, int token, const float* key, const float* value, int thread) const override;
  void attend_run(const WideHead& head, std::span<const WideQuery> queries, int thread) const override;
};

}  // namespace tailrace::cpu
