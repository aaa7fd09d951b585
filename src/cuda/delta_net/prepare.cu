// The part of a chunk that needs no state. A block takes one chunk of one key head, with its value heads.
#include "cuda/delta_net/heads.cuh"

namespace tailrace::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpLanes;
constexpr int kWarpTokens = kChunkTokens / kWarps;
constexpr int kRowBytes = 2 * kDeltaNetDim;
/// A thread solves for one column of T, so this many value heads go at once.
constexpr int kTurnHeads = kThreads / kChunkTokens;
constexpr int kProductStride = kChunkTokens + 8;

struct Shared {
  union {
    /// The queries and the keys, swizzled.
    std::byte tiles[2][kChunkTokens * kRowBytes];
    /// Then their products with the keys.
    float products[2][kChunkTokens][kProductStride];
  };
  /// beta, and G to base 2.
  float2 gates[kTurnHeads][kChunkTokens];
  alignas(BatchSequence) std::byte sequence[sizeof(BatchSequence)];
  int first_token;
};

/// A prompt has at most two chunks more than its rows would fill, so this leaves each enough blocks.
__host__ __device__ int first_block(const Batch& batch, int sequence, int first_row) {
  return (first_row - batch.decode_count) / kChunkTokens + 2 * (sequence - batch.decode_count);
}

/// Sets the block's sequence and its chunk's first token. False if the block has none.
__device__ bool find_chunk(const Batch& batch, Shared& shared) {
  bool found = false;
  for (int index = batch.decode_count + threadIdx.x; index < batch.sequence_count; index += kThreads) {
    const BatchSequence& sequence = batch.sequences[index];
    const int chunk = static_cast<int>(blockIdx.y) - first_block(batch, index, sequence.first_row);
    const int first_token = ((sequence.length - sequence.rows) / kChunkTokens + chunk) * kChunkTokens;
    if (chunk < 0 || first_token >= sequence.length) continue;
    found = true;
    reinterpret_cast<BatchSequence&>(shared.sequence) = sequence;
    shared.first_token = first_token;
  }
  return __syncthreads_or(found) != 0;
}

/// The chunk's tokens that this step has. The others count as keys of zero that do not decay.
template <typename T>
struct Chunk {
  const DeltaNetCall& call;
  DeltaNetInputs<T> inputs;
  int first_token;
  int begin = max(inputs.start() - first_token, 0);
  int end = min(inputs.sequence.length - first_token, kChunkTokens);
  int first_row = inputs.sequence.first_row + first_token - inputs.start();

  __device__ bool has(int place) const { return place >= begin && place < end; }
  template <typename Value>
  __device__ Value* at(const Rows& rows, int place, int column) const {
    return static_cast<Value*>(rows.data) + static_cast<ptrdiff_t>(first_row + place) * rows.width + column;
  }
};

/// Four channels of a token, from their inputs by tap and their weights by channel. With a whole warp on one head.
__device__ __forceinline__ float4 filter_quad(const float4* inputs, const float4 (&weights)[4], bool to_length_one) {
  static_assert(kFilterTaps == 4 && kDeltaNetDim == 4 * kWarpLanes);
  const auto channel = [&](int index, float float4::*own) {
    return dot(weights[index], {inputs[0].*own, inputs[1].*own, inputs[2].*own, inputs[3].*own}, 0);
  };
  const float4 values =
      silu(float4{channel(0, &float4::x), channel(1, &float4::y), channel(2, &float4::z), channel(3, &float4::w)});
  return to_length_one ? values * rsqrtf(warp_sum(dot(values, values, 0)) + kLengthEpsilon) : values;
}

/// By each warp, for its own tokens.
template <typename T>
__device__ __forceinline__ void filter_head(const Chunk<T>& chunk, int kind, int head, Shared& shared) {
  const DeltaNetCall& call = chunk.call;
  const int lane = lane_index();
  const int first_place = warp_index() * kWarpTokens;
  const int channel = first_channel(call.states.shape, kind, head) + 4 * lane;
  uint2 raw[kWarpTokens + kFilterTaps - 1];
#pragma unroll
  for (int index = 0; index < kWarpTokens + kFilterTaps - 1; ++index) {
    const int place = first_place + index + 1 - kFilterTaps;
    const T* channels = nullptr;
    if (chunk.has(place)) {
      channels = chunk.template at<T>(call.qkvz, place, 0);
    } else if (place < chunk.begin && place > chunk.begin - kFilterTaps) {
      channels = chunk.inputs.channels(chunk.first_token + place);
    }
    raw[index] = channels == nullptr ? uint2{} : *reinterpret_cast<const uint2*>(channels + channel);
  }
  float4 weights[4];
#pragma unroll
  for (int index = 0; index < 4; ++index) {
    weights[index] = __ldg(call.filter + call.layer.whole_channel(call.states.shape, channel) + index);
  }
  float4 taps[kWarpTokens + kFilterTaps - 1];
#pragma unroll
  for (int index = 0; index < kWarpTokens + kFilterTaps - 1; ++index) taps[index] = unpack_quad<T>(raw[index]);
  const Rows& target = kind == kValueHead ? call.output : call.scratch.queries_and_keys;
  const int column = (kind == kValueHead ? head : 2 * head + kind) * kDeltaNetDim + 4 * lane;
#pragma unroll
  for (int index = 0; index < kWarpTokens; ++index) {
    const int place = first_place + index;
    const uint2 quad = pack_quad<T>(filter_quad(taps + index, weights, kind != kValueHead));
    if (chunk.has(place)) *reinterpret_cast<uint2*>(chunk.template at<T>(target, place, column)) = quad;
    if (kind == kValueHead) continue;
    *reinterpret_cast<uint2*>(shared.tiles[kind] + swizzled_offset<kRowBytes>(place, lane / 2) + lane % 2 * 8) =
        chunk.has(place) ? quad : uint2{};
  }
}

/// A warp takes 16 rows of one product, up to the diagonal.
template <typename T>
__device__ __forceinline__ void multiply_by_keys(Shared& shared) {
  const int lane = lane_index();
  const int kind = warp_index() / 4;
  // Warps that share a scheduler get a long band and a short one.
  const int band = kind == 0 ? warp_index() : kWarps - 1 - warp_index();
  float sums[kChunkTokens / 8][4] = {};
#pragma unroll
  for (int step = 0; step < kDeltaNetDim / 16; ++step) {
    const uint4 rows = load_matrices(shared_address(shared.tiles[kind]) +
                                     swizzled_offset<kRowBytes>(16 * band + lane % 16, 2 * step + lane / 16));
#pragma unroll
    for (int other = 0; other < kChunkTokens / 16; ++other) {
      if (other > band) continue;
      const uint4 keys =
          load_matrices(shared_address(shared.tiles[kKeyHead]) +
                        swizzled_offset<kRowBytes>(16 * other + lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2));
      multiply_add<T>(sums[2 * other], rows, keys.x, keys.y);
      multiply_add<T>(sums[2 * other + 1], rows, keys.z, keys.w);
    }
  }
  __syncthreads();
#pragma unroll
  for (int tile = 0; tile < kChunkTokens / 8; ++tile) {
    float* entry = &shared.products[kind][16 * band + lane / 4][8 * tile + lane % 4 * 2];
    *reinterpret_cast<float2*>(entry) = {sums[tile][0], sums[tile][1]};
    *reinterpret_cast<float2*>(entry + 8 * kProductStride) = {sums[tile][2], sums[tile][3]};
  }
}

/// By one warp, whose lanes take two tokens each.
template <typename T>
__device__ __forceinline__ void sum_gates(const Chunk<T>& chunk, int head, float2* gates) {
  const DeltaNetCall& call = chunk.call;
  const DeltaNetShape& shape = call.states.shape;
  const int whole = call.layer.whole_head(shape, head);
  const int lane = lane_index();
  float2 own[2] = {};
#pragma unroll
  for (int index = 0; index < 2; ++index) {
    if (!chunk.has(2 * lane + index)) continue;
    const T* row = chunk.template at<T>(call.gates, 2 * lane + index, 0);
    const float a = row[call.layer.gate_column(shape, shape.value_heads() + head)];
    // Nothing is left after such a decay, and a larger term would drown the others in the sum.
    own[index] = {delta_beta(row[call.layer.gate_column(shape, head)]),
                  max(kLog2E * delta_log_decay(a, call.a_log[whole], call.dt_bias[whole]), -64.0F)};
  }
  float sum = own[0].y + own[1].y;
#pragma unroll
  for (int distance = 1; distance < kWarpLanes; distance *= 2) {
    const float before = __shfl_up_sync(kAllLanes, sum, distance);
    if (lane >= distance) sum += before;
  }
  const float total = __shfl_sync(kAllLanes, sum, kWarpLanes - 1);
  own[0].y = sum - own[1].y;
  own[1].y = sum;
#pragma unroll
  for (int index = 0; index < 2; ++index) {
    gates[2 * lane + index] = own[index];
    if (!chunk.has(2 * lane + index)) continue;
    *reinterpret_cast<float2*>(chunk.template at<float>(call.scratch.decays, 2 * lane + index, 2 * head)) = {
        fast_exp2(own[index].y), fast_exp2(total - own[index].y)};
  }
}

/// One thread's column of T, by forward substitution, and of P.
template <typename T>
__device__ __forceinline__ void write_mixers(const Chunk<T>& chunk, int head, const float2* gates,
                                             const Shared& shared) {
  const int column = threadIdx.x % kChunkTokens;
  const float2 own = gates[column];
  const Rows& mixers = chunk.call.scratch.mixers;
  T* target = chunk.template at<T>(mixers, 0, 2 * head * kChunkTokens + column);
  float4 solved[kChunkTokens / 4] = {};
#pragma unroll
  for (int row = 0; row < kChunkTokens; ++row, target += mixers.width) {
    const auto* keys = reinterpret_cast<const float4*>(shared.products[kKeyHead][row]);
    float sums[2] = {};
#pragma unroll
    for (int quad = 0; 4 * quad < row; ++quad) sums[quad % 2] = dot(keys[quad], solved[quad], sums[quad % 2]);
    const float2 gate = gates[row];
    const float entry = row == column ? own.x : -gate.x * (sums[0] + sums[1]);
    float4& quad = solved[row / 4];
    (row % 4 == 0 ? quad.x : row % 4 == 1 ? quad.y : row % 4 == 2 ? quad.z : quad.w) = entry;
    const float decay = row >= column ? fast_exp2(gate.y - own.y) : 0;
    const T of_values = entry * decay;
    const T of_deltas = shared.products[kQueryHead][row][column] * decay;
    if (chunk.has(row)) {
      target[0] = of_values;
      target[kChunkTokens] = of_deltas;
    }
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads, 2) prepare_kernel(const __grid_constant__ DeltaNetCall call) {
  __shared__ __align__(128) Shared shared;
  let_next_kernel_start();
  const bool has_chunk = find_chunk(call.batch, shared);
  wait_for_inputs();
  if (!has_chunk) return;
  const Chunk<T> chunk{
      call,
      {call.qkvz, call.gates, call.states, call.layer, reinterpret_cast<const BatchSequence&>(shared.sequence)},
      shared.first_token};
  const int group = call.states.shape.group;
#pragma unroll 1
  for (int part = 0; part < 2 + group; ++part) {
    filter_head(chunk, part < 2 ? part : kValueHead, part < 2 ? blockIdx.x : blockIdx.x * group + part - 2, shared);
  }
  __syncthreads();
  multiply_by_keys<T>(shared);
  const int slot = warp_index() / 2;
#pragma unroll 1
  for (int first = 0; first < group; first += kTurnHeads) {
    const int head = blockIdx.x * group + first + slot;
    const bool has_head = first + slot < group;
    if (has_head && warp_index() % 2 == 0) sum_gates(chunk, head, shared.gates[slot]);
    __syncthreads();
    if (has_head) write_mixers(chunk, head, shared.gates[slot], shared);
    __syncthreads();
  }
}

}  // namespace

void prepare_chunks(Launcher& launcher, const DeltaNetCall& call) {
  const Batch& batch = call.batch;
  const dim3 blocks(call.states.shape.key_heads, first_block(batch, batch.sequence_count, batch.row_count));
  with_type(call.qkvz.type, [&]<typename T>(T) { launcher.launch(prepare_kernel<T>, {blocks, kThreads}, call); });
}

}  // namespace tailrace::cuda
