// Paged decode attention with split-KV, as in flash-decoding. RoPE and the cache write are fused into the one launch.
//
// A block takes one span of keys and the query heads of one KV head, through a ring of pages that it fills before the
// new row exists. Each warp scores a quarter of a page's keys. Then each weighs them all, and adds up a quarter of the
// values' dimensions. So a query gets the same arithmetic as in prefill_sm80.cu, in the same order. The last block of a
// sequence to finish merges the spans, first to last.
#include "cuda/attention/staged_page.cuh"

namespace tailrace::cuda {
namespace {

constexpr int kWarps = kDecodeWarps;
constexpr int kThreads = kWarps * kWarpLanes;

struct Arguments {
  AttentionCall call;
  int stages;
};

/// What comes before the ring in shared memory.
template <int kHeadDim>
struct alignas(128) SharedFront {
  std::byte queries[kDecodeHeads * kHeadDim * 2];
  /// The new key and value, as `StagedPage::insert` takes them.
  std::byte newest[2 * kHeadDim * 2];
  /// A lane's four scores, for each of its two queries.
  float4 scores[2][kWarps][kWarpLanes];
};

template <int kHeadDim>
__device__ float* partial_of(const AttentionCall& call, int partial, int head) {
  return call.plan.partials + (static_cast<size_t>(partial) * call.shape.query_heads + head) * (kHeadDim + 4);
}

/// The warp's dimensions of the output, or of a partial result if the sequence has several.
template <typename T, int kHeadDim, int kOutputs>
__device__ __forceinline__ void store_result(const AttentionCall& call, const KeySpan& span, int partial_index,
                                             int first_head, int head_count,
                                             const RunningAttention<kHeadDim, kOutputs>& running) {
  const int warp = threadIdx.x / kWarpLanes;
  const int lane = lane_index();
#pragma unroll
  for (int query = 0; query < 2; ++query) {
    const float weight = running.total_weight(query);
    const float scale = weight == 0 ? 0 : 1 / weight;
    const int head = first_head + lane / 4 + 8 * query;
    if (head >= first_head + head_count) continue;
    auto* output = reinterpret_cast<uint32_t*>(Heads<T, kHeadDim>{call}.output(span.sequence, head));
    auto* partial = reinterpret_cast<float2*>(partial_of<kHeadDim>(call, partial_index, head));
#pragma unroll
    for (int tile = 0; tile < kOutputs / 8; ++tile) {
      const int pair = warp * kOutputs / 2 + 4 * tile + lane % 4;
      const float2 sums{running.output[tile][2 * query], running.output[tile][2 * query + 1]};
      if (span.partials == 1) {
        output[pair] = pack_pair<T>(sums.x * scale, sums.y * scale);
      } else {
        partial[pair] = sums;
      }
    }
    if (span.partials > 1 && warp == 0 && lane % 4 == 0) partial[kHeadDim / 2] = {running.largest[query], weight};
  }
}

/// Does nothing unless this block is its sequence's last to finish.
template <typename T, int kHeadDim>
__device__ __forceinline__ void merge_spans(const AttentionCall& call, const KeySpan& span, int first_head,
                                            int head_count) {
  __syncthreads();
  bool last = false;
  if (threadIdx.x == 0) {
    auto* arrivals =
        reinterpret_cast<unsigned*>(call.plan.arrivals) + span.sequence * call.shape.query_heads + first_head;
    unsigned before;
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(before)
                 : "l"(arrivals), "r"(span.spans - 1)
                 : "memory");
    last = before == span.spans - 1;
  }
  if (!__syncthreads_or(last)) return;

  constexpr int kQuads = kHeadDim / 4;
  constexpr int kBatch = 17;
  const int quad = threadIdx.x % kQuads;
  for (int head = first_head + threadIdx.x / kQuads; head < first_head + head_count; head += kThreads / kQuads) {
    float4 output{};
    float largest = kNoScore;
    float weight = 0;
    for (int first = 0; first < span.partials; first += kBatch) {
      float4 outputs[kBatch];
      float2 totals[kBatch];
      const float* stored = partial_of<kHeadDim>(call, span.first_partial + first, head);
#pragma unroll
      for (int index = 0; index < kBatch; ++index, stored += call.shape.query_heads * (kHeadDim + 4)) {
        if (first + index >= span.partials) break;
        outputs[index] = __ldcg(reinterpret_cast<const float4*>(stored) + quad);
        totals[index] = __ldcg(reinterpret_cast<const float2*>(stored + kHeadDim));
      }
#pragma unroll
      for (int index = 0; index < kBatch; ++index) {
        if (first + index >= span.partials) break;
        const SpanMerge merge(largest, totals[index].x);
        const float4& later = outputs[index];
        output = {merge(output.x, later.x), merge(output.y, later.y), merge(output.z, later.z),
                  merge(output.w, later.w)};
        weight = merge(weight, totals[index].y);
        largest = merge.largest;
      }
    }
    reinterpret_cast<uint2*>(Heads<T, kHeadDim>{call}.output(span.sequence, head))[quad] =
        pack_quad<T>(output * (weight == 0 ? 0 : 1 / weight));
  }
}

/// Leaves the queries and, given `newest_page`, the new key and value in shared memory. Those also go to that page.
template <typename T, int kHeadDim, int kBits>
__device__ __forceinline__ void stage_heads(const AttentionCall& call, const KeySpan& span, int kv_head, int first_head,
                                            int head_count, std::byte* newest_page, SharedFront<kHeadDim>& front) {
  using Head = Heads<T, kHeadDim>;
  constexpr GpuPage kLayout{kHeadDim, kBits};
  const Head heads{call};
  const int vector = threadIdx.x % Head::kVectors;
  // The rows after the query heads stand for the new key and value.
  const int rows = head_count + (newest_page == nullptr ? 0 : 2);
  for (int first = warp_index() * kWarpLanes / Head::kVectors; first < rows; first += kThreads / Head::kVectors) {
    const int row = first + lane_index() / Head::kVectors;
    const int extra = row - head_count;
    const int head = extra < 0 ? first_head + row : extra == 0 ? heads.key_head(kv_head) : heads.value_head(kv_head);
    const Part part = heads.load_prepared(span.sequence, head, vector);
    const CacheRow<T> rounded = round_for_cache<T, kHeadDim>(part, kBits);
    if (extra < 0) {
      store_shared(shared_address(front.queries) + swizzled_offset<kHeadDim * 2>(row, vector), part.pack<T>());
    } else if (row < rows) {
      if (vector % kLayout.fields() == 0) {
        *reinterpret_cast<uint4*>(front.newest + extra * kLayout.row_bytes() + vector * kBits) = rounded.vector;
      }
      if (kBits < 16 && vector == 0)
        reinterpret_cast<T*>(front.newest + 2 * kLayout.row_bytes())[extra] = rounded.scale;
      if (first_head == kv_head * call.group()) {
        store_row(kLayout, newest_page, extra * kPageTokens + (span.length - 1) % kPageTokens, vector, rounded);
      }
    }
  }
}

/// Scores the warp's quarter of a page for all the warps to read. Of its keys, those from `hidden` to `visible` count.
template <typename Page, int kHeadDim>
__device__ __forceinline__ void share_scores(const Page& page, const uint4 (&queries)[kHeadDim / 16], int hidden,
                                             int visible, int head_count, int warp, SharedFront<kHeadDim>& front) {
  Scores<kWarpKeys> own = {};
  page.add_scores(own, queries);
  if (visible < kWarpKeys || hidden > 0) {
    mask_scores<kWarpKeys>(own, {visible, visible});
    mask_early_scores<kWarpKeys>(own, {hidden, hidden});
  }
  front.scores[0][warp][lane_index()] = {own[0][0], own[0][1], own[1][0], own[1][1]};
  if (head_count > 8) front.scores[1][warp][lane_index()] = {own[0][2], own[0][3], own[1][2], own[1][3]};
}

/// Online softmax: makes `weights` from the whole page's scores, and rescales the sums so far.
template <typename T, int kHeadDim, int kOutputs>
__device__ __forceinline__ void weigh_page(const SharedFront<kHeadDim>& front, int head_count,
                                           RunningAttention<kHeadDim, kOutputs>& running,
                                           uint32_t (&weights)[kPageTokens / 8][2]) {
#pragma unroll
  for (int query = 0; query < 2; ++query) {
    if (query == 1 && head_count <= 8) break;
    Scores<kPageTokens> scores;
#pragma unroll
    for (int quarter = 0; quarter < kWarps; ++quarter) {
      const float4 four = front.scores[query][quarter][lane_index()];
      scores[2 * quarter][2 * query] = four.x;
      scores[2 * quarter][2 * query + 1] = four.y;
      scores[2 * quarter + 1][2 * query] = four.z;
      scores[2 * quarter + 1][2 * query + 1] = four.w;
    }
    running.template weigh_query<kPageTokens>(scores, query);
#pragma unroll
    for (int tile = 0; tile < kPageTokens / 8; ++tile) {
      weights[tile][query] = pack_pair<T>(scores[tile][2 * query], scores[tile][2 * query + 1]);
    }
#pragma unroll
    for (float(&sums)[4] : running.output) {
      sums[2 * query] *= running.shrink[query];
      sums[2 * query + 1] *= running.shrink[query];
    }
  }
}

/// Goes through the span's pages, and stores a result for each fixed span among them, or one for all.
template <typename T, int kHeadDim, int kBits>
__device__ __forceinline__ void attend_span(const Arguments& arguments, const KeySpan& span, int first_head,
                                            int head_count, PageRing<T, kHeadDim, kBits>& ring,
                                            SharedFront<kHeadDim>& front) {
  using Page = StagedPage<T, kHeadDim, kBits>;
  const AttentionCall& call = arguments.call;
  uint4 queries[kHeadDim / 16];
#pragma unroll
  for (int step = 0; step < kHeadDim / 16; ++step)
    queries[step] = load_queries<kHeadDim>(shared_address(front.queries), step);

  RunningAttention<kHeadDim, Page::kWarpDimensions> running;
  const int warp = warp_index();
  const int newest = span.length - 1;
  const int earliest = window_start(call.layer.window, newest);
  uint32_t weights[kPageTokens / 8][2] = {};
  int stage = 0;
  int partial = span.own_partial;
  int fixed_end = fixed_span_start(span.fixed_span + 1);
  for (int index = span.first_page; index < span.end_page; ++index) {
    if (index == fixed_end) {
      store_result<T>(call, span, partial++, first_head, head_count, running);
      running = {};
      fixed_end = fixed_span_start(span.fixed_span + partial - span.own_partial + 1);
    }
    const Page page = ring.staged(stage);
    const int first_key = index * kPageTokens + warp * kWarpKeys;
    const int visible = span.length - first_key;
    wait_for_copies(arguments.stages - 1);
    __syncwarp();
    if (visible > 0 && visible <= kWarpKeys) {
      page.insert(newest % kPageTokens, front.newest);
      __syncwarp();
    }
    share_scores(page, queries, earliest - first_key, visible, head_count, warp, front);
    __syncthreads();
    weigh_page<T>(front, head_count, running, weights);
    page.add_values(running.output, weights);
    __syncthreads();
    ring.fetch_next(stage);
    if (++stage == arguments.stages) stage = 0;
  }
  store_result<T>(call, span, partial, first_head, head_count, running);
}

template <typename T, int kHeadDim, int kBits>
__global__ void __launch_bounds__(kThreads, 3) decode_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(128) std::byte shared[];
  constexpr int kVectors = kHeadDim / kVectorValues;
  const AttentionCall& call = arguments.call;
  const KeySpan span = call.plan.spans[blockIdx.y];
  if (span.sequence < 0) return;  // The first span always exists, so the launch as a whole still waits.

  auto& front = *reinterpret_cast<SharedFront<kHeadDim>*>(shared);
  const int kv_head = blockIdx.x % call.shape.kv_heads;
  const int earlier_heads = blockIdx.x / call.shape.kv_heads * kDecodeHeads;
  const int first_head = kv_head * call.group() + earlier_heads;
  const int head_count = min(kDecodeHeads, call.group() - earlier_heads);

  PageRing<T, kHeadDim, kBits> ring(call, span, kv_head, shared + sizeof(front));
  const int newest_block = (span.length - 1) / kPageTokens;
  const bool has_newest = span.length > 0 && newest_block < span.end_page;
  const int newest_in_pool = has_newest ? call.pool_page(span.first_block + newest_block) : 0;
#pragma unroll 1
  for (int stage = 0; stage < arguments.stages; ++stage) ring.fetch_next(stage);
  std::byte* newest_page = has_newest ? call.page(call.cache, {kHeadDim, kBits}, newest_in_pool, kv_head) : nullptr;
  for (int row = head_count + threadIdx.x / kVectors; row < kDecodeHeads; row += kThreads / kVectors) {
    store_shared(shared_address(front.queries) + swizzled_offset<kHeadDim * 2>(row, threadIdx.x % kVectors), {});
  }

  wait_for_inputs();
  let_next_kernel_start();  // Its first weights then load while this kernel leaves the memory idle.
  stage_heads<T, kHeadDim, kBits>(call, span, kv_head, first_head, head_count, newest_page, front);
  __syncthreads();
  attend_span(arguments, span, first_head, head_count, ring, front);
  if (span.partials > 1) merge_spans<T, kHeadDim>(call, span, first_head, head_count);
}

template <typename T, int kHeadDim, int kBits>
void launch(Launcher& launcher, const AttentionCall& call, int stages) {
  constexpr int kPageBytes = GpuPage{kHeadDim, kBits}.bytes();
  const dim3 blocks(call.shape.kv_heads * ceil_div(call.group(), kDecodeHeads), call.plan.span_count);
  const int shared_bytes = sizeof(SharedFront<kHeadDim>) + stages * kPageBytes;
  launcher.launch(decode_kernel<T, kHeadDim, kBits>, {blocks, kThreads, shared_bytes}, {call, stages});
}

}  // namespace

void attend_decode(Launcher& launcher, const AttentionCall& call, int stages) {
  with_heads(call.shape.compute_type, call.shape.head_dim, [&]<typename T, typename HeadDim>(T, HeadDim) {
    constexpr int kHeadDim = HeadDim::value;
    const int bits = call.shape.numerics.cache_bits;
    (bits == 16  ? launch<T, kHeadDim, 16>
     : bits == 8 ? launch<T, kHeadDim, 8>
                 : launch<T, kHeadDim, 4>)(launcher, call, stages);
  });
}

}  // namespace tailrace::cuda
