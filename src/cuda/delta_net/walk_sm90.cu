// The walk's products by wgmma. The state's update runs while the outputs are normalised and written.
#include "cuda/delta_net/walk.cuh"
#include "cuda/wgmma.cuh"

namespace tailrace::cuda {
namespace walk {

template <typename T>
struct WarpgroupProducts {
  static __device__ __forceinline__ void publish() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

  static __device__ __forceinline__ void recall(TokenSums& recalled, TokenSums& outputs, const StateSums& state,
                                                uint32_t keys, uint32_t queries) {
    uint4 entries[kKeySteps];
    pack_operands<T>(state, entries);
    pin(entries);
    pin(recalled);
    pin(outputs);
    begin_wgmma();
#pragma unroll
    for (int step = 0; step < kKeySteps; ++step) {
      const int offset = (step / 4 * kBoxBytes + step % 4 * 32) / 16;
      multiply_add_async<T>(recalled, entries[step], describe_operand(keys) + offset);
      multiply_add_async<T>(outputs, entries[step], describe_operand(queries) + offset);
    }
    commit_wgmma();
    wait_for_wgmma<0>();
    pin(recalled);
    pin(outputs);
  }

  static __device__ __forceinline__ void mix(TokenSums& sums, TokenOperands& operands, uint32_t box) {
    pin(sums);
    pin(operands);
    begin_wgmma();
#pragma unroll
    for (int step = 0; step < kTokenSteps; ++step) {
      multiply_add_async<T>(sums, operands[step], describe_operand(box) + 2 * step);
    }
    commit_wgmma();
    wait_for_wgmma<0>();
    pin(sums);
  }

  static __device__ __forceinline__ void start_update(StateSums& state, TokenOperands& operands, uint32_t keys) {
    pin(state);
    pin(operands);
    begin_wgmma();
#pragma unroll
    for (int step = 0; step < kTokenSteps; ++step) {
      multiply_add_async<T, true, true>(state, operands[step], describe_operand(keys, kBoxBytes) + step * kLineBytes);
    }
    commit_wgmma();
  }

  static __device__ __forceinline__ void finish_update(StateSums& state, TokenOperands& operands) {
    wait_for_wgmma<0>();
    pin(state);
    pin(operands);
  }
};

}  // namespace walk

void walk_chunks_sm90(Launcher& launcher, const DeltaNetCall& call) {
  walk::launch<walk::WarpgroupProducts>(launcher, call);
}

}  // namespace tailrace::cuda
