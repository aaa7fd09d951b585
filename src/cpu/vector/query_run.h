#pragma once

#include <cmath>
#include <cstddef>

#include "cpu/vector/kernels.h"

// What attention in a decoder and in a tower share: rounding heads to 16 bits, and taking queries through pages.
namespace tailrace::cpu {

/// Rounds heads of one size, through one thread's scratch memory.
class HeadRounder {
 public:
  static std::size_t scratch_floats(int head_dim) { return 2 * PageLayout(head_dim).width; }

  HeadRounder(const Kernels& kernels, int head_dim, float* scratch);

  void write_key(const float* key, int place, std::byte* page) const;
  void write_token(const float* key, const float* value, int place, std::byte* page) const;
  /// Returns the scale.
  float round(const float* head, std::byte* units, std::size_t unit_stride) const;

 private:
  const Kernels& kernels_;
  int head_dim_;
  PageLayout layout_;
  float* padded_;
  std::byte* shorts_;
};

/// Queries that share their keys, on their way through the pages.
class QueryRun {
 public:
  static std::size_t scratch_floats(int head_dim, int count);

  QueryRun(const Kernels& kernels, int head_dim, int count, float* scratch);

  const HeadRounder& rounder() const { return rounder_; }
  /// It sees the tokens from `hidden` up to `visible`. Neither is less than the previous query's. The scale is as
  /// in `PagedLayer`.
  void set_query(int index, const float* head, int visible, int hidden = 0, float score_scale = 0) const;
  /// `next_page` is fetched meanwhile. See PageVisit for the rest.
  void visit(const std::byte* page, int first_token, const std::byte* next_page, int bits = 16,
             std::byte* widened = nullptr) const;
  /// Zeros for a query that saw nothing.
  void write_result(int index, float* head, float sink = -INFINITY) const;

 private:
  const Kernels& kernels_;
  int head_dim_;
  int count_;
  PageLayout layout_;
  HeadRounder rounder_;
  float* sums_;
  std::byte* queries_;
  SoftmaxState* states_;
};

}  // namespace tailrace::cpu
