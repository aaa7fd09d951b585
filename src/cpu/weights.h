#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "base/thread_pool.h"
#include "base/weight_formats.h"
#include "cpu/packed_weights.h"
#include "device/weights.h"

namespace tailrace::cpu {

/// Tells one stored tensor from another.
using TensorPlace = std::pair<const ByteSource*, std::uint64_t>;

/// Reads each of a load's small tensors once, however many ranks want it.
class FloatReader {
 public:
  const std::vector<float>& read(const StoredTensor& tensor);

 private:
  std::map<TensorPlace, std::vector<float>> known_;
};

/// A matrix that stays in its mapped files. A "stacked" output counts through all the slices, before any gating.
class MappedMatrix : public Matrix {
 public:
  explicit MappedMatrix(const MatrixSource& source) : Matrix(source), source_(source) {}

  /// The bytes that it takes in its files.
  std::size_t stored_bytes() const;
  /// The memory that it occupies once loaded. Mapped pages count: they must stay in memory to be of use.
  virtual std::size_t resident_bytes() const { return stored_bytes(); }
  /// Null if it has no packed form.
  virtual Packable* packable() { return nullptr; }
  /// Reads all that it keeps in f32.
  virtual void read_floats(FloatReader& floats);

  const MatrixSource& source() const { return source_; }
  bool is_dense() const { return slices().front().stored->format == WeightFormat::dense; }
  bool has_bytes() const { return is_8_bit(slices().front().stored->format); }
  bool has_fp4() const { return is_fp4(slices().front().stored->format); }
  bool is_4_bit() const { return !is_dense() && !has_bytes(); }
  /// The mapped bytes of its weights, with any scales and zero points.
  std::vector<ByteRange> stored_ranges() const;

  /// Writes one output's `inputs()` weights.
  void read_weights(int stacked_output, float* weights) const;
  /// One for each stacked output.
  const std::vector<float>& biases() const { return biases_; }

 protected:
  struct Place {
    std::size_t slice = 0;
    int output = 0;
  };

  const std::vector<MatrixSlice>& slices() const { return source_.slices; }
  Place locate(int stacked_output) const;

 private:
  MatrixSource source_;
  std::vector<float> biases_;
};

struct FloatVector final : Vector {
  std::vector<float> values;
};

inline const float* values_of(const Vector& vector) { return static_cast<const FloatVector&>(vector).values.data(); }

using MatrixFactory = std::function<std::shared_ptr<MappedMatrix>(const MatrixSource&, DType compute_type)>;

std::unique_ptr<WeightLoader> create_loader(MatrixFactory create_matrix, ThreadPool& pool);

}  // namespace tailrace::cpu
