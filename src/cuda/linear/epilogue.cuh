// Every product ends here, four adjacent outputs of one row at a time.
#pragma once

#include "cuda/linear/kernels.h"
#include "cuda/primitives.cuh"

namespace tailrace::cuda {

__device__ __forceinline__ float gate(float gate_value, float up_value) {
  return __fdividef(gate_value, 1 + __expf(-gate_value)) * up_value;
}

__device__ __forceinline__ bool has_output(const Destination& to, int output) {
  return output < to.rows.width * (to.gated ? 2 : 1);
}

/// Whether rows are whole quads, which allows vector accesses.
__device__ __forceinline__ bool has_whole_quads(const Destination& to) { return to.rows.width % (to.gated ? 2 : 4) == 0; }

template <typename Element>
__device__ __forceinline__ Element* element_at(const Destination& to, int row, int column) {
  return static_cast<Element*>(to.rows.data) + static_cast<size_t>(row) * to.rows.width + column;
}

__device__ __forceinline__ float4 load_bias(const Destination& to, int output) {
  return to.bias == nullptr ? float4{} : *reinterpret_cast<const float4*>(to.bias + output);
}

/// What the sums are added to. Loading it early hides its latency.
__device__ __forceinline__ float4 load_addend(const Destination& to, int row, int output) {
  const float4 bias = load_bias(to, output);
  if (!to.accumulate) return bias;
  const float* old = element_at<float>(to, row, output);
  if (has_whole_quads(to)) return bias + *reinterpret_cast<const float4*>(old);
  const int count = to.rows.width - output;
  return bias + float4{old[0], count > 1 ? old[1] : 0, count > 2 ? old[2] : 0, count > 3 ? old[3] : 0};
}

/// `values` include the addend.
template <typename T>
__device__ __forceinline__ void store_quad(const Destination& to, int row, int output, float4 values) {
  const int column = to.gated ? output / 2 : output;
  if (to.gated) values = {gate(values.x, values.y), gate(values.z, values.w), 0, 0};
  const bool wide = to.rows.type == DType::f32;
  if (has_whole_quads(to) && !(to.gated && wide)) {
    if (wide) {
      *reinterpret_cast<float4*>(element_at<float>(to, row, column)) = values;
    } else if (to.gated) {
      *reinterpret_cast<uint32_t*>(element_at<T>(to, row, column)) = pack_pair<T>(values.x, values.y);
    } else {
      *reinterpret_cast<uint2*>(element_at<T>(to, row, column)) = pack_quad<T>(values);
    }
    return;
  }
  const float each[4] = {values.x, values.y, values.z, values.w};
  const int count = min(to.gated ? 2 : 4, to.rows.width - column);
#pragma unroll
  for (int index = 0; index < 4; ++index) {
    if (index < count && wide) *element_at<float>(to, row, column + index) = each[index];
    if (index < count && !wide) *element_at<T>(to, row, column + index) = static_cast<T>(each[index]);
  }
}

/// A warp's sums for one panel: [half of the lane's quad][tile of 8 rows], each as `multiply_add` lays it out.
template <int kRows>
using PanelSums = float[2][kRows / 8][4];

/// The lane's four outputs for its row number `index`, which is row `lane_row(index)` of the tile.
template <int kRows>
__device__ __forceinline__ float4 lane_quad(const PanelSums<kRows>& sums, int index) {
  const int tile = index / 2;
  const int odd = index % 2;
  return {sums[0][tile][odd], sums[0][tile][2 + odd], sums[1][tile][odd], sums[1][tile][2 + odd]};
}

__device__ __forceinline__ int lane_row(int index) { return index / 2 * 8 + lane_index() % 4 * 2 + index % 2; }

/// Stores the first `rows` rows of a panel of a 4-bit matrix, whose outputs are always whole quads.
/// The kind of destination is told once, outside the unrolled loops.
template <typename T, int kRows>
__device__ __forceinline__ void store_panel(const Destination& to, int first_row, int rows, int panel,
                                            const PanelSums<kRows>& sums) {
  const int output = panel * kPanelOutputs + lane_index() / 4 * 4;
  if (!has_output(to, output)) return;
  const float4 bias = load_bias(to, output);
  const auto for_each_row = [&](auto store) {
#pragma unroll
    for (int index = 0; index < kRows / 4; ++index) {
      if (lane_row(index) < rows) store(first_row + lane_row(index), lane_quad<kRows>(sums, index) + bias);
    }
  };

  if (to.accumulate) {
    // Loads go in batches, since the compiler may not move one past a store.
    constexpr int kBatch = kRows >= 32 ? 8 : 4;
#pragma unroll
    for (int first = 0; first < kRows / 4; first += kBatch) {
      const auto quad_at = [&](int index) {
        return reinterpret_cast<float4*>(element_at<float>(to, first_row + lane_row(first + index), output));
      };
      float4 old[kBatch];
#pragma unroll
      for (int index = 0; index < kBatch; ++index) old[index] = lane_row(first + index) < rows ? *quad_at(index) : bias;
#pragma unroll
      for (int index = 0; index < kBatch; ++index) {
        if (lane_row(first + index) < rows) *quad_at(index) = lane_quad<kRows>(sums, first + index) + bias + old[index];
      }
    }
  } else if (to.gated) {
    for_each_row([&](int row, float4 values) {
      const float2 gated{gate(values.x, values.y), gate(values.z, values.w)};
      if (to.rows.type == DType::f32) {
        *reinterpret_cast<float2*>(element_at<float>(to, row, output / 2)) = gated;
      } else {
        *reinterpret_cast<uint32_t*>(element_at<T>(to, row, output / 2)) = pack_pair<T>(gated.x, gated.y);
      }
    });
  } else if (to.rows.type == DType::f32) {
    for_each_row([&](int row, float4 values) { *reinterpret_cast<float4*>(element_at<float>(to, row, output)) = values; });
  } else {
    for_each_row([&](int row, float4 values) {
      *reinterpret_cast<uint2*>(element_at<T>(to, row, output)) = pack_quad<T>(values);
    });
  }
}

}  // namespace tailrace::cuda
