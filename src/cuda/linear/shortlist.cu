#include <cfloat>

#include "cuda/linear/shortlist.h"
#include "cuda/sampling/select.cuh"
#include "device/shortlist.h"

namespace tailrace::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpLanes;

struct RoundArguments {
  PackedMatrix head;
  PackedMatrix rough;
};

/// A warp takes one chunk.
template <typename T>
__global__ void __launch_bounds__(kThreads) round_kernel(const __grid_constant__ RoundArguments arguments) {
  const PackedMatrix& head = arguments.head;
  const int index = blockIdx.x * kWarps + threadIdx.x / kWarpLanes;
  const int panel = index / head.chunks();
  wait_for_inputs();
  if (panel >= head.panels()) return;
  const int first_input = index % head.chunks() * kChunkInputs + lane_index() % 4 * 2;
  auto* chunk = reinterpret_cast<uint32_t*>(arguments.rough.chunk(panel, index % head.chunks()));
  for (int own = 0; own < 4; ++own) {
    const int output = lane_index() / 4 * 4 + own;
    const T* weights =
        reinterpret_cast<const T*>(head.weights) + static_cast<size_t>(panel * kPanelOutputs + output) * head.inputs;
    float2 pairs[kChunkSteps * 4];
    float low = 0;
    float high = 0;
    bool finite = true;
#pragma unroll
    for (int pair = 0; pair < kChunkSteps * 4; ++pair) {
      const int input = first_input + 8 * pair;
      pairs[pair] = unpack_pair<T>(input < head.inputs ? *reinterpret_cast<const uint32_t*>(weights + input) : 0);
      low = fminf(low, fminf(pairs[pair].x, pairs[pair].y));
      high = fmaxf(high, fmaxf(pairs[pair].x, pairs[pair].y));
      finite = finite && isfinite(pairs[pair].x + pairs[pair].y);
    }
    if (!finite) high = INFINITY;
    for (int distance = 1; distance < 4; distance *= 2) {
      low = fminf(low, __shfl_xor_sync(kAllLanes, low, distance));
      high = fmaxf(high, __shfl_xor_sync(kAllLanes, high, distance));
    }
    const float scale = __half2float(__float2half_ru(fmaxf(high - low, 1e-6F) / 15));
    const float zero = rintf(-low / scale);
    const auto nibble = [&](float value) {
      return static_cast<uint32_t>(fminf(fmaxf(rintf(value / scale) + zero, 0), 15));
    };
#pragma unroll
    for (int step = 0; step < kChunkSteps; ++step) {
      uint32_t word = 0;
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        word |= (nibble(pairs[4 * step + pair].x) | nibble(pairs[4 * step + pair].y) << 16) << (4 * pair);
      }
      chunk[step * kStepBytes / 4 + lane_index() * 4 + own] = word;
    }
    if (lane_index() % 4 == 0) chunk[kChunkNibbleBytes / 4 + output] = pack_pair<half>(scale, 1024 + zero);
  }
}

struct Arguments {
  Rows input;
  PackedMatrix head;
  const SampleRow* samples;
  float* bars;
  Rows logits;

  __device__ float* logits_of(int row) const {
    return static_cast<float*>(logits.data) + static_cast<size_t>(row) * logits.width;
  }
};

constexpr int kHands = kSelectThreads;

/// Deals a row's tokens into hands, one a thread, and sets a bar that the best of enough hands reach.
__global__ void __launch_bounds__(kHands) set_bar_kernel(const __grid_constant__ Arguments arguments) {
  let_next_kernel_start();
  wait_for_inputs();
  const SampleRow& sample = arguments.samples[blockIdx.x];
  const float* logits = arguments.logits_of(blockIdx.x);
  float best = -INFINITY;
  for_each_value(logits, arguments.logits.width, [&](int, float logit) { best = fmaxf(best, logit); });

  // The bar's last bits stay clear, which only lowers it.
  const uint32_t key = order_key(best);
  const int length = shortlist_length(sample.reads_best);
  uint32_t bar = 0;
  for (uint32_t bit = 1U << 31; bit >= 1U << 11; bit >>= 1) {
    if (__syncthreads_count(key >= (bar | bit)) >= length) bar |= bit;
  }
  if (threadIdx.x == 0) arguments.bars[blockIdx.x] = reads_few(sample) ? value_of_key(bar) : -INFINITY;
}

constexpr int kOwnTokens = 4;
constexpr int kBlockTokens = kThreads * kOwnTokens;

/// A block's tokens are short runs from all over the vocabulary, since likely tokens have low ids.
template <typename T>
__global__ void __launch_bounds__(kThreads) rescore_kernel(const __grid_constant__ Arguments arguments) {
  constexpr int kRunTokens = 8;
  __shared__ int listed[kBlockTokens];
  __shared__ int count;
  let_next_kernel_start();
  if (threadIdx.x == 0) count = 0;
  __syncthreads();
  wait_for_inputs();
  const PackedMatrix& head = arguments.head;
  float* logits = arguments.logits_of(blockIdx.y);
  const float bar = arguments.bars[blockIdx.y];
  const auto token_of = [](int own) {
    const int place = own * kThreads + threadIdx.x;
    return static_cast<int>(place / kRunTokens * gridDim.x + blockIdx.x) * kRunTokens + place % kRunTokens;
  };
  float rough[kOwnTokens];
#pragma unroll
  for (int own = 0; own < kOwnTokens; ++own) rough[own] = logits[min(token_of(own), head.outputs - 1)];
#pragma unroll
  for (int own = 0; own < kOwnTokens; ++own) {
    if (token_of(own) >= head.outputs) continue;
    // What is not finite is listed, so that the sampler sees any fault.
    if (rough[own] < bar && isfinite(rough[own])) {
      logits[token_of(own)] = -FLT_MAX;
    } else {
      listed[atomicAdd(&count, 1)] = token_of(own);
    }
  }
  __syncthreads();

  const int vectors = head.inputs / kVectorValues;
  const uint4* input = static_cast<const uint4*>(arguments.input.data) + static_cast<size_t>(blockIdx.y) * vectors;
  for (int entry = threadIdx.x / kWarpLanes; entry < count; entry += kWarps) {
    const int token = listed[entry];
    const uint4* weights = reinterpret_cast<const uint4*>(head.weights) + static_cast<size_t>(token) * vectors;
    float4 sums{};
#pragma unroll 8
    for (int vector = lane_index(); vector < vectors; vector += kWarpLanes) {
      const uint4 weight = __ldg(weights + vector);
      const uint4 value = input[vector];
      sums = sums + unpack_quad<T>({weight.x, weight.y}) * unpack_quad<T>({value.x, value.y}) +
             unpack_quad<T>({weight.z, weight.w}) * unpack_quad<T>({value.z, value.w});
    }
    const float logit = warp_sum(sums.x + sums.y + sums.z + sums.w) + (head.bias == nullptr ? 0 : head.bias[token]);
    if (lane_index() == 0) logits[token] = logit;
  }
}

}  // namespace

void round_to_nibbles(Launcher& launcher, const PackedMatrix& head, const PackedMatrix& rough) {
  with_type(head.compute_type, [&]<typename T>(T) {
    launcher.launch(round_kernel<T>, {dim3(ceil_div(head.panels() * head.chunks(), kWarps)), kThreads}, {head, rough});
  });
  // Products fetch their weights without waiting.
  launcher.separate();
}

void rescore_best(Launcher& launcher, const Rows& input, const PackedMatrix& head, const SampleRow* samples,
                  float* bars, const Rows& logits) {
  const Arguments arguments{input, head, samples, bars, logits};
  launcher.launch(set_bar_kernel, {dim3(logits.count), kHands}, arguments);
  with_type(head.compute_type, [&]<typename T>(T) {
    launcher.launch(rescore_kernel<T>, {dim3(ceil_div(head.outputs, kBlockTokens), logits.count), kThreads}, arguments);
  });
}

}  // namespace tailrace::cuda
