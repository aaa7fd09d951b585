// What passes between the two kernels that take a delta net's prompts in chunks. See cuda/delta_net/kernels.h.
#pragma once

#include "device/common/arena.h"
#include "device/needs.h"

namespace tailrace::cuda {

/// Of a delta net's keys and values.
inline constexpr int kDeltaNetDim = 128;
/// Chunks begin at multiples of this in their sequence, and so a snapshot is always at the end of one.
inline constexpr int kChunkTokens = kPageTokens;

/// Each has a row for every row of the step. Empty where prompts go token by token.
struct DeltaNetScratch {
  /// [key heads, 2, kDeltaNetDim]: the query and the key, filtered and of length 1.
  Rows queries_and_keys;
  /// [value heads, 2, kChunkTokens]: the token's row of T, and then of P.
  Rows mixers;
  /// f32 [value heads, 2]: the decay from before the chunk to this token, and from this token to the chunk's end.
  Rows decays;
};

/// Throws if the kernels cannot take the heads.
DeltaNetScratch carve_delta_net_scratch(Arena& arena, const Needs& needs);

}  // namespace tailrace::cuda
