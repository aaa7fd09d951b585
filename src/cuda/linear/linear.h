#pragma once

#include "cuda/libraries.h"
#include "cuda/linear/blas.h"
#include "cuda/linear/scratch.h"
#include "cuda/runtime.h"

namespace tailrace::cuda {

/// The `linear` op: chooses a kernel by the matrix's format and the number of rows.
class Linear {
 public:
  Linear(Launcher& launcher, int card, const std::string& cublas_path)
      : launcher_(launcher), blas_(card, cublas_path) {}

  /// The weights must be loaded.
  void use_scratch(const LinearScratch& scratch);
  /// Scratch rows that may be the input of the next `run`, if that has no norm.
  Rows spare_input(const PackedMatrix& matrix, int rows) const {
    return {scratch_.normed, matrix.compute_type, rows, matrix.inputs};
  }

  void run(Rows input, const PackedMatrix& matrix, const Rows& output, const LinearOptions& options);
  /// As Device::normalize. It may share a launch with the end of the product that made `input`.
  void normalize(const Rows& input, const Norm& norm, const Rows& output);

 private:
  void multiply(Rows input, const Norm* norm, const PackedMatrix& matrix, const Destination& destination);
  /// `input` itself without a norm.
  Rows normalized(const Rows& input, const Norm* norm, const PackedMatrix& matrix);
  void multiply_in_fp8(const Rows& input, const Norm* norm, const PackedMatrix& matrix, Destination destination);
  void multiply_tiles(const Rows& input, const PackedMatrix& matrix, const Destination& destination);
  void multiply_dense(const Rows& input, const PackedMatrix& matrix, const std::byte* weights,
                      const Destination& destination);
  /// Calls `multiply(rows, destination)` for as few runs of rows as have room for their sums.
  template <typename Multiply>
  void in_runs(const Rows& input, const Destination& destination, std::size_t row_sums_bytes, Multiply multiply);

  Launcher& launcher_;
  Blas blas_;
  BoxDescriber describer_;
  LinearScratch scratch_;
  /// What the launcher holds back, if it does.
  Finish postponed_;
  /// What the last tiled product wrote with no pass after it. Only speed depends on this.
  const void* last_tiled_output_ = nullptr;
};

}  // namespace tailrace::cuda
