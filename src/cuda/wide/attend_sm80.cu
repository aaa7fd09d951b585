// Wide attention by cp.async and mma.sync. Warps without queries only fetch.
#include "cuda/wide/copy_ring.cuh"

namespace tailrace::cuda {
namespace {

template <typename Type, bool kLatent>
class Sm80Path : public WideCopyRing<kLatent> {
  using Ring = WideCopyRing<kLatent>;

 public:
  using T = Type;
  static constexpr int kMostStages = kMaxCopyStages;
  static constexpr int kOwnBytes = 0;
  static constexpr bool kIsAsynchronous = false;

  __device__ Sm80Path(uint32_t ring, int stages, uint32_t /*own*/) : Ring(ring, stages) {}

  // The first pairs, which may be the only busy ones, then have a tensor core for each warp.
  const int pair = warp_index() / 2;
  const uint32_t half = warp_index() % 2;

  __device__ __forceinline__ void multiply_keys(Scores<16>& scores, const uint4 (&queries)[Ring::kSteps],
                                                uint32_t keys) const {
    multiply_staged_keys<T>(scores, queries, [&](int step) {
      return step < Ring::kValueSteps ? Ring::keys_at(keys + half * kHalfBytes, Ring::step_offset(step))
                                      : Ring::keys_at(keys, Ring::step_offset(step) + half * Ring::half_offset(step));
    });
  }

  __device__ __forceinline__ void add_values(float (&sums)[kHalfValues / 8][4], const Scores<16>& weights,
                                             uint32_t values) const {
    add_staged_values<T, kLatent>(sums, weights, values + half * kHalfBytes);
  }
};

}  // namespace

void attend_wide_sm80(Launcher& launcher, const WideCall& call, const WideGrid& grid) {
  launch_wide_kernel<Sm80Path>(launcher, call, grid);
}

}  // namespace tailrace::cuda
