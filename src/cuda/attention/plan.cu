#include "cuda/attention/kernels.h"
#include "cuda/block.cuh"

namespace tailrace::cuda {
namespace {

constexpr int kThreads = 512;
/// Merging spans costs about as much as attending over this many pages.
constexpr int kMinSpanPages = 4;

__device__ void list_spans(const AttentionCall& call) {
  const Batch& batch = call.batch;
  const AttentionPlan& plan = call.plan;
  int own_pages = 0;
  for (int index = threadIdx.x; index < batch.decode_count; index += kThreads) {
    own_pages += ceil_div(batch.sequences[index].length, kPageTokens);
  }
  const int span_pages = max(kMinSpanPages, ceil_div(block_sum(own_pages), plan.even_spans));

  int listed = 0;
  for (int first = 0; first < batch.decode_count; first += kThreads) {
    const int index = first + threadIdx.x;
    const BatchSequence sequence = index < batch.decode_count ? batch.sequences[index] : BatchSequence{};
    const int pages = ceil_div(sequence.length, kPageTokens);
    const int spans = index < batch.decode_count ? max(1, ceil_div(pages, span_pages)) : 0;
    const BlockScan<int> scan = block_scan(spans);
    const int first_span = listed + scan.before;
    for (int span = 0; span < spans; ++span) {
      plan.spans[first_span + span] = {
          index, sequence.length, sequence.first_page, span * pages / spans, (span + 1) * pages / spans, first_span,
          spans};
    }
    listed += scan.total;
  }
  for (int span = listed + threadIdx.x; span < plan.span_count; span += kThreads) plan.spans[span].sequence = -1;
}

/// The list runs backwards, so that a sequence's longest tiles start first.
__device__ void list_tiles(const AttentionCall& call) {
  const Batch& batch = call.batch;
  QueryTile* last = call.plan.tiles + call.plan.tile_count - 1;
  int listed = 0;
  for (int first = batch.decode_count; first < batch.sequence_count; first += kThreads) {
    const int index = first + threadIdx.x;
    const BatchSequence sequence = index < batch.sequence_count ? batch.sequences[index] : BatchSequence{.rows = 0};
    const int tiles = ceil_div(sequence.rows * call.group(), kTileQueries);
    const BlockScan<int> scan = block_scan(tiles);
    for (int tile = 0; tile < tiles; ++tile) last[-(listed + scan.before + tile)] = {sequence, tile * kTileQueries};
    listed += scan.total;
  }
  for (int tile = listed + threadIdx.x; tile < call.plan.tile_count; tile += kThreads) last[-tile].sequence.rows = 0;
}

__device__ void compute_angle(const AttentionCall& call, int index) {
  const int row = index / (call.shape.head_size / 2);
  const int pair = index % (call.shape.head_size / 2);
  if (row >= call.batch.row_count || 2 * pair >= call.rope.dimensions) return;
  const BatchRow entry = call.batch.rows[row];
  const float stretch = call.batch.sequences[entry.sequence].rope_log2_stretch;
  float frequency = call.rope.frequencies[pair];
  // Rounded once, as a far position magnifies the last bit.
  if (stretch != 0)
    frequency *= static_cast<float>(exp2(static_cast<double>(-stretch * (2 * pair) / call.rope.dimensions)));
  float2 angle;
  sincosf(entry.position * frequency, &angle.y, &angle.x);
  call.plan.angles[index] = angle;
}

__global__ void __launch_bounds__(kThreads) plan_kernel(const __grid_constant__ AttentionCall call) {
  wait_for_inputs();
  if (blockIdx.x == 0) {
    list_spans(call);
  } else if (blockIdx.x == 1) {
    list_tiles(call);
  } else {
    compute_angle(call, (blockIdx.x - 2) * kThreads + threadIdx.x);
  }
}

}  // namespace

void make_attention_plan(Launcher& launcher, const AttentionCall& call) {
  const int angle_blocks = ceil_div(call.batch.row_count * (call.shape.head_size / 2), kThreads);
  launcher.launch(plan_kernel, {dim3(2 + angle_blocks), kThreads}, call);
}

}  // namespace tailrace::cuda
