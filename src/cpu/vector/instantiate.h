#pragma once

#include "cpu/vector/attention_kernel.h"
#include "cpu/vector/dense_kernels.h"
#include "cpu/vector/fp4_kernels.h"
#include "cpu/vector/kernels.h"
#include "cpu/vector/nibble_kernels.h"
#include "cpu/vector/row_kernels.h"
#include "cpu/vector/short_kernels.h"

namespace tailrace::cpu {

/// For the one file that is compiled for the instruction set of `Simd`.
template <typename Simd>
constexpr Kernels instantiate_kernels(const char* name) {
  static_assert(Simd::kLanes <= kMostLanes && PageLayout::kHeadPadding % (2 * Simd::kLanes) == 0);
  return {.name = name,
          .lanes = Simd::kLanes,
          .tile_rows = Simd::kTileRows,
          .nibble_rows = Simd::kNibbleRows,
          .normalize = normalize<Simd>,
          .summarize_logits = summarize_logits<Simd>,
          .finish = finish<Simd>,
          .floats = DenseGemm<Simd>::kernels(),
          .bf16_pairs = nullptr,
          .round_to_nibbles = NibbleKernels<Simd>::round_to_nibbles,
          .spike_threshold = NibbleKernels<Simd>::spike_threshold,
          .round_to_bytes = NibbleKernels<Simd>::round_to_bytes,
          .multiply_nibbles = NibbleKernels<Simd>::multiply,
          .multiply_fp4 = Fp4Kernels<Simd>::multiply,
          .round_to_shorts = ShortKernels<Simd>::round_to_shorts,
          .attend_page = AttentionKernel<Simd>::attend_page};
}

}  // namespace tailrace::cpu
