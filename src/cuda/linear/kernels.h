// The kernels behind `linear`. linear.cpp chooses among them.
#pragma once

#include <algorithm>
#include <limits>
#include <numbers>
#include <span>

#include "cuda/libraries.h"
#include "cuda/runtime.h"
#include "cuda/sizes/linear_scratch.h"
#include "cuda/sizes/packed.h"
#include "cuda/sizes/routes.h"

namespace tailrace::cuda {

/// Every `Gating` as one formula, so that epilogues need no branch. With g at most `limit` and u within it, the result
/// is g / (1 + 2^(g * (linear + cubic * g * g))) * (u + offset).
struct GateCurve {
  float linear = -std::numbers::log2e_v<float>;
  float cubic = 0;
  float limit = std::numeric_limits<float>::infinity();
  float offset = 0;

  bool operator==(const GateCurve&) const = default;

  static GateCurve of(Gating gating) {
    constexpr float kUnit = -std::numbers::log2e_v<float>;
    // (1 + tanh(y)) / 2 is sigmoid(2 y).
    if (gating == Gating::gelu_tanh) return {1.59576912F * kUnit, 0.0713548163F * kUnit};
    return gating == Gating::clamped ? GateCurve{1.702F * kUnit, 0, 7, 1} : GateCurve{};
  }
};

/// Where a GEMM's sums go, and what happens to them on the way.
struct Epilogue {
  /// As wide as the matrix's outputs after gating.
  Rows rows;
  const float* bias = nullptr;
  bool gated = false;
  GateCurve curve = {};
  // The rest are as in LinearOptions.
  bool accumulate = false;
  Activation activation = Activation::none;
  const float* scale = nullptr;
  Rows addend = {};
  Rows up_addend = {};
  /// For operands that were rounded to FP8: the scale of each row and of each output, which come before the bias.
  const float* row_scales = nullptr;
  const float* weight_scales = nullptr;

  /// Whether a row is a multiple of 4 outputs before gating, which allows vector accesses.
  TAILRACE_HOST_DEVICE bool has_whole_quads() const { return rows.width % (gated ? 2 : 4) == 0; }

  bool takes_bare_sums() const {
    return bias == nullptr && !gated && activation == Activation::none && scale == nullptr && addend.data == nullptr &&
           row_scales == nullptr;
  }

  bool stores(const Rows& these) const {
    return rows.data == these.data && rows.count == these.count && rows.width == these.width;
  }

  bool suits_tiles() const { return has_whole_quads() && activation == Activation::none && scale == nullptr; }

  Epilogue slice(int first, int count) const {
    Epilogue part = *this;
    for (Rows* each : {&part.rows, &part.addend, &part.up_addend}) {
      if (each->data != nullptr) *each = each->slice(first, count);
    }
    if (row_scales != nullptr) part.row_scales += first;
    return part;
  }
};

/// Whether gemv can apply a norm to so many rows itself.
bool gemv_can_normalize(const Rows& input, const Norm& norm);

/// `input` is f32 if there is a norm. See lookahead.h for the last argument.
void gemv(Launcher& launcher, const Rows& input, const Norm* norm, const PackedMatrix& matrix, const Epilogue& epilogue,
          std::span<const std::byte> lookahead);

/// In one launch, for at most kMostGemvRows and a matrix that `is_narrow`.
void gemv_pair(Launcher& launcher, const Rows& input, const Norm* norm, const PackedMatrix& wide,
               const Epilogue& to_wide, const PackedMatrix& narrow, const Epilogue& to_narrow);

/// How a GEMM is divided among blocks.
struct Tiling {
  int rows = 0;
  /// One a warp.
  int panels = 0;
  /// Split-K: parts of the inputs. Split s writes its sums for row r to the output's row s * input.count + r.
  int splits = 1;
  /// The blocks that share a multiprocessor.
  int sharers = 1;
  /// For dense_gemm_sm90 and w8a8_gemm_sm90, whose blocks work in pairs on two tiles of rows.
  bool paired = false;
  /// For Hopper's shortest tile of 4-bit integers: scales go on the sums, so their last bits differ from other tiles'.
  bool scales_sums = false;
  /// For gemm_sm80 and gemm_sm90 with one split: see stream_k.cuh.
  bool stream_k = false;

  static constexpr int kRowStep = 16;
  static constexpr int kMostRows = 160;
  static constexpr int kLeastPairedRows = 64;
  static constexpr int kDensePanels = 4;
  static constexpr int kW8A8Panels = 8;
  /// Each height is a kernel to compile, so gemm_sm90 has them all only for 4-bit integers.
  static constexpr bool is_common(int tile_rows) {
    return tile_rows == 16 || (tile_rows % 32 == 0 && tile_rows <= 128);
  }
  static constexpr bool may_stream(int tile_rows) { return tile_rows >= 48; }
  static constexpr int most_panels(int tile_rows) { return tile_rows <= 32 ? 4 : 8; }
  static constexpr int sm80_panels(int tile_rows) { return tile_rows <= 64 ? 4 : 8; }

  static TAILRACE_HOST_DEVICE int chunk_bytes(const PackedMatrix& matrix) {
    return matrix.quantized() ? matrix.chunk_bytes() : kPanelOutputs * kChunkInputs * 2;
  }
  int row_tiles(int input_rows) const { return round_up(ceil_div(input_rows, rows), paired ? 2 : 1); }
  int tiles(const PackedMatrix& matrix, int input_rows) const {
    return row_tiles(input_rows) * ceil_div(matrix.panels(), panels) * splits;
  }
  /// For a kernel whose blocks stay for several tiles, or parts of them.
  int persistent_blocks(const GpuLimits& limits, const PackedMatrix& matrix, int input_rows) const {
    return std::min(tiles(matrix, input_rows) * (stream_k ? matrix.chunks() : 1), limits.multiprocessors * sharers);
  }
  /// Those that stream-K deals out by chunks. With a whole wave among them, no tile has more than two parts.
  int streamed_tiles(int all_tiles, int blocks) const {
    return stream_k ? all_tiles % blocks + (all_tiles >= blocks ? blocks : 0) : 0;
  }
  int stage_bytes(const PackedMatrix& matrix) const { return rows * kChunkInputs * 2 + panels * chunk_bytes(matrix); }
};

// These two take a tiling from `choose_tiling`, and an epilogue that `suits_tiles`.
void gemm_sm80(Launcher& launcher, const Rows& input, const PackedMatrix& matrix, const Tiling& tiling,
               const Epilogue& epilogue, const LinearScratch& scratch);
/// `input_signal` is null, or as in `Linear::start_next_on`. A matrix that `unpacks_by_fma` needs its `scale_shifts`.
void gemm_sm90(Launcher& launcher, TensorMaps& tensor_maps, const Rows& input, const PackedMatrix& matrix,
               const Tiling& tiling, const Epilogue& epilogue, const LinearScratch& scratch, const int* input_signal,
               const std::uint8_t* scale_shifts);
/// Writes one for each quad of the padded outputs: see fma_reader.cuh.
void find_scale_shifts(Launcher& launcher, const PackedMatrix& matrix, std::uint8_t* shifts);

/// `weights` has a row for each padded output, of the input's type, which may be FP8. The tiling comes from
/// `choose_dense_tiling`, and the epilogue has whole quads.
void dense_gemm_sm90(Launcher& launcher, TensorMaps& tensor_maps, const Rows& input, const std::byte* weights,
                     const PackedMatrix& matrix, const Tiling& tiling, const Epilogue& epilogue);

/// For a matrix that `takes_w8a8`, and FP8 rows in its order. The tiling comes from `choose_w8a8_tiling`.
void w8a8_gemm_sm90(Launcher& launcher, TensorMaps& tensor_maps, const Rows& input, const PackedMatrix& matrix,
                    const Tiling& tiling, const Epilogue& epilogue);

/// The end of a split-K GEMM: adds up the `splits` equal runs of rows of `sums`, in order, and stores them.
struct SplitKReduce {
  /// As wide as the matrix's padded outputs. They are f32 unless there is one split and the epilogue has whole
  /// quads.
  Rows sums;
  int splits = 1;
  DType compute_type = DType::f16;
  Epilogue epilogue;
};

void split_k_reduce(Launcher& launcher, const SplitKReduce& reduce);
/// Whether `reduce` stores `input`, and can apply `norm` to it in the same launch.
bool can_normalize(const SplitKReduce& reduce, const Rows& input, const Norm& norm);
void split_k_reduce_and_normalize(Launcher& launcher, const SplitKReduce& reduce, const Norm& norm, const Rows& normed);

/// Writes a quantised matrix in the dense layout.
void unpack_matrix(Launcher& launcher, const PackedMatrix& matrix, std::byte* dense);

/// Column i of `output` becomes column `order[i]` of `input`, after any norm, or zero for -1.
void reorder_columns(Launcher& launcher, const Rows& input, const Norm* norm, const std::int32_t* order,
                     const Rows& output);

/// `input` is f32 if there is a norm, which is an RMSNorm. With `as_packed`, each 16 values take the order of a
/// packed FP8 matrix's: those of lane t, byte by byte, are at 4t.
void round_rows_to_fp8(Launcher& launcher, const Rows& input, const Norm* norm, const Fp8Rows& rounded,
                       bool as_packed = false);
/// Gives a row for each padded output.
void round_matrix_to_fp8(Launcher& launcher, const PackedMatrix& matrix, const Fp8Rows& rounded);
/// The part of that for a packed matrix whose scales are known.
void unpack_matrix_to_fp8(Launcher& launcher, const PackedMatrix& matrix, const Fp8Rows& rounded);

}  // namespace tailrace::cuda
