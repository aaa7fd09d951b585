// The instructions of sm_90a: mbarriers and TMA. Its MMAs are in wgmma.cuh.
#pragma once

#include "cuda/libraries.h"
#include "cuda/primitives.cuh"

namespace tailrace::cuda {

inline constexpr int kWarpgroupWarps = 4;
inline constexpr int kWarpgroupThreads = kWarpgroupWarps * kWarpLanes;

/// A ring of stages that a producer fills by TMA and consumers drain. Each thread keeps its own place.
class StageRing {
 public:
  static constexpr int kMaxStages = 12;
  static constexpr int kBarrierBytes = 2 * kMaxStages * 8;

  __device__ StageRing(uint32_t barriers, int stages) : barriers_(barriers), stages_(stages) {}

  /// One thread calls this, and the block then synchronises.
  __device__ void initialize(int consumer_warps, int producers = 1) const {
#pragma unroll 1
    for (int stage = 0; stage < stages_; ++stage) {
      asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(full_barrier(stage)), "r"(producers));
      asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(empty_barrier(stage)), "r"(consumer_warps));
    }
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  __device__ int stage() const { return stage_; }
  /// The barrier that this stage's copies report to.
  __device__ uint32_t full_barrier() const { return full_barrier(stage_); }

  __device__ void advance() {
    if (++stage_ == stages_) {
      stage_ = 0;
      phase_ ^= 1;
    }
  }

  /// Passes over stages that others consume. The next wait must not begin before their last has ended.
  __device__ void skip(int count) {
    phase_ ^= (stage_ + count) / stages_ % 2;
    stage_ = (stage_ + count) % stages_;
  }

  __device__ void wait_until_empty() const { wait(empty_barrier(stage_), phase_ ^ 1); }
  __device__ void wait_until_full() const { wait(full_barrier(stage_), phase_); }

  /// One producer thread says how many bytes will fill this stage.
  __device__ void expect(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(full_barrier()), "r"(bytes) : "memory");
  }

  /// Every consumer warp calls this once it has done with a stage.
  __device__ void release(int stage) const {
    if (lane_index() == 0) {
      asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(empty_barrier(stage)) : "memory");
    }
  }

  /// As `release`, to the producers of both blocks of a pair, which each fill part of both rings.
  __device__ void release_in_pair(int stage) const {
    if (lane_index() >= 2) return;
    asm volatile(
        "{ .reg .b32 theirs; mapa.shared::cluster.u32 theirs, %0, %1;\n"
        "mbarrier.arrive.shared::cluster.b64 _, [theirs]; }" ::"r"(empty_barrier(stage)),
        "r"(lane_index())
        : "memory");
  }

 private:
  __device__ uint32_t full_barrier(int stage) const { return barriers_ + 16 * stage; }
  __device__ uint32_t empty_barrier(int stage) const { return barriers_ + 16 * stage + 8; }

  static __device__ void wait(uint32_t barrier, uint32_t phase) {
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again; }" ::"r"(barrier),
        "r"(phase)
        : "memory");
  }

  uint32_t barriers_;
  int stages_;
  int stage_ = 0;
  uint32_t phase_ = 0;
};

/// Lets a block's first two warpgroups through in turn, the first one first. Barrier 0 is the whole block's.
class Turns {
 public:
  __device__ explicit Turns(int warpgroup) : own_(1 + warpgroup), other_(2 - warpgroup) {
    if (warpgroup == 1) pass();
  }

  __device__ void take() const { asm volatile("bar.sync %0, %1;" ::"r"(own_), "n"(2 * kWarpgroupThreads) : "memory"); }
  __device__ void pass() const {
    asm volatile("bar.arrive %0, %1;" ::"r"(other_), "n"(2 * kWarpgroupThreads) : "memory");
  }

 private:
  int own_;
  int other_;
};

/// True in one lane. Unlike a test of the lane's number, it lets the compiler issue that lane's copies without a loop.
__device__ __forceinline__ bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred chosen; elect.sync _|chosen, 0xffffffff; selp.u32 %0, 1, 0, chosen; }" : "=r"(elected));
  return elected != 0;
}

/// Copies one box of `map` by TMA; see TensorMaps.
__device__ __forceinline__ void copy_box(uint32_t destination, const CUtensorMap& map, const BoxPlace& place,
                                         uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];" ::
          "r"(destination),
      "l"(&map), "r"(place.column), "r"(place.row), "r"(place.matrix), "r"(barrier)
      : "memory");
}

/// Copies one `half` of every quad in a box from `describe_quads`, by TMA multicast to both blocks of a pair.
__device__ __forceinline__ void copy_half_quads_to_pair(uint32_t destination, const CUtensorMap& map, int column,
                                                        int half, int panel, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, 0, %3, %4}], [%5], %6;" ::"r"(destination),
      "l"(&map), "r"(column), "r"(2 * half), "r"(panel), "r"(barrier), "h"(uint16_t{3})
      : "memory");
}

/// Copies a run of bytes to the same place in both blocks of a pair.
__device__ __forceinline__ void copy_to_pair(uint32_t destination, const void* source, int bytes, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1], %2, [%3], "
      "%4;" ::"r"(destination),
      "l"(source), "r"(bytes), "r"(barrier), "h"(uint16_t{3})
      : "memory");
}

__device__ __forceinline__ void synchronize_cluster() {
  __syncwarp();
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

__device__ __forceinline__ void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

template <int kRegisters>
__device__ __forceinline__ void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace tailrace::cuda
