// The gated delta net, token by token. A block takes one value head of one sequence, and keeps its matrix in registers
// from before the new rows exist. So a decode step is one launch, which reads and writes each state once.
//
// Tokens go in tiles. A warp filters each token's inputs, then all warps go through the tile in order, and then a warp
// normalises and gates each token's output.
#include "cuda/delta_net/heads.cuh"

namespace tailrace::cuda {
namespace {

constexpr int kDim = kDeltaNetDim;
constexpr int kQuads = kDim / 4;
/// These many lanes share a column of the matrix.
constexpr int kColumnLanes = 4;
constexpr int kOwnQuads = kQuads / kColumnLanes;
constexpr int kThreads = kDim * kColumnLanes;
constexpr int kTileTokens = kThreads / kWarpLanes;
constexpr int kSaveThreads = 256;

struct Shared {
  /// [kind, channel of a quad, quad]: a channel's taps.
  float4 filter[kHeadKinds][4][kQuads];
  /// A token's output replaces its value.
  float4 tokens[kTileTokens][kHeadKinds][kQuads];
  float beta[kTileTokens];
  float decay[kTileTokens];
  alignas(BatchSequence) std::byte sequence[sizeof(BatchSequence)];
};

__device__ int own_channel(const DeltaNetShape& shape, int kind) {
  return first_channel(shape, kind, kind == kValueHead ? blockIdx.x : blockIdx.x / shape.group);
}

/// By one warp.
template <typename T>
__device__ __forceinline__ void stage_token(const DeltaNetCall& call, const DeltaNetInputs<T>& inputs, int token,
                                            int place, Shared& shared) {
  const DeltaNetShape& shape = call.states.shape;
  const int lane = lane_index();
  const float gate = inputs.at(token, shape.channels() + lane % 2 * shape.value_heads() + blockIdx.x);
  uint2 raw[kHeadKinds][kFilterTaps];
#pragma unroll
  for (int tap = 0; tap < kFilterTaps; ++tap) {
    const T* channels = inputs.channels(token + 1 + tap - kFilterTaps);
#pragma unroll
    for (int kind = 0; kind < kHeadKinds; ++kind) {
      raw[kind][tap] =
          channels == nullptr ? uint2{} : reinterpret_cast<const uint2*>(channels + own_channel(shape, kind))[lane];
    }
  }
#pragma unroll
  for (int kind = 0; kind < kHeadKinds; ++kind) {
    float4 taps[kFilterTaps];
#pragma unroll
    for (int tap = 0; tap < kFilterTaps; ++tap) taps[tap] = unpack_quad<T>(raw[kind][tap]);
    const auto& filter = shared.filter[kind];
    shared.tokens[place][kind][lane] =
        filter_quad(taps, {filter[0][lane], filter[1][lane], filter[2][lane], filter[3][lane]}, kind != kValueHead);
  }
  const int head = call.layer.whole_head(shape, blockIdx.x);
  const bool is_folded = inputs.is_folded(token);
  if (lane == 0) shared.beta[place] = is_folded ? 0 : delta_beta(gate);
  if (lane == 1) shared.decay[place] = is_folded ? 1 : delta_decay(gate, call.a_log[head], call.dt_bias[head]);
}

/// A thread's part of one column of the matrix. By `state_index`, neighbouring threads' quads lie together.
struct Column {
  float4 quads[kOwnQuads] = {};

  __device__ __forceinline__ void load(const float* matrix) {
#pragma unroll
    for (int own = 0; own < kOwnQuads; ++own)
      quads[own] = __ldcs(reinterpret_cast<const float4*>(matrix) + own * kThreads + threadIdx.x);
  }

  __device__ __forceinline__ void store(float* matrix) const {
#pragma unroll
    for (int own = 0; own < kOwnQuads; ++own)
      reinterpret_cast<float4*>(matrix)[own * kThreads + threadIdx.x] = quads[own];
  }

  __device__ __forceinline__ float times(const float4* vector) const {
    float sums[2] = {};
#pragma unroll
    for (int own = 0; own < kOwnQuads; ++own)
      sums[own % 2] = dot(quads[own], vector[own * kColumnLanes], sums[own % 2]);
    float sum = sums[0] + sums[1];
    sum += __shfl_xor_sync(kAllLanes, sum, 1);
    return sum + __shfl_xor_sync(kAllLanes, sum, 2);
  }

  __device__ __forceinline__ void take(Shared& shared, int place) {
    const int part = threadIdx.x % kColumnLanes;
    const float4* key = shared.tokens[place][kKeyHead] + part;
    float& value = reinterpret_cast<float*>(shared.tokens[place][kValueHead])[threadIdx.x / kColumnLanes];
    const float decay = shared.decay[place];
    const float given = value;
    const float delta = shared.beta[place] * fmaf(-decay, times(key), given);
    const auto next = [&](float entry, float of_key) { return fmaf(of_key, delta, __fmul_rn(entry, decay)); };
#pragma unroll
    for (int own = 0; own < kOwnQuads; ++own) {
      const float4 keys = key[own * kColumnLanes];
      const float4 old = quads[own];
      quads[own] = {next(old.x, keys.x), next(old.y, keys.y), next(old.z, keys.z), next(old.w, keys.w)};
    }
    const float output = times(shared.tokens[place][kQueryHead] + part);
    __syncwarp();
    if (part == 0) value = output;
  }
};

template <typename T>
__device__ uint2* output_of(const DeltaNetCall& call, size_t row) {
  return reinterpret_cast<uint2*>(static_cast<T*>(call.output.data) + row * call.output.width) + blockIdx.x * kQuads +
         lane_index();
}

/// By one warp.
template <typename T>
__device__ __forceinline__ void write_token(const DeltaNetCall& call, const DeltaNetInputs<T>& inputs, int token,
                                            float4 values) {
  const auto* z = reinterpret_cast<const uint2*>(inputs.channels(token) + call.states.shape.channels());
  const float4 gate = unpack_quad<T>(z[blockIdx.x * kQuads + lane_index()]);
  const float scale = output_scale(warp_sum(dot(values, values, 0)), call.layer.epsilon);
  *output_of<T>(call, inputs.row_of(token)) = pack_quad<T>(values * scale * call.norm[lane_index()] * silu(gate));
}

/// The ring's columns that are this block's to write. The first block of a key head has its queries and keys.
template <typename T>
__device__ void save_own_columns(const DeltaNetInputs<T>& inputs) {
  const DeltaNetShape& shape = inputs.pool.shape;
  const int kind = threadIdx.x / kDim;
  const int index = threadIdx.x % kDim;
  if (kind == kHeadKinds ? index >= 2 : kind != kValueHead && blockIdx.x % shape.group != 0) return;
  inputs.save_all(true, kind == kHeadKinds ? shape.channels() + index * shape.value_heads() + blockIdx.x
                                           : own_channel(shape, kind) + index);
}

template <typename T>
__global__ void __launch_bounds__(kThreads, 2) recurrent_kernel(const __grid_constant__ DeltaNetCall call) {
  __shared__ Shared shared;
  const StatePool& states = call.states;
  const DeltaNetLayer& layer = call.layer;
  // Prompts come last, and take longest.
  const int index = gridDim.y - 1 - blockIdx.y;
  const bool decodes = index < call.batch.decode_count;
  let_next_kernel_start();
  auto& sequence = reinterpret_cast<BatchSequence&>(shared.sequence);
  if (threadIdx.x == 0) sequence = call.batch.sequences[index];
  if (const int kind = threadIdx.x / kDim; kind < kHeadKinds) {
    const int channel = layer.whole_channel(states.shape, own_channel(states.shape, kind)) + threadIdx.x % kDim;
    shared.filter[kind][threadIdx.x % 4][threadIdx.x % kDim / 4] = call.filter[channel];
  }
  __syncthreads();
  const DeltaNetInputs<T> inputs{call.qkvz, call.gates, states, layer, sequence};
  const int warp = warp_index();
  const int length = sequence.length;
  Column column;
  if (inputs.start() > 0) column.load(states.matrix(sequence.states.source, layer.layer, blockIdx.x));
  wait_for_inputs();
  if (length == 0) {
    if (warp < sequence.rows) *output_of<T>(call, sequence.first_row + warp) = {};
    return;
  }

  const int last_kept = decodes ? inputs.start() : length - 1;
  for (int first = inputs.first(); first < length; first += kTileTokens) {
    const int own = first + warp;
    if (own < length) stage_token(call, inputs, own, warp, shared);
    if (!decodes && own + kTileTokens < length && lane_index() < 2 * (kHeadKinds + 1)) {
      const int kind = lane_index() / 2;
      const int channel =
          kind < kHeadKinds ? own_channel(states.shape, kind) : states.shape.channels() + blockIdx.x * kDim;
      prefetch_to_l2(inputs.channels(own + kTileTokens) + channel + lane_index() % 2 * kDim / 2);
    }
    __syncthreads();
#pragma unroll 1
    for (int token = first; token < min(length, first + kTileTokens); ++token) {
      column.take(shared, token - first);
      if (token == last_kept) column.store(states.matrix(sequence.states.state, layer.layer, blockIdx.x));
      if ((token + 1) % kPageTokens != 0) continue;
#pragma unroll 1
      for (const Snapshot& snapshot : sequence.states.snapshots) {
        if (snapshot.tokens == token + 1) column.store(states.matrix(snapshot.state, layer.layer, blockIdx.x));
      }
    }
    __syncthreads();
    if (own >= inputs.start() && own < length)
      write_token(call, inputs, own, shared.tokens[warp][kValueHead][lane_index()]);
  }
  if (decodes) save_own_columns(inputs);
}

template <typename T>
__global__ void __launch_bounds__(kSaveThreads) save_inputs_kernel(const __grid_constant__ DeltaNetCall call) {
  let_next_kernel_start();
  wait_for_inputs();
  const BatchSequence& sequence = call.batch.sequences[call.batch.decode_count + blockIdx.y];
  const int column = blockIdx.x * kSaveThreads + threadIdx.x;
  if (column >= call.states.ring_columns()) return;
  DeltaNetInputs<T>{call.qkvz, call.gates, call.states, call.layer, sequence}.save_all(false, column);
}

}  // namespace

void run_recurrently(Launcher& launcher, const DeltaNetCall& call, int sequences) {
  with_type(call.qkvz.type, [&]<typename T>(T) {
    launcher.launch(recurrent_kernel<T>, {dim3(call.states.shape.value_heads(), sequences), kThreads}, call);
  });
}

void save_prompt_inputs(Launcher& launcher, const DeltaNetCall& call) {
  const dim3 blocks(ceil_div(call.states.ring_columns(), kSaveThreads),
                    call.batch.sequence_count - call.batch.decode_count);
  with_type(call.qkvz.type, [&]<typename T>(T) {
    launcher.launch(save_inputs_kernel<T>, {blocks, kSaveThreads}, call);
  });
}

}  // namespace tailrace::cuda
