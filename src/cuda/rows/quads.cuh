// Rows of f32 or 16-bit values, four values at a time.
#pragma once

#include "cuda/primitives.cuh"
#include "device/batch.h"

namespace tailrace::cuda {

/// A block's row in a pass between two GEMMs. Those go forwards, so each kernel starts on rows that are still in L2.
__device__ __forceinline__ int row_from_last() { return gridDim.x - 1 - blockIdx.x; }

template <typename Element>
class RowQuads {
 public:
  __device__ RowQuads(const Rows& rows, int row, int first_column = 0)
      : quads_(reinterpret_cast<Stored*>(static_cast<Element*>(rows.data) + static_cast<size_t>(row) * rows.width +
                                         first_column)) {}

  __device__ float4 load(int quad) const {
    if constexpr (kWide) {
      return quads_[quad];
    } else {
      return unpack_quad<Element>(quads_[quad]);
    }
  }

  __device__ void store(int quad, float4 values) const {
    if constexpr (kWide) {
      quads_[quad] = values;
    } else {
      quads_[quad] = pack_quad<Element>(values);
    }
  }

 private:
  static constexpr bool kWide = std::is_same_v<Element, float>;
  using Stored = std::conditional_t<kWide, float4, uint2>;

  Stored* quads_;
};

/// As with_type, for f32 too.
template <typename Function>
void with_any_type(DType type, Function function) {
  if (type == DType::f32) {
    function(float{});
  } else {
    with_type(type, function);
  }
}

}  // namespace tailrace::cuda
