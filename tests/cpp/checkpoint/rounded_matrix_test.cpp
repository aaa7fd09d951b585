#include "checkpoint/rounded_matrix.h"

#include <gtest/gtest.h>

#include <atomic>
#include <cmath>
#include <limits>
#include <random>

#include "base/half.h"
#include "base/memory_source.h"
#include "base/thread_pool.h"

namespace tailrace {
namespace {

class CountedSource final : public ByteSource {
 public:
  explicit CountedSource(std::vector<std::byte> bytes) : memory_(std::move(bytes)) {}

  const std::string& name() const override { return memory_.name(); }
  std::uint64_t size() const override { return memory_.size(); }
  std::span<const std::byte> map() const override { return memory_.map(); }
  void read(std::uint64_t offset, std::span<std::byte> destination) const override {
    bytes_read += destination.size();
    memory_.read(offset, destination);
  }

  mutable std::atomic<std::uint64_t> bytes_read = 0;

 private:
  MemorySource memory_;
};

/// It starts at an odd byte of its source.
StoredMatrix dense_of(const std::vector<float>& weights, int inputs, DType type) {
  std::vector<std::byte> bytes(1 + weights.size() * size_of(type));
  for (std::size_t i = 0; i < weights.size(); ++i) store_float(bytes.data() + 1, type, i, weights[i]);
  StoredMatrix matrix;
  matrix.outputs = static_cast<int>(weights.size()) / inputs;
  matrix.inputs = inputs;
  matrix.weight = {"w", std::make_shared<CountedSource>(std::move(bytes)), 1, type, {matrix.outputs, inputs}};
  return matrix;
}

std::vector<float> normal_weights(int count) {
  std::mt19937 random(1);
  std::normal_distribution<float> normal(0.01F, 0.02F);
  std::vector<float> weights(count);
  for (float& weight : weights) weight = normal(random);
  return weights;
}

const std::byte* first_byte(const StoredTensor& tensor) { return tensor.source->map().data() + tensor.offset; }

int nibble_at(const StoredTensor& tensor, int index) {
  return std::to_integer<int>(first_byte(tensor)[index / 2] >> (index % 2 * 4)) & 15;
}

struct RoundedWeight {
  float value;
  float scale;
};

RoundedWeight rounded_weight(const StoredMatrix& matrix, int index) {
  const int output = index / matrix.inputs;
  const int groups = matrix.inputs / matrix.group_size;
  const int group = index % matrix.inputs / matrix.group_size;
  const float scale = load_float(first_byte(matrix.scales), matrix.scales.type, output * groups + group);
  const int zero = nibble_at(matrix.zeros, (output / 8 * groups + group) * 8 + output % 8);
  return {static_cast<float>(nibble_at(matrix.weight, index) - zero) * scale, scale};
}

TEST(RoundedMatrix, IsWithinHalfAStepOfAGridThatJustSpansEachGroup) {
  for (const DType type : {DType::f16, DType::bf16, DType::f32}) {
    for (const auto& [inputs, group_size] : {std::pair{256, 128}, {192, 64}, {96, 32}}) {
      const StoredMatrix dense = dense_of(normal_weights(24 * inputs), inputs, type);
      const auto rounded = rounded_matrix(dense);
      ASSERT_EQ(rounded->group_size, group_size);
      for (int first = 0; first < 24 * inputs; first += group_size) {
        float lowest = 0;
        float highest = 0;
        for (int index = first; index < first + group_size; ++index) {
          const float weight = load_float(first_byte(dense.weight), type, index);
          const auto [value, scale] = rounded_weight(*rounded, index);
          ASSERT_NEAR(value, weight, 0.5001F * scale);
          lowest = std::min(lowest, weight);
          highest = std::max(highest, weight);
        }
        EXPECT_LT(rounded_weight(*rounded, first).scale, 1.01F * (highest - lowest) / 15);
      }
    }
  }
}

TEST(RoundedMatrix, FitsBothHalfTypesWhateverTheWeights) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  const std::vector<float> extremes{0, 1e-30F, -3e-6F, 3e38F, kInfinity, -kInfinity, std::nanf(""), -std::nanf("")};
  std::vector<float> weights;
  for (const float first : extremes) {
    for (const float rest : extremes) {
      weights.push_back(first);
      weights.insert(weights.end(), 31, rest);
    }
  }
  for (const DType type : {DType::f16, DType::bf16, DType::f32}) {
    const auto rounded = rounded_matrix(dense_of(weights, 32, type));
    for (int index = 0; index < std::ssize(weights); ++index) {
      const auto [value, scale] = rounded_weight(*rounded, index);
      ASSERT_GE(scale, 0x1p-14F);
      ASSERT_EQ(f16_to_float(float_to_f16(scale)), scale);
      ASSERT_LT(std::fabs(value), 65504);
      ASSERT_TRUE(weights[index] != 0 || value == 0);
    }
  }
}

TEST(RoundedMatrix, ReadsEachDenseWeightOnceAndOnlyWhenAsked) {
  const StoredMatrix dense = dense_of(normal_weights(1024 * 256), 256, DType::bf16);
  const auto& source = static_cast<const CountedSource&>(*dense.weight.source);
  const auto rounded = rounded_matrix(dense);
  EXPECT_EQ(source.bytes_read, 0);
  for (const StoredTensor& tensor : {rounded->weight, rounded->scales, rounded->zeros}) first_byte(tensor);
  EXPECT_EQ(source.bytes_read, dense.weight.bytes());
}

TEST(RoundedMatrix, GivesTheSameBytesInAnyPiecesFromAnyThreads) {
  constexpr std::uint64_t kPiece = 1001;
  const StoredMatrix dense = dense_of(normal_weights(1024 * 256), 256, DType::f16);
  const auto whole = rounded_matrix(dense);
  const auto pieces = rounded_matrix(dense);
  const std::array parts{&StoredMatrix::weight, &StoredMatrix::scales, &StoredMatrix::zeros};
  for (const auto part : parts) first_byte(*whole.*part);
  whole->weight.source->release(0, whole->weight.bytes());
  ThreadPool(4).for_each(3 * static_cast<int>(ceil_div(whole->weight.bytes(), kPiece)), [&](int task, int /*thread*/) {
    const StoredTensor& tensor = *pieces.*parts[task % 3];
    const std::uint64_t start = std::min(task / 3 * kPiece, tensor.bytes());
    std::vector<std::byte> bytes(std::min(kPiece, tensor.bytes() - start));
    tensor.source->read(tensor.offset + start, bytes);
    EXPECT_TRUE(std::equal(bytes.begin(), bytes.end(), first_byte(*whole.*parts[task % 3]) + start));
  });
}

TEST(RoundedMatrix, NeedsADenseMatrixInMultiplesOf8And32) {
  EXPECT_FALSE(can_round(dense_of(normal_weights(12 * 32), 32, DType::f16)));
  EXPECT_FALSE(can_round(dense_of(normal_weights(8 * 48), 48, DType::f16)));
  const StoredMatrix dense = dense_of(normal_weights(8 * 32), 32, DType::f16);
  EXPECT_TRUE(can_round(dense));
  EXPECT_FALSE(can_round(*rounded_matrix(dense)));
}

}  // namespace
}  // namespace tailrace
