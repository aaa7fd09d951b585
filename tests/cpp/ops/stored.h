#pragma once

#include <cstdint>
#include <memory>

#include "base/stored_matrix.h"
#include "base/thread_pool.h"
#include "ops/table.h"

namespace tailrace::ops {

/// For the tests' own heavy loops.
ThreadPool& test_threads();

/// Rounds `table` to `type` and stores it at an odd address.
StoredTensor store(const Table& table, DType type);

struct Format {
  /// Of the dense weights, or of the 4-bit weights' scales.
  DType type = DType::f16;
  /// 0 for dense.
  int group_size = 0;
  WeightFormat packing = WeightFormat::awq;
  int zero_offset = 0;
};

/// A random stored matrix that also knows its weights without reading their bytes.
class RandomMatrix {
 public:
  RandomMatrix(Format format, int outputs, int inputs, bool biased, std::uint64_t seed);

  const std::shared_ptr<StoredMatrix>& stored() const { return stored_; }
  float weight(int output, int input) const;
  float bias(int output) const { return biases_.at(0, output); }

  /// No weight is larger.
  static float weight_bound(int inputs);

 private:
  enum class Part : std::uint8_t { weight, zero, scale };

  Random random_for(Part part, int output, int index) const;
  float scale(int output, int group) const;
  StoredTensor pack_nibbles(Part part, int rows) const;
  StoredTensor pack_gptq_weights() const;

  Format format_;
  std::uint64_t seed_;
  float bound_;
  Table biases_;
  std::shared_ptr<StoredMatrix> stored_ = std::make_shared<StoredMatrix>();
};

}  // namespace tailrace::ops
