#include "cpu/vector/linear.h"

#include <algorithm>
#include <array>

#include "cpu/vector/rounded_rows.h"

namespace tailrace::cpu {
namespace {

/// Up to here, converting dense weights again for every few rows costs less than rearranging them once.
constexpr int kMostUnpackedRows = 18;
/// Longer inputs are multiplied in parts, which bounds the scratch memory and keeps it in cache.
constexpr int kMostRowsAtOnce = 576;
/// So many rows of 8 bits stay in the second cache.
constexpr int kMostStreamedRows = 36;
constexpr int kMostPanelBlocks = 4;

/// Even, and as many as stay in the second cache.
int dense_panel_blocks(const GemmLayout& layout) {
  constexpr std::size_t kCachedFloats = std::size_t{1} << 17U;
  return layout.panel() * kMostPanelBlocks <= kCachedFloats ? kMostPanelBlocks : 2;
}

}  // namespace

std::size_t Linear::sum_floats(int rows) const {
  return ScratchSize::aligned(std::size_t{kMostPanelBlocks} * kernels_.block_outputs() * rows);
}

ScratchSize Linear::scratch_size(const BlockedMatrix& matrix, int rows) const {
  rows = std::clamp(rows, 1, kMostRowsAtOnce);
  // A thread has its sums, and room for a tile of staged rows or for panels.
  ScratchSize size{0, staging_floats(matrix) + matrix.input_order().inputs()};
  if (matrix.has_nibbles()) size.shared = RoundedRows(kernels_, matrix, rows, nullptr).floats();
  if (!matrix.is_4_bit()) {
    const GemmLayout layout = matrix.dense_layout();
    size.shared = std::max(size.shared, layout.tile() * ceil_div(rows, layout.tile_rows) + staging_floats(matrix));
    size.per_thread = layout.panel() * dense_panel_blocks(layout);
  }
  size.per_thread += sum_floats(rows);
  return size;
}

ScratchSize Linear::scratch_size(const Needs& needs) const {
  ScratchSize most;
  for (const MatrixUse& use : needs.matrices) {
    most.cover(scratch_size(static_cast<const BlockedMatrix&>(*use.matrix), use.rows));
  }
  return most;
}

void Linear::run_in_parts(const Call& call, bool is_dense) {
  const int count = call.input.count;
  if (count == 0) return;
  scratch_.check_holds(scratch_size(call.matrix, count), "GEMM", count);
  const int part_rows = round_up(ceil_div(count, ceil_div(count, kMostRowsAtOnce)), kernels_.tile_rows);
  for (int first = 0; first < count; first += part_rows) {
    Call part = call;
    for (Rows* rows : {&part.input, &part.output, &part.options.addend, &part.options.up_addend}) {
      if (rows->count > 0) *rows = rows->slice(first, std::min(part_rows, count - first));
    }
    if (is_dense) {
      dense_gemm(part);
    } else {
      multiply_nibbles(part);
    }
  }
}

template <typename Multiply>
void Linear::for_each_panel(const Call& call, int most_blocks, const Multiply& multiply) {
  // Long tasks first, since memory streams best in long runs; then ever shorter ones, so that threads end together.
  const auto count = static_cast<int>(call.matrix.blocks().size());
  task_starts_.assign(1, 0);
  while (task_starts_.back() < count) {
    const int share = ceil_div(count - task_starts_.back(), 2 * pool_.threads());
    const int unit = share > most_blocks ? most_blocks : call.matrix.gated() ? 2 : 1;
    task_starts_.push_back(std::min(count, task_starts_.back() + round_up(share, unit)));
  }
  pool_.for_each(static_cast<int>(task_starts_.size()) - 1, [&](int task, int thread) {
    float* sums = scratch_.of_thread(thread);
    const int end = task_starts_[task + 1];
    for (int first = task_starts_[task]; first < end; first += most_blocks) {
      const RowBlock panel{first, std::min(most_blocks, end - first), end, sums, sums + sum_floats(call.input.count)};
      multiply(panel);
      finish(call, panel);
    }
  });
}

void Linear::finish(const Call& call, const RowBlock& panel) const {
  const auto& [input, matrix, output, options] = call;
  const std::size_t block_sums = static_cast<std::size_t>(kernels_.block_outputs()) * output.count;
  for (int index = 0; index < panel.count; index += matrix.gated() ? 2 : 1) {
    const BlockedMatrix::Block& block = matrix.blocks()[panel.first + index];
    const int column = block.first_stacked;
    const auto handshake_of = [](const float* sums, const float* biases, const Rows& addend, int first) -> BlockTerms {
      return {sums, biases + first, addend.count > 0 ? row_of(addend, 0) + first : nullptr};
    };
    const float* sums = panel.sums + index * block_sums;
    const float* biases = matrix.biases().data();
    kernels_.finish({.terms = handshake_of(sums, biases, options.addend, column),
                     .up = matrix.gated()
                               ? handshake_of(sums + block_sums, biases + matrix.outputs(), options.up_addend, column)
                               : BlockTerms(),
                     .gating = matrix.gating(),
                     .activation = options.activation,
                     .scales = options.output_scale != nullptr ? values_of(*options.output_scale) + column : nullptr,
                     .rows = output.count,
                     .outputs = block.outputs,
                     .accumulate = options.accumulate,
                     .destination = row_of(output, 0) + column,
                     .destination_stride = static_cast<std::size_t>(output.width)});
  }
}

void Linear::stage(const float* row, const Norm* norm, const BlockedMatrix& matrix, float* staged) const {
  if (norm != nullptr) kernels_.normalize(row, RowNorm(*norm), matrix.inputs(), staged);
  matrix.dense_kernels().stage(norm != nullptr ? staged : row, matrix.inputs(), staged);
}

void Linear::dense_gemm(const Call& call) {
  const BlockedMatrix& matrix = call.matrix;
  const DenseKernels& dense = matrix.dense_kernels();
  const GemmLayout layout = matrix.dense_layout();
  const int rows = call.input.count;
  const auto stage_rows = [&](int first, int count, float* staged) {
    for (int row = 0; row < count; ++row) {
      stage(row_of(call.input, first + row), call.options.norm, matrix, staged + row * layout.padded_row());
    }
  };
  const auto weights_of = [&](const RowBlock& panel, int index, int distance) {
    WeightBlock block = matrix.dense_weights(matrix.blocks()[panel.first + index]);
    const int next = panel.first + index + distance;
    block.upcoming = next < panel.task_end ? matrix.dense_weights(matrix.blocks()[next]).weights : block.weights;
    return block;
  };

  if (rows <= kMostUnpackedRows) {
    stage_rows(0, rows, scratch_.shared());
    for_each_panel(call, kMostPanelBlocks, [&](const RowBlock& panel) {
      for (int index = 0; index < panel.count; ++index) {
        dense.multiply_few(weights_of(panel, index, 1), scratch_.shared(), rows,
                           panel.sums + index * layout.block_outputs() * rows);
      }
    });
    return;
  }
  // Staging would only copy rows that need no norm, pairing or padding.
  const bool is_staged =
      call.options.norm == nullptr && layout.inputs == call.input.width && layout.inputs % layout.lanes == 0;
  pool_.for_each(ceil_div(rows, layout.tile_rows), [&](int tile, int thread) {
    const int first = tile * layout.tile_rows;
    const int count = std::min(layout.tile_rows, rows - first);
    if (!is_staged) stage_rows(first, count, scratch_.of_thread(thread));
    dense.pack_tile(is_staged ? row_of(call.input, first) : scratch_.of_thread(thread), count, layout.inputs,
                    scratch_.shared() + tile * layout.tile());
  });
  for_each_panel(call, dense_panel_blocks(layout), [&](const RowBlock& panel) {
    std::array<WeightBlock, kMostPanelBlocks> blocks;
    for (int index = 0; index < panel.count; ++index) blocks[index] = weights_of(panel, index, panel.count);
    dense.multiply_many(blocks.data(), panel.count, scratch_.shared(), rows, panel.scratch, panel.sums);
  });
}

void Linear::multiply_nibbles(const Call& call) {
  const RoundedRows rounded(kernels_, call.matrix, call.input.count, scratch_.shared());
  // Rows of a tile share cache lines, so threads share a tile only when there are too few.
  const int sharers = std::clamp(pool_.threads() / rounded.tiles(), 1, ceil_div(call.input.count, 2 * rounded.tiles()));
  pool_.for_each(rounded.tiles() * sharers, [&](int task, int thread) {
    const int tile = task / sharers;
    const int height = rounded.height(tile);
    for (int index = task % sharers * height / sharers; index < (task % sharers + 1) * height / sharers; ++index) {
      const float* row = row_of(call.input, rounded.first_row(tile) + index);
      if (call.options.norm != nullptr) {
        kernels_.normalize(row, RowNorm(*call.options.norm), call.input.width, scratch_.of_thread(thread));
        row = scratch_.of_thread(thread);
      }
      if (const InputOrder& order = call.matrix.input_order(); !order.empty()) {
        float* sorted = scratch_.of_thread(thread) + staging_floats(call.matrix);
        std::ranges::transform(order.columns(), sorted, [&](int column) { return column < 0 ? 0 : row[column]; });
        row = sorted;
      }
      rounded.round(row, tile, index);
    }
  });

  const std::size_t block_sums = static_cast<std::size_t>(kernels_.block_outputs()) * call.input.count;
  for_each_panel(call, kMostPanelBlocks, [&](const RowBlock& panel) {
    // Memory is fastest as one stream. Many rows gain more by serving several blocks while they are in the cache.
    const int together = call.input.count <= kMostStreamedRows ? 1 : panel.count;
    for (int index = 0; index < panel.count; index += together) {
      rounded.multiply(panel.first + index, together, panel.task_end, panel.sums + index * block_sums);
    }
  });
}

}  // namespace tailrace::cpu
