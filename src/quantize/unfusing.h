#pragma once

#include "models/model.h"
#include "quantize/recipe.h"

namespace tailrace {

/// Cuts the decoder's fused experts into a linear for each projection, under the names that quantised releases use.
/// It changes both the model and its `tensors`, and reads no weight.
void unfuse_experts(Model& model, NamedTensors& tensors);

/// The sublayer with its own copy of each weight that is stored transposed. Their sources would otherwise gather them
/// at every read, and on a CPU keep each layer's copy to the end.
SublayerSpec in_row_order(SublayerSpec sublayer);

}  // namespace tailrace
