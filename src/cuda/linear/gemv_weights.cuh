// How the GEMV kernel fetches and multiplies one piece of a panel, for each format. A format has:
//  - kInputs and bytes(): a piece's inputs, and its size in shared memory;
//  - locate() and stride(): where a lane's part of a panel's first piece lies, and the bytes on to the next piece;
//  - fetch() and prefetch(): start copying a piece to shared memory, or only to L2;
//  - input_vector(): which 8 of a step's inputs it wants as each matrix of `load_matrices`.
#pragma once

#include "cuda/linear/whole_group.cuh"

namespace tailrace::cuda {

/// Asks L2 for the run that starts at the first lane's address.
__device__ __forceinline__ void prefetch_run([[maybe_unused]] const std::byte* start, [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
  if (lane_index() == 0) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes));
#endif
}

template <bool kOneGroup, int kValueBytes = kChunkNibbleBytes>
struct QuantizedWeights {
  static constexpr int kInputs = kChunkInputs;

  static __host__ __device__ int bytes(const PackedMatrix& matrix) {
    return kOneGroup ? kChunkNibbleBytes + kGroupBytes : matrix.chunk_bytes();
  }

  static __device__ int stride(const PackedMatrix& matrix) { return bytes(matrix); }
  static __device__ const std::byte* locate(const PackedMatrix& matrix, int panel) {
    return matrix.chunk(panel, 0) + lane_index() * 16;
  }

  static __device__ void fetch(uint32_t slot, const PackedMatrix& matrix, const std::byte* source, int /*piece*/) {
    copy_chunk_async<kValueBytes>(slot, source, bytes(matrix));
  }

  static __device__ void prefetch(const PackedMatrix& matrix, const std::byte* source) {
    prefetch_run(source, bytes(matrix));
  }
};

/// Groups of 32 or 64.
template <typename T>
struct SmallGroupWeights : QuantizedWeights<false> {
  using Reader = ChunkReader<T, false>;

  static __device__ int input_vector(int operand) { return operand; }

  /// Scales apply to a step's sums in f32, which is exact and cheaper than scaling each weight.
  static __device__ void multiply(PanelSums<8>& sums, uint32_t slot, const PackedMatrix& matrix, uint32_t input) {
    Reader reader(slot, matrix.group_shift());
#pragma unroll
    for (int step = 0; step < kChunkSteps; ++step) {
      StepOperands weights;
      reader.template read<false>(step, weights);
      const uint4 values = load_matrices(input + step * kStepInputs * 2);
#pragma unroll
      for (int part = 0; part < 2; ++part) {
        float step_sums[4] = {};
        multiply_add<T>(step_sums, weights[part][0], values.x, values.y);
        multiply_add<T>(step_sums, weights[part][1], values.z, values.w);
#pragma unroll
        for (int index = 0; index < 4; ++index) {
          sums[part][0][index] += step_sums[index] * reader.scale(2 * part + index / 2);
        }
      }
    }
  }
};

/// Groups of 128.
template <typename T>
struct WholeGroupWeights : QuantizedWeights<true> {
  using Reader = ChunkReader<T, true>;

  static __device__ int input_vector(int operand) { return whole_group_vector(operand); }

  static __device__ void multiply(PanelSums<8>& sums, uint32_t slot, const PackedMatrix&, uint32_t input) {
    multiply_whole_group<T, 8>(sums, slot, [&](int step) { return input + step * kStepInputs * 2; });
  }
};

/// The formats whose scales go on the weights.
template <typename ScalingReader>
struct ScaledWeights : QuantizedWeights<false, ScalingReader::kValueBytes> {
  using Reader = ScalingReader;
  using T = typename Reader::Element;
  static constexpr bool kLacksOutputScales = kScalesOutputs<Reader>;

  static __device__ int input_vector(int operand) { return operand; }

  static __device__ void multiply(PanelSums<8>& sums, uint32_t slot, const PackedMatrix& matrix, uint32_t input) {
    Reader reader(slot, matrix.group_shift());
#pragma unroll
    for (int step = 0; step < kChunkSteps; ++step) {
      StepOperands weights;
      reader.template read<true>(step, weights);
      const uint4 values = load_matrices(input + step * kStepInputs * 2);
#pragma unroll
      for (int part = 0; part < 2; ++part) {
        multiply_add<T>(sums[part][0], weights[part][0], values.x, values.y);
        multiply_add<T>(sums[part][0], weights[part][1], values.z, values.w);
      }
    }
  }
};

template <typename T>
using Fp8Weights = ScaledWeights<Fp8Reader<T>>;
template <typename T>
using Int8Weights = ScaledWeights<Int8Reader<T>>;
template <typename T>
using Fp4Weights = ScaledWeights<Fp4Reader<T>>;

template <typename T>
struct DenseWeights {
  static constexpr int kInputs = 64;
  static constexpr int kRowBytes = kInputs * 2;

  static __host__ __device__ int bytes(const PackedMatrix&) { return kPanelOutputs * kRowBytes; }

  static __device__ int stride(const PackedMatrix&) { return kRowBytes; }
  static __device__ int input_vector(int operand) { return operand; }

  static __device__ const std::byte* locate(const PackedMatrix& matrix, int panel) {
    return matrix.weights + static_cast<size_t>(panel * kPanelOutputs + lane_index() / 8) * matrix.inputs * 2 +
           lane_index() % 8 * 16;
  }

  /// Output 4g + j goes to row 8j + g, so that lanes end with the same quads as from a 4-bit matrix.
  static __device__ void fetch(uint32_t slot, const PackedMatrix& matrix, const std::byte* source, int piece) {
    const int vector = lane_index() % 8;
    const bool present = piece * kInputs + vector * kVectorValues < matrix.inputs;
    if (!present) source = matrix.weights;
#pragma unroll
    for (int quad = 0; quad < kPanelQuads; ++quad) {
      // As copy_async_or_zero, but L2 fetches the next warp's piece with it, which memory serves faster.
      asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(
                       slot + swizzled_offset<kRowBytes>(lane_index() / 8 * 8 + quad, vector)),
                   "l"(source + 4 * quad * matrix.inputs * 2), "r"(present ? 16 : 0)
                   : "memory");
    }
  }

  /// A lane takes an output.
  static __device__ void prefetch(const PackedMatrix& matrix, const std::byte* source) {
    prefetch_to_l2(source + lane_index() % 8 * (4 * matrix.inputs * 2 - 16));
  }

  static __device__ void multiply(PanelSums<8>& sums, uint32_t slot, const PackedMatrix&, uint32_t input) {
#pragma unroll
    for (int step = 0; step < kInputs / kStepInputs; ++step) {
      const uint4 values = load_matrices(input + step * kStepInputs * 2);
#pragma unroll
      for (int part = 0; part < 2; ++part) {
        const int row = 16 * part + lane_index() % 16;
        const int vector = 4 * step + lane_index() / 16;
        multiply_add<T>(sums[part][0], load_matrices(slot + swizzled_offset<kRowBytes>(row, vector)), values.x,
                        values.y);
        multiply_add<T>(sums[part][0], load_matrices(slot + swizzled_offset<kRowBytes>(row, vector + 2)), values.z,
                        values.w);
      }
    }
  }
};

/// Calls `function` with a value of the matrix's compute type, and one of its format.
template <typename Function>
void with_weights(const PackedMatrix& matrix, Function function) {
  with_type(matrix.compute_type, [&]<typename T>(T type) {
    if (!matrix.quantized()) {
      function(type, DenseWeights<T>{});
    } else if (matrix.fp8) {
      function(type, Fp8Weights<T>{});
    } else if (matrix.int8) {
      function(type, Int8Weights<T>{});
    } else if (matrix.fp4) {
      function(type, Fp4Weights<T>{});
    } else if (matrix.group_size == kChunkInputs) {
      function(type, WholeGroupWeights<T>{});
    } else {
      function(type, SmallGroupWeights<T>{});
    }
  });
}

}  // namespace tailrace::cuda
