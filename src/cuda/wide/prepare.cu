// What precedes the attention of a layer that is not latent: the heads' norms, RoPE and the cache's write.
#include "cuda/wide/pages.cuh"

namespace tailrace::cuda {
namespace {

/// Each takes one head of a row, and each thread one pair of RoPE.
constexpr int kWarps = kWideValues / 2 / kWarpLanes;

struct Arguments {
  WideCall call;
  Rope rope;
  const float* query_norm;
  const float* key_norm;
  int heads;
  /// From a key to its value, in heads.
  int value_distance;
};

template <typename T>
__device__ void load_head(const T* head, float2 (&pairs)[8]) {
#pragma unroll
  for (int index = 0; index < 8; ++index) {
    pairs[index] = unpack_pair<T>(reinterpret_cast<const uint32_t*>(head)[index * kWarpLanes + lane_index()]);
  }
}

/// Returns whether the value is finite.
template <typename T>
__device__ bool cache_value(const Arguments& arguments, const WideToken<false>& token, const T* value, int kv_head) {
  const WideCall& call = arguments.call;
  float2 pairs[8];
  load_head(value, pairs);
  if (arguments.rope.norms.values) normalize_pairs(pairs, nullptr, arguments.rope.norms.epsilon);
  uint32_t rounded[8];
  const bool is_finite = round_value<T>(pairs, rounded);
  std::byte* unit = call.cache.first(call.layer.key_unit(kv_head) + 1);
#pragma unroll
  for (int index = 0; index < 8; ++index) token.store_pair(unit, index * kWarpLanes + lane_index(), rounded[index]);
  token.clear_rest_of_run(unit);
  return is_finite;
}

template <typename T>
__global__ void __launch_bounds__(kWarps* kWarpLanes) prepare_kernel(const __grid_constant__ Arguments arguments) {
  __shared__ __align__(8) float staged[kWarps][kWideValues];
  const WideCall& call = arguments.call;
  const Rope& rope = arguments.rope;
  const int row = blockIdx.x;
  const int head = blockIdx.y * kWarps + warp_index();
  const int kv_head = head - call.layer.query_heads;
  let_next_kernel_start();
  const WideToken<false> token(call, row);
  wait_for_inputs();
  if (token.is_padding()) return;

  T* own = call.queries.head<T>(row, head);
  float2* own_staged = reinterpret_cast<float2*>(staged[warp_index()]) + lane_index();
  bool is_finite = true;
  if (head < arguments.heads) {
    float2 pairs[8];
    load_head(own, pairs);
    if (kv_head >= 0) is_finite = cache_value(arguments, token, own + arguments.value_distance * kWideValues, kv_head);
    const float* weights = kv_head < 0 ? arguments.query_norm : arguments.key_norm;
    if (weights != nullptr) normalize_pairs(pairs, weights, rope.norms.epsilon);
#pragma unroll
    for (int index = 0; index < 8; ++index) own_staged[index * kWarpLanes] = pairs[index];
  }
  __syncthreads();
  if (2 * static_cast<int>(threadIdx.x) < rope.dimensions) {
    const PairTurn turn(rope, call.batch, row, threadIdx.x);
    for (float* values : staged) {
      const float2 turned = turn(values[turn.first], values[turn.second]);
      values[turn.first] = turned.x;
      values[turn.second] = turned.y;
    }
  }
  __syncthreads();
  if (head >= arguments.heads) return;
  std::byte* unit = call.cache.first(call.layer.key_unit(max(kv_head, 0)));
#pragma unroll
  for (int index = 0; index < 8; ++index) {
    const float2 pair = own_staged[index * kWarpLanes];
    const uint32_t rounded = is_finite ? pack_pair<T>(pair.x, pair.y) : kNanPair;
    if (kv_head < 0) {
      reinterpret_cast<uint32_t*>(own)[index * kWarpLanes + lane_index()] = rounded;
    } else {
      token.store_pair(unit, index * kWarpLanes + lane_index(), rounded);
    }
  }
}

}  // namespace

void prepare_wide_heads(Launcher& launcher, const WideCall& call, const Rope& rope) {
  const int heads = call.layer.query_heads + call.layer.kv_heads;
  with_type(call.type, [&]<typename T>(T) {
    launcher.launch(prepare_kernel<T>, {dim3(call.batch.row_count, ceil_div(heads, kWarps)), kWarps * kWarpLanes},
                    {call, rope, values_of(rope.norms.query), values_of(rope.norms.key), heads,
                     call.queries.width > heads * kWideValues ? call.layer.kv_heads : 0});
  });
}

}  // namespace tailrace::cuda
