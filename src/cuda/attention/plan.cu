#include "cuda/attention/kernels.h"
#include "cuda/block.cuh"

namespace tailrace::cuda {
namespace {

constexpr int kThreads = 512;
/// Merging spans costs about as much as attending over this many pages.
constexpr int kMinSpanPages = 4;
/// Up to this length, spans do better a little too long than too many for one wave.
constexpr int kShortSpanPages = 16;

/// The pages that a decoding sequence reads by itself.
struct PageRange {
  SharedStart shared;
  int first;
  int end;

  __device__ PageRange(const AttentionCall& call, const BatchSequence& sequence, int index)
      : shared(call.batch.shared_tiles > 0 && sequence.length > 0 ? call.shared_starts()[index] : SharedStart{}),
        first(max(call.first_page_seen(sequence.length - sequence.rows), shared.pages)),
        end(ceil_div(sequence.length, kPageTokens)) {}
  __device__ int count() const { return end - first; }
};

/// Fewer queries make a block quicker, so drafts are spread over more blocks while the GPU has room for all at once.
__device__ int queries_a_block(const AttentionCall& call) {
  constexpr int kFewestQueries = 4;
  int queries = call.batch.decode_width > 1 ? kFewestQueries : kDecodeQueries;
  for (; queries < kDecodeQueries; queries *= 2) {
    int spans = 0;
    for (int index = threadIdx.x; index < call.batch.decode_count; index += kThreads) {
      const BatchSequence sequence = call.batch.sequences[index];
      spans += max(1, ceil_div(PageRange(call, sequence, index).count(), kMinSpanPages)) *
               ceil_div(sequence.rows * call.group(), queries);
    }
    if (block_sum(spans) <= call.plan.even_spans) break;
  }
  return queries;
}

__device__ void list_spans(const AttentionCall& call) {
  const Batch& batch = call.batch;
  const AttentionPlan& plan = call.plan;
  const bool fixed = call.shape.numerics.batch_invariant;
  const int most_queries = queries_a_block(call);
  const auto query_blocks = [&](const BatchSequence& of) { return ceil_div(of.rows * call.group(), most_queries); };
  int own_pages = 0;
  int own_blocks = 0;
  for (int index = threadIdx.x; index < batch.decode_count; index += kThreads) {
    own_pages += PageRange(call, batch.sequences[index], index).count() * query_blocks(batch.sequences[index]);
    own_blocks = max(own_blocks, query_blocks(batch.sequences[index]));
  }
  // A lone sequence's blocks then all fit at once.
  const int most_blocks = batch.decode_width > 1 || call.group() > kDecodeQueries ? block_max(own_blocks, 1) : 1;
  const int even_spans = max(plan.even_spans / most_blocks * most_blocks, 1);
  const int all_pages = max(block_sum(own_pages), 1);
  const int span_pages = max(kMinSpanPages, ceil_div(all_pages, even_spans));
  const auto spans_of = [&](int pages) {
    const int most = max(1, ceil_div(pages, span_pages));
    const int fitting = min(most, max(1, pages * even_spans / all_pages));
    return pages <= fitting * kShortSpanPages ? fitting : most;
  };

  int listed = 0;
  int listed_partials = 0;
  for (int first = 0; first < batch.decode_count; first += kThreads) {
    const int index = first + threadIdx.x;
    const BatchSequence sequence = index < batch.decode_count ? batch.sequences[index] : BatchSequence{};
    const PageRange pages(call, sequence, index);
    const int first_fixed = fixed ? fixed_span_of(pages.first) : kFixedSpans;
    const int even = index < batch.decode_count ? spans_of(pages.count()) : 0;
    const int partials = fixed && even > 0 ? fixed_span_of(pages.end - 1) + 1 - first_fixed : even;
    const int spans = min(even, partials);
    const auto start_of = [&](int partial) {
      if (fixed) return min(max(fixed_span_start(first_fixed + partial), pages.first), pages.end);
      return pages.first + partial * pages.count() / partials;
    };
    const int blocks = query_blocks(sequence);
    const BlockScan<int> scan = block_scan(spans * blocks);
    const BlockScan<int> partial_scan = block_scan((pages.shared.partials + partials) * sequence.rows);
    for (int row = 0; pages.shared.partials > 0 && row < sequence.rows; ++row) {
      plan.partial_rows[sequence.first_row + row] = {listed_partials + partial_scan.before + row, sequence.rows};
    }
    for (int entry = 0; entry < spans * blocks; ++entry) {
      const int span = entry / blocks;
      const int first_query = entry % blocks * most_queries;
      const int partial = span * partials / spans;
      plan.spans[listed + scan.before + entry] = {
          .first_query = first_query,
          .queries = min(most_queries, sequence.rows * call.group() - first_query),
          .first_row = sequence.first_row,
          .rows = sequence.rows,
          .length = sequence.length,
          .first_block = sequence.first_block,
          .first_page = start_of(partial),
          .end_page = start_of((span + 1) * partials / spans),
          .spans = spans,
          .first_partial_row = listed_partials + partial_scan.before,
          .partials = pages.shared.partials + partials,
          .own_partial = pages.shared.partials + partial,
          .fixed_span = first_fixed + partial};
    }
    listed_partials += partial_scan.total;
    listed += scan.total;
  }
  for (int span = listed + threadIdx.x; span < plan.span_count; span += kThreads) plan.spans[span].queries = 0;
}

/// The list runs backwards, so that a sequence's longest tiles start first.
__device__ void list_tiles(const AttentionCall& call) {
  const Batch& batch = call.batch;
  QueryTile* last = call.plan.tiles + call.plan.tile_count - 1;
  const int queries_each = call.plan.tile_queries;
  int listed = 0;
  for (int first = batch.decode_count; first < batch.sequence_count; first += kThreads) {
    const int index = first + threadIdx.x;
    const BatchSequence sequence = index < batch.sequence_count ? batch.sequences[index] : BatchSequence{.rows = 0};
    const int tiles = ceil_div(sequence.rows * call.group(), queries_each);
    const BlockScan<int> scan = block_scan(tiles);
    for (int tile = 0; tile < tiles; ++tile) last[-(listed + scan.before + tile)] = {sequence, tile * queries_each};
    listed += scan.total;
  }
  for (int tile = listed + threadIdx.x; tile < call.plan.tile_count; tile += kThreads) last[-tile].sequence.rows = 0;
}

__device__ void compute_angle(const AttentionCall& call, int index) {
  const int row = index / (call.shape.head_dim / 2);
  const int pair = index % (call.shape.head_dim / 2);
  if (row >= call.batch.row_count || 2 * pair >= call.rope.dimensions) return;
  const BatchRow entry = call.batch.rows[row];
  const float stretch = call.batch.sequences[entry.sequence].rope_log2_stretch;
  float frequency = call.rope.frequencies[pair + (stretch < 0 ? call.rope.dimensions / 2 : 0)];
  // Rounded once, as a far position magnifies the last bit.
  if (stretch > 0)
    frequency *= static_cast<float>(exp2(static_cast<double>(-stretch * (2 * pair) / call.rope.dimensions)));
  const int axis = call.rope.axes == nullptr ? 0 : call.rope.axes[pair];
  const int position = entry.position + (axis == 1 ? entry.height_offset : 0) + (axis == 2 ? entry.width_offset : 0);
  float2 angle;
  sincosf(position * frequency, &angle.y, &angle.x);
  call.plan.angles[index] = {angle.x * call.rope.amplitude, angle.y * call.rope.amplitude};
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

__global__ void __launch_bounds__(kThreads) angles_kernel(const __grid_constant__ AttentionCall call) {
  wait_for_inputs();
  compute_angle(call, blockIdx.x * kThreads + threadIdx.x);
}

}  // namespace

void compute_angles(Launcher& launcher, const AttentionCall& call) {
  const int angles = call.batch.row_count * (call.shape.head_dim / 2);
  launcher.launch(angles_kernel, {dim3(ceil_div(angles, kThreads)), kThreads}, call);
}

void make_attention_plan(Launcher& launcher, const AttentionCall& call) {
  const int angles = call.rope.dimensions == 0 ? 0 : call.batch.row_count * (call.shape.head_dim / 2);
  const int angle_blocks = ceil_div(angles, kThreads);
  launcher.launch(plan_kernel, {dim3(2 + angle_blocks), kThreads}, call);
}

}  // namespace tailrace::cuda
