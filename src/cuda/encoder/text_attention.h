// `EncoderOps::attend`, by the prefill kernels.
#pragma once

#include "cuda/libraries.h"
#include "cuda/runtime.h"
#include "device/encoder.h"

namespace tailrace::cuda {

/// A block takes one tile and one head.
struct TextAttentionCall {
  Rows qkv;
  Rows output;
  int heads;
  const TextTile* tiles;
  int tile_count;

  int head_dim() const { return output.width / heads; }
};

void attend_texts_sm80(Launcher& launcher, const TextAttentionCall& call);
/// For heads of 64.
void attend_texts_sm90(Launcher& launcher, TensorMaps& tensor_maps, const TextAttentionCall& call);

}  // namespace tailrace::cuda
