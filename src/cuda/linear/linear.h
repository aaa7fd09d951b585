#pragma once

#include "cuda/libraries.h"
#include "cuda/linear/blas.h"
#include "cuda/linear/kernels.h"
#include "cuda/runtime.h"

namespace tailrace::cuda {

/// The `linear` op: chooses a kernel by the matrix's format and the number of rows.
class Linear {
 public:
  struct Scratch {
    std::byte* normed = nullptr;
    /// Sums that still need adding up, a bias or gating.
    std::byte* sums = nullptr;
    std::size_t sums_bytes = 0;
    std::byte* unpacked = nullptr;
    std::byte* blas = nullptr;
  };

  static Scratch carve_scratch(Carver& carver, const CardLimits& card, const StepLimits& limits);

  Linear(Launcher& launcher, int card, const std::string& cublas_path)
      : launcher_(launcher), blas_(card, cublas_path) {}

  void use_scratch(const Scratch& scratch) { scratch_ = scratch; }
  /// Scratch rows that may be the input of the next `run`, if that has no norm.
  Rows spare_input(const PackedMatrix& matrix, int rows) const {
    return {scratch_.normed, matrix.compute_type, rows, matrix.inputs};
  }

  void run(Rows input, const PackedMatrix& matrix, const Rows& output, const LinearOptions& options);

 private:
  void multiply_tiles(const Rows& input, const PackedMatrix& matrix, const Destination& destination);
  void multiply_dense(const Rows& input, const PackedMatrix& matrix, const std::byte* weights,
                      const Destination& destination);

  Launcher& launcher_;
  Blas blas_;
  BoxDescriber describer_;
  Scratch scratch_;
};

}  // namespace tailrace::cuda
