#include "ops/stored.h"

#include <array>
#include <cmath>
#include <cstring>
#include <numeric>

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

/// `value(row, column, place)` is one nibble of a word. A negative one borrows from those above it.
template <typename Value>
StoredTensor build_nibbles(int rows, int width, const Value& value) {
  return build_tensor(DType::i32, rows, width, [&](std::byte* bytes, int row, int column, std::size_t index) {
    std::uint32_t word = 0;
    for (int place = 0; place < 8; ++place)
      word += static_cast<std::uint32_t>(value(row, column, place)) << (4 * place);
    std::memcpy(bytes + index * sizeof word, &word, sizeof word);
  });
}

float e4m3_value(int bits) {
  const int exponent = bits / 8 % 16;
  const float magnitude = std::ldexp(static_cast<float>(bits % 8 + (exponent > 0 ? 8 : 0)), std::max(exponent, 1) - 10);
  return bits < 128 ? magnitude : -magnitude;
}

float e2m1_value(int code) {
  static constexpr std::array kMagnitudes{0.F, 0.5F, 1.F, 1.5F, 2.F, 3.F, 4.F, 6.F};
  return code < 8 ? kMagnitudes[code] : -kMagnitudes[code - 8];
}

/// `value(row, column)` is one byte.
template <typename Value>
StoredTensor build_bytes(DType type, int rows, int width, const Value& value) {
  return build_tensor(type, rows, width, [&](std::byte* bytes, int row, int column, std::size_t index) {
    bytes[index] = static_cast<std::byte>(value(row, column));
  });
}

}  // namespace

std::string describe(const Format& format) {
  static constexpr std::array kPackings{"dense", "AWQ", "GPTQ", "packed int4", "FP8", "int8", "MXFP4", "NVFP4"};
  static constexpr std::array kScatters{"", ", scattered", ", scattered apart"};
  if (format.group_size == 0) return concat("dense ", name_of(format.type));
  return concat(kPackings[static_cast<int>(format.packing)], " with a ", name_of(format.type), " scale for ",
                format.scale_outputs, " x ", format.group_size, format.zero_offset > 0 ? ", offset" : "",
                format.symmetric ? ", symmetric" : "", kScatters[static_cast<int>(format.scatter)]);
}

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
  stored_->format = format.packing;
  stored_->zero_offset = format.zero_offset;
  stored_->group_size = std::gcd(std::gcd(std::min(format.group_size, inputs), inputs), 128);
  stored_->scale_outputs = format.scale_outputs;
  stored_->scale_inputs = std::min(format.group_size, inputs);
  if (format.packing == WeightFormat::nvfp4)
    stored_->global_scale = Random(seed).uniform(0.5F, 0.99F) * bound_ / 6 / 448;
  if (format.scatter != Scatter::none) scatter_groups();
  if (format.packing == WeightFormat::awq || format.packing == WeightFormat::gptq) {
    store_by_inputs(ceil_div(inputs, format.group_size));
  } else {
    store_by_outputs(ceil_div(inputs, format.group_size));
  }
}

void RandomMatrix::scatter_groups() {
  Random random(format_.scatter == Scatter::apart ? seed_ : 0);
  std::vector<std::int32_t> groups(stored_->inputs);
  for (int input = 0; input < stored_->inputs; ++input) {
    groups[input] = input / format_.group_size;
    std::swap(groups[input], groups[random.below(input + 1)]);
  }
  stored_->input_groups = std::make_shared<const std::vector<std::int32_t>>(std::move(groups));
}

Random RandomMatrix::random_for(Part part, int output, int index) const {
  return Random(((seed_ * 3 + static_cast<std::uint64_t>(part)) * stored_->outputs + output) * stored_->inputs + index);
}

float RandomMatrix::scale(int output, int group) const {
  if (format_.packing == WeightFormat::mxfp4) return std::ldexp(1.0F, fp4_scale_bits(output, group) - 127);
  if (format_.packing == WeightFormat::nvfp4) return e4m3_value(fp4_scale_bits(output, group)) * stored_->global_scale;
  const float largest = format_.packing == WeightFormat::fp8 ? 448 : format_.packing == WeightFormat::int8 ? 128 : 15;
  Random random = random_for(Part::scale, output / format_.scale_outputs, group);
  return rounded(random.uniform(0.5F, 0.99F) * bound_ / largest, format_.type);
}

/// Mostly near the largest that the bound allows, but some far below.
int RandomMatrix::fp4_scale_bits(int output, int group) const {
  Random random = random_for(Part::scale, output, group);
  const bool is_small = random.below(8) == 0;
  if (format_.packing == WeightFormat::nvfp4) return 126 - random.below(is_small ? 127 : 16);
  return 127 + std::ilogb(bound_ / 6) - random.below(is_small ? 40 : 2);
}

/// Any number, but half of them among the largest, as when weights are rounded.
std::uint8_t RandomMatrix::fp8_bits(int output, int input) const {
  Random random = random_for(Part::weight, output, input);
  const int magnitude = 126 - random.below(random.below(2) == 0 ? 16 : 127);
  return static_cast<std::uint8_t>(128 * random.below(2) + magnitude);
}

float RandomMatrix::weight(int output, int input) const {
  if (format_.group_size == 0) {
    return rounded(random_for(Part::weight, output, input).uniform(-0.99F, 0.99F) * bound_, format_.type);
  }
  const int group = stored_->input_groups ? (*stored_->input_groups)[input] : input / format_.group_size;
  if (format_.packing == WeightFormat::fp8) return e4m3_value(fp8_bits(output, input)) * scale(output, group);
  if (format_.packing == WeightFormat::int8) return static_cast<float>(integer(output, input)) * scale(output, group);
  if (is_fp4(format_.packing)) return e2m1_value(nibble(Part::weight, output, input)) * scale(output, group);
  const int zero = format_.symmetric ? 8 : nibble(Part::zero, output, group);
  return static_cast<float>(nibble(Part::weight, output, input) - zero) * scale(output, group);
}

void RandomMatrix::store_by_inputs(int groups) {
  static constexpr std::array<int, 8> kAwqOutputs{0, 2, 4, 6, 1, 3, 5, 7};
  const bool is_awq = format_.packing == WeightFormat::awq;
  const auto along_outputs = [&](Part part, int rows) {
    const int offset = part == Part::zero ? format_.zero_offset : 0;
    return build_nibbles(rows, stored_->outputs / 8, [&](int row, int column, int place) {
      return nibble(part, 8 * column + (is_awq ? kAwqOutputs[place] : place), row) - offset;
    });
  };
  const auto along_inputs = [&](int row, int output, int place) {
    return nibble(Part::weight, output, 8 * row + place);
  };
  stored_->weight = is_awq ? along_outputs(Part::weight, stored_->inputs)
                           : build_nibbles(stored_->inputs / 8, stored_->outputs, along_inputs);
  stored_->zeros = along_outputs(Part::zero, groups);
  stored_->scales =
      build_floats(format_.type, groups, stored_->outputs, [&](int group, int output) { return scale(output, group); });
}

void RandomMatrix::store_by_outputs(int groups) {
  const int outputs = stored_->outputs;
  if (is_fp4(format_.packing)) {
    stored_->weight = build_bytes(DType::other, outputs, stored_->inputs / 2, [&](int output, int pair) {
      return nibble(Part::weight, output, 2 * pair) + 16 * nibble(Part::weight, output, 2 * pair + 1);
    });
    stored_->scales = build_bytes(format_.packing == WeightFormat::nvfp4 ? DType::f8_e4m3 : DType::other, outputs,
                                  groups, [&](int output, int group) { return fp4_scale_bits(output, group); });
    return;
  }
  const int span = format_.scale_outputs;
  stored_->scales = build_floats(format_.type, ceil_div(stored_->outputs, span), groups,
                                 [&](int row, int group) { return scale(row * span, group); });
  if (is_8_bit(format_.packing)) {
    const bool is_fp8 = format_.packing == WeightFormat::fp8;
    stored_->weight =
        build_bytes(is_fp8 ? DType::f8_e4m3 : DType::other, outputs, stored_->inputs,
                    [&](int output, int input) { return is_fp8 ? fp8_bits(output, input) : integer(output, input); });
    return;
  }
  stored_->weight = build_nibbles(stored_->outputs, stored_->inputs / 8, [&](int output, int column, int place) {
    return nibble(Part::weight, output, 8 * column + place);
  });
  if (format_.symmetric) return;
  stored_->zeros = build_nibbles(stored_->outputs / 8, groups, [&](int row, int group, int place) {
    return nibble(Part::zero, 8 * row + place, group);
  });
}

}  // namespace tailrace::ops
