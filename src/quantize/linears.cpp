#include "quantize/linears.h"

#include <cmath>
#include <cstring>

#include "checkpoint/tensor_set.h"

namespace tailrace {
namespace {

StoredTensor packed(Workbench& bench, std::string name, const Panel& levels, bool along_rows) {
  const std::size_t count = static_cast<std::size_t>(levels.rows) * levels.columns / 8;
  const auto words = bench.array<std::uint32_t>(count);
  const PackLevels job{levels, along_rows, words.data()};
  bench.run(job);
  return tensor_in_memory(std::move(name), DType::i32, {job.extent().parts, job.extent().columns},
                          bench.download(words.memory.get(), count * sizeof(std::uint32_t)));
}

/// GPTQ stores a zero point less 1, and ours are all 8.
StoredTensor gptq_zeros(std::string name, const Panel& zeros) {
  std::vector bytes(static_cast<std::size_t>(zeros.rows) * zeros.columns / 2, std::byte{0x77});
  return tensor_in_memory(std::move(name), DType::i32, {zeros.rows, zeros.columns / 8}, std::move(bytes));
}

StoredTensor groups_of_inputs(std::string name, int inputs, int group_size) {
  std::vector<std::byte> bytes(inputs * sizeof(std::int32_t));
  for (int input = 0; input < inputs; ++input) {
    const std::int32_t group = input / group_size;
    std::memcpy(&bytes[input * sizeof group], &group, sizeof group);
  }
  return tensor_in_memory(std::move(name), DType::i32, {inputs}, std::move(bytes));
}

}  // namespace

Linears::Linears(const MatrixSource& source) {
  int next_column = 0;
  for (const MatrixSlice& slice : source.slices) {
    auto part = std::ranges::find(parts_, slice.stored, &Part::stored);
    if (part == parts_.end()) {
      part = parts_.insert(part, {slice.stored, next_column});
      next_column += slice.stored->outputs;
    }
    for (int output = 0; output < slice.outputs; ++output) {
      columns_of_outputs_.push_back(part->first_column + slice.first_output + output);
    }
  }
}

OwnedPanel Linears::load(Workbench& bench) const {
  OwnedPanel weights = bench.panel(inputs(), columns());
  for (const Part& part : parts_) {
    const StoredTensor& weight = part.stored->weight;
    const auto stored = bench.upload(bytes_of(weight));
    bench.run(Transpose{{stored.data(), weight.type, part.stored->outputs, inputs()}, part.of(weights)});
    if (!is_finite(bench, part.of(weights))) {
      throw tensor_error(weight, "holds NaN or infinity, so it cannot be quantised. Download the model again");
    }
  }
  return weights;
}

void Linears::store(Workbench& bench, const Panel& levels, const Grids& grids, const Recipe& recipe,
                    LayerTensors& tensors) const {
  const bool is_gptq = recipe.packing == Packing::gptq;
  for (const Part& part : parts_) {
    const std::string name = module_name(*part.stored);
    const Panel zeros = part.of(grids.zeros);
    tensors.put(packed(bench, name + ".qweight", part.of(levels), is_gptq));
    tensors.put(is_gptq ? gptq_zeros(name + ".qzeros", zeros) : packed(bench, name + ".qzeros", zeros, false));
    tensors.put(tensor_of_floats(name + ".scales", recipe.scale_type, {zeros.rows, zeros.columns},
                                 bench.read(part.of(grids.scales))));
    if (is_gptq) tensors.put(groups_of_inputs(name + ".g_idx", inputs(), inputs() / zeros.rows));
  }
}

void Linears::multiply_inputs(std::span<const float> factors, LayerTensors& tensors) const {
  for (const Part& part : parts_) tensors.multiply_inputs(*part.stored, factors);
}

void Linears::divide_columns(std::span<const float> divisors, LayerTensors& tensors) const {
  for (const Part& part : parts_) {
    tensors.divide_outputs(*part.stored, divisors.subspan(part.first_column, part.stored->outputs));
  }
}

const MatrixSource* kept_matrix(const SublayerSpec& sublayer) {
  if (const auto* delta_net = std::get_if<DeltaNetSpec>(&sublayer.body)) return &delta_net->gates;
  const auto* experts = std::get_if<ExpertsSpec>(&sublayer.body);
  return experts != nullptr && !experts->router_norm ? &experts->router : nullptr;
}

bool is_finite(Workbench& bench, const Panel& values) {
  const OwnedPanel sums = bench.zeros(1, values.columns);
  bench.run(SumColumns{values, {}, sums.data});
  return std::ranges::all_of(bench.download(sums.data, sums.columns), [](float sum) { return std::isfinite(sum); });
}

}  // namespace tailrace
