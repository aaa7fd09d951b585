#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <span>

#include "base/half.h"
#include "base/weight_formats.h"
#include "device/common/input_order.h"

namespace tailrace {

inline const std::byte* mapped_bytes(const StoredTensor& tensor) { return tensor.source->map().data() + tensor.offset; }

/// The mapped bytes of a dense or 8-bit slice's row, from one input on.
inline const std::byte* dense_row(const MatrixSlice& slice, int output, int first_input) {
  const StoredMatrix& stored = *slice.stored;
  const std::size_t row = slice.first_output + output;
  return mapped_bytes(stored.weight) + size_of(stored.weight.type) * (row * stored.inputs + first_input);
}

inline float e4m3_to_float(std::byte stored) {
  const auto bits = std::to_integer<unsigned>(stored);
  return 256 * f16_to_float(static_cast<std::uint16_t>((bits & 0x80U) << 8U | (bits & 0x7fU) << 7U));
}

/// Which nibble of an AWQ word holds this output.
constexpr int awq_nibble_of(int output) { return output % 8 / 2 + output % 2 * 4; }

/// Gives each of four nibbles a byte.
constexpr std::uint32_t spread_nibbles(std::uint32_t four) {
  const std::uint32_t pairs = (four | four << 8U) & 0x00ff00ffU;
  return (pairs | pairs << 4U) & 0x0f0f0f0fU;
}

/// For eight outputs, the values of four inputs, a byte each.
using Quads = std::array<std::uint32_t, 8>;

/// A slice of a quantised matrix in its mapped file. Outputs count from the slice's first, and inputs from
/// `first_input`. Groups are the stored ones.
class QuantizedView {
 public:
  QuantizedView(const MatrixSlice& slice, int first_input)
      : stored_(*slice.stored),
        weight_(mapped_bytes(stored_.weight)),
        zeros_(stored_.zeros.source ? mapped_bytes(stored_.zeros) : nullptr),
        scales_(mapped_bytes(stored_.scales)),
        first_output_(slice.first_output),
        first_input_(first_input),
        groups_(ceil_div(stored_.inputs, stored_group_size(stored_))),
        is_awq_(stored_.format == WeightFormat::awq),
        has_output_rows_(!is_awq_ && stored_.format != WeightFormat::gptq),
        input_stride_(has_output_rows_ ? 1 : stored_.outputs),
        output_stride_(has_output_rows_ ? stored_.inputs / 8 : 1) {}

  int group_of(int input) const {
    const int own = first_input_ + input;
    return stored_.input_groups ? (*stored_.input_groups)[own] : own / stored_group_size(stored_);
  }

  float scale(int group, int output) const {
    const std::size_t row = (first_output_ + output) / std::max(stored_.scale_outputs, 1);
    if (is_fp4(stored_.format)) return fp4_scale(stored_.format, scales_[row * groups_ + group]) * stored_.global_scale;
    return load_float(scales_, stored_.scales.type, has_output_rows_ ? row * groups_ + group : index(group, output));
  }

  // The rest are for 4-bit weights.

  /// From 0 to 15.
  int zero(int group, int output) const {
    if (zeros_ == nullptr) return 8;
    const std::size_t word =
        has_output_rows_ ? (first_output_ + output) / 8 * groups_ + group : index(group, output) / 8;
    const std::uint32_t points = word_at(zeros_, word) + 0x11111111U * stored_.zero_offset;
    return nibble(points, is_awq_ ? awq_nibble_of(output) : output % 8);
  }

  int value(int input, int output) const {
    if (is_awq_) return nibble(awq_word(input, output), awq_nibble_of(output));
    return nibble(word_of_inputs(input, output), input % 8);
  }

  /// Both start at a multiple of their count.
  Quads quads(int input, int output) const {
    if (is_awq_) return awq_quads(input, output);
    Quads result{};
    for (int i = 0; i < 8; ++i) {
      result[i] = spread_nibbles((word_of_inputs(input, output + i) >> (4 * (input % 8))) & 0xffffU);
    }
    return result;
  }

  /// Of any four `inputs`, where -1 gives 0. AWQ is never scattered.
  Quads scattered_quads(const std::int32_t* inputs, int output) const {
    Quads result{};
    for (int place = 0; place < 4; ++place) {
      const int input = inputs[place];
      if (input < 0) continue;
      for (int i = 0; i < 8; ++i) result[i] |= nibble(word_of_inputs(input, output + i), input % 8) << (8 * place);
    }
    return result;
  }

 private:
  static int nibble(std::uint32_t word, int place) { return static_cast<int>((word >> (4 * place)) & 15U); }
  static std::uint32_t word_at(const std::byte* words, std::size_t index) {
    std::uint32_t word = 0;
    std::memcpy(&word, words + index * sizeof word, sizeof word);
    return word;
  }

  std::size_t index(std::size_t row, int output) const { return row * stored_.outputs + first_output_ + output; }
  std::uint32_t awq_word(int input, int output) const {
    return word_at(weight_, index(first_input_ + input, output) / 8);
  }
  std::uint32_t word_of_inputs(int input, int output) const {
    return word_at(weight_, (first_input_ + input) / 8 * input_stride_ + (first_output_ + output) * output_stride_);
  }

  Quads awq_quads(int input, int output) const {
    std::array<std::uint32_t, 4> words{};
    for (int i = 0; i < 4; ++i) words[i] = awq_word(input + i, output);
    // Transposes the four words' bytes.
    const auto swap_corners = [&](int first, int second, unsigned shift, std::uint32_t mask) {
      const std::uint32_t difference = ((words[first] >> shift) ^ words[second]) & mask;
      words[first] ^= difference << shift;
      words[second] ^= difference;
    };
    for (int i = 0; i < 2; ++i) swap_corners(i, i + 2, 16, 0x0000ffffU);
    for (int i = 0; i < 4; i += 2) swap_corners(i, i + 1, 8, 0x00ff00ffU);
    Quads result{};
    for (int i = 0; i < 8; ++i) result[i] = (words[awq_nibble_of(i) / 2] >> (4 * (awq_nibble_of(i) % 2))) & 0x0f0f0f0fU;
    return result;
  }

  const StoredMatrix& stored_;
  const std::byte* weight_;
  /// Null if symmetric.
  const std::byte* zeros_;
  const std::byte* scales_;
  std::size_t first_output_;
  int first_input_;
  std::size_t groups_;
  bool is_awq_;
  /// Whether a row of each tensor belongs to outputs, not inputs.
  bool has_output_rows_;
  /// Between words of eight inputs.
  std::size_t input_stride_;
  std::size_t output_stride_;
};

/// One output's weights, in any format, from `first_input` on.
inline void read_stored_weights(const MatrixSlice& slice, int output, int first_input, std::span<float> weights) {
  const StoredMatrix& stored = *slice.stored;
  const auto inputs = static_cast<int>(weights.size());
  if (stored.format == WeightFormat::dense) {
    const std::byte* row = dense_row(slice, output, first_input);
    for (int input = 0; input < inputs; ++input) weights[input] = load_float(row, stored.weight.type, input);
    return;
  }
  const QuantizedView view(slice, first_input);
  const std::byte* bytes = is_8_bit(stored.format) ? dense_row(slice, output, first_input) : nullptr;
  const int run = stored.input_groups ? 1 : std::gcd(stored.group_size, std::gcd(first_input, inputs));
  for (int first = 0; first < inputs; first += run) {
    const int group = view.group_of(first);
    const int zero = view.zero(group, output);
    const float scale = view.scale(group, output);
    const auto unscaled = [&](int input) {
      if (stored.format == WeightFormat::fp8) return e4m3_to_float(bytes[input]);
      if (stored.format == WeightFormat::int8) return static_cast<float>(std::to_integer<std::int8_t>(bytes[input]));
      const int value = view.value(input, output);
      return is_fp4(stored.format) ? static_cast<float>(doubled_fp4(value)) / 2 : static_cast<float>(value - zero);
    };
    for (int input = first; input < first + run; ++input) weights[input] = scale * unscaled(input);
  }
}

}  // namespace tailrace
