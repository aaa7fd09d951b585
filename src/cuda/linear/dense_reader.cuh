// The tiled kernels' reader for a dense matrix.
#pragma once

#include "cuda/linear/dequantize.cuh"
#include "cuda/linear/kernels.h"

namespace tailrace::cuda {

/// As ChunkReader. A tile's chunk is 8 boxes of 64 inputs: box 4h + j holds half h of the inputs of outputs j, j + 4,
/// j + 8 and so on, 8 rows for each of `kPanels`, so that lanes end with the same quads as from a 4-bit matrix.
template <typename T>
class DenseReader {
 public:
  using Element = T;
  static constexpr int kPanels = Tiling::kDensePanels;
  static constexpr int kBoxes = 8;
  /// From one panel's rows of a box to the next's.
  static constexpr int kPanelBytes = 8 * kBoxRowBytes;
  static constexpr int kBoxBytes = kPanels * kPanelBytes;

  /// `rows` is the panel's part of the first box.
  __device__ DenseReader(uint32_t rows, int /*group_shift*/) : rows_(rows + lane_index() / 8 % 2 * kBoxBytes) {}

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
      const int vector = step % 2 * 4 + index % 2 * 2 + lane_index() / 16;
      loaded.operands[index / 2][index % 2] =
          load_matrices(rows_ + offset + (step / 2 * 4 + index / 2 * 2) * kBoxBytes +
                        swizzled_offset<kBoxRowBytes>(lane_index() % 8, vector));
    }
    return loaded;
  }

  template <bool kScaled>
  __device__ __forceinline__ void unpack(int /*step*/, const Loaded& loaded, StepOperands& operands) const {
#pragma unroll
    for (int index = 0; index < 4; ++index) operands[index / 2][index % 2] = loaded.operands[index / 2][index % 2];
  }

 private:
  uint32_t rows_;
};

template <typename Reader>
inline constexpr bool kReadsDense = std::is_same_v<Reader, DenseReader<typename Reader::Element>>;

/// From one warp's weights in a stage to the next's.
template <typename Reader>
__device__ __forceinline__ int panel_stride(const PackedMatrix& matrix) {
  return kReadsDense<Reader> ? DenseReader<half>::kPanelBytes : matrix.chunk_bytes();
}

/// As with_reader, for a dense matrix too.
template <typename Function>
void with_any_reader(const PackedMatrix& matrix, Function function) {
  if (matrix.quantized()) {
    with_reader(matrix, function);
  } else {
    with_type(matrix.compute_type, [&]<typename T>(T) { function(static_cast<DenseReader<T>*>(nullptr)); });
  }
}

}  // namespace tailrace::cuda
