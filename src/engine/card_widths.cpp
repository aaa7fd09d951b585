#include "engine/card_widths.h"

#include <initializer_list>

#include "checkpoint/tensor_set.h"
#include "cuda/shapes.h"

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
  }
  if (!model.vision) return;
  if (model.vision->tower.grid) {
    check_grid_heads(model.vision->tower.shape);
    return;
  }
  for (const VisionBlockSpec& block : model.vision->tower.blocks) check_inputs({&block.down});
}

}  // namespace tailrace
