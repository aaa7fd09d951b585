#pragma once

#include "cpu/vector/linear.h"

namespace tailrace::cpu {

/// Runs a head through its 4-bit copy, and gives only the best tokens their true logits, in the very bits that the
/// whole head would. Whether a row is shortlisted depends on that row alone.
class Shortlist {
 public:
  Shortlist(Linear& linear, ThreadPool& pool) : linear_(linear), pool_(pool) {}

  /// The least number of tokens to rescore for a row that reads so many of the best. 0 if it takes the whole head.
  static int length(int reads_best, int outputs);
  static bool applies(const BlockedMatrix& matrix) { return matrix.is_dense() && matrix.has_nibbles(); }

  static ScratchSize scratch_size(const StepLimits& limits);
  void reserve(const StepLimits& limits) { scratch_ = Scratch(scratch_size(limits), pool_.threads()); }

  /// `options` has samples, and at most a norm besides.
  void run(const Rows& input, const BlockedMatrix& head, const Rows& logits, const LinearOptions& options);

 private:
  static ScratchSize scratch_size(const Matrix& head, int rows);

  Linear& linear_;
  ThreadPool& pool_;
  Scratch scratch_;
};

}  // namespace tailrace::cpu
