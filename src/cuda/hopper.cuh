// The instructions of sm_90a: barriers in shared memory, the copy engine and wgmma.
#pragma once

#include "cuda/libraries.h"
#include "cuda/primitives.cuh"

namespace tailrace::cuda {

inline constexpr int kWarpgroupWarps = 4;
inline constexpr int kWarpgroupThreads = kWarpgroupWarps * kWarpLanes;

/// A ring of stages that a producer fills with the copy engine and consumers drain. Each thread keeps its own place.
class StageRing {
 public:
  static constexpr int kMaxStages = 12;
  static constexpr int kBarrierBytes = 2 * kMaxStages * 8;

  __device__ StageRing(uint32_t barriers, int stages) : barriers_(barriers), stages_(stages) {}

  /// One thread calls this, and the block then synchronises.
  __device__ void initialize(int consumer_warps) const {
#pragma unroll 1
    for (int stage = 0; stage < stages_; ++stage) {
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(full_barrier(stage)));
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

/// Copies one box of `map`; see BoxDescriber.
__device__ __forceinline__ void copy_box(uint32_t destination, const CUtensorMap& map, const BoxPlace& place,
                                         uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];" ::
          "r"(destination),
      "l"(&map), "r"(place.column), "r"(place.row), "r"(place.matrix), "r"(barrier)
      : "memory");
}

/// As copy_box, to the same place in both blocks of a pair.
__device__ __forceinline__ void copy_box_to_pair(uint32_t destination, const CUtensorMap& map, const BoxPlace& place,
                                                 uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(destination),
      "l"(&map), "r"(place.column), "r"(place.row), "r"(place.matrix), "r"(barrier), "h"(uint16_t{3})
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

/// Describes to wgmma an operand in boxes as `copy_box` leaves them. `box_stride` is the bytes from one box to the next
/// along a row, which only a transposed operand needs.
__device__ __forceinline__ uint64_t describe_operand(uint32_t address, uint32_t box_stride = 16) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  constexpr uint64_t kEightRows = uint64_t{1024 / 16} << 32;
  return kSwizzle128 | kEightRows | (box_stride / 16 << 16) | (address & 0x3ffff) / 16;
}

/// Comes between a write to a register and a wgmma that reads it.
__device__ __forceinline__ void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
__device__ __forceinline__ void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// The compiler does not know that wgmma is asynchronous. These keep it from moving work on an operand across a fence.

__device__ __forceinline__ void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }

__device__ __forceinline__ void pin(uint4& value) {
  asm volatile("" : "+r"(value.x), "+r"(value.y), "+r"(value.z), "+r"(value.w)::"memory");
}

template <typename Element, int kCount>
__device__ __forceinline__ void pin(Element (&values)[kCount]) {
#pragma unroll
  for (int index = 0; index < kCount; ++index) pin(values[index]);
}

// clang-format off
#define TAILRACE_SUMS_1(first) "+f"(sums[first][0]), "+f"(sums[first][1]), "+f"(sums[first][2]), "+f"(sums[first][3])
#define TAILRACE_SUMS_2(first) TAILRACE_SUMS_1(first), TAILRACE_SUMS_1(first + 1)
#define TAILRACE_SUMS_4(first) TAILRACE_SUMS_2(first), TAILRACE_SUMS_2(first + 2)
#define TAILRACE_SUMS_8(first) TAILRACE_SUMS_4(first), TAILRACE_SUMS_4(first + 4)
#define TAILRACE_SUMS_12(first) TAILRACE_SUMS_8(first), TAILRACE_SUMS_4(first + 8)
#define TAILRACE_SUMS_16(first) TAILRACE_SUMS_8(first), TAILRACE_SUMS_8(first + 8)
#define TAILRACE_LIST_2 "%0, %1, %2, %3, %4, %5, %6, %7"
#define TAILRACE_LIST_4 TAILRACE_LIST_2 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define TAILRACE_LIST_8 TAILRACE_LIST_4 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define TAILRACE_LIST_12 TAILRACE_LIST_8 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define TAILRACE_LIST_16 TAILRACE_LIST_12 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define TAILRACE_WGMMA_OF(type, tiles, columns, inputs)                                                                \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." type "." type " {" TAILRACE_LIST_##tiles "}, "  \
               inputs                                                                                                  \
               : TAILRACE_SUMS_##tiles(0)                                                                              \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "n"(kAccumulate ? 1 : 0), "n"(kTransposeB ? 1 : 0))
#define TAILRACE_WGMMA(tiles, columns, inputs)                                    \
  if constexpr (kTiles == tiles && kIsHalf<T>) TAILRACE_WGMMA_OF("f16", tiles, columns, inputs); \
  if constexpr (kTiles == tiles && !kIsHalf<T>) TAILRACE_WGMMA_OF("bf16", tiles, columns, inputs)

/// Starts sums (64 x 8 kTiles) += a (64 x 16) * b for a warpgroup. Each warp holds 16 rows of `a` and of the sums, laid
/// out as for `multiply_add`. A row of b in shared memory is a column of the product, unless kTransposeB.
template <typename T, bool kAccumulate = true, bool kTransposeB = false, int kTiles>
__device__ __forceinline__ void multiply_add_async(float (&sums)[kTiles][4], const uint4& a, uint64_t b) {
  static_assert(kTiles == 2 || kTiles == 4 || kTiles == 8 || kTiles == 12 || kTiles == 16);
  TAILRACE_WGMMA(2, 16, "{%8, %9, %10, %11}, %12, %13, 1, 1, %14;");
  TAILRACE_WGMMA(4, 32, "{%16, %17, %18, %19}, %20, %21, 1, 1, %22;");
  TAILRACE_WGMMA(8, 64, "{%32, %33, %34, %35}, %36, %37, 1, 1, %38;");
  TAILRACE_WGMMA(12, 96, "{%48, %49, %50, %51}, %52, %53, 1, 1, %54;");
  TAILRACE_WGMMA(16, 128, "{%64, %65, %66, %67}, %68, %69, 1, 1, %70;");
}

/// The same, with `a` in shared memory too.
template <typename T>
__device__ __forceinline__ void multiply_add_async(float (&sums)[16][4], uint64_t a, uint64_t b) {
#define TAILRACE_WGMMA_SHARED(type)                                                                       \
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32." type "." type " {" TAILRACE_LIST_16 "}, "   \
               "%64, %65, 1, 1, 1, 0, 0;" : TAILRACE_SUMS_16(0) : "l"(a), "l"(b))
  if constexpr (kIsHalf<T>) TAILRACE_WGMMA_SHARED("f16");
  if constexpr (!kIsHalf<T>) TAILRACE_WGMMA_SHARED("bf16");
}
// clang-format on

}  // namespace tailrace::cuda
