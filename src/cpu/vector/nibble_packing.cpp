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
