#pragma once

#include "cpu/kv_cache.h"
#include "cpu/vector/attention_kernel.h"
#include "cpu/vector/kernels.h"
#include "cpu/vector/product_kernels.h"
#include "cpu/vector/row_kernels.h"

namespace tailrace::cpu {

/// For the one file that is compiled for the instruction set of `Simd`.
template <typename Simd>
constexpr Kernels instantiate_kernels(const char* name) {
  static_assert(kHeadPadding % (2 * Simd::kLanes) == 0);
  return {.name = name,
          .lanes = Simd::kLanes,
          .normalize = normalize<Simd>,
          .multiply_few = ProductKernels<Simd>::multiply_few,
          .pack_tile = ProductKernels<Simd>::pack_tile,
          .multiply_many = ProductKernels<Simd>::multiply_many,
          .finish = ProductKernels<Simd>::finish,
          .attend_page = AttentionKernel<Simd>::attend_page,
          .summarize_logits = summarize_logits<Simd>};
}

}  // namespace tailrace::cpu
