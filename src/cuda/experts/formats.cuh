// Lets one kernel serve every format of weights: those of linear/gemv_weights.cuh fetch the pieces, and a
// PieceReader turns one into operands.
#pragma once

#include "cuda/linear/gemv_weights.cuh"

namespace tailrace::cuda {

/// As ChunkReader, for a piece of a dense panel.
template <typename T>
class DensePieceReader {
 public:
  __device__ DensePieceReader(uint32_t piece, int /*group_shift*/) : piece_(piece) {}

  template <bool kScaled>
  __device__ __forceinline__ void read(int step, StepOperands& operands) const {
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      const int row = index / 2 * 16 + lane_index() % 16;
      const int vector = 4 * step + index % 2 * 2 + lane_index() / 16;
      operands[index / 2][index % 2] = load_matrices(piece_ + swizzled_offset<DenseWeights<T>::kRowBytes>(row, vector));
    }
  }

 private:
  uint32_t piece_;
};

template <typename Weights>
struct ReaderOf {
  using Type = typename Weights::Reader;
};

template <typename T>
struct ReaderOf<DenseWeights<T>> {
  using Type = DensePieceReader<T>;
};

template <typename T, typename Weights>
using PieceReader = typename ReaderOf<Weights>::Type;

}  // namespace tailrace::cuda
