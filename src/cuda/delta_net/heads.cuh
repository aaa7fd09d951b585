// What the delta net's kernels share.
#pragma once

#include "cuda/delta_net/kernels.h"
#include "cuda/linear/epilogue.cuh"
#include "cuda/primitives.cuh"

namespace tailrace::cuda {

enum HeadKind { kQueryHead, kKeyHead, kValueHead, kHeadKinds };

/// `head` counts key heads for a query or a key, and value heads for a value.
__device__ __forceinline__ int first_channel(const DeltaNetShape& shape, int kind, int head) {
  return (kind * shape.key_heads + head) * kDeltaNetDim;
}

/// Where an entry of S lies in a stored matrix. A thread of the recurrent kernel has two quads of keys in each of four
/// columns, and neighbouring threads' quads lie together.
__device__ __forceinline__ int state_index(int key, int column) {
  return ((column % 4 * 2 + key / 64) * (kDeltaNetDim / 4) + column / 4) * 64 + key % 64;
}

__device__ __forceinline__ float dot(float4 a, float4 b, float sum) {
  return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

__device__ __forceinline__ float4 silu(float4 x) {
  return {times_sigmoid(x.x, x.x), times_sigmoid(x.y, x.y), times_sigmoid(x.z, x.z), times_sigmoid(x.w, x.w)};
}

/// What an output is multiplied by for its RMSNorm, from the sum of its squares. Queries have length 1 until here.
__device__ __forceinline__ float output_scale(float squares, float epsilon) {
  return rsqrtf(squares / kDeltaNetDim + epsilon * kDeltaNetDim);
}

}  // namespace tailrace::cuda
