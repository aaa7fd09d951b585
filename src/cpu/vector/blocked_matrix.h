#pragma once

#include <vector>

#include "cpu/vector/kernels.h"
#include "cpu/weights.h"
#include "device/device.h"

namespace tailrace::cpu {

/// A matrix cut into the blocks that the product kernels take. Dense weights stay in their mapped file; AWQ weights
/// are copied so that each output's nibbles form a row.
class BlockedMatrix final : public MappedMatrix {
 public:
  /// A run of the product's outputs.
  struct Columns {
    int first = 0;
    WeightBlock block;
    /// For a gated matrix, whose `block` is the gate's.
    WeightBlock up;
  };

  BlockedMatrix(const MatrixSource& source, int block_outputs) : MappedMatrix(source), block_outputs_(block_outputs) {}

  std::size_t resident_bytes() const override;
  void load(FloatReader& floats, ThreadPool& pool) override;

  bool is_awq() const { return slices().front().stored->format != WeightFormat::dense; }
  const std::vector<Columns>& columns() const { return columns_; }

 private:
  std::size_t groups() const { return inputs() / source().group_size(); }
  std::size_t stacked_outputs() const { return static_cast<std::size_t>(outputs()) * (gated() ? 2 : 1); }
  std::uint32_t* nibbles_of(std::size_t stacked_output) const;
  GroupScale* scales_of(std::size_t stacked_output) const;

  void repack(const MatrixSlice& slice, int first_stacked_output, ThreadPool& pool);
  /// As many outputs as a block holds, or as their slice has left.
  WeightBlock block_at(int stacked_output) const;

  int block_outputs_;
  Buffer repacked_;
  std::vector<Columns> columns_;
};

}  // namespace tailrace::cpu
