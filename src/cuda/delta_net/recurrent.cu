// The gated delta net, token by token. A block takes one value head of one sequence, and fetches its matrix
// before the new rows exist. So a decode step is one launch, which reads and writes each state once.
//
// Tokens go in tiles. A thread filters one channel of all the tile's tokens, then all warps go through them in order,
// and then a warp normalises and gates each token's output. Decoding waits on latency, so whatever can be fetched or
// worked out before the new rows exist is, and those rows are then one trip to memory.
//
// A large batch waits on memory instead. So it writes a matrix only every few steps, and replays the tokens between
// from the ring, as it does kept drafts. Each matrix has its own count of tokens, and the bits are the same.
#include "cuda/delta_net/heads.cuh"

namespace tailrace::cuda {
namespace {

constexpr int kDim = kDeltaNetDim;
constexpr int kQuads = kDim / 4;
/// These many lanes share four columns of the matrix.
constexpr int kColumnLanes = 16;
constexpr int kOwnQuads = 4 * kQuads / kColumnLanes;
constexpr int kThreads = kQuads * kColumnLanes;
constexpr int kTileTokens = kThreads / kWarpLanes;
constexpr int kSaveThreads = 256;

/// A quarter of the threads have z, which is not filtered. Their first warp also has b and a.
constexpr int kZ = kHeadKinds;

struct Shared {
  /// It is in registers only while a tile goes through it, since filtering needs them too.
  float4 matrix[kOwnQuads][kThreads];
  /// Queries and keys keep their lengths, z is ready to multiply by, and a token's output replaces its value.
  float4 tokens[kTileTokens][kHeadKinds + 1][kQuads];
  /// Of the query and the key, by warp.
  float4 squares[kTileTokens][2];
  /// beta and the decay.
  float2 gates[kTileTokens];

  __device__ float inverse_length(int place, int kind) const {
    const float4 parts = squares[place][kind];
    return rsqrtf(parts.x + parts.y + parts.z + parts.w + kLengthEpsilon);
  }
};

static_assert(sizeof(Shared) <= 99 * 1024, "The sm80 path has no more.");

__device__ int own_kind() { return threadIdx.x / kDim; }

/// With what the host works out once. In every warp, that would take longer than the tokens do.
struct Arguments {
  Arguments(const DeltaNetCall& of, bool is_large)
      : call(of),
        has_waves(is_large),
        first_state(reinterpret_cast<std::byte*>(of.states.matrix(0, of.layer.layer, 0))),
        state_bytes(of.states.state_bytes()),
        ring_offset(static_cast<int>(of.states.matrices_bytes())),
        folded_offset(static_cast<int>(reinterpret_cast<std::byte*>(&of.states.folded_tokens(0, of.layer.layer, 0)) -
                                       first_state)),
        ring_rows(of.states.ring_rows()),
        ring_width(of.states.ring_width()),
        inverse_group(0x80000000U / of.states.shape.group + 1) {
    const DeltaNetShape& shape = of.states.shape;
    for (int kind = 0; kind < kHeadKinds; ++kind) {
      first_channels[kind] = kind * shape.key_heads * kDim;
      first_filters[kind] = of.layer.whole_channel(shape, first_channels[kind]);
    }
    first_channels[kZ] = shape.channels();
  }

  DeltaNetCall call;
  /// Whether the batch takes several waves of blocks.
  bool has_waves;
  /// This layer's part of it.
  std::byte* first_state;
  size_t state_bytes;
  int ring_offset;
  int folded_offset;
  int ring_rows;
  int ring_width;
  unsigned inverse_group;
  int first_channels[kHeadKinds + 1] = {};
  int first_filters[kHeadKinds] = {};

  template <typename Value>
  __device__ Value* in_state(int state, int offset) const {
    return reinterpret_cast<Value*>(first_state + state * state_bytes + offset);
  }
  __device__ float* matrix(int state) const { return in_state<float>(state, 0) + blockIdx.x * kDim * kDim; }
  __device__ int& folded(int state) const { return in_state<int>(state, folded_offset)[blockIdx.x]; }

  __device__ int key_head() const { return __umulhi(2 * blockIdx.x, inverse_group); }
  /// The thread's, among those of its kind.
  __device__ int own_place() const {
    return (own_kind() < kValueHead ? key_head() : blockIdx.x) * kDim + threadIdx.x % kDim;
  }
  __device__ int own_channel() const { return first_channels[own_kind()] + own_place(); }
  /// The first block of a key head writes its queries and keys to the ring.
  __device__ bool writes_ring() const {
    return own_kind() >= kValueHead || blockIdx.x == key_head() * call.states.shape.group;
  }
  /// In the ring, of b or of a.
  __device__ int gate_column(int is_a) const { return first_channels[kZ] + is_a * gridDim.x + blockIdx.x; }
};

/// Brings a tile's inputs to shared memory. Tokens count from the step's first that goes through, replayed or new.
template <typename T>
class Stager {
 public:
  /// `first` is that token's place in its sequence, and `first_row` would be its row.
  __device__ __forceinline__ Stager(const Arguments& arguments, int source, int first, int first_row, int behind,
                                    int tile, bool saves)
      : arguments_(arguments),
        replayed_(max(behind, 0)),
        first_row_(first_row),
        channel_(arguments.own_channel()),
        ring_(arguments.in_state<T>(source, arguments.ring_offset)),
        oldest_(static_cast<unsigned>(first + 1 - kFilterTaps + arguments.ring_rows) % arguments.ring_rows),
        is_folded_(behind < 0),
        saves_(saves && arguments.writes_ring()) {
    const DeltaNetCall& call = arguments.call;
    if (own_kind() == kZ) {
      const int head = call.layer.whole_head(call.states.shape, blockIdx.x);
      weights_ = {reinterpret_cast<const float*>(call.norm)[threadIdx.x % kDim], call.a_log[head], call.dt_bias[head]};
      return;
    }
    weights_ = call.filter[arguments.first_filters[own_kind()] + arguments.own_place()];
#pragma unroll
    for (int tap = 0; tap < kFilterTaps - 1; ++tap) {
      const int token = tile + tap + 1 - kFilterTaps;
      const T* input = input_of(token);
      if (first + token >= 0) earlier_[tap] = *input;
    }
  }

  __device__ __forceinline__ void stage(int first, int count, Shared& shared) {
    constexpr int kBatch = 4;
    const DeltaNetCall& call = arguments_.call;
    const bool has_gates = threadIdx.x - kZ * kDim < 2 * count;
    const int gate_token = first + lane_index() / 2;
    const int is_a = lane_index() % 2;
    T gate{};
    if (has_gates) {
      const DeltaNetShape& shape = call.states.shape;
      gate = gate_token < replayed_
                 ? in_ring(gate_token)[arguments_.gate_column(is_a)]
                 : *element_at<T>(call.gates, first_row_ + gate_token,
                                  call.layer.gate_column(shape, is_a * shape.value_heads() + blockIdx.x));
    }
    // The ring has no z, and a replayed token needs none.
    const int least = own_kind() == kZ ? max(replayed_, first) : first;
#pragma unroll 1
    for (int done = least; done < first + count; done += kBatch) {
      T inputs[kBatch];
#pragma unroll
      for (int index = 0; index < kBatch; ++index) inputs[index] = *input_of(min(done + index, first + count - 1));
#pragma unroll 1
      for (int token = done; token < min(first + count, done + kBatch); ++token) {
        filter(token, inputs[0], token - first, shared);
#pragma unroll
        for (int index = 1; index < kBatch; ++index) inputs[index - 1] = inputs[index];
      }
    }
    if (!has_gates) return;
    if (saves_ && gate_token >= replayed_) in_ring(gate_token)[arguments_.gate_column(is_a)] = gate;
    float2& gates = shared.gates[lane_index() / 2];
    const bool is_folded = is_folded_ && gate_token == 0;
    if (is_a == 0) {
      gates.x = is_folded ? 0 : delta_beta(gate);
    } else {
      gates.y = is_folded ? 1 : delta_decay(gate, weights_.y, weights_.z);
    }
  }

 private:
  /// Only for those that a decode step can reach.
  __device__ int ring_offset(int token) const {
    const int row = oldest_ + token + kFilterTaps - 1;
    return (row >= arguments_.ring_rows ? row - arguments_.ring_rows : row) * arguments_.ring_width;
  }
  __device__ T* in_ring(int token) const { return ring_ + ring_offset(token); }

  __device__ const T* input_of(int token) const {
    const Rows& rows = arguments_.call.qkvz;
    const bool is_old = token < replayed_;
    const int64_t offset = is_old ? ring_offset(token) : static_cast<int64_t>(first_row_ + token) * rows.width;
    return (is_old ? ring_ : static_cast<const T*>(rows.data)) + offset + channel_;
  }

  __device__ __forceinline__ void filter(int token, T input, int place, Shared& shared) {
    const int kind = own_kind();
    float& staged = reinterpret_cast<float*>(shared.tokens[place])[threadIdx.x];
    if (kind == kZ) {
      staged = weights_.x * times_sigmoid(input, input);
      return;
    }
    if (saves_ && token >= replayed_) in_ring(token)[channel_] = input;
    const float sum = dot(weights_, {earlier_[0], earlier_[1], earlier_[2], input}, 0);
    earlier_[0] = earlier_[1];
    earlier_[1] = earlier_[2];
    earlier_[2] = input;
    const float value = staged = times_sigmoid(sum, sum);
    if (kind == kValueHead) return;
    const float squares = warp_sum(value * value);
    if (lane_index() == 0) reinterpret_cast<float*>(shared.squares[place])[threadIdx.x / kWarpLanes] = squares;
  }

  const Arguments& arguments_;
  int replayed_;
  int first_row_;
  int channel_;
  T* ring_;
  /// The ring's row for the first token's first tap.
  int oldest_;
  bool is_folded_;
  bool saves_;
  /// The filter's. For z: the norm's weight, A_log and dt_bias.
  float4 weights_;
  T earlier_[kFilterTaps - 1] = {};
};

/// A thread's part of the matrix: see `state_index`.
struct Patch {
  float4 quads[kOwnQuads];

  __device__ __forceinline__ explicit Patch(const Shared& shared) {
#pragma unroll
    for (int own = 0; own < kOwnQuads; ++own) quads[own] = shared.matrix[own][threadIdx.x];
  }

  __device__ __forceinline__ void store(float* matrix) const {
#pragma unroll
    for (int own = 0; own < kOwnQuads; ++own)
      reinterpret_cast<float4*>(matrix)[own * kThreads + threadIdx.x] = quads[own];
  }

  /// Gives one of the four columns to each quarter of the lanes that share them.
  __device__ __forceinline__ float times(float4 low, float4 high) const {
    float sums[4];
#pragma unroll
    for (int column = 0; column < 4; ++column)
      sums[column] = dot(quads[2 * column + 1], high, dot(quads[2 * column], low, 0));
    const auto halved = [](float first, float second, int distance) {
      const bool is_upper = (threadIdx.x & distance) != 0;
      return (is_upper ? second : first) + __shfl_xor_sync(kAllLanes, is_upper ? first : second, distance);
    };
    float sum = halved(halved(sums[0], sums[2], 8), halved(sums[1], sums[3], 8), 4);
    sum += __shfl_xor_sync(kAllLanes, sum, 2);
    return sum + __shfl_xor_sync(kAllLanes, sum, 1);
  }

  __device__ __forceinline__ void take(Shared& shared, int place, bool has_output) {
    const float4* key = shared.tokens[place][kKeyHead] + threadIdx.x % kColumnLanes;
    const float4 keys[2] = {key[0], key[kColumnLanes]};
    float& value = reinterpret_cast<float*>(shared.tokens[place][kValueHead])[threadIdx.x / 4];
    const float beta = shared.gates[place].x;
    const float decay = shared.gates[place].y;
    const float unit = shared.inverse_length(place, kKeyHead);
    const float given = value;
    const float own_delta = beta * unit * fmaf(-decay * unit, times(keys[0], keys[1]), given);
#pragma unroll
    for (int column = 0; column < 4; ++column) {
      const float delta = __shfl_sync(kAllLanes, own_delta, 4 * column, kColumnLanes);
      const auto next = [&](float entry, float of_key) { return fmaf(of_key, delta, __fmul_rn(entry, decay)); };
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float4& quad = quads[2 * column + half];
        quad = {next(quad.x, keys[half].x), next(quad.y, keys[half].y), next(quad.z, keys[half].z),
                next(quad.w, keys[half].w)};
      }
    }
    if (!has_output) return;
    const float4* query = shared.tokens[place][kQueryHead] + threadIdx.x % kColumnLanes;
    const float output = times(query[0], query[kColumnLanes]);
    if (threadIdx.x % 4 == 0) value = output;
  }
};

/// By one warp.
template <typename T>
__device__ __forceinline__ uint2 finish_token(const Shared& shared, int place, float epsilon) {
  const float4 values = shared.tokens[place][kValueHead][lane_index()] * shared.inverse_length(place, kQueryHead);
  return pack_quad<T>(values * output_scale(warp_sum(dot(values, values, 0)), epsilon) *
                      shared.tokens[place][kZ][lane_index()]);
}

/// For a decoding sequence whose ring is not the one that it read, or that makes a snapshot.
template <typename T>
__device__ void save_elsewhere(const Arguments& arguments, const BatchSequence& sequence) {
  const DeltaNetCall& call = arguments.call;
  const int index = threadIdx.x % kDim;
  if (own_kind() == kZ ? index >= 2 : !arguments.writes_ring()) return;
  DeltaNetInputs<T>{call.qkvz, call.gates, call.states, call.layer, sequence}.save_all(
      true, own_kind() == kZ ? arguments.gate_column(index) : arguments.own_channel());
}

/// With kCatchesUp, the sequences are the prompts, and none of their rows go through.
template <typename T, bool kCatchesUp>
__global__ void __launch_bounds__(kThreads, 2) recurrent_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(16) std::byte memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const DeltaNetCall& call = arguments.call;
  // Prompts come last, and take longest.
  const int index = kCatchesUp ? call.batch.decode_count + blockIdx.y : gridDim.y - 1 - blockIdx.y;
  const bool decodes = index < call.batch.decode_count;
  let_next_kernel_start();
  const BatchSequence& sequence = call.batch.sequences[index];
  const StateUse& use = sequence.states;
  const auto output = [&](int row) {
    return reinterpret_cast<uint2*>(element_at<T>(call.output, row, blockIdx.x * kDim)) + lane_index();
  };
  const int warp = warp_index();
  if (sequence.length == 0) {
    wait_for_inputs();
    if (warp < sequence.rows) *output(sequence.first_row + warp) = {};
    return;
  }
  const int start = sequence.length - sequence.rows;
  const int behind =
      start == 0 ? 0 : max(-1, min(start - arguments.folded(use.source), min(start, call.states.most_replayed())));
  if (kCatchesUp && behind <= 0) return wait_for_inputs();
  const auto* source = reinterpret_cast<const float4*>(arguments.matrix(use.source)) + threadIdx.x;
#pragma unroll
  for (int own = 0; own < kOwnQuads; ++own) {
    copy_async_or_zero(shared_address(&shared.matrix[own][threadIdx.x]), source + own * kThreads, start > 0);
  }
  commit_copies();
  const bool makes_snapshots = !kCatchesUp && use.snapshots[0].tokens + use.snapshots[1].tokens > 0;
  const bool is_usual = use.source == use.state && !makes_snapshots;
  const int replayed = max(behind, 0);
  const int tokens = replayed + (kCatchesUp ? 0 : sequence.rows);
  const bool defers = arguments.has_waves && is_usual && sequence.rows == 1 && start > 0 && replayed < kMostDeferred;
  const int last_kept = defers ? -1 : decodes ? replayed : tokens - 1;

#pragma unroll 1
  for (int first = 0;; first += kTileTokens) {
    const int count = min(tokens - first, kTileTokens);
    Stager<T> stager(arguments, use.source, start - replayed, sequence.first_row - replayed, behind, first,
                     decodes && is_usual);
    wait_for_inputs();
    stager.stage(first, count, shared);
    wait_for_copies<0>();
    Patch patch(shared);
    __syncthreads();
#pragma unroll 1
    for (int place = 0; place < count; ++place) {
      const auto store = [&](int state) {
        patch.store(arguments.matrix(state));
        if (threadIdx.x == 0) arguments.folded(state) = sequence.length - sequence.rows - replayed + first + place + 1;
      };
      patch.take(shared, place, first + place >= replayed);
      if (first + place == last_kept) store(use.state);
#pragma unroll 1
      for (int which = 0; makes_snapshots && which < 2; ++which) {
        const Snapshot& snapshot = use.snapshots[which];
        if (snapshot.tokens == sequence.length - tokens + first + place + 1) store(snapshot.state);
      }
    }
    const bool is_last = first + count == tokens;
    if (!is_last) patch.store(&shared.matrix[0][0].x);
    __syncthreads();
    if (warp < count && first + warp >= replayed) {
      *output(sequence.first_row - replayed + first + warp) = finish_token<T>(shared, warp, call.layer.epsilon);
    }
    if (is_last) break;
    __syncthreads();
  }
  if (decodes && !is_usual) save_elsewhere<T>(arguments, sequence);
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
  const int heads = call.states.shape.value_heads();
  const int wave_sequences = ceil_div(2 * launcher.limits().multiprocessors, heads);
  with_type(call.qkvz.type, [&]<typename T>(T) {
    launcher.launch(recurrent_kernel<T, false>, {dim3(heads, sequences), kThreads, sizeof(Shared)},
                    {call, sequences > wave_sequences});
  });
}

void catch_up_prompts(Launcher& launcher, const DeltaNetCall& call) {
  const dim3 blocks(call.states.shape.value_heads(), call.batch.sequence_count - call.batch.decode_count);
  with_type(call.qkvz.type, [&]<typename T>(T) {
    launcher.launch(recurrent_kernel<T, true>, {blocks, kThreads, sizeof(Shared)}, {call, false});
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
