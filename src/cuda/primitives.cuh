// The instructions that every GPU from Ampere on has, and the 16-bit types.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "base/arithmetic.h"
#include "base/dtype.h"

namespace tailrace::cuda {

using bfloat16 = __nv_bfloat16;

inline constexpr int kWarpLanes = 32;
inline constexpr unsigned kAllLanes = 0xffffffffU;
/// The 16-bit values in one 16-byte access.
inline constexpr int kVectorValues = 8;
inline constexpr float kLog2E = 1.4426950408889634F;

template <typename T>
inline constexpr bool kIsHalf = std::is_same_v<T, half>;

/// Calls `function` with a value of the C++ type that the 16-bit `type` names.
template <typename Function>
void with_type(DType type, Function function) {
  if (type == DType::f16) {
    function(half{});
  } else {
    function(bfloat16{});
  }
}

template <typename To, typename From>
__device__ __forceinline__ To bits_as(const From& value) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  memcpy(static_cast<void*>(&result), &value, sizeof(To));
  return result;
}

/// Rounds two floats to a pair of T, the first in the low half.
template <typename T>
__device__ __forceinline__ uint32_t pack_pair(float low, float high) {
  if constexpr (kIsHalf<T>) {
    return bits_as<uint32_t>(__floats2half2_rn(low, high));
  } else {
    return bits_as<uint32_t>(__floats2bfloat162_rn(low, high));
  }
}

template <typename T>
__device__ __forceinline__ float2 unpack_pair(uint32_t pair) {
  if constexpr (kIsHalf<T>) {
    return __half22float2(bits_as<half2>(pair));
  } else {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000U)};
  }
}

template <typename T>
__device__ __forceinline__ uint2 pack_quad(float4 values) {
  return {pack_pair<T>(values.x, values.y), pack_pair<T>(values.z, values.w)};
}

template <typename T>
__device__ __forceinline__ float4 unpack_quad(uint2 quad) {
  const float2 low = unpack_pair<T>(quad.x);
  const float2 high = unpack_pair<T>(quad.y);
  return {low.x, low.y, high.x, high.y};
}

__device__ __forceinline__ float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
__device__ __forceinline__ float4 operator*(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
__device__ __forceinline__ float4 operator*(float4 a, float b) { return {a.x * b, a.y * b, a.z * b, a.w * b}; }

__device__ __forceinline__ float sum_of_squares(float4 v) { return v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w; }

__device__ __forceinline__ int lane_index() { return threadIdx.x % kWarpLanes; }

/// Broadcast, so that the compiler knows that it is the same in every lane.
__device__ __forceinline__ int warp_index() { return __shfl_sync(kAllLanes, threadIdx.x / kWarpLanes, 0); }

template <typename Value>
__device__ __forceinline__ Value warp_sum(Value value) {
#pragma unroll
  for (int distance = kWarpLanes / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

template <typename Value>
__device__ __forceinline__ Value warp_max(Value value) {
#pragma unroll
  for (int distance = kWarpLanes / 2; distance > 0; distance /= 2) {
    value = max(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

/// 2^x, with tiny results flushed to zero.
__device__ __forceinline__ float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Predicated stores to global memory. Given an `if`, the compiler moves the work that makes each value into a branch of
// its own, and a thread's values are then made one after another.

__device__ __forceinline__ void store_if(bool wanted, void* place, uint32_t value) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.b32 [%1], %2; }" ::"r"(int{wanted}), "l"(place),
               "r"(value));
}

__device__ __forceinline__ void store_if(bool wanted, void* place, uint2 value) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.b32 [%1], {%2, %3}; }" ::"r"(int{wanted}),
               "l"(place), "r"(value.x), "r"(value.y));
}

__device__ __forceinline__ void store_if(bool wanted, void* place, uint4 value) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5}; }" ::"r"(int{wanted}),
               "l"(place), "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w));
}

// Programmatic dependent launch; see Launcher. Both do nothing in a kernel that was launched in the ordinary way.

__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ __forceinline__ void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Shared memory, by 32-bit address.

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

__device__ __forceinline__ uint4 load_shared(uint32_t address) {
  uint4 value;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "r"(address));
  return value;
}

__device__ __forceinline__ void store_shared(uint32_t address, uint4 value) {
  asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(value.x), "r"(value.y), "r"(value.z),
               "r"(value.w)
               : "memory");
}

/// The byte offset of a row's 16-byte vector in a tile laid out so that `load_matrices` meets no bank conflict.
template <int kRowBytes>
__device__ __forceinline__ int swizzled_offset(int row, int vector) {
  static_assert(kRowBytes % 128 == 0);
  return row * kRowBytes + (vector ^ (row % 8)) * 16;
}

/// Starts a copy of 16 bytes to shared memory.
__device__ __forceinline__ void copy_async(uint32_t destination, const void* source) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(destination), "l"(source) : "memory");
}

/// As copy_async, but where not `present` it reads nothing and writes zeros.
__device__ __forceinline__ void copy_async_or_zero(uint32_t destination, const void* source, bool present) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(destination), "l"(source), "r"(present ? 16 : 0)
               : "memory");
}

__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits until at most kPending of this thread's committed groups of copies are unfinished.
template <int kPending>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

/// The deepest ring of copies that `wait_for_copies(pending)` serves.
inline constexpr int kMaxCopyStages = 4;

__device__ __forceinline__ void wait_for_copies(int pending) {
  wait_for_copies<3>();
  if (pending == 3) return;
  wait_for_copies<2>();
  if (pending == 2) return;
  wait_for_copies<1>();
  if (pending == 0) wait_for_copies<0>();
}

// Tensor cores.

/// Four 8 x 8 matrices of 16-bit values. Lane l gives the address of row l % 8 of matrix l / 8.
__device__ __forceinline__ uint4 load_matrices(uint32_t address) {
  uint4 value;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "r"(address));
  return value;
}

__device__ __forceinline__ uint4 load_matrices_transposed(uint32_t address) {
  uint4 value;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "r"(address));
  return value;
}

/// sums (16 x 8) += a (16 x 16) * b (16 x 8). Lane 4g + t holds columns 2t and 2t + 1 of rows g and g + 8 of the sums.
template <typename T>
__device__ __forceinline__ void multiply_add(float (&sums)[4], uint4 a, uint32_t b_low, uint32_t b_high) {
#define TAILRACE_MMA(type)                                                   \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b_low), "r"(b_high))
  if constexpr (kIsHalf<T>) {
    TAILRACE_MMA("f16");
  } else {
    TAILRACE_MMA("bf16");
  }
#undef TAILRACE_MMA
}

}  // namespace tailrace::cuda
