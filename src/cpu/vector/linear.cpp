#include "cpu/vector/linear.h"

#include <algorithm>

namespace tailrace::cpu {
namespace {

/// Up to here, converting weights again for every few rows costs less than rearranging them once.
int most_unpacked_rows(const BlockedMatrix& matrix) { return matrix.is_awq() ? 6 : 21; }

/// Longer inputs are multiplied in parts, which bounds the scratch memory and keeps it in cache.
constexpr int kMostRowsAtOnce = 96 * kTileRows;

}  // namespace

ScratchSize Linear::scratch_size(int inputs, int rows) const {
  const ProductLayout layout{kernels_.lanes, inputs};
  rows = std::min(rows, kMostRowsAtOnce);
  // A thread has a panel, which also serves to stage a tile of rows, and sums for the gate and the up projection.
  return {layout.packed_chain(rows) * layout.lanes,
          layout.panel_chain() * layout.lanes + layout.block_outputs() * rows * 2};
}

ScratchSize Linear::scratch_size(const StepLimits& limits) const {
  ScratchSize most;
  for (const MatrixUse& use : limits.matrices) {
    const ScratchSize size = scratch_size(use.matrix->inputs(), use.rows);
    most = {std::max(most.shared, size.shared), std::max(most.per_thread, size.per_thread)};
  }
  return most;
}

void Linear::run(const Rows& input, const BlockedMatrix& matrix, const Rows& output, const LinearOptions& options) {
  if (input.count == 0) return;
  scratch_.check_holds(scratch_size(matrix.inputs(), input.count), "product", input.count);
  const int part_rows = round_up(ceil_div(input.count, ceil_div(input.count, kMostRowsAtOnce)), kTileRows);
  for (int first = 0; first < input.count; first += part_rows) {
    const int rows = std::min(part_rows, input.count - first);
    const bool packed = rows > most_unpacked_rows(matrix);
    if (packed) {
      pack(input.slice(first, rows), options.norm);
    } else {
      stage(input.slice(first, rows), options.norm, scratch_.shared());
    }
    LinearOptions part = options;
    for (Rows* addend : {&part.addend, &part.up_addend}) {
      if (addend->count > 0) *addend = addend->slice(first, rows);
    }
    multiply(matrix, output.slice(first, rows), packed, part);
  }
}

void Linear::stage(const Rows& input, const Norm* norm, float* padded) const {
  const std::size_t stride = ProductLayout{kernels_.lanes, input.width}.padded_row();
  for (int row = 0; row < input.count; ++row, padded += stride) {
    if (norm != nullptr) {
      kernels_.normalize(row_of(input, row), RowNorm(*norm), input.width, padded);
    } else {
      std::copy_n(row_of(input, row), input.width, padded);
    }
    std::fill(padded + input.width, padded + stride, 0.0F);
  }
}

void Linear::pack(const Rows& input, const Norm* norm) {
  const ProductLayout layout{kernels_.lanes, input.width};
  pool_.for_each(ceil_div(input.count, kTileRows), [&](int tile, int thread) {
    const int rows = std::min(kTileRows, input.count - tile * kTileRows);
    stage(input.slice(tile * kTileRows, rows), norm, scratch_.of_thread(thread));
    kernels_.pack_tile(scratch_.of_thread(thread), rows, input.width, scratch_.shared() + tile * layout.tile_chain(),
                       layout.packed_chain(input.count));
  });
}

void Linear::multiply(const BlockedMatrix& matrix, const Rows& output, bool packed, const LinearOptions& options) {
  const ProductLayout layout{kernels_.lanes, matrix.inputs()};
  const std::vector<BlockedMatrix::Columns>& all_columns = matrix.columns();
  // Long tasks first, since memory streams best in long runs; then ever shorter ones, so that threads end together.
  const auto count = static_cast<int>(all_columns.size());
  task_starts_.assign(1, 0);
  while (task_starts_.back() < count) {
    task_starts_.push_back(task_starts_.back() + ceil_div(count - task_starts_.back(), 2 * pool_.threads()));
  }

  pool_.for_each(static_cast<int>(task_starts_.size()) - 1, [&](int task, int thread) {
    float* panel = scratch_.of_thread(thread);
    const auto terms_of = [&](const WeightBlock& block, int place, const Rows& addend, int first) -> BlockTerms {
      float* sums = panel + layout.panel_chain() * layout.lanes + layout.block_outputs() * output.count * place;
      if (packed) {
        kernels_.multiply_many(block, scratch_.shared(), output.count, panel, sums);
      } else {
        kernels_.multiply_few(block, scratch_.shared(), output.count, sums);
      }
      return {sums, block.biases, addend.count > 0 ? row_of(addend, 0) + first : nullptr};
    };
    for (int index = task_starts_[task]; index < task_starts_[task + 1]; ++index) {
      const BlockedMatrix::Columns& columns = all_columns[index];
      const Vector* scales = options.output_scale;
      kernels_.finish({.terms = terms_of(columns.block, 0, options.addend, columns.first),
                       .up = matrix.gated() ? terms_of(columns.up, 1, options.up_addend, columns.first) : BlockTerms(),
                       .activation = options.activation,
                       .scales = scales != nullptr ? values_of(*scales) + columns.first : nullptr,
                       .rows = output.count,
                       .outputs = columns.block.outputs,
                       .accumulate = options.accumulate,
                       .destination = row_of(output, 0) + columns.first,
                       .destination_stride = static_cast<std::size_t>(output.width)});
    }
  });
}

}  // namespace tailrace::cpu
