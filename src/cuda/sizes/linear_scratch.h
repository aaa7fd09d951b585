#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/sizes/limits.h"
#include "cuda/sizes/shortlist.h"
#include "device/common/arena.h"

namespace tailrace::cuda {

/// Room for the f32 partial sums of a split-K GEMM.
inline constexpr std::size_t kSplitSumsBytes = std::size_t{64} << 20U;
/// What cuBLASLt's best kernels for Hopper ask for.
inline constexpr std::size_t kBlasWorkspaceBytes = std::size_t{32} << 20U;

/// The most panels in a tile, and the most blocks of a tiled GEMM that share a multiprocessor.
inline constexpr int kMostTilePanels = 8;
inline constexpr int kMostSharers = 2;

/// Rows of E4M3, and the scale of each. Their width is a multiple of kFp8Multiple.
struct Fp8Rows {
  std::byte* values = nullptr;
  float* scales = nullptr;
};

/// What the `linear` op works in.
struct LinearScratch {
  Numerics numerics;
  std::byte* normed = nullptr;
  /// Sums that still need adding up, a bias or gating.
  std::byte* sums = nullptr;
  std::size_t sums_bytes = 0;
  /// [blocks, kMostTilePanels]: whether a warp's sums are ready. Zero between launches.
  int* stream_k_flags = nullptr;
  /// A byte for each quad of outputs of the matrices that `unpacks_by_fma`, the rough head among them.
  std::uint8_t* scale_shifts = nullptr;
  std::byte* unpacked = nullptr;
  Fp8Rows fp8_input;
  float* fp8_weight_scales = nullptr;
  std::byte* blas = nullptr;
  /// The head that has a rough copy, if one does.
  const PackedMatrix* head = nullptr;
  RoughHead rough_head;
};

LinearScratch carve_linear_scratch(Arena& arena, const GpuLimits& gpu, const Needs& needs);

}  // namespace tailrace::cuda
