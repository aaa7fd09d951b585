// Two launches. The first lists each row's best logits. The second has one block a sequence, and walks its rows.
#include "cuda/sampling/select.cuh"
#include "cuda/sizes/packed.h"
#include "cuda/speculation/drafting.h"

namespace tailrace::cuda {
namespace {

constexpr int kCandidateLanes = 16;
static_assert(kMaxCandidates * kCandidateLanes == kSelectThreads);

struct Arguments {
  SlotStep step;
  DraftChoice choice;
  const std::byte* predecessors;
  const std::byte* successors;
  int rank;
};

/// Each thread has a hand of the logits. The best logits all lie in the hands with the best top ones.
__global__ void __launch_bounds__(kSelectThreads) list_kernel(const __grid_constant__ Arguments arguments) {
  __shared__ uint64_t entries[kSelectThreads];
  __shared__ int hands[kMaxCandidates];
  __shared__ int gathered;
  const DraftChoice& choice = arguments.choice;
  const int width = choice.logits.width;
  const float* logits = static_cast<const float*>(choice.logits.data) + static_cast<size_t>(blockIdx.x) * width;
  const auto entry_of = [](int column, float logit) { return ranked(isnan(logit) ? -INFINITY : logit, column); };
  if (threadIdx.x == 0) gathered = 0;
  let_next_kernel_start();
  wait_for_inputs();
  uint64_t best = 0;
  for_each_value(logits, width, [&](int column, float logit) { best = max(best, entry_of(column, logit)); });
  uint64_t bar = 0;
  int above = kSelectThreads;
  for (uint64_t bit = uint64_t{1} << 63; above > choice.candidates; bit >>= 1) {
    if (const int count = __syncthreads_count(best >= (bar | bit)); count >= choice.candidates) {
      bar |= bit;
      above = count;
    }
  }
  const BlockScan<int> place = block_scan(best >= bar ? 1 : 0);
  if (best >= bar) hands[place.before] = threadIdx.x;
  __syncthreads();
  const int hand_size = ceil_div(width, kSelectThreads);
#pragma unroll 4
  for (int index = threadIdx.x; index < choice.candidates * hand_size; index += kSelectThreads) {
    const int column = index / choice.candidates * kSelectThreads + hands[index % choice.candidates];
    const uint64_t entry = column < width ? entry_of(column, logits[column]) : 0;
    if (entry < bar) continue;
    // Only logits that were arranged for it could fill the list, and any drafts will do for those.
    if (const int free = atomicAdd(&gathered, 1); free < kSelectThreads) entries[free] = entry;
  }
  __syncthreads();
  const int count = min(gathered, kSelectThreads);
  if (threadIdx.x >= count) return;
  const uint64_t own = entries[threadIdx.x];
  int better = 0;
  for (int other = 0; other < count; ++other) better += entries[other] > own ? 1 : 0;
  if (better < choice.candidates) choice.listed[blockIdx.x * kMaxCandidates + better] = {token_of(own), score_of(own)};
}

/// By kCandidateLanes lanes.
template <typename T>
__device__ float selector_term(const Arguments& arguments, int row, int before, int column) {
  const Rows& gates = arguments.choice.gates;
  const int quads = arguments.rank / 4;
  const auto* predecessor =
      reinterpret_cast<const uint2*>(arguments.predecessors) + static_cast<size_t>(before) * quads;
  const auto* successor = reinterpret_cast<const uint2*>(arguments.successors) + static_cast<size_t>(column) * quads;
  float4 sums{};
#pragma unroll 4
  for (int quad = threadIdx.x % kCandidateLanes; quad < quads; quad += kCandidateLanes) {
    const float4 gate =
        gates.count > 0 ? static_cast<const float4*>(gates.data)[row * quads + quad] : float4{1, 1, 1, 1};
    sums = sums + unpack_quad<T>(predecessor[quad]) * gate * unpack_quad<T>(successor[quad]);
  }
  float sum = sums.x + sums.y + sums.z + sums.w;
  for (int distance = 1; distance < kCandidateLanes; distance *= 2) sum += __shfl_xor_sync(kAllLanes, sum, distance);
  return sum;
}

template <typename T>
__global__ void __launch_bounds__(kSelectThreads) walk_kernel(const __grid_constant__ Arguments arguments) {
  __shared__ TokenLogprob listed[kMaxDrafts][kMaxCandidates];
  __shared__ TokenLogprob candidates[kMaxCandidates];
  const DraftChoice& choice = arguments.choice;
  let_next_kernel_start();
  wait_for_inputs();
  const SlotUse use = arguments.step.uses[blockIdx.x];
  if (use.has_draft_pages == 0) return;
  const int first_row = (blockIdx.x + 1) * choice.rows_each - choice.count;
  if (threadIdx.x < choice.count * kMaxCandidates && threadIdx.x % kMaxCandidates < choice.candidates) {
    listed[threadIdx.x / kMaxCandidates][threadIdx.x % kMaxCandidates] =
        choice.listed[first_row * kMaxCandidates + threadIdx.x];
  }
  const Slot& slot = arguments.step.outcomes[blockIdx.x];
  const SampleRow sample = arguments.step.samples[use.first_draw];
  const int first_draw = sample.draw + slot.gained + choice.first;
  float* drafts = choice.drafts + blockIdx.x * kDraftRowWidth + choice.first;
  int before = choice.first == 0 ? slot.tokens[0] : static_cast<int>(drafts[-1]);
  const int own = min(threadIdx.x / kCandidateLanes, choice.candidates - 1);
  for (int draft = 0; draft < choice.count; ++draft) {
    __syncthreads();
    TokenLogprob entry = listed[draft][own];
    if (arguments.rank > 0) entry.logprob += selector_term<T>(arguments, first_row + draft, before, entry.token);
    if (choice.column_tokens != nullptr) entry.token = choice.column_tokens[entry.token];
    if (threadIdx.x == own * kCandidateLanes) candidates[own] = entry;
    __syncthreads();
    uint64_t best = 0;
    if (threadIdx.x < choice.candidates) {
      const float score = draft_score(candidates, choice.candidates, threadIdx.x, sample, first_draw + draft);
      best = ranked(isnan(score) ? -INFINITY : score, threadIdx.x);
    }
    before = candidates[token_of(block_max(best, uint64_t{0}))].token;
    if (threadIdx.x == 0) drafts[draft] = before;
  }
}

}  // namespace

void GpuDraftOps::choose(const SlotStep& step, const DraftChoice& choice) {
  const PackedMatrix predecessors = choice.predecessors != nullptr ? packed_of(*choice.predecessors) : PackedMatrix{};
  const PackedMatrix successors = choice.successors != nullptr ? packed_of(*choice.successors) : PackedMatrix{};
  const Arguments arguments{step, choice, predecessors.weights, successors.weights, successors.inputs};
  launcher().launch(list_kernel, {dim3(choice.logits.count), kSelectThreads}, arguments);
  with_type(successors.compute_type, [&]<typename T>(T) {
    launcher().launch(walk_kernel<T>, {dim3(choice.logits.count / choice.rows_each), kSelectThreads}, arguments);
  });
}

}  // namespace tailrace::cuda
