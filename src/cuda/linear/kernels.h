// The kernels behind `linear`. linear.cpp chooses among them.
#pragma once

#include "cuda/libraries.h"
#include "cuda/runtime.h"
#include "cuda/weights/packed.h"

namespace tailrace::cuda {

/// Where a product's sums go, and what happens to them on the way.
struct Destination {
  /// As wide as the matrix's outputs after gating.
  Rows rows;
  const float* bias = nullptr;
  bool gated = false;
  // The rest are as in LinearOptions.
  bool accumulate = false;
  Activation activation = Activation::none;
  const float* scale = nullptr;
  Rows addend = {};
  Rows up_addend = {};

  /// Whether a row is a multiple of 4 outputs before gating, which allows vector accesses.
  TAILRACE_HOST_DEVICE bool has_whole_quads() const { return rows.width % (gated ? 2 : 4) == 0; }

  bool takes_bare_sums() const {
    return bias == nullptr && !gated && activation == Activation::none && scale == nullptr && addend.data == nullptr;
  }

  Destination slice(int first, int count) const {
    Destination part = *this;
    for (Rows* each : {&part.rows, &part.addend, &part.up_addend}) {
      if (each->data != nullptr) *each = each->slice(first, count);
    }
    return part;
  }
};

/// Up to this many rows, a product is bound by reading the weights, and no block shares an output with another.
inline constexpr int kFewRows = 8;

/// Whether multiply_few_rows can apply a norm to so many rows itself.
bool few_rows_can_normalize(const Rows& input, const Norm& norm);

/// `input` is f32 if there is a norm.
void multiply_few_rows(Launcher& launcher, const Rows& input, const Norm* norm, const PackedMatrix& matrix,
                       const Destination& destination);

/// How a 4-bit product is cut among blocks.
struct Tiling {
  int rows = 0;
  /// One a warp.
  int panels = 0;
  /// Parts of the inputs. Split s writes its sums for row r to the destination's row s * input.count + r.
  int splits = 1;

  /// Short tiles run best as two narrow blocks to a multiprocessor.
  static constexpr int most_panels(int tile_rows) { return tile_rows <= 32 ? 4 : 8; }
  int sharers() const { return panels == 4 && rows <= 64 ? 2 : 1; }

  int stage_bytes(const PackedMatrix& matrix) const { return rows * kChunkInputs * 2 + panels * matrix.chunk_bytes(); }
};

/// Tiles have 16, 32, 64 or 128 rows and 4 or 8 panels, and two stages must fit a block's shared memory.
void multiply_tiles_sm80(Launcher& launcher, const Rows& input, const PackedMatrix& matrix, const Tiling& tiling,
                         const Destination& destination);
/// Tiles have 16, 32, 64, 96 or 128 rows and 4 or 8 panels.
void multiply_tiles_sm90(Launcher& launcher, BoxDescriber& describer, const Rows& input, const PackedMatrix& matrix,
                         const Tiling& tiling, const Destination& destination);

/// Whether multiply_dense_sm90, which never splits the inputs, would have enough tiles.
bool dense_fills_card(const CardLimits& limits, const PackedMatrix& matrix, int rows);
/// The destination has whole quads.
void multiply_dense_sm90(Launcher& launcher, BoxDescriber& describer, const Rows& input, const PackedMatrix& matrix,
                         const Destination& destination);

/// Adds up the `splits` equal runs of rows of `sums`, in order, and sends them to `destination`.
/// `sums` is as wide as the matrix's padded outputs.
void finish_sums(Launcher& launcher, const Rows& sums, int splits, DType compute_type, const Destination& destination);

/// Writes a 4-bit matrix in the dense layout.
void unpack_matrix(Launcher& launcher, const PackedMatrix& matrix, std::byte* dense);

}  // namespace tailrace::cuda
