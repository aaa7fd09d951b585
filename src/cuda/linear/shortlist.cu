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
  RoughHead rough;
};

template <typename T>
__global__ void __launch_bounds__(kThreads) centre_kernel(const __grid_constant__ RoundArguments arguments) {
  const PackedMatrix& head = arguments.head;
  const int input = blockIdx.x * kThreads + threadIdx.x;
  wait_for_inputs();
  if (input >= head.inputs) return;
  const T* column = reinterpret_cast<const T*>(head.weights) + input;
  float sum = 0;
#pragma unroll 16
  for (int index = 0; index < kCentreRows; ++index) {
    sum += static_cast<float>(column[static_cast<size_t>(centre_row(index, head.outputs)) * head.inputs]);
  }
  arguments.rough.centre[input] = sum / kCentreRows;
}

/// A warp takes one chunk.
template <typename T>
__global__ void __launch_bounds__(kThreads) round_kernel(const __grid_constant__ RoundArguments arguments) {
  const PackedMatrix& head = arguments.head;
  const int index = blockIdx.x * kWarps + threadIdx.x / kWarpLanes;
  const int panel = index / head.chunks();
  wait_for_inputs();
  if (panel >= head.panels()) return;
  const int first_input = index % head.chunks() * kChunkInputs + lane_index() % 4 * 2;
  auto* chunk = reinterpret_cast<uint32_t*>(arguments.rough.matrix.chunk(panel, index % head.chunks()));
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
      pairs[pair] = {};
      if (input < head.inputs) {
        const float2 weight = unpack_pair<T>(*reinterpret_cast<const uint32_t*>(weights + input));
        pairs[pair] = {weight.x - arguments.rough.centre[input], weight.y - arguments.rough.centre[input + 1]};
      }
      low = fminf(low, fminf(pairs[pair].x, pairs[pair].y));
      high = fmaxf(high, fmaxf(pairs[pair].x, pairs[pair].y));
      finite = finite && isfinite(pairs[pair].x + pairs[pair].y);
    }
    if (!finite) high = INFINITY;
    for (int distance = 1; distance < 4; distance *= 2) {
      low = fminf(low, __shfl_xor_sync(kAllLanes, low, distance));
      high = fmaxf(high, __shfl_xor_sync(kAllLanes, high, distance));
    }
    // Exact in both 16-bit types, since an error in a scale would be shared by its whole group.
    const float in_bf16 = __bfloat162float(__float2bfloat16_ru(fmaxf(high - low, 1e-6F) / 15));
    const float scale = __half2float(__float2half_ru(in_bf16));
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
  RoughHead rough;
  const SampleRow* samples;
  HeadPart part;
  Rows logits;

  __device__ int vectors() const { return head.inputs / kVectorValues; }
  __device__ float* logits_of(int row) const {
    return static_cast<float*>(logits.data) + static_cast<size_t>(row) * logits.width;
  }
  __device__ const uint4* input_of(int row) const {
    return static_cast<const uint4*>(input.data) + static_cast<size_t>(row) * vectors();
  }
  __device__ const uint4* weights_of(int token) const {
    return reinterpret_cast<const uint4*>(head.weights) + static_cast<size_t>(token) * vectors();
  }
  __device__ float bias_of(int token) const { return head.bias == nullptr ? 0 : head.bias[token]; }
};

__device__ __forceinline__ float sum_of(float4 values) { return values.x + values.y + values.z + values.w; }

constexpr int kLineVectors = 8;
constexpr int kHands = kSelectThreads;
constexpr int kHandWarps = kHands / kWarpLanes;

/// Writes the energy of each chunk of the block's row. Returns the most that the centre can add to its logits.
template <typename T>
__device__ float measure_input(const Arguments& arguments) {
  const auto* quads = reinterpret_cast<const uint2*>(arguments.input_of(blockIdx.x));
  float offset = 0;
  for (int chunk = threadIdx.x / kWarpLanes; chunk < arguments.head.chunks(); chunk += kHandWarps) {
    const int quad = chunk * kWarpLanes + lane_index();
    float4 values{};
    if (4 * quad < arguments.head.inputs) {
      values = unpack_quad<T>(quads[quad]);
      const float4 terms = values * reinterpret_cast<const float4*>(arguments.rough.centre)[quad];
      offset += sum_of(terms) + kSumSlack * sum_of({fabsf(terms.x), fabsf(terms.y), fabsf(terms.z), fabsf(terms.w)});
    }
    const float energy = warp_sum(sum_of_squares(values));
    if (lane_index() == 0) arguments.rough.energies[chunk * kMostShortlistedRows + blockIdx.x] = energy;
  }
  return block_sum(offset);
}

/// By a whole warp.
template <typename T>
__device__ float true_logit(const Arguments& arguments, int row, int token) {
  const uint4* weights = arguments.weights_of(token);
  const uint4* input = arguments.input_of(row);
  for (int vector = lane_index() * kLineVectors; vector < arguments.vectors(); vector += kWarpLanes * kLineVectors) {
    prefetch_to_l2(weights + vector);
  }
  float4 sums{};
#pragma unroll 4
  for (int vector = lane_index(); vector < arguments.vectors(); vector += kWarpLanes) {
    const uint4 weight = __ldg(weights + vector);
    const uint4 value = input[vector];
    sums = sums + unpack_quad<T>({weight.x, weight.y}) * unpack_quad<T>({value.x, value.y}) +
           unpack_quad<T>({weight.z, weight.w}) * unpack_quad<T>({value.z, value.w});
  }
  return warp_sum(sum_of(sums)) + arguments.bias_of(token);
}

/// Divides a row's tokens into hands, one a thread. The top tokens of the best hands set the bar.
template <typename T>
__global__ void __launch_bounds__(kHands) set_bar_kernel(const __grid_constant__ Arguments arguments) {
  __shared__ int finalists[kHands];
  wait_for_inputs();
  // No sooner, or the rough head's weights would push what the next kernel prefetches out of L2.
  let_next_kernel_start();
  const int row = blockIdx.x;
  const SampleRow& sample = arguments.samples[row];
  const int wanted = sample.reads_best;
  const Drawable is_drawable(sample, arguments.part);
  spoil_penalized(sample, arguments.part, arguments.logits_of(row), arguments.logits.width, threadIdx.x, kHands);
  __syncthreads();
  float best = -INFINITY;
  int winner = -1;
  const auto deal = [&](int token, float logit) {
    winner = logit > best ? token : winner;
    best = fmaxf(best, logit);
  };
  const int outputs = min(arguments.logits.width, sample.tokens_among(INT32_MAX) - arguments.part.first_token);
  if (sample.mask < 0) {
    for_each_value(arguments.logits_of(row), outputs, deal);
  } else {
    for_each_value(arguments.logits_of(row), outputs,
                   [&](int token, float logit) { deal(token, is_drawable(token) ? logit : -INFINITY); });
  }
  const float offset = measure_input<T>(arguments);

  const uint32_t key = order_key(best);
  const uint32_t threshold = key_under_rank_of_threads(key, wanted);
  const bool is_finalist = winner >= 0 && key >= threshold;
  const BlockScan<int> place = block_scan(is_finalist ? 1 : 0);
  if (is_finalist) finalists[place.before] = winner;
  __syncthreads();

  float bar = -INFINITY;
  if (reads_few(sample) && place.total >= wanted) {
    float least = INFINITY;
    for (int index = threadIdx.x / kWarpLanes; index < wanted; index += kHandWarps) {
      least = fminf(least, true_logit<T>(arguments, row, finalists[index]));
    }
    least = -block_max(-least, -INFINITY);
    bar = least - offset - kSumSlack * fabsf(least);
  }
  if (threadIdx.x == 0) arguments.rough.bars[row] = bar;
}

/// The rows of a block, which the tensor cores take together, and the tokens that it rescores at a time.
constexpr int kBlockRows = 16;
constexpr int kBatchTokens = 16;

/// A token, and as bits the block's rows that need its true logit.
struct Listed {
  int token;
  uint32_t rows;
};

/// The rows in which a token could reach the bar. It gets the lowest float in the others.
template <int kRows>
__device__ uint32_t rows_in_reach(const Arguments& arguments, int first_row, int rows, int token) {
  const PackedMatrix& rough = arguments.rough.matrix;
  float logits[kRows];
  float squares[kRows] = {};
#pragma unroll
  for (int row = 0; row < kRows; ++row) logits[row] = arguments.logits_of(first_row + min(row, rows - 1))[token];
  const std::byte* word = rough.chunk(token / kPanelOutputs, 0) + kChunkNibbleBytes + token % kPanelOutputs * 4;
#pragma unroll(64 / kRows)
  for (int chunk = 0; chunk < rough.chunks(); ++chunk) {
    const float step = __half2float(*reinterpret_cast<const half*>(word + chunk * (kChunkNibbleBytes + kGroupBytes)));
    const auto* energies =
        reinterpret_cast<const float4*>(arguments.rough.energies + chunk * kMostShortlistedRows + first_row);
#pragma unroll
    for (int quad = 0; quad < kRows / 4; ++quad) {
      const float4 terms = energies[quad] * (step * step);
      squares[4 * quad] += terms.x;
      squares[4 * quad + 1] += terms.y;
      squares[4 * quad + 2] += terms.z;
      squares[4 * quad + 3] += terms.w;
    }
  }
  uint32_t in_reach = 0;
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    if (row >= rows) break;
    const SampleRow& sample = arguments.samples[first_row + row];
    const bool is_far = logits[row] + kMarginSteps * sqrtf(squares[row]) < arguments.rough.bars[first_row + row];
    // What is not finite is listed, so that the sampler sees any fault.
    if (isfinite(logits[row]) && (is_far || (reads_few(sample) && !Drawable(sample, arguments.part)(token)))) {
      arguments.logits_of(first_row + row)[token] = -FLT_MAX;
    } else {
      in_reach |= 1U << row;
    }
  }
  return in_reach;
}

/// The warps share the inputs. Rows and weights go straight to the tensor cores, which permutes the inputs of both
/// alike. A sum's order does not depend on its token's place in the batch.
template <typename T>
__device__ void rescore_batch(const Arguments& arguments, int first_row, const Listed* batch, int count) {
  __shared__ __align__(8) float of_warps[kWarps][kBlockRows * kBatchTokens];
  const int lane = lane_index();
  const int warp = threadIdx.x / kWarpLanes;
  const uint32_t rows = __reduce_or_sync(kAllLanes, lane < count ? batch[lane].rows : 0);
  const uint4* weights[2];
  const uint4* inputs[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int own = half * 8 + lane / 4;
    weights[half] = own < count ? arguments.weights_of(batch[own].token) : nullptr;
    inputs[half] = (rows >> own & 1) != 0 ? arguments.input_of(first_row + own) : nullptr;
  }
  float sums[2][4] = {};
#pragma unroll 4
  for (int first = 4 * warp; first < arguments.vectors(); first += 4 * kWarps) {
    const int vector = first + lane % 4;
    const auto load = [&](const uint4* from) {
      return from != nullptr && vector < arguments.vectors() ? from[vector] : uint4{};
    };
    const uint4 upper = load(inputs[0]);
    const uint4 lower = load(inputs[1]);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint4 weight = load(weights[half]);
      multiply_add<T>(sums[half], {upper.x, lower.x, upper.y, lower.y}, weight.x, weight.y);
      multiply_add<T>(sums[half], {upper.z, lower.z, upper.w, lower.w}, weight.z, weight.w);
    }
  }
  __syncthreads();  // The batch before may still be read.
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float* own = &of_warps[warp][lane / 4 * kBatchTokens + half * 8 + lane % 4 * 2];
    *reinterpret_cast<float2*>(own) = {sums[half][0], sums[half][1]};
    *reinterpret_cast<float2*>(own + 8 * kBatchTokens) = {sums[half][2], sums[half][3]};
  }
  __syncthreads();
  static_assert(kBlockRows * kBatchTokens == kThreads);
  const int row = threadIdx.x / kBatchTokens;
  const int entry = threadIdx.x % kBatchTokens;
  if (entry >= count || (batch[entry].rows >> row & 1) == 0) return;
  float total = 0;
#pragma unroll
  for (int other = 0; other < kWarps; ++other) total += of_warps[other][threadIdx.x];
  arguments.logits_of(first_row + row)[batch[entry].token] = total + arguments.bias_of(batch[entry].token);
}

/// A thread takes a token. A block's panels come from all over the vocabulary, since likely tokens have low ids.
/// Neighbouring blocks take the same tokens for other rows, so each weight leaves memory once at most.
template <typename T>
__global__ void __launch_bounds__(kThreads, 3) rescore_kernel(const __grid_constant__ Arguments arguments) {
  __shared__ Listed listed[kThreads];
  __shared__ int count;
  const PackedMatrix& rough = arguments.rough.matrix;
  const int panel = threadIdx.x / kWarpLanes * gridDim.y + blockIdx.y;
  const int token = panel * kPanelOutputs + lane_index();
  const int first_row = blockIdx.x * kBlockRows;
  const int rows = min(kBlockRows, arguments.logits.count - first_row);
  let_next_kernel_start();
  for (int chunk = lane_index(); panel < rough.panels() && chunk < rough.chunks(); chunk += kWarpLanes) {
    prefetch_to_l2(rough.chunk(panel, chunk) + kChunkNibbleBytes);
  }
  if (threadIdx.x == 0) count = 0;
  __syncthreads();
  wait_for_inputs();
  if (token < rough.outputs) {
    const uint32_t in_reach = rows <= 4 ? rows_in_reach<4>(arguments, first_row, rows, token)
                                        : rows_in_reach<kBlockRows>(arguments, first_row, rows, token);
    if (in_reach != 0) listed[atomicAdd(&count, 1)] = {token, in_reach};
  }
  __syncthreads();

  for (int first = 0; first < count; first += kBatchTokens) {
    constexpr int kTokenThreads = kThreads / kBatchTokens;
    if (const int entry = first + threadIdx.x / kTokenThreads; entry < count) {
      const uint4* weights = arguments.weights_of(listed[entry].token);
      for (int line = threadIdx.x % kTokenThreads; line * kLineVectors < arguments.vectors(); line += kTokenThreads) {
        prefetch_to_l2(weights + line * kLineVectors);
      }
    }
    rescore_batch<T>(arguments, first_row, listed + first, min(kBatchTokens, count - first));
  }
}

}  // namespace

void make_rough_head(Launcher& launcher, const PackedMatrix& head, const RoughHead& rough) {
  with_type(head.compute_type, [&]<typename T>(T) {
    launcher.launch(centre_kernel<T>, {dim3(ceil_div(head.inputs, kThreads)), kThreads}, {head, rough});
    launcher.launch(round_kernel<T>, {dim3(ceil_div(head.panels() * head.chunks(), kWarps)), kThreads}, {head, rough});
  });
  // GEMMs fetch their weights without waiting.
  launcher.separate();
}

void rescore_best(Launcher& launcher, const Rows& input, const PackedMatrix& head, const RoughHead& rough,
                  const LinearOptions& options, const Rows& logits) {
  const Arguments arguments{input, head, rough, options.samples, options.head_part, logits};
  const dim3 blocks(ceil_div(logits.count, kBlockRows), ceil_div(head.panels(), kWarps));
  with_type(head.compute_type, [&]<typename T>(T) {
    launcher.launch(set_bar_kernel<T>, {dim3(logits.count), kHands}, arguments);
    launcher.launch(rescore_kernel<T>, {blocks, kThreads}, arguments);
  });
}

}  // namespace tailrace::cuda
