#include "cpu/vector/blocked_matrix.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <string_view>

#include "base/error.h"
#include "cpu/vector/nibble_packing.h"
#include "device/shortlist.h"

namespace tailrace::cpu {
namespace {

bool is_all_bf16(const MatrixSource& source) {
  return std::ranges::all_of(source.slices,
                             [](const MatrixSlice& slice) { return slice.stored->weight.type == DType::bf16; });
}

int nibble_group_size(const MappedMatrix& matrix) {
  if (matrix.has_bytes()) return 0;
  if (matrix.is_4_bit())
    return std::gcd(matrix.source().group_size(), std::lcm(matrix.source().input_unit, int{kUnitBytes}));
  const bool is_worth_it = matrix.source().shortlisted && matrix.outputs() >= kLeastShortlistedTokens;
  return is_worth_it && matrix.inputs() % kUnitBytes == 0 ? std::gcd(matrix.inputs(), kLargestGroup) : 0;
}

/// Some file systems give different files the same dates and numbers.
std::size_t hash_of_a_sample(const StoredTensor& tensor) {
  std::string sample(std::min<std::uint64_t>(tensor.bytes() / 2, 256), 0);
  tensor.source->read(tensor.offset + tensor.bytes() / 2, std::as_writable_bytes(std::span(sample)));
  return std::hash<std::string>()(sample);
}

std::size_t hash_of(const std::vector<std::int32_t>& groups) {
  return std::hash<std::string_view>()(
      {reinterpret_cast<const char*>(groups.data()), groups.size() * sizeof groups[0]});
}

}  // namespace

BlockedMatrix::BlockedMatrix(const MatrixSource& source, DType compute_type, const Kernels& kernels)
    : MappedMatrix(source),
      kernels_(kernels),
      is_paired_(kernels.bf16_pairs != nullptr && compute_type == DType::bf16 && is_all_bf16(source) &&
                 inputs() % 2 == 0),
      order_(source),
      nibble_layout_{kernels.lanes, order_.empty() ? nibble_group_size(*this) : order_.group_size(), has_fp4()} {
  const auto room_at = [&](int stacked_output) {
    const Place place = locate(stacked_output);
    return std::min(kernels.block_outputs(), slices()[place.slice].outputs - place.output);
  };
  for (int first = 0; first < outputs(); first += blocks_.back().outputs) {
    const int count = gated() ? std::min(room_at(first), room_at(outputs() + first)) : room_at(first);
    blocks_.push_back({first, count});
    if (gated()) blocks_.push_back({outputs() + first, count});
  }
  for (Block& block : blocks_) block.global_scale = slices()[locate(block.first_stacked).slice].stored->global_scale;
  if (has_bytes()) place_scales();
}

void BlockedMatrix::place_scales() {
  constexpr int kWholeRow = 30;
  const bool rows_are_whole = std::ranges::all_of(
      slices(), [](const MatrixSlice& slice) { return slice.stored->scale_inputs >= slice.stored->inputs; });
  scale_shift_ = rows_are_whole ? kWholeRow : std::countr_zero(static_cast<unsigned>(source().group_size()));
  for (Block& block : blocks_) {
    const auto [index, output] = locate(block.first_stacked);
    const int span = slices()[index].stored->scale_outputs;
    const bool is_shared = (slices()[index].first_output + output) % span + block.outputs <= span;
    block.first_scale = scale_count_;
    block.scale_stride = is_shared ? 0 : scales_an_output();
    scale_count_ += scales_an_output() + block.scale_stride * (block.outputs - 1);
  }
}

void BlockedMatrix::read_floats(FloatReader& floats) {
  MappedMatrix::read_floats(floats);
  if (is_dense() && has_nibbles()) find_centre();
  if (!has_bytes()) return;
  scales_.clear();
  scales_.reserve(scale_count_);
  for (const Block& block : blocks_) {
    const auto [index, first] = locate(block.first_stacked);
    const QuantizedView view(slices()[index], source().first_input);
    const float shortfall = slices()[index].stored->format == WeightFormat::fp8 ? kE4m3Shortfall : 1;
    for (int output = first; output < first + (block.scale_stride > 0 ? block.outputs : 1); ++output) {
      for (int run = 0; run < scales_an_output(); ++run) {
        scales_.push_back(shortfall * view.scale(view.group_of(run << scale_shift_), output));
      }
    }
  }
}

void BlockedMatrix::find_centre() {
  centre_.assign(inputs(), 0);
  std::vector<float> row(inputs());
  for (int index = 0; index < kCentreRows; ++index) {
    read_weights(centre_row(index, outputs()), row.data());
    for (int input = 0; input < inputs(); ++input) centre_[input] += row[input] / kCentreRows;
  }
}

std::size_t BlockedMatrix::resident_bytes() const {
  return (is_4_bit() ? 0 : stored_bytes()) + sizeof(float) * scale_count_ + (has_nibbles() ? packed_bytes() : 0);
}

WeightBlock BlockedMatrix::stored_weights(const Block& block) const {
  const auto [index, output] = locate(block.first_stacked);
  const StoredMatrix& stored = *slices()[index].stored;
  return {.type = stored.weight.type,
          .outputs = block.outputs,
          .inputs = inputs(),
          .weights = dense_row(slices()[index], output, source().first_input),
          .row_bytes = size_of(stored.weight.type) * stored.inputs,
          .scales = {scales_.data() + block.first_scale, block.scale_stride, scale_shift_}};
}

WeightBlock BlockedMatrix::dense_weights(const Block& block) const {
  WeightBlock weights = stored_weights(block);
  weights.inputs = dense_layout().inputs;
  return weights;
}

std::string BlockedMatrix::recipe() const {
  std::string text = concat("layout ", kNibbleLayoutVersion, ' ', kernels_.name, " gated ", gated(), " inputs ",
                            source().first_input, '+', inputs(), '/', nibble_layout_.group_size);
  const StoredMatrix* sampled = nullptr;
  for (const MatrixSlice& slice : slices()) {
    const StoredMatrix& stored = *slice.stored;
    text += concat("; format ", static_cast<int>(stored.format), ' ', stored.outputs, 'x', stored.inputs, '/',
                   stored.group_size, ' ', 0x11111111 * stored.zero_offset, " outputs ", slice.first_output, '+',
                   slice.outputs);
    if (std::exchange(sampled, &stored) == &stored) continue;
    for (const StoredTensor* tensor : {&stored.weight, &stored.zeros, &stored.scales}) {
      if (!tensor->source) continue;
      const std::string file = tensor->source->identity();
      if (file.empty()) return {};
      text += concat(", ", name_of(tensor->type), " at ", tensor->offset, " of ", file);
    }
    text += concat(", sample ", hash_of_a_sample(stored.weight));
    if (stored_group_size(stored) != stored.group_size) text += concat(", stored groups of ", stored.scale_inputs);
    if (stored.input_groups) text += concat(", scattered ", hash_of(*stored.input_groups));
  }
  return text;
}

std::vector<ByteRange> BlockedMatrix::consumed_ranges() const {
  return is_dense() ? std::vector<ByteRange>() : stored_ranges();
}

void BlockedMatrix::pack(int first_block, int count, std::byte* destination, ThreadPool& pool) const {
  const std::span blocks = std::span(blocks_).subspan(first_block, count);
  if (is_dense()) {
    pool.for_each(count, [&](int index, int /*thread*/) {
      round_block(kernels_, stored_weights(blocks[index]), centre_.data(), nibble_layout_,
                  destination + index * block_bytes());
    });
    return;
  }
  if (has_fp4()) {
    pool.for_each(count, [&](int index, int /*thread*/) {
      const auto [slice, output] = locate(blocks[index].first_stacked);
      repack_fp4_block({slices()[slice].stored, slices()[slice].first_output + output, blocks[index].outputs},
                       source().first_input, inputs(), nibble_layout_, destination + index * block_bytes());
    });
    return;
  }
  // Neighbouring blocks share the stored rows' cache lines, so a task is one group of them all.
  pool.for_each(nibble_inputs() / nibble_layout_.group_size, [&](int group, int /*thread*/) {
    const int first = group * nibble_layout_.group_size;
    for (int index = 0; index < count; ++index) {
      const auto [slice, output] = locate(blocks[index].first_stacked);
      const QuantizedView view(slices()[slice], source().first_input);
      const GroupSource place = order_.empty()
                                    ? GroupSource{view.group_of(first), first}
                                    : GroupSource{order_.stored_group(slice, group), 0, &order_.columns()[first]};
      repack_group(view, place, output, blocks[index].outputs, nibble_layout_,
                   destination + index * block_bytes() + group * nibble_layout_.group_bytes());
    }
  });
}

}  // namespace tailrace::cpu
