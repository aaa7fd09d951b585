#include "engine/card_widths.h"

#include <initializer_list>
#include <tuple>
#include <vector>

#include "checkpoint/tensor_set.h"
#include "cuda/shapes.h"
#include "layers/experts_spec.h"

namespace tailrace {
namespace {

void check_inputs(std::initializer_list<const MatrixSource*> matrices) {
  for (const MatrixSource* matrix : matrices) {
    if (matrix->slices.empty() || matrix->inputs() % cuda::kInputMultiple == 0) continue;
    throw tensor_error(matrix->slices.front().stored->weight,
                       concat("has ", matrix->inputs(), " inputs, and the CUDA kernels need a multiple of ",
                              cuda::kInputMultiple, ". Use device='cpu'"));
  }
}

/// One kernel steps through a layer's experts, so they must be packed alike, and any reordering of a row must be a
/// permutation that fits in shared memory.
void check_experts(const std::vector<MatrixSource>& experts) {
  constexpr int kMostReordered = 32768;
  const auto packing_of = [](const MatrixSource& expert) {
    const cuda::PackedMatrix packed = cuda::packed_shape(expert, DType::f16);
    return std::tuple(packed.inputs, packed.group_size, is_scattered(expert));
  };
  const MatrixSource& first = experts.front();
  const std::tuple wanted(first.inputs(), std::get<1>(packing_of(first)),
                          is_scattered(first) && first.inputs() <= kMostReordered);
  for (const MatrixSource& expert : experts) {
    if (packing_of(expert) == wanted) continue;
    throw tensor_error(expert.slices.front().stored->weight,
                       concat("is an expert that the CUDA kernels cannot reorder. They take `desc_act` on all of a "
                              "layer's experts or none, in whole groups, alike for gate and up, over at most ",
                              kMostReordered, " inputs. Use device='cpu'"));
  }
}

/// Such a tower pads its other widths.
void check_grid_heads(const VisionShape& shape) {
  const int size = shape.width / shape.heads;
  if (size == 64 || size == 80 || size == 128) return;
  throw CheckpointError(concat("The vision tower's heads have ", size,
                               " dimensions, and the CUDA kernels take 64, 80 or 128. Use device='cpu'."));
}

}  // namespace

// The matrices left out read whole heads, or rows as wide as one of these does. Cuts among ranks keep the multiple.
void check_card_widths(const Model& model) {
  for (const auto& [attention, mlp] : model.decoder.layers) {
    check_inputs({&attention.qkv, &mlp.down, &attention.qkv_adapter.expand, &attention.output_adapter.expand,
                  &mlp.gate_adapter.expand, &mlp.up_adapter.expand, &mlp.down_adapter.expand});
    if (!mlp.experts) continue;
    check_inputs({&typical_down(mlp), &mlp.experts->shared_down});
    check_experts(mlp.experts->gate_ups);
    check_experts(mlp.experts->downs);
  }
  if (!model.vision) return;
  if (model.vision->tower.grid) {
    check_grid_heads(model.vision->tower.shape);
    return;
  }
  for (const VisionBlockSpec& block : model.vision->tower.blocks) check_inputs({&block.down});
}

}  // namespace tailrace
