// The first and last kernels of a step. A block takes one sequence.
#include "cuda/block.cuh"
#include "cuda/speculation/slots.h"

namespace tailrace::cuda {
namespace {

constexpr int kSearchThreads = 1024;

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
  if (threadIdx.x == 0) begin_sequence(step, use, rejected, blockIdx.x);
}

/// A place, under a bit for each token that agrees there, from the top one down.
__device__ uint64_t rank_place(const DrawnText& text, const int32_t* suffix, int end) {
  uint32_t bits = 0;
  // The loads do not wait for one another.
#pragma unroll
  for (int back = 0; back < kLongestMatch; ++back) {
    const int32_t token = text.batch.history(text.sequence, max(end - back, 0));
    bits |= back <= end && token == suffix[back] ? 0x80000000U >> back : 0;
  }
  return static_cast<uint64_t>(bits) << 32 | static_cast<uint32_t>(end);
}

/// The best of those. Reading a token costs 4 bytes where attention reads tens of thousands, so there is no index.
__device__ uint64_t find_place(const DrawnText& text) {
  constexpr int kBatch = 4;
  constexpr uint64_t kAllAgree = ~uint64_t{0} << (64 - kLongestMatch);
  __shared__ int32_t suffix[kLongestMatch];
  if (threadIdx.x < kLongestMatch)
    suffix[threadIdx.x] = threadIdx.x <= text.newest ? text[text.newest - threadIdx.x] : -1;
  __syncthreads();
  uint64_t best = text.newest - 1;
  // Threads lie across the anchors too, so that few have more than one place to rank.
  constexpr int kQuadsATurn = kSearchThreads / kAnchorTokens;
  const int anchor = threadIdx.x / kQuadsATurn;
  const int last_quad = anchor < kAnchorTokens ? (text.newest - 1) / 4 : -1;
  for (int first = last_quad - threadIdx.x % kQuadsATurn; first >= 0 && best < kAllAgree;
       first -= kBatch * kQuadsATurn) {
    int4 quads[kBatch];
#pragma unroll
    for (int turn = 0; turn < kBatch; ++turn) {
      quads[turn] =
          reinterpret_cast<const int4&>(text.batch.history(text.sequence, 4 * max(first - turn * kQuadsATurn, 0)));
    }
    uint32_t hits = 0;
#pragma unroll
    for (int turn = 0; turn < kBatch; ++turn) {
      const int32_t latest_first[] = {quads[turn].w, quads[turn].z, quads[turn].y, quads[turn].x};
#pragma unroll
      for (int own = 0; own < 4; ++own) hits |= (latest_first[own] == suffix[anchor] ? 1U : 0U) << (4 * turn + own);
    }
    for (; hits != 0 && best < kAllAgree; hits &= hits - 1) {
      const int bit = __ffs(hits) - 1;
      const int hit = 4 * (first - bit / 4 * kQuadsATurn) + 3 - bit % 4;
      if (hit >= 0 && hit + anchor < text.newest) best = max(best, rank_place(text, suffix, hit + anchor));
    }
  }
  return block_max(best, uint64_t{0});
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
  const uint64_t found = step.looks_up ? find_place(text) : text.newest - 1;
  if (threadIdx.x > kMaxDrafts) return;
  const int32_t token = text.continuation(static_cast<int>(found & 0xffffffffU), threadIdx.x);
  for (Slot* slot : {step.slots + use.slot, step.outcomes + blockIdx.x}) {
    slot->tokens[threadIdx.x] = token;
    if (threadIdx.x > 0) continue;
    slot->newest = text.newest;
    slot->gained = gained;
    slot->match = __clzll(~found);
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
