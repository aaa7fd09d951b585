// Reductions over a whole block. Every thread must call them, and each gets the result. The order of a sum is fixed.
#pragma once

#include "cuda/primitives.cuh"

namespace tailrace::cuda {

/// `combine` must be commutative, and `neutral` must leave a value unchanged.
template <typename Value, typename Combine>
__device__ __forceinline__ Value block_reduce(Value value, Value neutral, Combine combine) {
  __shared__ Value of_warps[kWarpLanes];
  const auto over_warp = [&](Value own) {
#pragma unroll
    for (int distance = kWarpLanes / 2; distance > 0; distance /= 2) {
      own = combine(own, __shfl_xor_sync(kAllLanes, own, distance));
    }
    return own;
  };
  value = over_warp(value);
  __syncthreads();  // An earlier call may still be reading.
  if (lane_index() == 0) of_warps[threadIdx.x / kWarpLanes] = value;
  __syncthreads();
  return over_warp(lane_index() < blockDim.x / kWarpLanes ? of_warps[lane_index()] : neutral);
}

template <typename Value>
__device__ __forceinline__ Value block_sum(Value value) {
  return block_reduce(value, Value{0}, [](Value a, Value b) { return a + b; });
}

template <typename Value>
__device__ __forceinline__ Value block_max(Value value, Value lowest) {
  return block_reduce(value, lowest, [](Value a, Value b) { return a > b ? a : b; });
}

template <typename Integer>
struct BlockScan {
  /// The sum over the threads before this one.
  Integer before;
  Integer total;
};

template <typename Integer>
__device__ __forceinline__ BlockScan<Integer> block_scan(Integer value) {
  __shared__ Integer of_warps[kWarpLanes];
  const int lane = lane_index();
  const int warp = threadIdx.x / kWarpLanes;
  Integer through = value;
#pragma unroll
  for (int distance = 1; distance < kWarpLanes; distance *= 2) {
    const Integer earlier = __shfl_up_sync(kAllLanes, through, distance);
    if (lane >= distance) through += earlier;
  }
  __syncthreads();  // An earlier call may still be reading.
  if (lane == kWarpLanes - 1) of_warps[warp] = through;
  __syncthreads();
  const Integer of_warp = lane < blockDim.x / kWarpLanes ? of_warps[lane] : 0;
  return {warp_sum(lane < warp ? of_warp : Integer{0}) + through - value, warp_sum(of_warp)};
}

}  // namespace tailrace::cuda
