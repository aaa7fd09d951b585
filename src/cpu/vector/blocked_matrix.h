#pragma once

#include <bit>
#include <memory>
#include <string>
#include <vector>

#include "cpu/vector/kernels.h"
#include "cpu/weights.h"
#include "device/common/input_order.h"

namespace tailrace::cpu {

/// A matrix divided into the blocks that the GEMM kernels take. Dense and 8-bit weights stay in their mapped file.
/// 4-bit weights are packed as NibbleLayout says, and so is the rough copy of a shortlisted head.
class BlockedMatrix final : public MappedMatrix, private Packable {
 public:
  /// A run of outputs within one slice. In a gated matrix each of the gate's is followed by the up projection's.
  struct Block {
    int first_stacked = 0;
    int outputs = 0;
    /// Of 8-bit weights: where its scales start, and how far apart its outputs' are.
    std::size_t first_scale = 0;
    std::size_t scale_stride = 0;
    float global_scale = 1;
  };

  BlockedMatrix(const MatrixSource& source, DType compute_type, const Kernels& kernels);

  std::size_t resident_bytes() const override;
  Packable* packable() override { return has_nibbles() ? this : nullptr; }
  void read_floats(FloatReader& floats) override;

  const std::vector<Block>& blocks() const { return blocks_; }

  bool has_nibbles() const { return nibble_layout_.group_size > 0; }
  const NibbleLayout& nibble_layout() const { return nibble_layout_; }
  /// Empty if the nibbles take a row's inputs as they come.
  const InputOrder& input_order() const { return order_; }
  int nibble_inputs() const { return order_.empty() ? inputs() : order_.inputs(); }
  const std::byte* nibbles(int block) const { return packed_.get() + block * block_bytes(); }
  /// The scale of one of a block's outputs, in one group.
  float nibble_step(int block, int group, int output) const {
    const std::byte* words = nibbles(block) + group * nibble_layout_.group_bytes() + nibble_layout_.nibble_bytes();
    return std::bit_cast<float>(reinterpret_cast<const std::int32_t*>(words)[output] & ~kZeroPointBits);
  }
  /// Of a shortlisted head: the row that was taken off each row of its rough copy.
  const std::vector<float>& centre() const { return centre_; }

  bool rounds_inputs_to_bf16() const { return is_paired_; }
  const DenseKernels& dense_kernels() const { return is_paired_ ? *kernels_.bf16_pairs : kernels_.floats; }
  GemmLayout dense_layout() const { return {kernels_.lanes, kernels_.tile_rows, inputs() / (is_paired_ ? 2 : 1)}; }
  /// As `dense_kernels` take them.
  WeightBlock dense_weights(const Block& block) const;

 private:
  int block_count() const override { return static_cast<int>(blocks_.size()); }
  std::size_t block_bytes() const override { return nibble_layout_.bytes(nibble_inputs()); }
  std::string recipe() const override;
  std::vector<ByteRange> consumed_ranges() const override;
  void pack(int first_block, int count, std::byte* destination, ThreadPool& pool) const override;
  void adopt(std::shared_ptr<const std::byte> packed) override { packed_ = std::move(packed); }

  WeightBlock stored_weights(const Block& block) const;
  void place_scales();
  void find_centre();
  int scales_an_output() const { return ((inputs() - 1) >> scale_shift_) + 1; }

  const Kernels& kernels_;
  bool is_paired_;
  InputOrder order_;
  /// Its group size is 0 if there are no nibbles.
  NibbleLayout nibble_layout_;
  std::vector<Block> blocks_;
  std::shared_ptr<const std::byte> packed_;
  std::vector<float> centre_;
  /// Of 8-bit weights, as in WeightBlock.
  int scale_shift_ = 0;
  std::size_t scale_count_ = 0;
  std::vector<float> scales_;
};

}  // namespace tailrace::cpu
