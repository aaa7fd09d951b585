// The first and last kernels of a step. A block takes one sequence.
#include "cuda/block.cuh"
#include "cuda/speculation/slots.h"

namespace tailrace::cuda {
namespace {

constexpr int kSearchThreads = 1024;
/// A match's end is below this, and its length is counted in these.
constexpr int kMatchUnit = 1 << 24;

struct Arguments {
  Batch batch;
  SlotStep step;
};

__global__ void __launch_bounds__(kWarpLanes) begin_kernel(const __grid_constant__ Arguments arguments) {
  let_next_kernel_start();
  wait_for_inputs();
  const SlotStep& step = arguments.step;
  const SlotUse use = step.uses[blockIdx.x];
  const BatchSequence sequence = step.sequences[blockIdx.x];
  const int rejected = rejected_before(step, use, sequence);
  if (threadIdx.x < use.draws) begin_draw(step, use, sequence, rejected, threadIdx.x);
  __syncwarp();
  if (threadIdx.x == 0) step.sequences[blockIdx.x].length = sequence.length - rejected;
}

/// The longest and latest match, as its length times kMatchUnit plus its end. Reading a token costs 4 bytes where
/// attention reads tens of thousands, so the search needs no index.
__device__ int find_match(const DrawnText& text) {
  constexpr int kBatch = 4;
  __shared__ int32_t suffix[kLongestMatch];
  if (threadIdx.x < min(kLongestMatch, text.newest + 1)) suffix[threadIdx.x] = text[text.newest - threadIdx.x];
  __syncthreads();
  int best = text.newest - 1;
  const int last_quad = (text.newest - 1) / 4;
  for (int first = last_quad - threadIdx.x; first >= 0; first -= kBatch * kSearchThreads) {
    int4 quads[kBatch];
#pragma unroll
    for (int turn = 0; turn < kBatch; ++turn) {
      quads[turn] =
          reinterpret_cast<const int4&>(text.batch.history(text.sequence, 4 * max(first - turn * kSearchThreads, 0)));
    }
    uint32_t hits = 0;
#pragma unroll
    for (int turn = 0; turn < kBatch; ++turn) {
      const int32_t tokens[] = {quads[turn].x, quads[turn].y, quads[turn].z, quads[turn].w};
#pragma unroll
      for (int own = 0; own < 4; ++own) hits |= (tokens[own] == text.newest_token ? 1U : 0U) << (4 * turn + own);
    }
    for (; hits != 0; hits &= hits - 1) {
      const int bit = __ffs(hits) - 1;
      const int end = 4 * (first - bit / 4 * kSearchThreads) + bit % 4;
      if (end < 0 || end >= text.newest) continue;
      // The loads do not wait for one another.
      uint32_t same = 1;
#pragma unroll
      for (int back = 1; back < kLongestMatch; ++back) {
        const int32_t token = text.batch.history(text.sequence, max(end - back, 0));
        same |= (back <= end && token == suffix[back] ? 1U : 0U) << back;
      }
      best = max(best, (__ffs(~same) - 1) * kMatchUnit + end);
    }
  }
  return block_max(best, 0);
}

__global__ void __launch_bounds__(kSearchThreads) accept_kernel(const __grid_constant__ Arguments arguments) {
  let_next_kernel_start();
  wait_for_inputs();
  const SlotStep& step = arguments.step;
  const SlotUse use = step.uses[blockIdx.x];
  const BatchSequence sequence = arguments.batch.sequences[blockIdx.x];
  if (use.draws == 0) return;
  const int lane = lane_index();
  const bool counts = lane == 0 || (lane < use.draws && draw_counts(step, use, sequence, lane));
  const int gained = __ffs(~__ballot_sync(kAllLanes, counts)) - 1;
  const DrawnText text(arguments.batch, step, use, sequence, gained);
  const int found = step.looks_up ? find_match(text) : text.newest - 1;
  if (threadIdx.x > kMaxDrafts) return;
  const int32_t token = text.continuation(found % kMatchUnit, threadIdx.x);
  for (Slot* slot : {step.slots + use.slot, step.outcomes + blockIdx.x}) {
    slot->tokens[threadIdx.x] = token;
    if (threadIdx.x > 0) continue;
    slot->newest = text.newest;
    slot->gained = gained;
    slot->match = found / kMatchUnit;
  }
}

}  // namespace

void begin_step(Launcher& launcher, const Batch& batch, const SlotStep& step) {
  launcher.launch(begin_kernel, {dim3(batch.sequence_count), kWarpLanes}, {batch, step});
}

void accept(Launcher& launcher, const Batch& batch, const SlotStep& step) {
  launcher.launch(accept_kernel, {dim3(batch.sequence_count), step.looks_up ? kSearchThreads : kWarpLanes},
                  {batch, step});
}

}  // namespace tailrace::cuda
