#include "cpu/vector/nibble_packing.h"

#include <array>
#include <bit>
#include <cstring>

namespace tailrace::cpu {
namespace {

/// One group of a block, with a byte for each weight.
struct UnpackedGroup {
  using Outputs = std::array<std::uint32_t, std::size_t{2} * kMostLanes>;
  std::array<Outputs, kLargestGroup / kStepBytes> steps{};
  Outputs words{};

  void write(const NibbleLayout& layout, std::byte* destination) const {
    auto* next = reinterpret_cast<std::uint32_t*>(destination);
    const int lanes = layout.lanes;
    for (std::size_t step = 0; step < layout.group_size / kStepBytes; ++step, next += lanes) {
      for (int lane = 0; lane < lanes; ++lane) next[lane] = steps[step][lane] | steps[step][lanes + lane] << 4U;
    }
    std::memcpy(next, words.data(), 2 * layout.vector_bytes());
  }
};

}  // namespace

void repack_group(const QuantizedView& view, const GroupSource& source, int first_output, int outputs,
                  const NibbleLayout& layout, std::byte* destination) {
  UnpackedGroup group;
  if (source.stored_group < 0) outputs = 0;
  for (int input = 0; input < layout.group_size; input += kStepBytes) {
    for (int output = 0; output < outputs; output += 8) {
      const Quads quads = source.columns != nullptr
                              ? view.scattered_quads(source.columns + input, first_output + output)
                              : view.quads(source.first_input + input, first_output + output);
      for (int i = 0; i < 8; ++i) group.steps[input / kStepBytes][output + i] = quads[i];
    }
  }
  for (int output = 0; output < outputs; ++output) {
    // A scale of f16 or bf16 loses nothing.
    const auto scale = std::bit_cast<std::uint32_t>(view.scale(source.stored_group, first_output + output));
    group.words[output] = (scale & ~kZeroPointBits) | view.zero(source.stored_group, first_output + output);
  }
  group.write(layout, destination);
}

void repack_fp4_block(const MatrixSlice& block, int first_input, int inputs, const NibbleLayout& layout,
                      std::byte* destination) {
  const StoredMatrix& stored = *block.stored;
  const int lanes = layout.lanes;
  const std::size_t code_bytes = stored.inputs / 2;
  const std::size_t groups = stored.inputs / layout.group_size;
  const std::byte* codes = mapped_bytes(stored.weight) + block.first_output * code_bytes;
  const std::byte* scales = mapped_bytes(stored.scales) + block.first_output * groups;
  const auto quad_of = [&](int output, int input) {
    std::uint16_t four = 0;
    if (output < block.outputs) std::memcpy(&four, codes + output * code_bytes + input / 2, sizeof four);
    return spread_nibbles(four);
  };
  const auto scale_of = [&](int output, int group) {
    return std::bit_cast<std::uint32_t>(
        output < block.outputs ? fp4_scale(stored.format, scales[output * groups + group]) : 0);
  };
  auto* next = reinterpret_cast<std::uint32_t*>(destination);
  for (int first = first_input; first < first_input + inputs; first += layout.group_size) {
    for (int input = first; input < first + layout.group_size; input += kStepBytes) {
      for (int lane = 0; lane < lanes; ++lane) *next++ = quad_of(lane, input) | quad_of(lanes + lane, input) << 4U;
    }
    const int group = first / layout.group_size;
    for (int lane = 0; lane < lanes; ++lane) *next++ = scale_of(lane, group) >> 16U | scale_of(lanes + lane, group);
  }
}

void round_block(const Kernels& kernels, const WeightBlock& block, const float* centre, const NibbleLayout& layout,
                 std::byte* destination) {
  UnpackedGroup group;
  std::array<std::uint8_t, kLargestGroup> levels{};
  for (int first = 0; first < block.inputs; first += layout.group_size, destination += layout.group_bytes()) {
    WeightBlock row = block;
    for (int output = 0; output < block.outputs; ++output, row.weights += row.row_bytes) {
      group.words[output] = kernels.round_to_nibbles(row, centre, first, layout.group_size, levels.data());
      for (int input = 0; input < layout.group_size; input += kStepBytes) {
        std::memcpy(&group.steps[input / kStepBytes][output], &levels[input], kStepBytes);
      }
    }
    group.write(layout, destination);
  }
}

}  // namespace tailrace::cpu
