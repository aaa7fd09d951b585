// Wide attention by bulk copies and wgmma. Each of two warpgroups takes half of the dimensions for all 64 queries.
#include "cuda/wgmma.cuh"
#include "cuda/wide/attend.cuh"

namespace tailrace::cuda {
namespace {

template <typename Type, bool kLatent>
class Sm90Path : public WideStages<kLatent, kWideRunKeys> {
  using Stages = WideStages<kLatent, kWideRunKeys>;

 public:
  using T = Type;
  static constexpr int kKeys = kWideRunKeys;
  static constexpr int kMostStages = 4;
  static constexpr int kOwnBytes = StageRing::kBarrierBytes;
  static constexpr bool kIsAsynchronous = true;

  __device__ Sm90Path(uint32_t ring, int stages, uint32_t barriers)
      : ring_(ring), filled_(barriers, stages), taken_(barriers, stages) {
    if (threadIdx.x == 0) filled_.initialize(1);
  }

  const int pair = warp_index() % kWarpgroupWarps;
  const uint32_t half = warp_index() / kWarpgroupWarps;

  __device__ __forceinline__ void fetch(const std::byte* keys, const std::byte* values) {
    if (pair == 0 && half == 0 && elect_one()) {
      filled_.expect(Stages::kStageBytes);
      copy(0, keys);
      if (!kLatent) copy(Stages::kValuesOffset, values);
    }
    __syncwarp();
    filled_.advance();
  }
  __device__ __forceinline__ void commit() const {}

  __device__ __forceinline__ uint32_t take() {
    taken_.wait_until_full();
    const uint32_t stage = ring_ + taken_.stage() * Stages::kStageBytes;
    taken_.advance();
    return stage;
  }

  template <typename Meanwhile>
  __device__ __forceinline__ void multiply_keys(Scores<kKeys>& scores, const uint4 (&queries)[Stages::kSteps],
                                                uint32_t keys, const Meanwhile& meanwhile) const {
    const auto operand = [&](int step) {
      return describe_operand(keys + half * Stages::half_offset(step), 16, Stages::kBandBytes) +
             Stages::step_offset(step) / 16;
    };
    pin(scores);
    begin_wgmma();
    multiply_add_async<T, false>(scores, queries[0], operand(0));
#pragma unroll
    for (int step = 1; step < Stages::kSteps; ++step) multiply_add_async<T>(scores, queries[step], operand(step));
    commit_wgmma();
    meanwhile();
    wait_for_wgmma<0>();
    pin(scores);
  }

  __device__ __forceinline__ void add_values(float (&sums)[kHalfValues / 8][4], const Scores<kKeys>& weights,
                                             uint32_t values) const {
    const uint64_t operand = describe_operand(values + half * kHalfBytes, kWideBoxBytes, Stages::kBandBytes);
    auto& parts = reinterpret_cast<float(&)[2][kHalfValues / 16][4]>(sums);
    uint4 packed[] = {weights_operand<T, kKeys>(weights, 0), weights_operand<T, kKeys>(weights, 1)};
    pin(sums);
    pin(packed);
    begin_wgmma();
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
#pragma unroll
      for (int part = 0; part < 2; ++part) {
        multiply_add_async<T, true, true>(parts[part], packed[step],
                                          operand + (part * kHalfBytes / 2 + 2 * step * Stages::kBandBytes) / 16);
      }
    }
    commit_wgmma();
    wait_for_wgmma<0>();
    pin(sums);
    pin(packed);
  }

 private:
  __device__ __forceinline__ void copy(int offset, const std::byte* source) const {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                     ring_ + filled_.stage() * Stages::kStageBytes + offset),
                 "l"(source), "n"(Stages::kKeyBytes), "r"(filled_.full_barrier())
                 : "memory");
  }

  uint32_t ring_;
  StageRing filled_;
  StageRing taken_;
};

}  // namespace

void attend_wide_sm90(Launcher& launcher, const WideCall& call, const WideGrid& grid) {
  launch_wide_kernel<Sm90Path>(launcher, call, grid);
}

}  // namespace tailrace::cuda
