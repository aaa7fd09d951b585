#pragma once

#include <memory>
#include <string>
#include <vector>

#include "cpu/vector/kernels.h"
#include "cpu/weights.h"

namespace tailrace::cpu {

/// A matrix cut into the blocks that the product kernels take. Dense weights stay in their mapped file. 4-bit weights
/// are packed as NibbleLayout says, and so is the rough copy of a shortlisted head.
class BlockedMatrix final : public MappedMatrix, private Packable {
 public:
  /// A run of outputs within one slice. In a gated matrix each of the gate's is followed by the up projection's.
  struct Block {
    int first_stacked = 0;
    int outputs = 0;
  };

  BlockedMatrix(const MatrixSource& source, DType compute_type, const Kernels& kernels);

  std::size_t resident_bytes() const override;
  Packable* packable() override { return has_nibbles() ? this : nullptr; }

  const std::vector<Block>& blocks() const { return blocks_; }

  bool has_nibbles() const { return nibble_layout_.group_size > 0; }
  const NibbleLayout& nibble_layout() const { return nibble_layout_; }
  const std::byte* nibbles(int block) const { return packed_.get() + block * block_bytes(); }

  const DenseKernels& dense_kernels() const { return is_paired_ ? *kernels_.bf16_pairs : kernels_.floats; }
  ProductLayout dense_layout() const { return {kernels_.lanes, kernels_.tile_rows, inputs() / (is_paired_ ? 2 : 1)}; }
  /// As `dense_kernels` take them.
  WeightBlock dense_weights(const Block& block) const;

 private:
  int block_count() const override { return static_cast<int>(blocks_.size()); }
  std::size_t block_bytes() const override { return nibble_layout_.bytes(inputs()); }
  std::string recipe() const override;
  std::vector<ByteRange> consumed_ranges() const override;
  void pack(int first_block, int count, std::byte* destination, ThreadPool& pool) const override;
  void adopt(std::shared_ptr<const std::byte> packed) override { packed_ = std::move(packed); }

  WeightBlock stored_weights(const Block& block) const;

  const Kernels& kernels_;
  bool is_paired_;
  /// Its group size is 0 if there are no nibbles.
  NibbleLayout nibble_layout_;
  std::vector<Block> blocks_;
  std::shared_ptr<const std::byte> packed_;
};

}  // namespace tailrace::cpu
