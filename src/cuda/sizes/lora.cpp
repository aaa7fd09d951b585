#include "cuda/sizes/lora.h"

#include <algorithm>
#include <stdexcept>

#include "base/error.h"
#include "base/memory_source.h"
#include "cuda/sizes/weights.h"

namespace tailrace::cuda {

GpuLoraSet::GpuLoraSet(const LoraParts& parts, DType compute_type, WeightList& weights)
    : shape{.compute_type = compute_type, .parts = static_cast<int>(parts.size())},
      slots(static_cast<int>(parts.front().terms.size())),
      terms(slots * parts.size()) {
  MatrixSource stack;
  std::size_t ranks = 0;
  for (int part = 0; part < shape.parts; ++part) {
    shape.part_outputs.at(part) = parts[part].outputs;
    if (const LoraTerm& term = parts[part].terms[kImageAdapter]; term.rank() > 0) {
      image_terms.push_back({weights.add_matrix(term.lora_a, compute_type),
                             weights.add_matrix(term.lora_b, compute_type),
                             term.scale == 1 ? nullptr : weights.add_vector(filled_tensor(term.rank(), term.scale))});
    }
    for (int slot = kFirstLora; slot < slots; ++slot) {
      LoraTerm term = parts[part].terms[slot];
      if (term.rank() == 0) continue;
      term.lora_b.padded = true;
      terms[slot * shape.parts + part] = {ranks, term.rank(), term.scale,
                                          weights.add_matrix(term.lora_b, compute_type)};
      stack.slices.insert(stack.slices.end(), term.lora_a.slices.begin(), term.lora_a.slices.end());
      stack.first_input = term.lora_a.first_input;
      stack.input_count = term.lora_a.input_count;
      ranks += term.rank();
      shape.bands = std::max(shape.bands, ceil_div(term.rank(), kBandRanks));
    }
  }
  // GpuAdapters finds an image term's output by its position.
  if (!image_terms.empty() && image_terms.size() != parts.size()) {
    throw std::logic_error("The image adapter must have a term in every part of a matrix, or in none.");
  }
  if (ranks == 0) return;
  for (const int outputs : shape.part_outputs) {
    if (outputs % kInputMultiple == 0) continue;
    throw CheckpointError(concat("An adapter changes linears of which one has ", outputs,
                                 " outputs, and the CUDA kernels need a multiple of ", kInputMultiple,
                                 ". Merge the adapter into the model, or use device='cpu'."));
  }
  lora_a = weights.add_matrix(stack, compute_type);
  shape.inputs = stack.inputs();
}

void GpuLoraSet::declare(Needs& needs) const {
  needs.loras.push_back(this);
  for (const ImageTerm& term : image_terms) {
    needs.matrices.insert(needs.matrices.end(), {{term.lora_a.get(), needs.rows}, {term.lora_b.get(), needs.rows}});
  }
}

LoraScratch carve_lora_scratch(Arena& arena, const Needs& needs) {
  int tiles = 0;
  std::size_t sums = 0;
  std::size_t terms = 0;
  std::size_t image_rank = 0;
  for (const LoraSet* each : needs.loras) {
    const auto& set = static_cast<const GpuLoraSet&>(*each);
    if (set.lora_a) tiles = most_lora_tiles(needs.rows, set.slots);
    sums = std::max(sums, set.shape.sums_before(1, 0, 0));
    terms += set.terms.size();
    for (const auto& term : set.image_terms) image_rank = std::max<std::size_t>(image_rank, term.lora_a->outputs());
  }
  const int tags = static_cast<int>(needs.loras.size()) + 1;
  return {{arena.take<LoraTile>(tiles), tiles, arena.take<TaggedSum>(tiles * sums), sums,
           arena.take<std::int32_t>(std::size_t{2} * tags), tags},
          arena.take<LoraWeights>(terms),
          arena.take<std::byte>(image_rank * needs.rows * size_of(needs.attention.compute_type))};
}

}  // namespace tailrace::cuda
