#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "base/thread_pool.h"
#include "device/weights.h"

namespace tailrace::cpu {

/// Which nibble of an AWQ word holds this output.
constexpr int awq_nibble_of(int output) { return output % 8 / 2 + output % 2 * 4; }

/// A slice of a 4-bit matrix in its mapped file, seen as AWQ even if it is GPTQ. Outputs count from the slice's first,
/// and inputs from `first_input`.
class AwqView {
 public:
  AwqView(const MatrixSlice& slice, int first_input);

  /// The word with this output's 4-bit value, and those of its seven neighbours.
  std::uint32_t word(int input, int output) const {
    return is_gptq_ ? gather_gptq_word(first_input_ + input, output) : word_at(weight_, first_input_ + input, output);
  }
  int value(int input, int output) const { return nibble(word(input, output), output); }
  /// From 0 to 16.
  int zero(int input, int output) const {
    const std::uint32_t bits = word_at(zeros_, group_of(input), output);
    return is_gptq_ ? static_cast<int>((bits >> (4 * (output % 8))) & 15U) + zero_offset_ : nibble(bits, output);
  }
  float scale(int input, int output) const;

 private:
  static int nibble(std::uint32_t bits, int output) { return (bits >> (4 * awq_nibble_of(output))) & 15U; }
  int group_of(int input) const { return (first_input_ + input) / group_size_; }
  std::size_t index(int row, int output) const { return row * stored_outputs_ + first_output_ + output; }
  std::uint32_t word_at(const std::byte* words, int row, int output) const {
    std::uint32_t bits = 0;
    std::memcpy(&bits, words + index(row, output) / 8 * sizeof bits, sizeof bits);
    return bits;
  }
  std::uint32_t gather_gptq_word(int stored_input, int output) const;

  const std::byte* weight_;
  const std::byte* zeros_;
  const std::byte* scales_;
  DType scale_type_;
  std::size_t stored_outputs_;
  std::size_t first_output_;
  int first_input_;
  int group_size_;
  bool is_gptq_;
  int zero_offset_;
};

/// The mapped bytes of a dense slice's row, from one input on.
const std::byte* dense_row(const MatrixSlice& slice, int output, int first_input);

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
  virtual void load(FloatReader& floats, ThreadPool& pool);

  const MatrixSource& source() const { return source_; }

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

using MatrixFactory = std::function<std::shared_ptr<MappedMatrix>(const MatrixSource&)>;

std::unique_ptr<WeightLoader> create_loader(MatrixFactory create_matrix, ThreadPool& pool);

}  // namespace tailrace::cpu
