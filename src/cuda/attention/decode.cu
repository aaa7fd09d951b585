// Attention for one-row sequences, with RoPE and the cache write, in one launch.
//
// A block takes one span of keys and the query heads of one KV head. Each warp takes a quarter of every page through a
// ring of its own, which it fills before the new row exists. The last block of a sequence to finish merges the spans,
// in order.
#include "cuda/attention/heads.cuh"
#include "cuda/attention/softmax.cuh"

namespace tailrace::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpLanes;
constexpr int kWarpKeys = kPageTokens / kWarps;

struct Arguments {
  AttentionCall call;
  int stages;
};

/// Four dimensions of attention over some of the keys.
struct Partial {
  float4 output{};
  float largest = kNoScore;
  float weight = 0;

  /// `stored` is a head's output, then its largest score and its weight.
  template <int kHeadSize, bool kFromOtherBlock>
  static __device__ Partial load(const float* stored, int quad) {
    const auto* output = reinterpret_cast<const float4*>(stored) + quad;
    const auto* totals = reinterpret_cast<const float2*>(stored + kHeadSize);
    const float2 both = kFromOtherBlock ? __ldcg(totals) : *totals;
    return {kFromOtherBlock ? __ldcg(output) : *output, both.x, both.y};
  }

  __device__ void merge(const Partial& other) {
    const float best = fmaxf(largest, other.largest);
    const float own_scale = fast_exp2(largest - best);
    const float other_scale = fast_exp2(other.largest - best);
    *this = {output * own_scale + other.output * other_scale, best, weight * own_scale + other.weight * other_scale};
  }

  template <typename T>
  __device__ void store_normalized(T* head, int quad) const {
    reinterpret_cast<uint2*>(head)[quad] = pack_quad<T>(output * (weight == 0 ? 0 : 1 / weight));
  }
};

template <int kHeadSize>
struct Layout {
  static constexpr int kRowBytes = kHeadSize * 2;
  /// A warp's keys, then its values.
  static constexpr int kSlotBytes = 2 * kWarpKeys * kRowBytes;
  static constexpr int kPartialFloats = kHeadSize + 4;
  /// The queries, then the new key and value, come before the rings.
  static constexpr int kNewKeyOffset = kDecodeHeads * kRowBytes;
  static constexpr int kRingsOffset = kNewKeyOffset + 2 * kRowBytes;

  static constexpr int bytes(int stages) { return kRingsOffset + kWarps * stages * kSlotBytes; }
  static_assert(kDecodeHeads * kPartialFloats * 4 <= 2 * kSlotBytes, "A warp's result must fit in two stages.");
};

/// Merges the warps' results, and then the spans' if this block is the last. `of_warps` is [warp, head].
template <typename T, int kHeadSize>
__device__ void finish(const AttentionCall& call, const KeySpan& span, const float* of_warps, int first_head,
                       int head_count) {
  constexpr int kQuads = kHeadSize / 4;
  constexpr int kFloats = Layout<kHeadSize>::kPartialFloats;
  const Heads<T, kHeadSize> heads{call};
  const int quad = threadIdx.x % kQuads;
  const auto partial_of = [&](int span_index, int head) {
    return call.plan.partials +
           (static_cast<size_t>(span_index) * call.shape.query_heads + first_head + head) * kFloats;
  };

  for (int head = threadIdx.x / kQuads; head < head_count; head += kThreads / kQuads) {
    Partial merged;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      merged.merge(Partial::load<kHeadSize, false>(of_warps + (warp * kDecodeHeads + head) * kFloats, quad));
    }
    if (span.spans == 1) {
      merged.store_normalized(heads.output(span.sequence, first_head + head), quad);
      continue;
    }
    float* stored = partial_of(blockIdx.y, head);
    reinterpret_cast<float4*>(stored)[quad] = merged.output;
    if (quad == 0) *reinterpret_cast<float2*>(stored + kHeadSize) = {merged.largest, merged.weight};
  }
  if (span.spans == 1) return;

  __syncthreads();
  bool last = false;
  if (threadIdx.x == 0) {
    auto* arrivals =
        reinterpret_cast<unsigned*>(call.plan.arrivals) + span.sequence * call.shape.query_heads + first_head;
    __threadfence();
    last = atomicInc(arrivals, span.spans - 1) == span.spans - 1;
    __threadfence();
  }
  if (!__syncthreads_or(last)) return;

  for (int head = threadIdx.x / kQuads; head < head_count; head += kThreads / kQuads) {
    constexpr int kBatch = 12;
    Partial merged;
    for (int first = 0; first < span.spans; first += kBatch) {
      Partial batch[kBatch];
#pragma unroll
      for (int index = 0; index < kBatch; ++index) {
        if (first + index >= span.spans) continue;
        batch[index] = Partial::load<kHeadSize, true>(partial_of(span.first_span + first + index, head), quad);
      }
#pragma unroll
      for (const Partial& partial : batch) merged.merge(partial);
    }
    merged.store_normalized(heads.output(span.sequence, first_head + head), quad);
  }
}

template <typename T, int kHeadSize>
__global__ void __launch_bounds__(kThreads, 3) decode_kernel(const __grid_constant__ Arguments arguments) {
  using Shared = Layout<kHeadSize>;
  using Head = Heads<T, kHeadSize>;
  extern __shared__ __align__(128) std::byte shared[];
  const AttentionCall& call = arguments.call;
  const Head heads{call};
  let_next_kernel_start();
  const KeySpan span = call.plan.spans[blockIdx.y];
  if (span.sequence < 0) return;  // The first span always exists, so the launch as a whole still waits.

  const int warp = warp_index();
  const int lane = lane_index();
  const int kv_head = blockIdx.x % call.shape.kv_heads;
  const int earlier_heads = blockIdx.x / call.shape.kv_heads * kDecodeHeads;
  const int first_head = kv_head * call.group() + earlier_heads;
  const int head_count = min(kDecodeHeads, call.group() - earlier_heads);
  const int32_t* pages = call.batch.pages + span.page_list;
  const int newest = span.length - 1;
  const uint32_t queries = shared_address(shared);
  const uint32_t ring = queries + Shared::kRingsOffset + warp * arguments.stages * Shared::kSlotBytes;
  const auto first_key_of = [&](int page) { return page * kPageTokens + warp * kWarpKeys; };
  const auto look_up = [&](int page) { return page < span.end_page ? pages[page] : 0; };

  // The next page's number is loaded a turn ahead.
  int ahead = span.first_page;
  int ahead_in_pool = look_up(ahead);
  const auto fetch_next = [&](uint32_t slot) {
    const int cached = newest - first_key_of(ahead);
    const T* keys = heads.keys(ahead_in_pool, kv_head) + warp * kWarpKeys * kHeadSize + lane * kVectorValues;
    if (ahead < span.end_page && cached >= 0) {
#pragma unroll
      for (int first_row = 0; first_row < kWarpKeys; first_row += kWarpLanes / Head::kVectors) {
        const int row = first_row + lane / Head::kVectors;
        const uint32_t to = slot + swizzled_offset<Shared::kRowBytes>(row, lane % Head::kVectors);
        copy_async_or_zero(to, keys + first_row * kHeadSize, row < cached);
        copy_async_or_zero(to + Shared::kSlotBytes / 2, keys + Head::kValuesOffset + first_row * kHeadSize,
                           row < cached);
      }
    }
    commit_copies();
    ahead_in_pool = look_up(++ahead);
  };
  for (int stage = 0; stage < arguments.stages; ++stage) fetch_next(ring + stage * Shared::kSlotBytes);
  const bool has_newest = span.length > 0 && newest / kPageTokens < span.end_page;
  const int newest_page = has_newest ? pages[newest / kPageTokens] : 0;
  const int vector = threadIdx.x % Head::kVectors;
  for (int row = head_count + threadIdx.x / Head::kVectors; row < kDecodeHeads; row += kThreads / Head::kVectors) {
    store_shared(queries + swizzled_offset<Shared::kRowBytes>(row, vector), {});
  }

  wait_for_inputs();
  // The rows after the query heads stand for the new key and value.
  for (int row = threadIdx.x / Head::kVectors; row < head_count + (has_newest ? 2 : 0);
       row += kThreads / Head::kVectors) {
    const int extra = row - head_count;
    const uint4 values =
        extra == 1 ? heads.load(span.sequence, heads.value_head(kv_head), vector)
                   : heads.load_turned(span.sequence, extra == 0 ? heads.key_head(kv_head) : first_head + row, vector);
    if (extra < 0) {
      store_shared(queries + swizzled_offset<Shared::kRowBytes>(row, vector), values);
      continue;
    }
    store_shared(queries + Shared::kNewKeyOffset + extra * Shared::kRowBytes + vector * 16, values);
    T* cached = heads.keys(newest_page, kv_head) + extra * Head::kValuesOffset + newest % kPageTokens * kHeadSize;
    if (earlier_heads == 0) reinterpret_cast<uint4*>(cached)[vector] = values;
  }
  __syncthreads();

  RunningAttention<kHeadSize> running[1];
  int stage = 0;
  for (int page = span.first_page; page < span.end_page && first_key_of(page) <= newest; ++page) {
    const uint32_t slot = ring + stage * Shared::kSlotBytes;
    const int visible = span.length - first_key_of(page);
    wait_for_copies(arguments.stages - 1);
    __syncwarp();
    if (visible <= kWarpKeys) {
      if (lane < 2 * Head::kVectors) {
        const int offset = swizzled_offset<Shared::kRowBytes>(visible - 1, lane % Head::kVectors);
        store_shared(slot + lane / Head::kVectors * (Shared::kSlotBytes / 2) + offset,
                     load_shared(queries + Shared::kNewKeyOffset + lane * 16));
      }
      __syncwarp();
    }
    Scores<kWarpKeys> scores[1] = {};
    add_scores<T, kHeadSize, kWarpKeys>(scores, queries, slot);
    mask_scores<kWarpKeys>(scores[0], {visible, visible});
    running[0].template weigh<kWarpKeys>(scores[0]);
    running[0].rescale_output();
    add_values<T, kHeadSize, kWarpKeys>(running, scores, slot + Shared::kSlotBytes / 2);
    __syncwarp();
    fetch_next(slot);
    if (++stage == arguments.stages) stage = 0;
  }

  __syncthreads();
  float* of_warps = reinterpret_cast<float*>(shared + Shared::kRingsOffset);
#pragma unroll
  for (int query = 0; query < 2; ++query) {
    const float weight = running[0].total_weight(query);
    const int head = lane / 4 + 8 * query;
    if (head >= head_count) continue;
    float2* stored = reinterpret_cast<float2*>(of_warps + (warp * kDecodeHeads + head) * Shared::kPartialFloats);
#pragma unroll
    for (int tile = 0; tile < kHeadSize / 8; ++tile) {
      stored[4 * tile + lane % 4] = {running[0].output[tile][2 * query], running[0].output[tile][2 * query + 1]};
    }
    if (lane % 4 == 0) stored[kHeadSize / 2] = {running[0].largest[query], weight};
  }
  __syncthreads();
  finish<T, kHeadSize>(call, span, of_warps, first_head, head_count);
}

}  // namespace

void attend_decode(Launcher& launcher, const AttentionCall& call) {
  // A deeper ring hides latency when there are few blocks, but lets fewer share a multiprocessor.
  const bool deep = launcher.limits().hopper && call.batch.decode_count <= 4;
  with_heads(call.shape.compute_type, call.shape.head_size, [&]<typename T, typename HeadSize>(T, HeadSize) {
    const int stages = HeadSize::value == 64 ? 4 : deep ? 3 : 2;
    const dim3 blocks(call.shape.kv_heads * ceil_div(call.group(), kDecodeHeads), call.plan.span_count);
    launcher.launch(decode_kernel<T, HeadSize::value>, {blocks, kThreads, Layout<HeadSize::value>::bytes(stages)},
                    {call, stages});
  });
}

}  // namespace tailrace::cuda
