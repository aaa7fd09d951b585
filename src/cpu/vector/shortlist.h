#pragma once

#include <vector>

#include "cpu/vector/linear.h"

namespace tailrace::cpu {

/// The CPU's side of device/shortlist.h. True logits have the very bits that the whole head would give, and which
/// tokens get them depends on the row alone.
class Shortlist {
 public:
  Shortlist(const Kernels& kernels, Linear& linear, ThreadPool& pool)
      : kernels_(kernels), linear_(linear), pool_(pool) {}

  static bool applies(const BlockedMatrix& matrix) { return matrix.is_dense() && matrix.has_nibbles(); }

  static ScratchSize scratch_size(const Needs& needs);
  /// The weights must be loaded.
  void reserve(const Needs& needs);

  /// `options` has samples, and at most a norm besides.
  void run(const Rows& input, const BlockedMatrix& head, const Rows& logits, const LinearOptions& options);

 private:
  struct Work;

  static ScratchSize scratch_size(const Matrix& head, int rows);
  void prepare_input(const Work& work, int row, const float* input, const Norm* norm) const;
  void set_bar(const Work& work, int row, float* hands) const;
  void rescore(const Work& work, int row, int block) const;

  const Kernels& kernels_;
  Linear& linear_;
  ThreadPool& pool_;
  Scratch scratch_;
  /// For each token, the 4-norm of its groups' steps. It bounds a margin without reading them.
  std::vector<float> step_norms_;
};

}  // namespace tailrace::cpu
