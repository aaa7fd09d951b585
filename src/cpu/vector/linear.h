#pragma once

#include <vector>

#include "base/thread_pool.h"
#include "cpu/scratch.h"
#include "cpu/vector/blocked_matrix.h"

namespace tailrace::cpu {

/// Prepares a GEMM's rows, and shares its outputs among the threads.
class Linear {
 public:
  Linear(const Kernels& kernels, ThreadPool& pool) : kernels_(kernels), pool_(pool) {}

  ScratchSize scratch_size(const Needs& needs) const;
  void reserve(const Needs& needs) { scratch_ = Scratch(scratch_size(needs), pool_.threads()); }

  /// With the weights as they are stored.
  void run(const Rows& input, const BlockedMatrix& matrix, const Rows& output, const LinearOptions& options) {
    run_in_parts({input, matrix, output, options}, !matrix.is_4_bit());
  }
  /// With the 4-bit ones, even if they are only a copy.
  void run_nibbles(const Rows& input, const BlockedMatrix& matrix, const Rows& output, const LinearOptions& options) {
    run_in_parts({input, matrix, output, options}, false);
  }

  /// The most that a row takes on its way to the form that dense kernels want.
  static std::size_t staging_floats(const Matrix& matrix) { return round_up(matrix.inputs(), 2 * kMostLanes); }

 private:
  struct Call {
    Rows input;
    const BlockedMatrix& matrix;
    Rows output;
    LinearOptions options;
  };
  /// Blocks that a thread multiplies together. Its task goes on up to `task_end`.
  struct RowBlock {
    int first = 0;
    int count = 0;
    int task_end = 0;
    /// [count, rows, block_outputs], for the result.
    float* sums = nullptr;
    float* scratch = nullptr;
  };

  ScratchSize scratch_size(const BlockedMatrix& matrix, int rows) const;
  /// Writes a row, normed if there is a norm, as the matrix's dense kernels take it.
  void stage(const float* row, const Norm* norm, const BlockedMatrix& matrix, float* staged) const;
  std::size_t sum_floats(int rows) const;
  void run_in_parts(const Call& call, bool is_dense);
  void dense_gemm(const Call& call);
  void multiply_nibbles(const Call& call);
  template <typename Multiply>
  void for_each_panel(const Call& call, int most_blocks, const Multiply& multiply);
  void finish(const Call& call, const RowBlock& panel) const;

  const Kernels& kernels_;
  ThreadPool& pool_;
  Scratch scratch_;
  std::vector<int> task_starts_;
};

}  // namespace tailrace::cpu
