// A block takes one value head of one prompt through its chunks. Everything is transposed, so that a warp has 16
// columns of S, D and O as the rows of its MMAs: each result is the next product's operand without leaving registers.
#include "cuda/delta_net/heads.cuh"

namespace tailrace::cuda {
namespace {

constexpr int kWarps = kDeltaNetDim / 16;
constexpr int kThreads = kWarps * kWarpLanes;
constexpr int kRowBytes = 2 * kDeltaNetDim;
constexpr int kRowVectors = kRowBytes / 16;
constexpr int kTileBytes = kChunkTokens * kRowBytes;
/// A thread moves one vector of every kTurnRows-th row.
constexpr int kTurnRows = kThreads / kRowVectors;
constexpr int kTurns = kChunkTokens / kTurnRows;
constexpr int kTokenSteps = kChunkTokens / 16;
constexpr int kKeySteps = kDeltaNetDim / 16;
static_assert(2 * kChunkTokens == kDeltaNetDim, "A row of T and one of P are as long as a head.");

/// The next chunk arrives while the state takes this one's keys, so those have two tiles. It all fits Ada's 99 KB.
enum Tile { kQueries, kValues, kMixers, kOutputs, kKeys, kTiles = kKeys + 2 };
constexpr int kSharedBytes = kTiles * kTileBytes + 2 * kChunkTokens * sizeof(float2);

/// Two neighbouring tiles of sums, which become one A operand.
struct Square {
  float sums[2][4] = {};

  template <typename T>
  __device__ __forceinline__ uint4 operand() const {
    return {pack_pair<T>(sums[0][0], sums[0][1]), pack_pair<T>(sums[0][2], sums[0][3]),
            pack_pair<T>(sums[1][0], sums[1][1]), pack_pair<T>(sums[1][2], sums[1][3])};
  }

  template <typename T>
  __device__ __forceinline__ void add(uint4 a, uint4 b) {
    multiply_add<T>(sums[0], a, b.x, b.y);
    multiply_add<T>(sums[1], a, b.z, b.w);
  }

  /// By a decay of each of its 16 tokens.
  __device__ __forceinline__ void scale(const float2* decays, float float2::*which) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        sums[half][index] *= decays[8 * half + lane_index() % 4 * 2 + index % 2].*which;
      }
    }
  }
};

/// The address that a lane gives for 16 rows by 16 columns of a tile, with the columns' halves in neighbouring
/// registers, or with the rows' halves.
__device__ __forceinline__ uint32_t by_columns(uint32_t tile, int row_step, int column_step) {
  const int lane = lane_index();
  return tile + 16 * row_step * kRowBytes +
         swizzled_offset<kRowBytes>(lane / 16 * 8 + lane % 8, 2 * column_step + lane / 8 % 2);
}
__device__ __forceinline__ uint32_t by_rows(uint32_t tile, int row_step, int column_step) {
  const int lane = lane_index();
  return tile + 16 * row_step * kRowBytes + swizzled_offset<kRowBytes>(lane % 16, 2 * column_step + lane / 16);
}

/// Transposes a warp's 8 x 8 matrix, and writes it as rows 8 * `eighth` on of a tile's vector.
__device__ __forceinline__ void store_transposed(uint32_t tile, int eighth, int vector, uint32_t pair) {
  const int lane = lane_index();
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  asm volatile("st.shared.u32 [%0], %1;" ::"r"(tile + 8 * eighth * kRowBytes +
                                               swizzled_offset<kRowBytes>(lane / 4, vector) + lane % 4 * 4),
               "r"(pair)
               : "memory");
}

struct State {
  Square squares[kKeySteps];

  /// Calls `visit` with each pair of sums, and its place in a stored matrix.
  template <typename Visit>
  __device__ __forceinline__ void each_pair(float* matrix, Visit visit) {
    const int lane = lane_index();
    float* own = matrix + state_index(lane % 4 * 2, threadIdx.x / kWarpLanes * 16 + lane / 4);
#pragma unroll
    for (int step = 0; step < kKeySteps; ++step) {
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        float* sums = squares[step].sums[pair / 2] + pair % 2 * 2;
        visit(sums[0], sums[1], *reinterpret_cast<float2*>(own + state_index(16 * step + pair / 2 * 8, pair % 2 * 8)));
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
    return tile(which) + turn * kTurnRows * kRowBytes + swizzled_offset<kRowBytes>(own_row, vector);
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

/// Leaves O in its tile, and returns g_last D as operands.
template <typename T>
__device__ __forceinline__ void find_deltas(const State& state, const Mover<T>& mover, uint32_t keys,
                                            const float2* decays, uint4 (&decayed)[kTokenSteps]) {
  const int warp = warp_index();
  Square recalled[kTokenSteps];
  Square outputs[kTokenSteps];
#pragma unroll
  for (int step = 0; step < kKeySteps; ++step) {
    const uint4 entries = state.squares[step].operand<T>();
#pragma unroll
    for (int tokens = 0; tokens < kTokenSteps; ++tokens) {
      recalled[tokens].add<T>(entries, load_matrices(by_columns(keys, tokens, step)));
      outputs[tokens].add<T>(entries, load_matrices(by_columns(mover.tile(kQueries), tokens, step)));
    }
  }
  Square deltas[kTokenSteps];
#pragma unroll
  for (int step = 0; step < kTokenSteps; ++step) {
    const uint4 values = load_matrices_transposed(by_columns(mover.tile(kValues), step, warp));
    const uint32_t pairs[4] = {values.x, values.y, values.z, values.w};
    Square& missing = recalled[step];
    missing.scale(decays + 16 * step, &float2::x);
    outputs[step].scale(decays + 16 * step, &float2::x);
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      float* sums = missing.sums[pair / 2] + pair % 2 * 2;
      const float2 given = unpack_pair<T>(pairs[pair]);
      sums[0] = given.x - sums[0];
      sums[1] = given.y - sums[1];
    }
    const uint4 operand = missing.operand<T>();
#pragma unroll
    for (int later = step; later < kTokenSteps; ++later) {
      deltas[later].add<T>(operand, load_matrices(by_columns(mover.tile(kMixers), later, step)));
    }
  }
#pragma unroll
  for (int step = 0; step < kTokenSteps; ++step) {
    const uint4 operand = deltas[step].operand<T>();
#pragma unroll
    for (int later = step; later < kTokenSteps; ++later) {
      outputs[later].add<T>(operand, load_matrices(by_columns(mover.tile(kMixers), later, kTokenSteps + step)));
    }
    deltas[step].scale(decays + 16 * step, &float2::y);
    decayed[step] = deltas[step].operand<T>();
  }
#pragma unroll
  for (int step = 0; step < kTokenSteps; ++step) {
    const uint4 done = outputs[step].operand<T>();
    const uint32_t pairs[4] = {done.x, done.y, done.z, done.w};
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      store_transposed(mover.tile(kOutputs), 2 * step + pair / 2, 2 * warp + pair % 2, pairs[pair]);
    }
  }
}

template <typename T>
__device__ __forceinline__ void update(State& state, uint32_t keys, float decay, const uint4 (&decayed)[kTokenSteps]) {
#pragma unroll
  for (Square& square : state.squares) {
#pragma unroll
    for (int index = 0; index < 8; ++index) square.sums[index / 4][index % 4] *= decay;
  }
#pragma unroll
  for (int tokens = 0; tokens < kTokenSteps; ++tokens) {
#pragma unroll
    for (int step = 0; step < kKeySteps; ++step) {
      state.squares[step].add<T>(decayed[tokens], load_matrices_transposed(by_rows(keys, tokens, step)));
    }
  }
}

template <typename T>
__global__ void __launch_bounds__(kThreads, 1) walk_kernel(const __grid_constant__ DeltaNetCall call) {
  extern __shared__ __align__(128) std::byte shared[];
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
  if (start > 0) state.load(matrix(sequence.states.source));
  wait_for_inputs();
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
    __syncthreads();
    if (next < mover.length) mover.fetch_keys(next);
    mover.prefetch_rest(next);
    own_decays = mover.decays(next);
    uint4 z[kTurns];
    mover.load_gates(first, z);
    uint4 decayed[kTokenSteps];
    find_deltas(state, mover, keys, decays_of(first), decayed);
    __syncthreads();
    if (next < mover.length) mover.fetch_rest(next);
    update<T>(state, keys, decays_of(first)[min(mover.length, next) - 1 - first].x, decayed);
    mover.write(first, z);
    if (next == snapshots[0] || next == snapshots[1]) {
#pragma unroll 1
      for (const Snapshot& snapshot : sequence.states.snapshots) {
        if (snapshot.tokens == next) state.store(matrix(snapshot.state));
      }
    }
  }
  state.store(matrix(sequence.states.state));
}

}  // namespace

void walk_chunks(Launcher& launcher, const DeltaNetCall& call) {
  const dim3 blocks(call.states.shape.value_heads(), call.batch.sequence_count - call.batch.decode_count);
  with_type(call.qkvz.type, [&]<typename T>(T) {
    launcher.launch(walk_kernel<T>, {blocks, kThreads, kSharedBytes}, call);
  });
}

}  // namespace tailrace::cuda
