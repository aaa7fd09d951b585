// Paged decode attention with split-KV, as in flash-decoding. RoPE and the cache write are fused into the one launch.
//
// A block takes one span of keys and some queries of one KV head, through a ring of pages that it fills before the new
// rows exist. Each warp scores a quarter of a page's keys. Then each weighs them all, and adds up a quarter of the
// values' dimensions. So a query gets the same arithmetic as in prefill_sm80.cu, in the same order. The last block of
// those queries to finish merges the spans, first to last. When drafts give a sequence more queries than one block
// takes, neighbouring blocks read the same pages at the same time, so each leaves memory once.
#include "cuda/attention/new_tokens.cuh"

namespace tailrace::cuda {
namespace {

struct Arguments {
  AttentionCall call;
  int stages;
};

/// What comes before the ring in shared memory. The new tokens follow it.
template <int kHeadDim>
struct alignas(128) SharedFront {
  std::byte queries[kDecodeQueries * kHeadDim * 2];
  /// A lane's four scores, for each of its two queries.
  float4 scores[2][kDecodeWarps][kWarpLanes];
};

/// The keys that a lane's two queries see.
struct KeyRanges {
  int first[2];
  int end[2];
  /// All the block's queries see these.
  int common_first;
  int common_end;

  __device__ KeyRanges(const AttentionCall& call, const KeySpan& span, const DecodeQueries& queries) {
    const auto token_of = [&](int query) { return span.length - span.rows + queries.row(query); };
    const auto end_of = [&](int query) { return call.layer.causal ? token_of(query) + 1 : span.length; };
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      first[half] = window_start(call.layer.window, token_of(lane_index() / 4 + 8 * half));
      end[half] = end_of(lane_index() / 4 + 8 * half);
    }
    common_first = window_start(call.layer.window, token_of(kDecodeQueries));
    common_end = end_of(0);
  }
};

/// Scores the warp's quarter of a page, from `first_key` on, for all the warps to read.
template <typename Page, int kHeadDim>
__device__ __forceinline__ void share_scores(const Page& page, const uint4 (&queries)[kHeadDim / 16],
                                             const KeyRanges& seen, int first_key, int query_count, int warp,
                                             SharedFront<kHeadDim>& front) {
  Scores<kWarpKeys> own = {};
  page.add_scores(own, queries);
  if (first_key + kWarpKeys > seen.common_end || first_key < seen.common_first) {
    mask_scores<kWarpKeys>(own, {seen.end[0] - first_key, seen.end[1] - first_key});
    mask_early_scores<kWarpKeys>(own, {seen.first[0] - first_key, seen.first[1] - first_key});
  }
  front.scores[0][warp][lane_index()] = {own[0][0], own[0][1], own[1][0], own[1][1]};
  if (query_count > 8) front.scores[1][warp][lane_index()] = {own[0][2], own[0][3], own[1][2], own[1][3]};
}

/// Online softmax: makes `weights` from the whole page's scores, and rescales the sums so far.
template <typename T, int kHeadDim, int kOutputs>
__device__ __forceinline__ void weigh_page(const SharedFront<kHeadDim>& front, int query_count, float scale,
                                           RunningAttention<kHeadDim, kOutputs>& running,
                                           uint32_t (&weights)[kPageTokens / 8][2]) {
#pragma unroll
  for (int query = 0; query < 2; ++query) {
    if (query == 1 && query_count <= 8) break;
    Scores<kPageTokens> scores;
#pragma unroll
    for (int quarter = 0; quarter < kDecodeWarps; ++quarter) {
      const float4 four = front.scores[query][quarter][lane_index()];
      scores[2 * quarter][2 * query] = four.x;
      scores[2 * quarter][2 * query + 1] = four.y;
      scores[2 * quarter + 1][2 * query] = four.z;
      scores[2 * quarter + 1][2 * query + 1] = four.w;
    }
    running.template weigh_query<kPageTokens>(scores, query, scale);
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
__device__ __forceinline__ void attend_span(const Arguments& arguments, const KeySpan& span, const DecodeQueries& own,
                                            const KeyRanges& seen, const NewTokens<T, kHeadDim, kBits>& new_tokens,
                                            PageRing<T, kHeadDim, kBits>& ring, SharedFront<kHeadDim>& front) {
  using Page = StagedPage<T, kHeadDim, kBits>;
  const DecodeResults<T, kHeadDim> results(arguments.call, span, own);
  uint4 queries[kHeadDim / 16];
#pragma unroll
  for (int step = 0; step < kHeadDim / 16; ++step)
    queries[step] = load_queries<kHeadDim>(shared_address(front.queries), step);

  RunningAttention<kHeadDim, Page::kWarpDimensions> running;
  const int warp = warp_index();
  uint32_t weights[kPageTokens / 8][2] = {};
  int stage = 0;
  int partial = span.own_partial;
  int fixed_end = fixed_span_start(span.fixed_span + 1);
  for (int index = span.first_page; index < span.end_page; ++index) {
    if (index == fixed_end) {
      results.store(partial++, running);
      running = {};
      fixed_end = fixed_span_start(span.fixed_span + partial - span.own_partial + 1);
    }
    const Page page = ring.staged(stage);
    const int first_key = index * kPageTokens + warp * kWarpKeys;
    wait_for_copies(arguments.stages - 1);
    __syncwarp();
    new_tokens.insert(page, first_key);
    share_scores(page, queries, seen, first_key, own.count, warp, front);
    __syncthreads();
    weigh_page<T>(front, own.count, arguments.call.score_scale, running, weights);
    page.add_values(running.output, weights);
    __syncthreads();
    ring.fetch_next(stage);
    if (++stage == arguments.stages) stage = 0;
  }
  results.store(partial, running);
  if (span.partials > 1) results.merge();
}

/// With `kIsLean` it takes few enough registers for four blocks to share a multiprocessor.
template <typename T, int kHeadDim, int kBits, bool kIsLean = (kBits < 16)>
__global__ void __launch_bounds__(kDecodeThreads, kHeadDim > 128 ? 2
                                                  : kIsLean      ? 4
                                                                 : 3)
    decode_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(128) std::byte shared[];
  __shared__ uint32_t spare_word;
  constexpr int kVectors = kHeadDim / kVectorValues;
  const AttentionCall& call = arguments.call;
  const KeySpan span = call.plan.spans[blockIdx.y];
  const DecodeQueries queries(call, span);
  if (queries.count <= 0) return;  // The first block always has some, so the launch as a whole still waits.

  auto& front = *reinterpret_cast<SharedFront<kHeadDim>*>(shared);
  std::byte* stages = shared + sizeof(front);
  PageRing<T, kHeadDim, kBits> ring(call, span, queries.kv_head, stages);
  const NewTokens<T, kHeadDim, kBits> new_tokens(call, span, queries,
                                                 stages + arguments.stages * StagedPage<T, kHeadDim, kBits>::kBytes);
#pragma unroll 1
  for (int stage = 0; stage < arguments.stages; ++stage) ring.fetch_next(stage);
  for (int row = queries.count + threadIdx.x / kVectors; row < kDecodeQueries; row += kDecodeThreads / kVectors) {
    store_shared(shared_address(front.queries) + swizzled_offset<kHeadDim * 2>(row, threadIdx.x % kVectors), {});
  }
  const KeyRanges seen(call, span, queries);

  wait_for_inputs();
  let_next_kernel_start();  // Its first weights then load while this kernel leaves the memory idle.
  static_assert(sizeof(front.scores) == kMostSplitValues * sizeof(T));
  new_tokens.stage(front.queries, reinterpret_cast<T*>(front.scores), &spare_word);
  __syncthreads();
  attend_span(arguments, span, queries, seen, new_tokens, ring, front);
}

template <typename T, int kHeadDim, int kBits>
void launch(Launcher& launcher, const AttentionCall& call, int stages) {
  const int shared_bytes = sizeof(SharedFront<kHeadDim>) + stages * StagedPage<T, kHeadDim, kBits>::kBytes +
                           call.batch.decode_width * NewTokens<T, kHeadDim, kBits>::kTokenBytes;
  auto kernel = decode_kernel<T, kHeadDim, kBits>;
  if constexpr (kHeadDim == 128) {
    if (launcher.limits().hopper && stages == 1) kernel = decode_kernel<T, kHeadDim, kBits, true>;
  }
  launcher.launch(kernel, {dim3(call.shape.kv_heads, call.plan.span_count), kDecodeThreads, shared_bytes},
                  {call, stages});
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
