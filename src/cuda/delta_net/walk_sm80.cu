// The walk's products by mma.sync.
#include "cuda/delta_net/walk.cuh"

namespace tailrace::cuda {
namespace walk {

template <typename T>
struct WarpProducts {
  static __device__ __forceinline__ void publish() {}

  static __device__ __forceinline__ void recall(TokenSums& recalled, TokenSums& outputs, const StateSums& state,
                                                uint32_t keys, uint32_t queries) {
    uint4 entries[kKeySteps];
    pack_operands<T>(state, entries);
#pragma unroll
    for (int step = 0; step < kKeySteps; ++step) {
#pragma unroll
      for (int tokens = 0; tokens < kTokenSteps; ++tokens) {
        add(recalled + 2 * tokens, entries[step], load_matrices(keys + square_offset(tokens, step)));
        add(outputs + 2 * tokens, entries[step], load_matrices(queries + square_offset(tokens, step)));
      }
    }
  }

  static __device__ __forceinline__ void mix(TokenSums& sums, const TokenOperands& operands, uint32_t box) {
#pragma unroll
    for (int step = 0; step < kTokenSteps; ++step) {
#pragma unroll
      for (int later = step; later < kTokenSteps; ++later) {
        add(sums + 2 * later, operands[step], load_matrices(box + square_offset(later, step)));
      }
    }
  }

  static __device__ __forceinline__ void start_update(StateSums& state, const TokenOperands& operands, uint32_t keys) {
#pragma unroll
    for (int tokens = 0; tokens < kTokenSteps; ++tokens) {
#pragma unroll
      for (int step = 0; step < kKeySteps; ++step) {
        const uint4 square = load_matrices_transposed(keys + square_offset(tokens, step));
        add(state + 2 * step, operands[tokens], {square.x, square.z, square.y, square.w});
      }
    }
  }

  static __device__ __forceinline__ void finish_update(StateSums& /*state*/, TokenOperands& /*operands*/) {}

 private:
  static __device__ __forceinline__ void add(float (*sums)[4], uint4 a, uint4 b) {
    multiply_add<T>(sums[0], a, b.x, b.y);
    multiply_add<T>(sums[1], a, b.z, b.w);
  }
};

}  // namespace walk

void walk_chunks_sm80(Launcher& launcher, const DeltaNetCall& call) {
  walk::launch<walk::WarpProducts>(launcher, call);
}

}  // namespace tailrace::cuda
