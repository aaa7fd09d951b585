// Two launches. The first spreads each row over many blocks, applies penalties and biases, and settles all that a
// greedy row needs. The second has one block a row, which finds the filters' thresholds and draws.
#include <cfloat>

#include "cuda/sampling/sampler.h"
#include "cuda/sampling/select.cuh"

namespace tailrace::cuda {
namespace {

constexpr int kScanThreads = 256;
constexpr int kThreadTokens = kSliceTokens / kScanThreads;

struct Arguments {
  const float* logits;
  int vocabulary;
  Batch batch;
  Sampling sampling;
  SamplerScratch scratch;
};

__device__ bool has_penalty(const SampleRow& row) {
  return row.repetition_penalty != 1 || row.presence_penalty != 0 || row.frequency_penalty != 0;
}

__device__ bool is_adjusted(const SampleRow& row) {
  return row.forced_token < 0 && (has_penalty(row) || row.bias_count > 0 || row.mask >= 0);
}
__device__ bool is_greedy(const SampleRow& row) { return row.temperature == 0 || row.top_k == 1; }

__device__ bool is_masked(const Arguments& arguments, const SampleRow& row, int token) {
  if (row.mask < 0 || token >= arguments.vocabulary) return false;
  const size_t word = static_cast<size_t>(row.mask) * ceil_div(arguments.vocabulary, 32) + token / 32;
  return (arguments.sampling.masks[word] >> token % 32 & 1) == 0;
}

/// Applies the row's penalties, biases and mask to this block's slice, which starts at `first_token`.
__device__ void adjust(const Arguments& arguments, const SampleRow& row, int first_token,
                       float (&logits)[kThreadTokens]) {
  constexpr uint32_t kInPrompt = 0x80000000U;
  // The count after the prompt, with kInPrompt added.
  __shared__ uint32_t seen[kSliceTokens];
  __shared__ float biases[kSliceTokens];
  for (int index = threadIdx.x; index < kSliceTokens; index += kScanThreads) {
    seen[index] = 0;
    biases[index] = 0;
  }
  __syncthreads();
  if (has_penalty(row)) {
    const Batch& batch = arguments.batch;
    const BatchSequence sequence = batch.sequences[row.sequence];
    for (int place = threadIdx.x; place < sequence.length - row.later_rows; place += kScanThreads) {
      const unsigned index = batch.history(sequence, place) - first_token;
      if (index >= kSliceTokens) continue;
      if (place < row.prompt_length) {
        atomicOr(&seen[index], kInPrompt);
      } else {
        atomicAdd(&seen[index], 1);
      }
    }
  }
  for (int entry = threadIdx.x; entry < row.bias_count; entry += kScanThreads) {
    const LogitBias bias = arguments.sampling.biases[row.first_bias + entry];
    const unsigned index = bias.token - first_token;
    if (index < kSliceTokens) biases[index] = bias.bias;
  }
  __syncthreads();
#pragma unroll
  for (int held = 0; held < kThreadTokens; ++held) {
    const int index = held * kScanThreads + threadIdx.x;
    const uint32_t count = seen[index] & ~kInPrompt;
    float logit = logits[held];
    if (seen[index] != 0) logit = logit > 0 ? logit / row.repetition_penalty : logit * row.repetition_penalty;
    if (count != 0) logit -= row.presence_penalty + row.frequency_penalty * count;
    // An extreme penalty must not overflow into something that looks like a ban, or poisons the draw.
    constexpr float kLargest = 1e38F;
    const bool banned = biases[index] == -INFINITY || is_masked(arguments, row, first_token + index);
    logits[held] = banned ? -INFINITY : fmaxf(-kLargest, fminf(logit + biases[index], kLargest));
  }
}

__global__ void __launch_bounds__(kScanThreads, 5) scan_kernel(const __grid_constant__ Arguments arguments) {
  let_next_kernel_start();
  wait_for_inputs();
  const SampleRow row = arguments.sampling.rows[blockIdx.x];
  const size_t row_start = static_cast<size_t>(blockIdx.x) * arguments.vocabulary;
  const int first_token = blockIdx.y * kSliceTokens;
  const int own_first = first_token + threadIdx.x;
  const auto exists = [left = arguments.vocabulary - own_first](int held) { return held * kScanThreads < left; };

  const float* own_logits = arguments.logits + row_start + own_first;
  float logits[kThreadTokens];
  float largest = -INFINITY;
  float mass = 0;
#pragma unroll
  for (int held = 0; held < kThreadTokens; ++held)
    logits[held] = exists(held) ? own_logits[held * kScanThreads] : -FLT_MAX;
#pragma unroll
  for (const float logit : logits) {
    largest = fmaxf(largest, logit);
    mass = fmaf(logit, 0, mass);  // NaN unless the logit is finite.
  }
  largest = block_max(largest, -INFINITY);
#pragma unroll
  for (const float logit : logits) mass += fast_exp2((logit - largest) * kLog2E);
  mass = block_sum(mass);

  if (is_adjusted(row)) {
    adjust(arguments, row, first_token, logits);
#pragma unroll
    for (int held = 0; held < kThreadTokens; ++held) {
      if (exists(held) && !is_greedy(row))
        arguments.scratch.adjusted[row_start + own_first + held * kScanThreads] = logits[held];
    }
  }
  const int tokens = row.tokens_among(arguments.vocabulary);
  if (first_token + kSliceTokens > tokens) {
#pragma unroll
    for (int held = 0; held < kThreadTokens; ++held) {
      if (own_first + held * kScanThreads >= tokens) logits[held] = -INFINITY;
    }
  }
  float own_best = logits[0];
  int best_held = 0;
#pragma unroll
  for (int held = 1; held < kThreadTokens; ++held) {
    if (logits[held] > own_best) {
      own_best = logits[held];
      best_held = held;
    }
  }
  const int own_token = own_first + best_held * kScanThreads;
  const uint64_t best = block_max(own_token < tokens ? ranked(own_best, own_token) : 0, uint64_t{0});
  if (threadIdx.x == 0) arguments.scratch.summaries[blockIdx.x * gridDim.y + blockIdx.y] = {largest, mass, best};
}

__device__ int draw(Histogram& histogram, const SampleRow& row, const float* logits, int vocabulary, float largest) {
  const auto score_of_logit = [&](float logit) { return (logit - largest) / row.temperature; };
  float floor = -INFINITY;
  if (row.top_k > 0 && row.top_k < vocabulary)
    floor = value_of_key(select_rank(histogram, logits, vocabulary, row.top_k).key);
  if (row.top_p < 1) {
    const auto key_of = [](int, float logit) { return order_key(logit); };
    const auto mass_of = [&](float logit) {
      return logit < floor ? 0 : __float2ull_rn(expf(score_of_logit(logit)) * 0x1p32F);
    };
    const auto share_of = [&](uint64_t total) {
      return min(total, static_cast<uint64_t>(static_cast<double>(row.top_p) * total) + 1);
    };
    floor = value_of_key(select_threshold(histogram, logits, vocabulary, key_of, mass_of, share_of).key);
  }
  uint64_t best = 0;
  for_each_value(logits, vocabulary, [&](int token, float logit) {
    if (logit < floor) return;
    const float score = score_of_logit(logit);
    if (row.min_p > 0 && expf(score) < row.min_p) return;
    best = max(best, ranked(score + gumbel_noise(row.seed, row.draw, token), token));
  });
  return token_of(block_max(best, uint64_t{0}));
}

/// A log-probability is the logit minus `largest`, minus `log_mass`.
__device__ void list_likeliest(Histogram& histogram, const float* logits, int vocabulary, float largest, float log_mass,
                               int count, TokenLogprob* listed) {
  static_assert(kMaxTopLogprobs <= kSelectThreads);
  __shared__ uint64_t entries[kMaxTopLogprobs];
  __shared__ int gathered;
  if (threadIdx.x == 0) gathered = 0;
  const Threshold last = select_rank(histogram, logits, vocabulary, count);
  // Of the tokens that tie for the last place, the lowest get in.
  const Threshold last_token = select_threshold(
      histogram, logits, vocabulary, [](int token, float) { return ~static_cast<uint32_t>(token); },
      [&](float logit) { return order_key(logit) == last.key ? 1 : 0; }, [&](uint64_t) { return count - last.above; });
  const uint64_t worst = static_cast<uint64_t>(last.key) << 32 | last_token.key;
  for_each_value(logits, vocabulary, [&](int token, float logit) {
    if (ranked(logit, token) >= worst) entries[atomicAdd(&gathered, 1)] = ranked(logit, token);
  });
  __syncthreads();
  if (threadIdx.x >= count) return;
  const uint64_t own = entries[threadIdx.x];
  int better = 0;
  for (int other = 0; other < count; ++other) better += entries[other] > own ? 1 : 0;
  listed[better] = {token_of(own), score_of(own) - largest - log_mass};
}

__global__ void __launch_bounds__(kSelectThreads) choose_kernel(const __grid_constant__ Arguments arguments) {
  __shared__ Histogram histogram;
  wait_for_inputs();
  const SampleRow row = arguments.sampling.rows[blockIdx.x];
  const int vocabulary = arguments.vocabulary;
  const size_t row_start = static_cast<size_t>(blockIdx.x) * vocabulary;
  const float* logits = arguments.logits + row_start;

  // Every warp merges the slices for itself, which needs no barrier.
  const int slices = ceil_div(vocabulary, kSliceTokens);
  const SliceSummary* summaries = arguments.scratch.summaries + blockIdx.x * slices;
  float largest = -INFINITY;
  uint64_t best = 0;
  for (int slice = lane_index(); slice < slices; slice += kWarpLanes) {
    largest = fmaxf(largest, summaries[slice].largest);
    best = max(best, summaries[slice].best);
  }
  largest = warp_max(largest);
  best = warp_max(best);
  float mass = 0;
  for (int slice = lane_index(); slice < slices; slice += kWarpLanes) {
    mass += summaries[slice].mass * expf(summaries[slice].largest - largest);
  }
  const float log_mass = logf(warp_sum(mass));

  const int tokens = row.tokens_among(vocabulary);
  int token = token_of(best);
  if (!isfinite(log_mass)) {
    token = kNonFiniteLogits;
  } else if (row.forced_token >= 0) {
    token = row.forced_token;
  } else if (score_of(best) == -INFINITY) {
    token = kAllTokensBanned;
  } else if (!is_greedy(row)) {
    token = draw(histogram, row, is_adjusted(row) ? arguments.scratch.adjusted + row_start : logits, tokens,
                 score_of(best));
  }
  if (threadIdx.x == 0) {
    arguments.sampling.chosen[blockIdx.x] = {token, token < 0 ? 0 : logits[token] - largest - log_mass};
  }
  if (row.top_count > 0 && token != kNonFiniteLogits) {
    list_likeliest(histogram, logits, tokens, largest, log_mass, row.top_count,
                   arguments.sampling.top_logprobs + row.first_top);
  }
}

}  // namespace

void sample(Launcher& launcher, const SamplerScratch& scratch, const Rows& logits, const Batch& batch,
            const Sampling& sampling) {
  const Arguments arguments{static_cast<const float*>(logits.data), logits.width, batch, sampling, scratch};
  launcher.launch(scan_kernel, {dim3(logits.count, ceil_div(logits.width, kSliceTokens)), kScanThreads}, arguments);
  launcher.launch(choose_kernel, {dim3(logits.count), kSelectThreads}, arguments);
}

}  // namespace tailrace::cuda
