#include "ops/stored.h"

#include <array>
#include <cmath>
#include <cstring>

#include "base/half.h"
#include "base/memory_source.h"
#include "cpu/cpu_device.h"

namespace tailrace::ops {
namespace {

/// `write(bytes, row, column, index)` stores one element.
template <typename Write>
StoredTensor build_tensor(DType type, int rows, int width, const Write& write) {
  constexpr std::size_t kOddOffset = 3;
  std::vector<std::byte> bytes(kOddOffset + size_of(type) * rows * width);
  test_threads().for_each(rows, [&](int row, int /*thread*/) {
    for (int column = 0; column < width; ++column) {
      write(bytes.data() + kOddOffset, row, column, static_cast<std::size_t>(row) * width + column);
    }
  });
  return {"test", std::make_shared<MemorySource>(std::move(bytes)), kOddOffset, type, {rows, width}};
}

template <typename Value>
StoredTensor build_floats(DType type, int rows, int width, const Value& value) {
  return build_tensor(type, rows, width, [&](std::byte* bytes, int row, int column, std::size_t index) {
    store_float(bytes, type, index, value(row, column));
  });
}

}  // namespace

ThreadPool& test_threads() {
  static ThreadPool pool(cpu::default_thread_count());
  return pool;
}

StoredTensor store(const Table& table, DType type) {
  StoredTensor tensor =
      build_floats(type, table.rows, table.width, [&](int row, int column) { return table.at(row, column); });
  if (table.rows == 1) tensor.shape = {table.width};
  return tensor;
}

float RandomMatrix::weight_bound(int inputs) { return 1 / std::sqrt(static_cast<float>(inputs)); }

RandomMatrix::RandomMatrix(Format format, int outputs, int inputs, bool biased, std::uint64_t seed)
    : format_(format),
      seed_(seed),
      bound_(weight_bound(inputs)),
      biases_(exact_in_every_type(Random(seed).table(1, outputs, biased ? 1 : 0))) {
  stored_->outputs = outputs;
  stored_->inputs = inputs;
  if (biased) stored_->bias = store(biases_, format.type);
  if (format.group_size == 0) {
    stored_->weight =
        build_floats(format.type, outputs, inputs, [&](int output, int input) { return weight(output, input); });
    return;
  }
  const int groups = inputs / format.group_size;
  stored_->format = format.packing;
  stored_->zero_offset = format.zero_offset;
  stored_->group_size = format.group_size;
  stored_->weight = format.packing == WeightFormat::awq ? pack_nibbles(Part::weight, inputs) : pack_gptq_weights();
  stored_->zeros = pack_nibbles(Part::zero, groups);
  stored_->scales =
      build_floats(format.type, groups, outputs, [&](int group, int output) { return scale(output, group); });
}

Random RandomMatrix::random_for(Part part, int output, int index) const {
  return Random(((seed_ * 3 + static_cast<std::uint64_t>(part)) * stored_->outputs + output) * stored_->inputs + index);
}

float RandomMatrix::scale(int output, int group) const {
  const auto most_steps = static_cast<float>(15 + format_.zero_offset);
  return rounded(random_for(Part::scale, output, group).uniform(0.5F, 0.99F) * bound_ / most_steps, format_.type);
}

float RandomMatrix::weight(int output, int input) const {
  Random random = random_for(Part::weight, output, input);
  if (format_.group_size == 0) return rounded(random.uniform(-0.99F, 0.99F) * bound_, format_.type);
  const int group = input / format_.group_size;
  const int zero = random_for(Part::zero, output, group).below(16) + format_.zero_offset;
  return static_cast<float>(random.below(16) - zero) * scale(output, group);
}

StoredTensor RandomMatrix::pack_nibbles(Part part, int rows) const {
  static constexpr std::array<int, 8> kOutputOfNibble{0, 2, 4, 6, 1, 3, 5, 7};
  const int words = stored_->outputs / 8;
  return build_tensor(DType::i32, rows, words, [&](std::byte* bytes, int row, int column, std::size_t index) {
    std::uint32_t word = 0;
    for (int nibble = 0; nibble < 8; ++nibble) {
      const int output = 8 * column + (format_.packing == WeightFormat::awq ? kOutputOfNibble[nibble] : nibble);
      const std::uint32_t value = random_for(part, output, row).below(16);
      word |= value << (4 * nibble);
    }
    std::memcpy(bytes + index * sizeof word, &word, sizeof word);
  });
}

StoredTensor RandomMatrix::pack_gptq_weights() const {
  const auto write = [&](std::byte* bytes, int row, int output, std::size_t index) {
    std::uint32_t word = 0;
    for (int nibble = 0; nibble < 8; ++nibble) {
      const std::uint32_t value = random_for(Part::weight, output, 8 * row + nibble).below(16);
      word |= value << (4 * nibble);
    }
    std::memcpy(bytes + index * sizeof word, &word, sizeof word);
  };
  return build_tensor(DType::i32, stored_->inputs / 8, stored_->outputs, write);
}

}  // namespace tailrace::ops
