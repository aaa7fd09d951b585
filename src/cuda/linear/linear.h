#pragma once

#include <map>
#include <tuple>

#include "cuda/libraries.h"
#include "cuda/linear/blas.h"
#include "cuda/linear/kernels.h"
#include "cuda/linear/lookahead.h"
#include "cuda/runtime.h"
#include "cuda/sizes/linear_scratch.h"
#include "cuda/split_rows.h"

namespace tailrace::cuda {

/// The `linear` op: chooses a kernel by the matrix's format and the number of rows.
class Linear {
 public:
  Linear(Launcher& launcher, int gpu, const std::string& cublas_path) : launcher_(launcher), blas_(gpu, cublas_path) {}

  /// The weights must be loaded.
  void use_scratch(const LinearScratch& scratch, const Needs& needs);
  /// Scratch rows that may be the input of the next `run`, if that has no norm.
  Rows spare_input(const PackedMatrix& matrix, int rows) const {
    return {scratch_.normed, matrix.compute_type, rows, matrix.inputs};
  }

  void run(Rows input, const PackedMatrix& matrix, const Rows& output, const LinearOptions& options);
  /// As Device::linear_pair, with the norm applied once. False, with nothing done, if they need different inputs.
  bool run_pair(const Rows& residual, const Norm& norm, const PackedMatrix& wide, const Rows& wide_output,
                const PackedMatrix& narrow, const Rows& narrow_output);
  /// As Device::normalize. It may share a launch with the split-K reduction of the GEMM that made `input`.
  void normalize(const Rows& input, const Norm& norm, const Rows& output);
  /// If the last op was a split-K GEMM into `rows`, its sums may come back in their place. They are then never written.
  SplitRows take_split(const Rows& rows);
  /// After a kernel that makes no GEMM's input, and that sets `signal` once all the work before it is done. A tiled
  /// GEMM that comes next then multiplies while that kernel runs, and waits for it only to store.
  void start_next_on(const int* signal);

 private:
  bool holds_reduce() const { return launcher_.has_postponed() && input_signal_ == nullptr; }
  Tiling tiling_of(const PackedMatrix& matrix, int rows, bool may_stream);
  void multiply(Rows input, const Norm* norm, const PackedMatrix& matrix, const Epilogue& epilogue);
  /// `input` itself without a norm.
  Rows normalized(const Rows& input, const Norm* norm, const PackedMatrix& matrix);
  void fp8_gemm(const Rows& input, const Norm* norm, const PackedMatrix& matrix, Epilogue epilogue);
  void tiled_gemm(const Rows& input, const PackedMatrix& matrix, const Epilogue& epilogue);
  void dense_gemm(const Rows& input, const PackedMatrix& matrix, const std::byte* weights, const Epilogue& epilogue);
  /// Calls `multiply(rows, epilogue)` for as few runs of rows as have room for their sums.
  template <typename Multiply>
  void in_runs(const Rows& input, const Epilogue& epilogue, std::size_t row_sums_bytes, Multiply multiply);

  Launcher& launcher_;
  Blas blas_;
  TensorMaps tensor_maps_;
  LinearScratch scratch_;
  /// Choosing one takes as long as a launch, and all layers have the same few shapes.
  std::map<std::tuple<int, int, int, bool, int, bool>, Tiling> tilings_;
  Lookahead lookahead_;
  /// By the matrix's weights.
  std::map<const std::byte*, const std::uint8_t*> scale_shifts_;
  /// What the launcher holds back, if it does: the first if it is set, and else the second.
  const int* input_signal_ = nullptr;
  SplitKReduce postponed_;
};

}  // namespace tailrace::cuda
