// Lets one kernel serve every format of weights: those of linear/gemv_weights.cuh fetch the pieces, and a
// PieceReader turns one into operands.
#pragma once

#include "cuda/linear/gemv_weights.cuh"

namespace tailrace::cuda {

/// As ChunkReader, for a piece of a dense panel: four bands of 8 rows, which lie kBandBytes apart.
template <typename T, int kBandBytes = 8 * DenseWeights<T>::kRowBytes>
class DensePieceReader {
 public:
  __device__ DensePieceReader(uint32_t piece, int /*group_shift*/) : piece_(piece) {}

  struct Loaded {
    StepOperands operands;
  };

  template <bool kScaled>
  __device__ __forceinline__ void read(int step, StepOperands& operands) const {
    unpack<kScaled>(step, load(step), operands);
  }

  __device__ __forceinline__ Loaded load(int step, uint32_t offset = 0) const {
    Loaded loaded;
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      const int band = index / 2 * 2 + lane_index() / 8 % 2;
      const int vector = 4 * step + index % 2 * 2 + lane_index() / 16;
      loaded.operands[index / 2][index % 2] = load_matrices(
          piece_ + offset + band * kBandBytes + swizzled_offset<DenseWeights<T>::kRowBytes>(lane_index() % 8, vector));
    }
    return loaded;
  }

  template <bool kScaled>
  __device__ __forceinline__ void unpack(int /*step*/, const Loaded& loaded, StepOperands& operands) const {
#pragma unroll
    for (int index = 0; index < 4; ++index) operands[index / 2][index % 2] = loaded.operands[index / 2][index % 2];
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
