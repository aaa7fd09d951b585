// Latent attention for a step of very few rows, whose time is all latency. These two launches stand for the general
// three, and run far fewer instructions: a row's heads are one tile, whose keys are split evenly among its blocks, and
// four warps share the dimensions. The second launch merges the parts and applies each head's matrix for values.
#include "cuda/wide/copy_ring.cuh"

namespace tailrace::cuda {
namespace {

using Ring = WideCopyRing<true>;

constexpr int kSlices = 4;
constexpr int kSliceValues = kWideValues / kSlices;
constexpr int kSliceSteps = kSliceValues / 16;
constexpr int kWarps = kFewRowsHeads / 16 * kSlices;
constexpr int kThreads = kWarps * kWarpLanes;
constexpr int kBlockOutputs = 8 * kWarps;

struct Arguments {
  WideCall call;
  int most_parts;
  /// Head 0's matrix for values, which has `to.head_stride` outputs.
  const std::byte* weights;
  std::ptrdiff_t head_bytes;
  HeadRows to;

  /// It holds the normalised result in the compute type, and after that the log2 of its sum of weights.
  __device__ float* partial(int row, int part, int head) const {
    return call.scratch.partial((row * most_parts + part) * kFewRowsHeads + head);
  }
};

struct RowParts {
  int sequence;
  int keys;
  int runs_each;
  int parts;

  __device__ RowParts(const Arguments& arguments, int row) : sequence(arguments.call.batch.rows[row].sequence) {
    const BatchSequence& own = arguments.call.batch.sequences[sequence];
    keys = max(0, own.length - own.rows + row - own.first_row + 1);
    const unsigned runs = ceil_div(keys, kWideRunKeys);
    runs_each = max(1U, (runs + arguments.most_parts - 1) / arguments.most_parts);
    parts = (runs + runs_each - 1) / runs_each;
  }
};

/// The last step is the slice's share of the dimensions that rotate.
template <typename T>
__device__ __forceinline__ void load_slice(const WideCall& call, int row, int first_head, int slice,
                                           uint4 (&queries)[kSliceSteps + 1]) {
  const auto head = [&](int index) {
    return call.queries.head<T>(row, min(first_head + 8 * index, call.layer.query_heads - 1)) +
           lane_index() % 4 * kVectorValues;
  };
#pragma unroll
  for (int step = 0; step < kSliceSteps; step += 2) {
    const uint4 upper = *reinterpret_cast<const uint4*>(head(0) + slice * kSliceValues + 16 * step);
    const uint4 lower = *reinterpret_cast<const uint4*>(head(1) + slice * kSliceValues + 16 * step);
    queries[step] = {upper.x, lower.x, upper.y, lower.y};
    queries[step + 1] = {upper.z, lower.z, upper.w, lower.w};
  }
  const int rotated = kWideValues + slice / 2 * 32 + slice % 2 * 4;
  const uint2 upper = *reinterpret_cast<const uint2*>(head(0) + rotated);
  const uint2 lower = *reinterpret_cast<const uint2*>(head(1) + rotated);
  queries[kSliceSteps] = {upper.x, lower.x, upper.y, lower.y};
}

/// Adds up the slices' scores, in one order in all their warps.
__device__ __forceinline__ void add_slices(Scores<Ring::kKeys>& scores, uint32_t slots, int group, int slice) {
  slots += group * kSlices * Ring::kWarpScoreBytes + lane_index() * 16;
  const auto slot = [&](int of, int tile) { return slots + of * Ring::kWarpScoreBytes + tile * kWarpLanes * 16; };
#pragma unroll
  for (int tile = 0; tile < 2; ++tile) store_shared(slot(slice, tile), bits_as<uint4>(scores[tile]));
  asm volatile("bar.sync %0, %1;" ::"r"(1 + group), "n"(kSlices * kWarpLanes) : "memory");
#pragma unroll
  for (int tile = 0; tile < 2; ++tile) {
    float4 sum = bits_as<float4>(load_shared(slot(0, tile)));
#pragma unroll
    for (int of = 1; of < kSlices; ++of) sum = sum + bits_as<float4>(load_shared(slot(of, tile)));
    memcpy(scores[tile], &sum, sizeof(sum));
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads) attend_few_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(128) std::byte shared[];
  const WideCall& call = arguments.call;
  const int row = blockIdx.y;
  const int part = blockIdx.x;
  let_next_kernel_start();
  const RowParts own(arguments, row);
  // Some block must wait, so that this kernel's end implies that of the one before.
  if (part > 0 && part >= own.parts) return;
  const int first_run = part * own.runs_each;
  const int end_key = min((first_run + own.runs_each) * kWideRunKeys, own.keys);
  Ring ring(shared_address(shared), kMaxCopyStages);
  WideFeed<Ring> feed(call, {.sequence = own.sequence, .first_run = first_run}, end_key);
  feed.prefetch(kMaxCopyStages);
  const int group = warp_index() / kSlices;
  const int slice = warp_index() % kSlices;
  const int first_head = 16 * group + lane_index() / 4;
  RunningAttention<kSliceValues> running;
  wait_for_inputs();

  uint4 queries[kSliceSteps + 1];
  load_slice<T>(call, row, first_head, slice, queries);
#pragma unroll 1
  for (int stage = 1; stage < kMaxCopyStages; ++stage) feed.fetch(ring);
#pragma unroll 1
  for (int key = first_run * kWideRunKeys; key < end_key; key += Ring::kKeys) {
    const uint32_t stage = ring.take();
    __syncthreads();
    feed.fetch(ring);
    const uint32_t slice_start = stage + slice * (kSliceValues / 64 * kWideBoxBytes);
    Scores<Ring::kKeys> scores;
    multiply_staged_keys<T>(scores, queries, [&](int step) {
      return step < kSliceSteps ? Ring::keys_at(slice_start, Ring::step_offset(step))
                                : Ring::keys_at(stage, 2 * kHalfBytes + 32 * slice);
    });
    add_slices(scores, shared_address(shared) + kMaxCopyStages * Ring::kStageBytes, group, slice);
    mask_scores<Ring::kKeys>(scores, {own.keys - key, own.keys - key});
    running.template weigh<Ring::kKeys>(scores, call.layer.paged.score_scale * kLog2E);
    running.rescale_output();
    add_staged_values<T, true>(running.output, scores, slice_start);
  }

#pragma unroll
  for (int which = 0; which < 2; ++which) {
    const float total = running.total_weight(which);
    if (first_head + 8 * which >= call.layer.query_heads) continue;
    float* partial = arguments.partial(row, part, first_head + 8 * which);
    store_normalized<T>(running, which, __fdividef(1, total), reinterpret_cast<T*>(partial) + slice * kSliceValues);
    if (slice == 0 && lane_index() % 4 == 0) partial[kWideValues / 2] = running.largest[which] + __log2f(total);
  }
}

/// One thread's 8 columns of a head's result, over some of its parts.
struct MergedColumns {
  float sums[kVectorValues] = {};
  float largest = kNoScore;
  float weight = 0;

  /// Takes every `stride`th part, from `first` on.
  template <typename T>
  __device__ __forceinline__ void add(const Arguments& arguments, int row, int head, int vector, int first, int stride,
                                      int parts) {
    constexpr int kBatch = 8;
#pragma unroll 1
    for (; first < parts; first += kBatch * stride) {
      uint4 values[kBatch];
      float logs[kBatch];
#pragma unroll
      for (int index = 0; index < kBatch; ++index) {
        const float* partial = arguments.partial(row, min(first + index * stride, parts - 1), head);
        values[index] = reinterpret_cast<const uint4*>(partial)[vector];
        logs[index] = partial[kWideValues / 2];
      }
      const float before = largest;
#pragma unroll
      for (const float log : logs) largest = fmaxf(largest, log);
      const float shrink = fast_exp2(before - largest);
      weight *= shrink;
#pragma unroll
      for (float& sum : sums) sum *= shrink;
#pragma unroll
      for (int index = 0; index < kBatch; ++index) {
        const float share = first + index * stride < parts ? fast_exp2(logs[index] - largest) : 0;
        const uint32_t words[] = {values[index].x, values[index].y, values[index].z, values[index].w};
        weight += share;
#pragma unroll
        for (int word = 0; word < 4; ++word) {
          const float2 pair = unpack_pair<T>(words[word]);
          sums[2 * word] += share * pair.x;
          sums[2 * word + 1] += share * pair.y;
        }
      }
    }
  }
};

template <typename T>
__global__ void __launch_bounds__(kThreads, 2) finish_few_kernel(const __grid_constant__ Arguments arguments) {
  constexpr int kVectors = kWideValues / kVectorValues;
  constexpr int kTeams = kThreads / kVectors;
  __shared__ __align__(16) float team_sums[kTeams][kWideValues];
  __shared__ float2 team_weights[kTeams];
  __shared__ __align__(16) uint32_t merged[kWideValues / 2];
  const int head = blockIdx.y;
  const int row = blockIdx.z;
  const int outputs = arguments.to.head_stride;
  const int first_output = blockIdx.x * kBlockOutputs + 8 * warp_index();
  let_next_kernel_start();
  uint4 weights[kVectors / 4];
  const auto* own_weights = reinterpret_cast<const uint4*>(arguments.weights + head * arguments.head_bytes) +
                            min(first_output + lane_index() / 4, outputs - 1) * kVectors + lane_index() % 4;
#pragma unroll
  for (int chunk = 0; chunk < kVectors / 4; ++chunk) weights[chunk] = load_weights_early(own_weights + 4 * chunk);
  const int parts = RowParts(arguments, row).parts;
  wait_for_inputs();

  const int team = threadIdx.x / kVectors;
  const int vector = threadIdx.x % kVectors;
  MergedColumns own;
  own.add<T>(arguments, row, head, vector, team, kTeams, parts);
  auto* own_sums = reinterpret_cast<float4*>(team_sums[team]) + 2 * vector;
  own_sums[0] = {own.sums[0], own.sums[1], own.sums[2], own.sums[3]};
  own_sums[1] = {own.sums[4], own.sums[5], own.sums[6], own.sums[7]};
  if (vector == 0) team_weights[team] = {own.largest, own.weight};
  __syncthreads();
  float largest = kNoScore;
#pragma unroll
  for (const float2 each : team_weights) largest = fmaxf(largest, each.x);
  float2 pair = {};
  float total = 0;
#pragma unroll
  for (int index = 0; index < kTeams; ++index) {
    const float share = fast_exp2(team_weights[index].x - largest);
    const float2 sums = reinterpret_cast<const float2*>(team_sums[index])[threadIdx.x];
    pair = {pair.x + share * sums.x, pair.y + share * sums.y};
    total += share * team_weights[index].y;
  }
  const float scale = total == 0 ? 0 : __fdividef(1, total);
  merged[threadIdx.x] = pack_pair<T>(pair.x * scale, pair.y * scale);
  __syncthreads();

  // Every row of the MMA is the same one.
  float chains[4][4] = {};
#pragma unroll
  for (int chunk = 0; chunk < kVectors / 4; ++chunk) {
    const uint4 by = reinterpret_cast<const uint4*>(merged)[4 * chunk + lane_index() % 4];
    multiply_add<T>(chains[chunk % 2 * 2], {by.x, by.x, by.y, by.y}, weights[chunk].x, weights[chunk].y);
    multiply_add<T>(chains[chunk % 2 * 2 + 1], {by.z, by.z, by.w, by.w}, weights[chunk].z, weights[chunk].w);
  }
  if (lane_index() >= 4 || first_output >= outputs) return;
  const auto sum = [&](int index) { return chains[0][index] + chains[1][index] + chains[2][index] + chains[3][index]; };
  reinterpret_cast<uint32_t*>(arguments.to.head<T>(row, head) + first_output)[lane_index()] =
      pack_pair<T>(sum(0), sum(1));
}

}  // namespace

void attend_few_rows(Launcher& launcher, const WideCall& call, const LatentLayer& layer, const Rows& output) {
  const int most_parts = std::max(1, launcher.limits().multiprocessors / output.count);
  const HeadRows to{output.data, output.width, layer.head_value_dim()};
  const Arguments arguments{call, most_parts, packed_of(*layer.value_ups.front()).weights,
                            head_bytes_of(layer.value_ups), to};
  with_type(call.type, [&]<typename T>(T) {
    launcher.launch(
        attend_few_kernel<T>,
        {dim3(most_parts, output.count), kThreads, kMaxCopyStages * Ring::kStageBytes + kWarps * Ring::kWarpScoreBytes},
        arguments);
    launcher.launch(finish_few_kernel<T>,
                    {dim3(ceil_div(to.head_stride, kBlockOutputs), layer.query_heads, output.count), kThreads},
                    arguments);
  });
}

}  // namespace tailrace::cuda
