// Stages of 16 keys that cp.async fills, and the two products with them by mma.sync.
#pragma once

#include "cuda/wide/attend.cuh"

namespace tailrace::cuda {

template <bool kLatent>
class WideCopyRing : public WideStages<kLatent, 16> {
  using Stages = WideStages<kLatent, 16>;

 public:
  static constexpr int kKeys = 16;

  __device__ WideCopyRing(uint32_t ring, int stages) : ring_(ring), stages_(stages) {}

  __device__ __forceinline__ void fetch(const std::byte* keys, const std::byte* values) {
    constexpr int kCopyingThreads = 4 * kWarpLanes;
    const uint32_t stage = next(filled_) + 16 * threadIdx.x;
    if (threadIdx.x >= kCopyingThreads) return;
#pragma unroll
    for (int byte = 0; byte < Stages::kKeyBytes; byte += 16 * kCopyingThreads) {
      copy_async(stage + byte, keys + 16 * threadIdx.x + byte);
      if (!kLatent) copy_async(stage + Stages::kValuesOffset + byte, values + 16 * threadIdx.x + byte);
    }
  }
  __device__ __forceinline__ void commit() const { commit_copies(); }

  /// The next stage, which is whole once the block has synchronised.
  __device__ __forceinline__ uint32_t take() {
    wait_for_copies(stages_ - 2);
    return next(taken_);
  }

  // What a lane gives `load_matrices` for the step that lies `offset` bytes after the start of a box.
  static __device__ __forceinline__ uint32_t keys_at(uint32_t box, uint32_t offset) {
    return moved(box, lane_index() / 16, lane_index() / 8 % 2, offset);
  }
  static __device__ __forceinline__ uint32_t values_at(uint32_t box, uint32_t offset) {
    return moved(box, lane_index() / 8 % 2, lane_index() / 16, offset);
  }

 private:
  static __device__ __forceinline__ uint32_t moved(uint32_t box, int band, int vector, uint32_t offset) {
    constexpr uint32_t kInRow = 127;
    const uint32_t first = box + band * Stages::kBandBytes + swizzled_offset<128>(lane_index() % 8, vector);
    return (first ^ (offset & kInRow)) + (offset & ~kInRow);
  }

  __device__ __forceinline__ uint32_t next(int& stage) const {
    const uint32_t address = ring_ + stage * Stages::kStageBytes;
    if (++stage == stages_) stage = 0;
    return address;
  }

  uint32_t ring_;
  int stages_;
  int filled_ = 0;
  int taken_ = 0;
};

template <typename T, int kSteps, typename KeysAt>
__device__ __forceinline__ void multiply_staged_keys(Scores<16>& scores, const uint4 (&queries)[kSteps],
                                                     const KeysAt& keys_at) {
  // Two chains of sums, so that an MMA need not wait for the one before.
  float chains[2][2][4] = {};
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const uint4 key = load_matrices(keys_at(step));
    multiply_add<T>(chains[step % 2][0], queries[step], key.x, key.y);
    multiply_add<T>(chains[step % 2][1], queries[step], key.z, key.w);
  }
#pragma unroll
  for (int index = 0; index < 8; ++index) {
    scores[index / 4][index % 4] = chains[0][index / 4][index % 4] + chains[1][index / 4][index % 4];
  }
}

/// `box` is the first of the warp's values.
template <typename T, bool kLatent, int kTiles>
__device__ __forceinline__ void add_staged_values(float (&sums)[kTiles][4], const Scores<16>& weights, uint32_t box) {
  using Ring = WideCopyRing<kLatent>;
  const uint4 operand = weights_operand<T, 16>(weights, 0);
#pragma unroll
  for (int step = 0; step < kTiles / 2; ++step) {
    const uint4 value = load_matrices_transposed(Ring::values_at(box, Ring::step_offset(step)));
    multiply_add<T>(sums[2 * step], operand, value.x, value.y);
    multiply_add<T>(sums[2 * step + 1], operand, value.z, value.w);
  }
}

}  // namespace tailrace::cuda
