#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "base/thread_pool.h"
#include "cpu/packed_weights.h"
#include "device/weights.h"

namespace tailrace::cpu {

/// Which nibble of an AWQ word holds this output.
constexpr int awq_nibble_of(int output) { return output % 8 / 2 + output % 2 * 4; }

/// A slice of an AWQ or GPTQ matrix in its mapped file. Outputs count from the slice's first, and inputs from
/// `first_input`.
class QuantizedView {
 public:
  QuantizedView(const MatrixSlice& slice, int first_input);

  int value(int input, int output) const {
    const int stored_input = first_input_ + input;
    if (is_gptq_) return static_cast<int>((gptq_word(stored_input, output) >> (4 * (stored_input % 8))) & 15U);
    return nibble(word_at(weight_, stored_input, output), output);
  }
  /// For eight outputs, the values of four inputs, a byte each. Both start at a multiple of their count.
  std::array<std::uint32_t, 8> quads(int input, int output) const;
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
  std::uint32_t gptq_word(int stored_input, int output) const {
    std::uint32_t bits = 0;
    std::memcpy(&bits, weight_ + index(stored_input / 8, output) * sizeof bits, sizeof bits);
    return bits;
  }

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

inline std::array<std::uint32_t, 8> QuantizedView::quads(int input, int output) const {
  const int stored_input = first_input_ + input;
  std::array<std::uint32_t, 8> result{};
  if (is_gptq_) {
    for (int i = 0; i < 8; ++i) {
      const std::uint32_t four = (gptq_word(stored_input, output + i) >> (4 * (stored_input % 8))) & 0xffffU;
      const std::uint32_t pairs = (four | four << 8U) & 0x00ff00ffU;
      result[i] = (pairs | pairs << 4U) & 0x0f0f0f0fU;
    }
    return result;
  }
  std::array<std::uint32_t, 4> words{};
  for (int i = 0; i < 4; ++i) words[i] = word_at(weight_, stored_input + i, output);
  // Transposes the four words' bytes.
  const auto swap_corners = [&](int first, int second, unsigned shift, std::uint32_t mask) {
    const std::uint32_t difference = ((words[first] >> shift) ^ words[second]) & mask;
    words[first] ^= difference << shift;
    words[second] ^= difference;
  };
  for (int i = 0; i < 2; ++i) swap_corners(i, i + 2, 16, 0x0000ffffU);
  for (int i = 0; i < 4; i += 2) swap_corners(i, i + 1, 8, 0x00ff00ffU);
  for (int i = 0; i < 8; ++i) result[i] = (words[awq_nibble_of(i) / 2] >> (4 * (awq_nibble_of(i) % 2))) & 0x0f0f0f0fU;
  return result;
}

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
  /// Null if it has no packed form.
  virtual Packable* packable() { return nullptr; }
  void read_biases(FloatReader& floats);

  const MatrixSource& source() const { return source_; }
  bool is_dense() const { return slices().front().stored->format == WeightFormat::dense; }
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
