#pragma once

#include "base/arithmetic.h"
#include "device/batch.h"

namespace tailrace::cuda {

/// One page of one KV head in one layer: a row for each key, then one for each value. A quantised page goes on with a
/// 16-bit scale for each row.
///
/// A vector of a quantised row overlays `fields()` vectors of eight dimensions: field f of its 16-bit word w is
/// dimension 8f + w. So one load of matrices, transposed or not, gives that many operands of an MMA.
struct GpuPage {
  int head_dim;
  int bits;

  TAILRACE_HOST_DEVICE constexpr bool quantized() const { return bits < 16; }
  TAILRACE_HOST_DEVICE constexpr int fields() const { return 16 / bits; }
  TAILRACE_HOST_DEVICE constexpr int row_bytes() const { return head_dim * bits / 8; }
  TAILRACE_HOST_DEVICE constexpr int scales_offset() const { return 2 * kPageTokens * row_bytes(); }
  TAILRACE_HOST_DEVICE constexpr int bytes() const { return scales_offset() + (quantized() ? 4 * kPageTokens : 0); }
};

/// Under `Numerics::batch_invariant`, every kernel splits a sequence's keys at the same pages, and merges the spans
/// first to last. Spans grow, so that there are few, and the last has no end.
inline constexpr int kFixedSpans = 32;

TAILRACE_HOST_DEVICE constexpr int fixed_span_start(int span) {
  return span < kFixedSpans ? span * (span + 7) : 1 << 30;
}

TAILRACE_HOST_DEVICE constexpr int fixed_span_of(int page) {
  int span = 0;
  while (fixed_span_start(span + 1) <= page) ++span;
  return span;
}

}  // namespace tailrace::cuda
