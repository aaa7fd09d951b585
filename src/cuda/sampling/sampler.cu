// Two launches. The first spreads each row over many blocks, applies penalties and biases, and settles all that a
// greedy row needs. The second gathers the row's candidates, finds the filters' thresholds among them, and draws.
#include <algorithm>
#include <cfloat>

#include "cuda/sampling/candidates.cuh"
#include "cuda/sampling/sampler.h"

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

__device__ bool is_adjusted(const SampleRow& row) {
  return row.forced_token < 0 && (row.has_penalty() || row.bias_count > 0 || row.mask >= 0);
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
  if (row.has_penalty()) {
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
  float tempered_mass = 0;
  if (!is_greedy(row) && row.top_p < 1) {
    const float unit = kLog2E / row.temperature;
#pragma unroll
    for (const float logit : logits) tempered_mass += fast_exp2((logit - score_of(best)) * unit);
    tempered_mass = block_sum(tempered_mass);
  }
  if (threadIdx.x > 0) return;
  arguments.scratch.summaries[blockIdx.x * gridDim.y + blockIdx.y] = {largest, mass, best, tempered_mass};
  if (blockIdx.y == 0) arguments.scratch.gathered[blockIdx.x] = {};
}

/// A row's draw, once its largest logit is known.
class Draw {
 public:
  __device__ Draw(const SampleRow& row, const Logits& logits, float largest, const CandidateLists& lists,
                  Gathered& gathered)
      : row_(row), logits_(logits), largest_(largest), candidates_(lists, gathered.drawable), gathered_(gathered) {}

  /// By each of the row's blocks.
  __device__ void gather(const SliceSummary* summaries, int slices) const {
    const Logits part = logits_.own_part();
    if (!has_top_k() && row_.top_p >= 1) {
      const uint64_t best = winner(part, -INFINITY);
      if (threadIdx.x == 0 && best != 0) candidates_.add(token_of(best), logits_.values[token_of(best)]);
      return;
    }
    const uint32_t least_key = has_top_k() ? part.key_under_rank(row_.top_k) : 0;
    const float least_score = has_top_k() ? kLeastScore : least_in_nucleus(summaries, slices);
    uint64_t passed_mass = 0;
    candidates_.gather(
        part, [&](float logit) { return order_key(logit) >= least_key && score(logit) >= least_score; },
        [&](float logit) { passed_mass += has_top_k() ? 0 : mass(logit); });
    passed_mass = block_sum(passed_mass);
    if (threadIdx.x == 0) atomicAdd(&gathered_.passed_mass, passed_mass);
  }

  /// By the last of them.
  __device__ int choose(Histogram& histogram) const {
    const Logits among = candidates_.or_else(logits_);
    float floor = -INFINITY;
    if (has_top_k() && row_.top_k < among.count)
      floor = value_of_key(select_rank(histogram, among.values, among.count, row_.top_k).key);
    if (row_.top_p < 1) {
      const uint64_t passed_mass = candidates_.overflowed() ? 0 : __ldcg(&gathered_.passed_mass);
      const auto key_of = [](int, float logit) { return order_key(logit); };
      const auto mass_of = [&](float logit) { return logit < floor ? 0 : mass(logit); };
      const auto share_of = [&](uint64_t total) {
        return min(total, static_cast<uint64_t>(static_cast<double>(row_.top_p) * (total + passed_mass)) + 1);
      };
      floor = value_of_key(select_threshold(histogram, among.values, among.count, key_of, mass_of, share_of).key);
    }
    return token_of(winner(among, floor));
  }

 private:
  /// Under this a token has no mass, and cannot win: the noise lies between -2.9 and 28.5.
  static constexpr float kLeastScore = -32;

  __device__ bool has_top_k() const { return row_.top_k > 0 && row_.top_k < logits_.count; }
  __device__ float score(float logit) const { return (logit - largest_) / row_.temperature; }
  __device__ uint64_t mass(float logit) const { return __float2ull_rn(expf(score(logit)) * 0x1p32F); }

  /// Even if all the tokens scored just under this, they would have less than the mass that top-p drops.
  __device__ float least_in_nucleus(const SliceSummary* summaries, int slices) const {
    float total = 0;
    for (int slice = lane_index(); slice < slices; slice += kWarpLanes) {
      // A slice with no token to draw gives NaN.
      total += fmaxf(summaries[slice].tempered_mass * expf(score(score_of(summaries[slice].best))), 0);
    }
    return fmaxf(kLeastScore, logf(0.9F * (1 - row_.top_p) * warp_sum(total) / logits_.count));
  }

  /// As `ranked` packs it, or 0 if none survives.
  __device__ uint64_t winner(const Logits& among, float floor) const {
    uint64_t best = 0;
    for_each_value(among.values, among.count, [&](int index, float logit) {
      if (logit < floor) return;
      const float own = score(logit);
      if (own < kLeastScore || (row_.min_p > 0 && expf(own) < row_.min_p)) return;
      const int token = among.token(index);
      best = max(best, ranked(own + gumbel_noise(row_.seed, row_.draw, token), token));
    });
    return block_max(best, uint64_t{0});
  }

  const SampleRow& row_;
  Logits logits_;
  float largest_;
  Candidates candidates_;
  Gathered& gathered_;
};

/// A log-probability is the logit minus `largest`, minus `log_mass`.
__device__ void list_likeliest(Histogram& histogram, const Logits& among, float largest, float log_mass, int count,
                               TokenLogprob* listed) {
  static_assert(kMaxTopLogprobs <= kSelectThreads);
  __shared__ uint64_t entries[kSelectThreads];
  __shared__ int gathered;
  if (threadIdx.x == 0) gathered = 0;
  __syncthreads();
  // Up to this many are ranked sooner than the best of them are found.
  constexpr int kMostRanked = 256;
  uint64_t worst = 0;
  if (among.count > kMostRanked) {
    const Threshold last = select_rank(histogram, among.values, among.count, count);
    // Of the tokens that tie for the last place, the lowest get in.
    const Threshold last_token = select_threshold(
        histogram, among.values, among.count,
        [&](int index, float logit) { return order_key(logit) == last.key ? ~among.token(index) : 0U; },
        [&](float logit) { return order_key(logit) == last.key ? 1 : 0; },
        [&](uint64_t) { return count - last.above; });
    worst = static_cast<uint64_t>(last.key) << 32 | last_token.key;
  }
  for_each_value(among.values, among.count, [&](int index, float logit) {
    const uint64_t entry = ranked(logit, among.token(index));
    if (entry >= worst) entries[atomicAdd(&gathered, 1)] = entry;
  });
  __syncthreads();
  if (threadIdx.x >= gathered) return;
  const uint64_t own = entries[threadIdx.x];
  int better = 0;
  for (int other = 0; other < gathered; ++other) better += entries[other] > own ? 1 : 0;
  if (better < count) listed[better] = {token_of(own), score_of(own) - largest - log_mass};
}

/// The blocks along y share a row.
__global__ void __launch_bounds__(kSelectThreads) choose_kernel(const __grid_constant__ Arguments arguments) {
  __shared__ Histogram histogram;
  wait_for_inputs();
  const SamplerScratch& scratch = arguments.scratch;
  const SampleRow row = arguments.sampling.rows[blockIdx.x];
  const int vocabulary = arguments.vocabulary;
  const size_t row_start = static_cast<size_t>(blockIdx.x) * vocabulary;
  const Logits logits{arguments.logits + row_start, row.tokens_among(vocabulary)};

  // Every warp merges the slices for itself, which needs no barrier.
  const int slices = ceil_div(vocabulary, kSliceTokens);
  const SliceSummary* summaries = scratch.summaries + blockIdx.x * slices;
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

  int token = token_of(best);
  if (!isfinite(log_mass)) {
    token = kNonFiniteLogits;
  } else if (row.forced_token >= 0) {
    token = row.forced_token;
  } else if (score_of(best) == -INFINITY) {
    token = kAllTokensBanned;
  }
  const bool draws = token >= 0 && row.forced_token < 0 && !is_greedy(row);
  const bool lists = row.top_count > 0 && token != kNonFiniteLogits;
  Gathered& gathered = scratch.gathered[blockIdx.x];
  const Draw draw(row, {is_adjusted(row) ? scratch.adjusted + row_start : logits.values, logits.count}, score_of(best),
                  scratch.drawable, gathered);
  const Candidates likeliest(scratch.likeliest, gathered.likeliest);
  if (draws) draw.gather(summaries, slices);
  if (lists) {
    const uint32_t least_key = logits.own_part().key_under_rank(row.top_count);
    likeliest.gather(
        logits.own_part(), [&](float logit) { return order_key(logit) >= least_key; }, [](float) {});
  }
  if (draws || lists ? !is_last_block(gathered.arrivals) : blockIdx.y > 0) return;

  if (draws) token = draw.choose(histogram);
  if (threadIdx.x == 0) {
    arguments.sampling.chosen[blockIdx.x] = {token, token < 0 ? 0 : logits.values[token] - largest - log_mass};
  }
  if (lists) {
    list_likeliest(histogram, likeliest.or_else(logits), largest, log_mass, row.top_count,
                   arguments.sampling.top_logprobs + row.first_top);
  }
}

}  // namespace

void sample(Launcher& launcher, const SamplerScratch& scratch, const Rows& logits, const Batch& batch,
            const Sampling& sampling) {
  const Arguments arguments{static_cast<const float*>(logits.data), logits.width, batch, sampling, scratch};
  const int slices = ceil_div(logits.width, kSliceTokens);
  const int parts = std::clamp(launcher.limits().multiprocessors / logits.count, 1, slices);
  launcher.launch(scan_kernel, {dim3(logits.count, slices), kScanThreads}, arguments);
  launcher.launch(choose_kernel, {dim3(logits.count, parts), kSelectThreads}, arguments);
}

}  // namespace tailrace::cuda
