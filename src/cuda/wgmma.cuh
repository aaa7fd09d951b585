// wgmma: Hopper's asynchronous MMAs, which the four warps of a warpgroup start together.
#pragma once

#include "cuda/hopper.cuh"

namespace tailrace::cuda {

/// Describes to wgmma an operand in boxes as `copy_box` leaves them. `box_stride` is the bytes from one box to the next
/// along a row, which only a transposed operand needs. `band_stride` is from one eight rows to the next.
__device__ __forceinline__ uint64_t describe_operand(uint32_t address, uint32_t box_stride = 16,
                                                     uint64_t band_stride = 1024) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  return kSwizzle128 | (band_stride / 16 << 32) | (box_stride / 16 << 16) | (address & 0x3ffff) / 16;
}

/// Comes between a write to a register and a wgmma that reads it.
__device__ __forceinline__ void begin_wgmma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void commit_wgmma() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
__device__ __forceinline__ void wait_for_wgmma() {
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

inline constexpr int kMostWgmmaColumns = 160;

// An instruction names each of its sums, so every width needs text of its own.
// clang-format off
#define TAILRACE_TILE(tile) "+f"(sums[tile][0]), "+f"(sums[tile][1]), "+f"(sums[tile][2]), "+f"(sums[tile][3])
#define TAILRACE_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define TAILRACE_NAMES_32 TAILRACE_NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define TAILRACE_NAMES_48 TAILRACE_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define TAILRACE_NAMES_64 TAILRACE_NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define TAILRACE_NAMES_80 TAILRACE_NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define TAILRACE_NAMES_96 TAILRACE_NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define TAILRACE_NAMES_112 TAILRACE_NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define TAILRACE_NAMES_128 TAILRACE_NAMES_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define TAILRACE_NAMES_144 TAILRACE_NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define TAILRACE_NAMES_160 TAILRACE_NAMES_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define TAILRACE_SUMS_16 TAILRACE_TILE(0), TAILRACE_TILE(1)
#define TAILRACE_SUMS_32 TAILRACE_SUMS_16, TAILRACE_TILE(2), TAILRACE_TILE(3)
#define TAILRACE_SUMS_48 TAILRACE_SUMS_32, TAILRACE_TILE(4), TAILRACE_TILE(5)
#define TAILRACE_SUMS_64 TAILRACE_SUMS_48, TAILRACE_TILE(6), TAILRACE_TILE(7)
#define TAILRACE_SUMS_80 TAILRACE_SUMS_64, TAILRACE_TILE(8), TAILRACE_TILE(9)
#define TAILRACE_SUMS_96 TAILRACE_SUMS_80, TAILRACE_TILE(10), TAILRACE_TILE(11)
#define TAILRACE_SUMS_112 TAILRACE_SUMS_96, TAILRACE_TILE(12), TAILRACE_TILE(13)
#define TAILRACE_SUMS_128 TAILRACE_SUMS_112, TAILRACE_TILE(14), TAILRACE_TILE(15)
#define TAILRACE_SUMS_144 TAILRACE_SUMS_128, TAILRACE_TILE(16), TAILRACE_TILE(17)
#define TAILRACE_SUMS_160 TAILRACE_SUMS_144, TAILRACE_TILE(18), TAILRACE_TILE(19)
// Each width, and the numbers of the operands after its sums.
#define TAILRACE_EACH_WIDTH(form, ...) \
  form(16, 8, 9, 10, 11, 12, 13, 14, __VA_ARGS__) \
  form(32, 16, 17, 18, 19, 20, 21, 22, __VA_ARGS__) \
  form(48, 24, 25, 26, 27, 28, 29, 30, __VA_ARGS__) \
  form(64, 32, 33, 34, 35, 36, 37, 38, __VA_ARGS__) \
  form(80, 40, 41, 42, 43, 44, 45, 46, __VA_ARGS__) \
  form(96, 48, 49, 50, 51, 52, 53, 54, __VA_ARGS__) \
  form(112, 56, 57, 58, 59, 60, 61, 62, __VA_ARGS__) \
  form(128, 64, 65, 66, 67, 68, 69, 70, __VA_ARGS__) \
  form(144, 72, 73, 74, 75, 76, 77, 78, __VA_ARGS__) \
  form(160, 80, 81, 82, 83, 84, 85, 86, __VA_ARGS__)
#define TAILRACE_FROM_REGISTERS(columns, a0, a1, a2, a3, b_at, accumulate, transpose, type) \
  if constexpr (kColumns == columns) \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." type "." type " {" TAILRACE_NAMES_##columns \
                 "}, {%" #a0 ", %" #a1 ", %" #a2 ", %" #a3 "}, %" #b_at ", %" #accumulate ", 1, 1, %" #transpose ";" \
                 : TAILRACE_SUMS_##columns \
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "n"(kAccumulate ? 1 : 0), "n"(kTransposeB ? 1 : 0));
#define TAILRACE_FP8_FROM_REGISTERS(columns, a0, a1, a2, a3, b_at, unused5, unused6, type) \
  if constexpr (kColumns == columns) \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k32.f32." type "." type " {" TAILRACE_NAMES_##columns \
                 "}, {%" #a0 ", %" #a1 ", %" #a2 ", %" #a3 "}, %" #b_at ", 1, 1, 1;" \
                 : TAILRACE_SUMS_##columns : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));
#define TAILRACE_FROM_SHARED(columns, a_at, b_at, unused2, unused3, unused4, unused5, unused6, types, transposes) \
  if constexpr (kColumns == columns) \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns types " {" TAILRACE_NAMES_##columns \
                 "}, %" #a_at ", %" #b_at ", 1, 1, 1" transposes ";" : TAILRACE_SUMS_##columns : "l"(a), "l"(b));

/// Starts sums (64 x 8 kTiles) += a (64 x 16) * b for a warpgroup. Each warp holds 16 rows of `a` and of the sums, laid
/// out as for `multiply_add`. A row of b in shared memory is a column of the result, unless kTransposeB.
template <typename T, bool kAccumulate = true, bool kTransposeB = false, int kTiles>
__device__ __forceinline__ void multiply_add_async(float (&sums)[kTiles][4], const uint4& a, uint64_t b) {
  constexpr int kColumns = 8 * kTiles;
  static_assert(kColumns % 16 == 0 && kColumns <= kMostWgmmaColumns);
  if constexpr (kIsHalf<T>) {
    TAILRACE_EACH_WIDTH(TAILRACE_FROM_REGISTERS, "f16")
  } else {
    TAILRACE_EACH_WIDTH(TAILRACE_FROM_REGISTERS, "bf16")
  }
}

/// The same for the first kColumns of the sums, with `a` in shared memory too. With kFp8 its 32 bytes a row are E4M3.
template <typename T, bool kFp8, int kColumns, int kTiles>
__device__ __forceinline__ void multiply_add_shared_async(float (&sums)[kTiles][4], uint64_t a, uint64_t b) {
  static_assert(kColumns % 16 == 0 && kColumns <= 8 * kTiles && kColumns <= kMostWgmmaColumns);
  if constexpr (kFp8) {
    TAILRACE_EACH_WIDTH(TAILRACE_FROM_SHARED, "k32.f32.e4m3.e4m3", "")
  } else if constexpr (kIsHalf<T>) {
    TAILRACE_EACH_WIDTH(TAILRACE_FROM_SHARED, "k16.f32.f16.f16", ", 0, 0")
  } else {
    TAILRACE_EACH_WIDTH(TAILRACE_FROM_SHARED, "k16.f32.bf16.bf16", ", 0, 0")
  }
}

/// For the first kColumns of the sums, with 32 values of E4M3 in each row of `a`, four to a register.
template <int kColumns, int kTiles>
__device__ __forceinline__ void multiply_add_fp8_async(float (&sums)[kTiles][4], const uint4& a, uint64_t b) {
  static_assert(kColumns % 16 == 0 && kColumns <= 8 * kTiles && kColumns <= kMostWgmmaColumns);
  TAILRACE_EACH_WIDTH(TAILRACE_FP8_FROM_REGISTERS, "e4m3")
}
// clang-format on

}  // namespace tailrace::cuda
