#pragma once

#include <array>
#include <cstddef>
#include <deque>
#include <memory>
#include <vector>

#include "device/adapters.h"
#include "layers/adapter.h"
#include "layers/decoder_spec.h"
#include "layers/placement.h"

namespace tailrace {

/// What all of a rank's LoRA products share.
struct LoraBench {
  Placement placement;
  std::shared_ptr<AdapterOps> ops;
  /// Scratch.
  Rows normed = {};
  Rows addend = {};
  Rows up_addend = {};

  std::array<Rows*, 3> scratch() { return {&normed, &addend, &up_addend}; }
};

/// One product of a layer, in which each row gains the term of its own adapter.
class LoraProduct {
 public:
  LoraProduct(const LoraBench& bench, int number) : bench_(&bench), number_(number) {}

  /// As `Device::linear`.
  void linear(const Rows& residual, const Norm& norm, const Matrix& matrix, const Rows& output) const;
  /// As `Placement::begin_term`.
  void begin_term(const Rows& input, const Matrix& matrix, const Rows& residual) const;

 private:
  const LoraBench* bench_;
  int number_;
};

/// One rank's part of the caller's LoRA adapters. It is set up as the decoder is.
class Loras {
 public:
  /// `part` is the rank's own, and has adapters.
  Loras(const DecoderSpec& part, const Placement& placement, WeightLoader& loader);
  Loras(const Loras&) = delete;
  Loras& operator=(const Loras&) = delete;

  void list_matrices(int rows, std::vector<MatrixUse>& uses) const { bench_.ops->list_matrices(rows, uses); }
  /// What `allocate` takes.
  std::size_t scratch_bytes(int rows) const;
  void allocate(int rows);

  /// Once a step, before any product.
  void plan(const Batch& batch) const;
  const LoraLayer& layer(std::size_t index) const { return layers_[index]; }

 private:
  /// Null if no adapter touches the matrix.
  const LoraProduct* add_product(const MatrixSource& matrix, const DecoderSpec& part, WeightLoader& loader);
  LoraBench unplaced_bench(int rows) const;

  LoraBench bench_;
  std::deque<LoraProduct> products_;
  std::vector<LoraLayer> layers_;
  Buffer memory_;
};

}  // namespace tailrace
