// A block takes one value head of one prompt through its chunks. Everything is transposed, so that a warp has 16
// columns of S, D and O as the rows of its MMAs: each result is the next product's operand without leaving registers.
//
// Each kernel path gives the `Products`, which are these functions of a warp:
//  - publish(): makes this thread's finished copies fit to multiply by, after the next barrier;
//  - recall(recalled, outputs, state, keys, queries): S^T K^T and S^T Q^T;
//  - mix(sums, operands, box): adds the operands times the transpose of a lower triangular matrix;
//  - start_update(state, operands, keys) and finish_update(state, operands): adds the operands times K.
#pragma once

#include "cuda/delta_net/heads.cuh"

namespace tailrace::cuda::walk {

inline constexpr int kWarps = kDeltaNetDim / 16;
inline constexpr int kThreads = kWarps * kWarpLanes;
inline constexpr int kRowVectors = kDeltaNetDim / kVectorValues;
/// A tile is two boxes side by side, as wgmma wants them.
inline constexpr int kLineBytes = 128;
inline constexpr int kBoxBytes = kChunkTokens * kLineBytes;
inline constexpr int kTileBytes = 2 * kBoxBytes;
/// A thread moves one vector of every kTurnRows-th row.
inline constexpr int kTurnRows = kThreads / kRowVectors;
inline constexpr int kTurns = kChunkTokens / kTurnRows;
inline constexpr int kTokenSteps = kChunkTokens / 16;
inline constexpr int kKeySteps = kDeltaNetDim / 16;
static_assert(2 * kChunkTokens == kDeltaNetDim, "A row of T and one of P are as long as a head.");

/// The next chunk arrives while the state takes this one's keys, so those have two tiles. It all fits Ada's 99 KB.
enum Tile { kQueries, kValues, kMixers, kOutputs, kKeys, kTiles = kKeys + 2 };
inline constexpr int kSharedBytes = kTiles * kTileBytes + 2 * kChunkTokens * sizeof(float2);

using TokenSums = float[kChunkTokens / 8][4];
using StateSums = float[kDeltaNetDim / 8][4];
using TokenOperands = uint4[kTokenSteps];

__device__ __forceinline__ int tile_offset(int row, int vector) {
  return vector / 8 * kBoxBytes + swizzled_offset<kLineBytes>(row, vector % 8);
}

/// What a lane gives `load_matrices` for 16 rows by 16 columns of a tile, with the columns' halves as neighbours.
__device__ __forceinline__ int square_offset(int row_step, int column_step) {
  const int lane = lane_index();
  return 16 * row_step * kLineBytes + column_step / 4 * kBoxBytes +
         swizzled_offset<kLineBytes>(lane / 16 * 8 + lane % 8, column_step % 4 * 2 + lane / 8 % 2);
}

/// Sixteen columns of sums as A operands.
template <typename T, int kSteps>
__device__ __forceinline__ void pack_operands(const float (&sums)[2 * kSteps][4], uint4 (&operands)[kSteps]) {
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const uint2 low = pack_quad<T>(bits_as<float4>(sums[2 * step]));
    const uint2 high = pack_quad<T>(bits_as<float4>(sums[2 * step + 1]));
    operands[step] = {low.x, low.y, high.x, high.y};
  }
}

/// By a decay of each token.
__device__ __forceinline__ void scale_tokens(TokenSums& sums, const float2* decays, float float2::*which) {
#pragma unroll
  for (int index = 0; index < kChunkTokens / 2; ++index) {
    sums[index / 4][index % 4] *= decays[index / 4 * 8 + lane_index() % 4 * 2 + index % 2].*which;
  }
}

/// Transposes a warp's 8 x 8 matrix, and writes it as rows 8 * `eighth` on of a tile's vector.
__device__ __forceinline__ void store_transposed(uint32_t tile, int eighth, int vector, uint32_t pair) {
  const int lane = lane_index();
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  asm volatile(
      "st.shared.u32 [%0], %1;" ::"r"(tile + 8 * eighth * kLineBytes + tile_offset(lane / 4, vector) + lane % 4 * 4),
      "r"(pair)
      : "memory");
}

struct State {
  StateSums sums = {};

  /// Calls `visit` with each pair of sums, and its place in a stored matrix.
  template <typename Visit>
  __device__ __forceinline__ void each_pair(float* matrix, Visit visit) {
    const int lane = lane_index();
    float* own = matrix + state_index(lane % 4 * 2, threadIdx.x / kWarpLanes * 16 + lane / 4);
#pragma unroll
    for (int step = 0; step < kKeySteps; ++step) {
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        float* two = sums[2 * step + pair / 2] + pair % 2 * 2;
        visit(two[0], two[1], *reinterpret_cast<float2*>(own + state_index(16 * step + pair / 2 * 8, pair % 2 * 8)));
      }
    }
  }

  __device__ __forceinline__ void load(float* matrix) {
    each_pair(matrix, [](float& low, float& high, float2 stored) {
      low = stored.x;
      high = stored.y;
    });
  }

  __device__ __forceinline__ void store(float* matrix) {
    each_pair(matrix, [](float low, float high, float2& stored) { stored = {low, high}; });
  }
};

/// Moves a head's rows between a chunk's tiles and global memory.
template <typename T>
struct Mover {
  const DeltaNetCall& call;
  uint32_t tiles;
  int start;
  int length;
  /// Of the sequence's token 0, if the step had it.
  int first_row;
  int vector = threadIdx.x % kRowVectors;
  int own_row = threadIdx.x / kRowVectors;

  __device__ uint32_t tile(int which) const { return tiles + which * kTileBytes; }
  __device__ uint32_t in_tile(int which, int turn) const {
    return tile(which) + turn * kTurnRows * kLineBytes + tile_offset(own_row, vector);
  }
  __device__ bool has(int token) const { return token >= start && token < length; }
  __device__ uint4* at(const Rows& rows, int token, int head) const {
    return reinterpret_cast<uint4*>(static_cast<T*>(rows.data) +
                                    static_cast<ptrdiff_t>(first_row + token) * rows.width) +
           head * kRowVectors + vector;
  }

  __device__ __forceinline__ void fetch(int which, const Rows& rows, int first, int head) const {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const int token = first + turn * kTurnRows + own_row;
      copy_async_or_zero(in_tile(which, turn), at(rows, has(token) ? token : start, head), has(token));
    }
  }

  __device__ __forceinline__ void fetch_keys(int first) const {
    fetch(kKeys + first / kChunkTokens % 2, call.scratch.queries_and_keys, first,
          blockIdx.x / call.states.shape.group * 2 + 1);
  }

  __device__ __forceinline__ void fetch_rest(int first) const {
    fetch(kQueries, call.scratch.queries_and_keys, first, blockIdx.x / call.states.shape.group * 2);
    fetch(kValues, call.output, first, blockIdx.x);
    fetch(kMixers, call.scratch.mixers, first, blockIdx.x);
    commit_copies();
  }

  /// Brings the rest into L2, since its copies will have little time.
  __device__ __forceinline__ void prefetch_rest(int first) const {
    const int token = first + own_row + vector % kTurns * kTurnRows;
    if (!has(token) || vector % 8 >= kTurns) return;
    prefetch_to_l2(at(call.scratch.queries_and_keys, token, blockIdx.x / call.states.shape.group * 2));
    prefetch_to_l2(at(call.output, token, blockIdx.x));
    prefetch_to_l2(at(call.scratch.mixers, token, blockIdx.x));
  }

  __device__ __forceinline__ float2 decays(int first) const {
    const int token = first + threadIdx.x;
    if (threadIdx.x >= kChunkTokens || !has(token)) return {};
    return *reinterpret_cast<const float2*>(element_at<float>(call.scratch.decays, first_row + token, 2 * blockIdx.x));
  }

  __device__ __forceinline__ void load_gates(int first, uint4 (&z)[kTurns]) const {
    const int head = call.states.shape.channels() / kDeltaNetDim + blockIdx.x;
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const int token = first + turn * kTurnRows + own_row;
      z[turn] = has(token) ? __ldcs(at(call.qkvz, token, head)) : uint4{};
    }
  }

  /// Normalises and gates the outputs.
  __device__ __forceinline__ void write(int first, const uint4 (&z)[kTurns]) const {
    const float4 weights[2] = {__ldg(call.norm + 2 * vector), __ldg(call.norm + 2 * vector + 1)};
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const uint4 raw = load_shared(in_tile(kOutputs, turn));
      const float4 low = unpack_quad<T>({raw.x, raw.y});
      const float4 high = unpack_quad<T>({raw.z, raw.w});
      float squares = dot(low, low, dot(high, high, 0));
#pragma unroll
      for (int distance = 1; distance < kRowVectors; distance *= 2) {
        squares += __shfl_xor_sync(kAllLanes, squares, distance);
      }
      const float scale = output_scale(squares, call.layer.epsilon);
      const uint2 left = pack_quad<T>(low * scale * weights[0] * silu(unpack_quad<T>({z[turn].x, z[turn].y})));
      const uint2 right = pack_quad<T>(high * scale * weights[1] * silu(unpack_quad<T>({z[turn].z, z[turn].w})));
      const int token = first + turn * kTurnRows + own_row;
      if (has(token)) *at(call.output, token, blockIdx.x) = {left.x, left.y, right.x, right.y};
    }
  }
};

/// Leaves O in its tile, and g_last D in `operands`.
template <typename T, typename Products>
__device__ __forceinline__ void find_deltas(const State& state, const Mover<T>& mover, uint32_t keys,
                                            const float2* decays, TokenOperands& operands) {
  const int warp = warp_index();
  TokenSums missing = {};
  TokenSums outputs = {};
  Products::recall(missing, outputs, state.sums, keys, mover.tile(kQueries));
  scale_tokens(missing, decays, &float2::x);
  scale_tokens(outputs, decays, &float2::x);
#pragma unroll
  for (int step = 0; step < kTokenSteps; ++step) {
    const uint4 values = load_matrices_transposed(mover.tile(kValues) + square_offset(step, warp));
    const auto less_recalled = [&](uint2 given, int tile) {
      return pack_quad<T>(unpack_quad<T>(given) + bits_as<float4>(missing[tile]) * -1.0F);
    };
    const uint2 low = less_recalled({values.x, values.y}, 2 * step);
    const uint2 high = less_recalled({values.z, values.w}, 2 * step + 1);
    operands[step] = {low.x, low.y, high.x, high.y};
  }
  TokenSums deltas = {};
  Products::mix(deltas, operands, mover.tile(kMixers));
  pack_operands<T>(deltas, operands);
  Products::mix(outputs, operands, mover.tile(kMixers) + kBoxBytes);
#pragma unroll
  for (int pair = 0; pair < kChunkTokens / 4; ++pair) {
    const float* two = outputs[pair / 2] + pair % 2 * 2;
    store_transposed(mover.tile(kOutputs), pair / 2, 2 * warp + pair % 2, pack_pair<T>(two[0], two[1]));
  }
  scale_tokens(deltas, decays, &float2::y);
  pack_operands<T>(deltas, operands);
}

template <typename T, typename Products>
__global__ void __launch_bounds__(kThreads, 1) walk_kernel(const __grid_constant__ DeltaNetCall call) {
  extern __shared__ __align__(1024) std::byte shared[];
  let_next_kernel_start();
  const BatchSequence& sequence = call.batch.sequences[call.batch.decode_count + blockIdx.y];
  const int start = sequence.length - sequence.rows;
  const Mover<T> mover{call, shared_address(shared), start, sequence.length, sequence.first_row - start};
  const auto matrix = [&](int state) { return call.states.matrix(state, call.layer.layer, blockIdx.x); };
  const auto decays_of = [&](int first) {
    return reinterpret_cast<float2*>(shared + kTiles * kTileBytes) + first % (2 * kChunkTokens);
  };
  const int snapshots[2] = {sequence.states.snapshots[0].tokens, sequence.states.snapshots[1].tokens};
  State state;
  const auto store = [&](int which, int tokens) {
    state.store(matrix(which));
    if (threadIdx.x == 0) call.states.folded_tokens(which, call.layer.layer, blockIdx.x) = tokens;
  };
  wait_for_inputs();
  if (start > 0) state.load(matrix(sequence.states.source));
  int first = start / kChunkTokens * kChunkTokens;
  mover.fetch_keys(first);
  mover.fetch_rest(first);
  float2 own_decays = mover.decays(first);
#pragma unroll 1
  for (; first < mover.length; first += kChunkTokens) {
    const int next = first + kChunkTokens;
    const uint32_t keys = mover.tile(kKeys + first / kChunkTokens % 2);
    if (threadIdx.x < kChunkTokens) decays_of(first)[threadIdx.x] = own_decays;
    wait_for_copies<0>();
    Products::publish();
    __syncthreads();
    if (next < mover.length) mover.fetch_keys(next);
    mover.prefetch_rest(next);
    own_decays = mover.decays(next);
    uint4 z[kTurns];
    mover.load_gates(first, z);
    TokenOperands decayed;
    find_deltas<T, Products>(state, mover, keys, decays_of(first), decayed);
    __syncthreads();
    if (next < mover.length) mover.fetch_rest(next);
    const float decay = decays_of(first)[min(mover.length, next) - 1 - first].x;
#pragma unroll
    for (int index = 0; index < kDeltaNetDim / 2; ++index) state.sums[index / 4][index % 4] *= decay;
    Products::start_update(state.sums, decayed, keys);
    mover.write(first, z);
    Products::finish_update(state.sums, decayed);
    if (next == snapshots[0] || next == snapshots[1]) {
#pragma unroll 1
      for (const Snapshot& snapshot : sequence.states.snapshots) {
        if (snapshot.tokens == next) store(snapshot.state, next);
      }
    }
  }
  store(sequence.states.state, mover.length);
}

template <template <typename> typename Products>
void launch(Launcher& launcher, const DeltaNetCall& call) {
  const dim3 blocks(call.states.shape.value_heads(), call.batch.sequence_count - call.batch.decode_count);
  with_type(call.qkvz.type, [&]<typename T>(T) {
    launcher.launch(walk_kernel<T, Products<T>>, {blocks, kThreads, kSharedBytes}, call);
  });
}

}  // namespace tailrace::cuda::walk
