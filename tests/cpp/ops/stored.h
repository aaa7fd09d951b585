#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "base/stored_matrix.h"
#include "base/thread_pool.h"
#include "base/weight_formats.h"
#include "ops/table.h"

namespace tailrace::ops {

/// For the tests' own heavy loops.
ThreadPool& test_threads();

/// Rounds `table` to `type` and stores it at an odd address.
StoredTensor store(const Table& table, DType type);

/// Whether groups are scattered among the inputs: alike in every matrix of one width, or in each matrix its own way.
enum class Scatter : std::uint8_t { none, alike, apart };

struct Format {
  /// Of the dense weights, or of the quantised weights' scales.
  DType type = DType::f16;
  /// The inputs that share a scale; the last group may be short. 0 for dense.
  int group_size = 0;
  WeightFormat packing = WeightFormat::awq;
  int zero_offset = 0;
  /// Of FP8: the outputs that share a scale.
  int scale_outputs = 1;
  /// Of packed_int4: no zero points are stored.
  bool symmetric = false;
  Scatter scatter = Scatter::none;
};

inline constexpr Format kAwq64{DType::f16, 64};
inline constexpr Format kAwq128{DType::f16, 128};
inline constexpr Format kMxfp4{DType::bf16, 32, WeightFormat::mxfp4};
inline constexpr Format kNvfp4{DType::bf16, 16, WeightFormat::nvfp4};
inline constexpr Format kInt8Rows{DType::f32, 1 << 20, WeightFormat::int8};

std::string describe(const Format& format);

/// A random stored matrix that also knows its weights without reading their bytes.
class RandomMatrix {
 public:
  RandomMatrix(Format format, int outputs, int inputs, bool biased, std::uint64_t seed);

  const std::shared_ptr<StoredMatrix>& stored() const { return stored_; }
  float weight(int output, int input) const;
  float scale(int output, int group) const;
  float bias(int output) const { return biases_.at(0, output); }

  /// No weight is larger.
  static float weight_bound(int inputs);

 private:
  enum class Part : std::uint8_t { weight, zero, scale };

  Random random_for(Part part, int output, int index) const;
  int nibble(Part part, int output, int index) const { return random_for(part, output, index).below(16); }
  int integer(int output, int input) const { return random_for(Part::weight, output, input).below(256) - 128; }
  int fp4_scale_bits(int output, int group) const;
  std::uint8_t fp8_bits(int output, int input) const;
  void scatter_groups();
  void store_by_inputs(int groups);
  void store_by_outputs(int groups);

  Format format_;
  std::uint64_t seed_;
  float bound_;
  Table biases_;
  std::shared_ptr<StoredMatrix> stored_ = std::make_shared<StoredMatrix>();
};

}  // namespace tailrace::ops
