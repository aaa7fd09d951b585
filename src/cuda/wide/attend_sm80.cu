// Wide attention by cp.async and mma.sync. Warps without queries only fetch.
#include "cuda/wide/attend.cuh"

namespace tailrace::cuda {
namespace {

template <typename Type, bool kLatent>
class Sm80Path : public WideStages<kLatent, 16> {
  using Stages = WideStages<kLatent, 16>;

 public:
  using T = Type;
  static constexpr int kKeys = 16;
  static constexpr int kMostStages = kLatent ? kMaxCopyStages : 3;
  static constexpr int kOwnBytes = 0;
  static constexpr bool kIsAsynchronous = false;

  __device__ Sm80Path(uint32_t ring, int stages, uint32_t /*own*/) : ring_(ring), stages_(stages) {}

  // The first pairs, which may be the only busy ones, then have a tensor core for each warp.
  const int pair = warp_index() / 2;
  const uint32_t half = warp_index() % 2;

  __device__ __forceinline__ void fetch(const std::byte* keys, const std::byte* values) {
    constexpr int kCopyingThreads = 4 * kWarpLanes;
    const uint32_t stage = next(filled_);
    if (threadIdx.x >= kCopyingThreads) return;
#pragma unroll
    for (int first = 0; first < Stages::kKeyBytes; first += 16 * kCopyingThreads) {
      const int byte = first + 16 * threadIdx.x;
      copy_async(stage + byte, keys + byte);
      if (!kLatent) copy_async(stage + Stages::kValuesOffset + byte, values + byte);
    }
  }
  __device__ __forceinline__ void commit() const { commit_copies(); }

  /// The next stage, which is whole once the block has synchronised.
  __device__ __forceinline__ uint32_t take() {
    wait_for_copies(stages_ - 2);
    return next(taken_);
  }

  __device__ __forceinline__ void multiply_keys(Scores<kKeys>& scores, const uint4 (&queries)[Stages::kSteps],
                                                uint32_t keys) const {
    const int lane = lane_index();
    const uint32_t own = keys + lane / 16 * Stages::kBandBytes + swizzled_offset<128>(lane % 8, lane / 8 % 2);
    // Two chains of sums, so that an MMA need not wait for the one before.
    float chains[2][2][4] = {};
#pragma unroll
    for (int step = 0; step < Stages::kSteps; ++step) {
      const uint4 key = load_matrices(at_step(own, step));
      multiply_add<T>(chains[step % 2][0], queries[step], key.x, key.y);
      multiply_add<T>(chains[step % 2][1], queries[step], key.z, key.w);
    }
#pragma unroll
    for (int index = 0; index < 8; ++index) {
      scores[index / 4][index % 4] = chains[0][index / 4][index % 4] + chains[1][index / 4][index % 4];
    }
  }

  __device__ __forceinline__ void add_values(float (&sums)[kHalfValues / 8][4], const Scores<kKeys>& weights,
                                             uint32_t values) const {
    const int lane = lane_index();
    const uint32_t own = values + lane / 8 % 2 * Stages::kBandBytes + swizzled_offset<128>(lane % 8, lane / 16);
    const uint4 operand = weights_operand<T, kKeys>(weights, 0);
#pragma unroll
    for (int step = 0; step < kHalfValues / 16; ++step) {
      const uint4 value = load_matrices_transposed(at_step(own, step));
      multiply_add<T>(sums[2 * step], operand, value.x, value.y);
      multiply_add<T>(sums[2 * step + 1], operand, value.z, value.w);
    }
  }

 private:
  /// `address` is that of the first half's first step.
  __device__ __forceinline__ uint32_t at_step(uint32_t address, int step) const {
    constexpr uint32_t kInRow = 127;
    const auto moved = [&](uint32_t from, uint32_t bytes) { return (from ^ (bytes & kInRow)) + (bytes & ~kInRow); };
    return moved(moved(address, half * Stages::half_offset(step)), Stages::step_offset(step));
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

}  // namespace

void attend_wide_sm80(Launcher& launcher, const WideCall& call, const WideGrid& grid) {
  launch_wide_kernel<Sm80Path>(launcher, call, grid);
}

}  // namespace tailrace::cuda
