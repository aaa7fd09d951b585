#pragma once

#include <cstdint>

#include "cuda/gpu_queue.h"
#include "device/grid.h"

namespace tailrace::cuda {

class GpuGridOps final : public GridOps {
 public:
  explicit GpuGridOps(GpuQueue& queue) : queue_(queue) {}

  void cut_patches(const std::uint8_t* pixels, const PatchGrid& grid, const PatchFormat& format, int first_row,
                   const Rows& patches) override;
  void apply_rope(const Rows& qkv, const GridRope& rope) override;
  void add_positions(const Vector& table, int side, const PatchGrid& grid, int first_row, const Rows& rows) override;
  void add_axis_positions(const Vector& table, int entries, const PatchGrid& grid, int first_row,
                          const Rows& rows) override;
  void normalize_heads(const Rows& qkv, int heads, int dimensions, const Norm& queries, const Norm& keys) override;
  void clamp(const Rows& input, const Bounds& bounds, const Rows& output, int first_column) override;
  void apply_gates(const Rows& gates, Activation activation, const Rows& rows) override;
  void pool(const Rows& input, const PatchPooling& pooling, const Rows& output) override;
  void add_features(const BatchRow* rows, int first_row, const Rows& features, const Rows& residual) override;

 private:
  GpuQueue& queue_;
};

}  // namespace tailrace::cuda
