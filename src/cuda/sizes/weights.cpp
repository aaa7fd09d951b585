#include "cuda/sizes/weights.h"

#include <algorithm>
#include <tuple>

#include "base/error.h"
#include "base/weight_formats.h"
#include "cuda/sizes/lora.h"
#include "device/common/arena.h"
#include "device/common/input_order.h"

namespace tailrace::cuda {
namespace {

/// Points to no memory yet.
PackedMatrix packed_shape(const MatrixSource& source, DType compute_type) {
  const WeightFormat format = source.slices.front().stored->format;
  const InputOrder order(source);
  const int group_size = order.empty() ? source.group_size() : order.group_size();
  return {
      .compute_type = compute_type,
      .gated = source.gated,
      .gating = source.gating,
      .outputs = source.stacked_outputs(),
      .inputs = order.empty() ? round_up(source.inputs(), kInputMultiple) : order.inputs(),
      .group_size = format == WeightFormat::dense ? 0 : group_size,
      .fp8 = format == WeightFormat::fp8,
      .int8 = format == WeightFormat::int8,
      .fp4 = is_fp4(format),
      .scaled_by_output = std::ranges::all_of(
          source.slices, [](const MatrixSlice& slice) { return slice.stored->scale_inputs >= slice.stored->inputs; }),
      .shortlisted = source.shortlisted};
}

bool has_bias(const MatrixSource& source) {
  return source.biased &&
         std::ranges::any_of(source.slices, [](const MatrixSlice& slice) { return slice.stored->bias.has_value(); });
}

}  // namespace

std::shared_ptr<const Matrix> GpuWeightList::add_matrix(const MatrixSource& source, DType compute_type) {
  if (const StoredMatrix& stored = *source.slices.front().stored;
      !source.padded && source.inputs() % kInputMultiple != 0) {
    throw tensor_error(stored.weight, concat("has ", stored.inputs, " inputs, and the CUDA kernels need a multiple of ",
                                             kInputMultiple, ". Use device='cpu'"));
  }
  auto matrix = std::make_shared<GpuMatrix>(source);
  matrix->packed = packed_shape(source, compute_type);
  return matrices_.emplace_back(matrix, source).first;
}

std::shared_ptr<const Vector> GpuWeightList::add_vector(const StoredTensor& tensor) {
  return vectors_.emplace_back(std::make_shared<GpuVector>(), tensor).first;
}

std::shared_ptr<const LoraSet> GpuWeightList::add_lora(const LoraParts& parts, DType compute_type) {
  const auto earlier = std::ssize(matrices_);
  auto set = std::make_shared<GpuLoraSet>(parts, compute_type, *this);
  lora_matrices_.insert(lora_matrices_.end(), matrices_.begin() + earlier, matrices_.end());
  matrices_.resize(earlier);
  return set;
}

// One kernel steps through a layer's experts, so they must be packed alike, and any reordering of a row must be a
// permutation that fits in shared memory.
std::vector<std::shared_ptr<const Matrix>> GpuWeightList::add_experts(std::span<const MatrixSource> sources,
                                                                      DType compute_type) {
  constexpr int kMostReordered = 32768;
  std::vector<std::shared_ptr<const Matrix>> experts = WeightList::add_experts(sources, compute_type);
  for (std::size_t index = 0; index < experts.size(); ++index) {
    const MatrixSource& first = sources.front();
    const PackedMatrix& packed = packed_of(*experts[index]);
    if (std::tuple(packed.inputs, packed.group_size, is_scattered(sources[index])) ==
        std::tuple(first.inputs(), packed_of(*experts.front()).group_size,
                   is_scattered(first) && first.inputs() <= kMostReordered)) {
      continue;
    }
    throw tensor_error(sources[index].slices.front().stored->weight,
                       concat("is an expert that the CUDA kernels cannot reorder. They take `desc_act` on all of a "
                              "layer's experts or none, in whole groups, alike for gate and up, over at most ",
                              kMostReordered, " inputs. Use device='cpu'"));
  }
  return experts;
}

std::size_t GpuWeightList::lay_out(const Buffer& memory, bool of_lora) const {
  Arena arena(memory.get());
  for (const auto& [matrix, source] : matrices(of_lora)) {
    PackedMatrix& packed = matrix->packed;
    packed.weights = arena.take<std::byte>(packed.weight_bytes());
    if (has_bias(source)) packed.bias = arena.take<float>(packed.padded_outputs());
    if (packed.fp4) packed.output_scales = arena.take<float>(packed.padded_outputs());
    if (is_scattered(source)) {
      packed.input_order =
          arena.take<std::int32_t>(packed.inputs + source.slices.size() * (packed.inputs / packed.group_size));
    }
    matrix->memory = memory;
  }
  if (of_lora) return arena.bytes();
  for (const auto& [vector, tensor] : vectors_) {
    vector->values = arena.take<float>(tensor.elements());
    vector->memory = memory;
  }
  return arena.bytes();
}

}  // namespace tailrace::cuda
