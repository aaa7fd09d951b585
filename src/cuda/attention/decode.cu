// Attention for one-row sequences, with RoPE and the cache write, in one launch.
//
// A block takes one span of keys and the query heads of one KV head, through a ring of pages that it fills before the
// new row exists. Each warp scores a quarter of a page's keys. Then each weighs them all, and adds up a quarter of the
// values' dimensions. So a query meets the arithmetic of prefill_sm80.cu, in the same order. The last block of a
// sequence to finish merges the spans, first to last.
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

/// A page in shared memory. It lies as in the cache, but that each row's vectors are swizzled.
template <typename T, int kHeadSize, int kBits>
class StagedPage {
 public:
  static constexpr int kBytes = CardPage{kHeadSize, kBits}.bytes();
  static constexpr int kRowBytes = CardPage{kHeadSize, kBits}.row_bytes();
  static constexpr int kWarpDimensions = kHeadSize / kWarps;

  __device__ StagedPage(std::byte* memory, int warp) : memory_(memory), warp_(warp) {}

  /// What a lane copies of every page, as offsets in it.
  struct Share {
    int row;
    uint32_t from;
    uint32_t to;
    /// For the lanes that copy scales.
    int scales_token;
    uint32_t scales;

    __device__ explicit Share(int warp) {
      const int lane = lane_index();
      row = warp * kWarpKeys + lane / kRowVectors;
      from = warp * kWarpKeys * kRowBytes + lane * 16;
      to = offset(row, lane % kRowVectors);
      scales_token = warp * kWarpKeys + lane % 2 * kVectorValues;
      scales = kScalesOffset + 2 * (lane / 2 * kPageTokens + scales_token);
    }
  };

  /// Starts to copy the warp's keys and values. Those from token `cached` on become zero.
  __device__ __forceinline__ void fetch(const std::byte* page, const Share& share, int cached) const {
    const uint32_t base = shared_address(memory_);
    const std::byte* own = page + share.from;
    asm("" : "+l"(own));  // Or each copy's address would be worked out from the start.
#pragma unroll
    for (int first = 0; first < kWarpKeys; first += kWarpLanes / kRowVectors) {
      const uint32_t to = base + (share.to ^ twist(first) * 16) + first * kRowBytes;
      const bool present = first < cached - share.row;
      copy_async_or_zero(to, own + first * kRowBytes, present);
      copy_async_or_zero(to + kValuesOffset, own + first * kRowBytes + kValuesOffset, present);
    }
    if (kBits < 16 && lane_index() < 4) {
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(base + share.scales), "l"(page + share.scales),
                   "r"(2 * max(0, min(cached - share.scales_token, kVectorValues)))
                   : "memory");
    }
  }

  /// `rows` are a key and a value, and then their scales.
  __device__ __forceinline__ void insert(int token, const std::byte* rows) const {
    const int lane = lane_index();
    if (lane < 2 * kRowVectors) {
      store_shared(address(token, lane % kRowVectors) + lane / kRowVectors * kValuesOffset,
                   reinterpret_cast<const uint4*>(rows)[lane]);
    }
    if (kBits < 16 && lane < 2)
      scales()[lane * kPageTokens + token] = reinterpret_cast<const uint16_t*>(rows + 2 * kRowBytes)[lane];
  }

  /// Over the warp's keys.
  __device__ __forceinline__ void add_scores(Scores<kWarpKeys>& scores, const uint4 (&queries)[kHeadSize / 16]) const {
    const int lane = lane_index();
    uint32_t key_scales[2] = {};
#pragma unroll
    for (int tile = 0; tile < 2 && kBits < 16; ++tile)
      key_scales[tile] = scales()[warp_ * kWarpKeys + 8 * tile + lane / 4] * 0x10001U;
#pragma unroll
    for (int pair = 0; pair < kRowVectors / 2; ++pair) {
      const uint4 keys = load_matrices(address(warp_ * kWarpKeys + lane / 16 * 8 + lane % 8, 2 * pair + lane / 8 % 2));
      const uint32_t words[2][2] = {{keys.x, keys.y}, {keys.z, keys.w}};
#pragma unroll
      for (int step = 0; step < kFields; ++step) {
#pragma unroll
        for (int tile = 0; tile < 2; ++tile) {
          const auto eight = [&](int index) {
            return restore_pair<T, kBits>(words[tile][index / kFields], index % kFields, key_scales[tile]);
          };
          multiply_add<T>(scores[tile], queries[pair * kFields + step], eight(2 * step), eight(2 * step + 1));
        }
      }
    }
  }

  /// Over the warp's dimensions. The lane has a pair of `weights` for each eight keys and each of its queries.
  __device__ __forceinline__ void add_values(float (&output)[kWarpDimensions / 8][4],
                                             const uint32_t (&weights)[kPageTokens / 8][2]) const {
    constexpr int kTiles = kWarpDimensions / 8;
    constexpr int kOwnFields = kTiles < kFields ? kTiles : kFields;
    const int lane = lane_index();
    // Two warps may share a vector.
    const int shift = kOwnFields < kFields ? warp_ * kTiles % kFields * kBits : 0;
#pragma unroll
    for (int first = 0; first < kPageTokens; first += kWarpLanes) {
      uint32_t value_scales[4] = {};
#pragma unroll
      for (int eight = 0; eight < 4 && kBits < 16; ++eight) {
        value_scales[eight] = reinterpret_cast<const uint32_t*>(scales() + kPageTokens + first + 8 * eight)[lane % 4];
      }
      uint4 vectors[kTiles / kOwnFields];
#pragma unroll
      for (int vector = 0; vector < kTiles / kOwnFields; ++vector) {
        vectors[vector] =
            load_matrices_transposed(address(first + lane, warp_ * kTiles / kFields + vector) + kValuesOffset);
      }
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        const auto* pairs = weights + first / 8 + 2 * step;
        const uint4 operand{pairs[0][0], pairs[0][1], pairs[1][0], pairs[1][1]};
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
          const uint4& words = vectors[tile / kOwnFields];
          const auto restore = [&](uint32_t word, int eight) {
            return restore_pair<T, kBits>(word >> shift, tile % kOwnFields, value_scales[2 * step + eight]);
          };
          multiply_add<T>(output[tile], operand, restore(step == 0 ? words.x : words.z, 0),
                          restore(step == 0 ? words.y : words.w, 1));
        }
      }
    }
  }

 private:
  static constexpr int kFields = 16 / kBits;
  static constexpr int kRowVectors = kRowBytes / 16;
  static constexpr int kValuesOffset = kPageTokens * kRowBytes;
  static constexpr int kScalesOffset = 2 * kValuesOffset;

  /// With this swizzle, one vector of eight rows in a run meets no bank conflict.
  static __device__ uint32_t twist(unsigned row) {
    return kRowVectors >= 8 ? row % 8 : row * kRowVectors / 8 % kRowVectors;
  }
  static __device__ uint32_t offset(int row, int vector) { return row * kRowBytes + (vector ^ twist(row)) * 16; }
  __device__ uint32_t address(int row, int vector) const { return shared_address(memory_) + offset(row, vector); }

  __device__ uint16_t* scales() const { return reinterpret_cast<uint16_t*>(memory_ + kScalesOffset); }

  std::byte* memory_;
  int warp_;
};

/// What comes before the ring in shared memory.
template <int kHeadSize>
struct alignas(128) SharedFront {
  std::byte queries[kDecodeHeads * kHeadSize * 2];
  /// The new key and value, as `StagedPage::insert` takes them.
  std::byte newest[2 * kHeadSize * 2];
  /// A lane's four scores, for each of its two queries.
  float4 scores[2][kWarps][kWarpLanes];
};

template <int kHeadSize>
__device__ float* partial_of(const AttentionCall& call, int partial, int head) {
  return call.plan.partials + (static_cast<size_t>(partial) * call.shape.query_heads + head) * (kHeadSize + 4);
}

/// The warp's dimensions of the output, or of a partial result if the sequence has several.
template <typename T, int kHeadSize, int kOutputs>
__device__ __forceinline__ void store_result(const AttentionCall& call, const KeySpan& span, int partial_index,
                                             int first_head, int head_count,
                                             const RunningAttention<kHeadSize, kOutputs>& running) {
  const int warp = threadIdx.x / kWarpLanes;
  const int lane = lane_index();
#pragma unroll
  for (int query = 0; query < 2; ++query) {
    const float weight = running.total_weight(query);
    const float scale = weight == 0 ? 0 : 1 / weight;
    const int head = first_head + lane / 4 + 8 * query;
    if (head >= first_head + head_count) continue;
    auto* output = reinterpret_cast<uint32_t*>(Heads<T, kHeadSize>{call}.output(span.sequence, head));
    auto* partial = reinterpret_cast<float2*>(partial_of<kHeadSize>(call, partial_index, head));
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
    if (span.partials > 1 && warp == 0 && lane % 4 == 0) partial[kHeadSize / 2] = {running.largest[query], weight};
  }
}

/// Does nothing unless this block is its sequence's last to finish.
template <typename T, int kHeadSize>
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

  constexpr int kQuads = kHeadSize / 4;
  constexpr int kBatch = 17;
  const int quad = threadIdx.x % kQuads;
  for (int head = first_head + threadIdx.x / kQuads; head < first_head + head_count; head += kThreads / kQuads) {
    float4 output{};
    float largest = kNoScore;
    float weight = 0;
    for (int first = 0; first < span.partials; first += kBatch) {
      float4 outputs[kBatch];
      float2 totals[kBatch];
      const float* stored = partial_of<kHeadSize>(call, span.first_partial + first, head);
#pragma unroll
      for (int index = 0; index < kBatch; ++index, stored += call.shape.query_heads * (kHeadSize + 4)) {
        if (first + index >= span.partials) break;
        outputs[index] = __ldcg(reinterpret_cast<const float4*>(stored) + quad);
        totals[index] = __ldcg(reinterpret_cast<const float2*>(stored + kHeadSize));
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
    reinterpret_cast<uint2*>(Heads<T, kHeadSize>{call}.output(span.sequence, head))[quad] =
        pack_quad<T>(output * (weight == 0 ? 0 : 1 / weight));
  }
}

/// Leaves the queries and, given `newest_page`, the new key and value in shared memory. Those also go to that page.
template <typename T, int kHeadSize, int kBits>
__device__ __forceinline__ void stage_heads(const AttentionCall& call, const KeySpan& span, int kv_head, int first_head,
                                            int head_count, std::byte* newest_page, SharedFront<kHeadSize>& front) {
  using Head = Heads<T, kHeadSize>;
  constexpr CardPage kLayout{kHeadSize, kBits};
  const Head heads{call};
  const int vector = threadIdx.x % Head::kVectors;
  // The rows after the query heads stand for the new key and value.
  const int rows = head_count + (newest_page == nullptr ? 0 : 2);
  for (int first = warp_index() * kWarpLanes / Head::kVectors; first < rows; first += kThreads / Head::kVectors) {
    const int row = first + lane_index() / Head::kVectors;
    const int extra = row - head_count;
    const int head = extra < 0 ? first_head + row : extra == 0 ? heads.key_head(kv_head) : heads.value_head(kv_head);
    const Part part = heads.load_prepared(span.sequence, head, vector);
    const CacheRow<T> rounded = round_for_cache<T, kHeadSize>(part, kBits);
    if (extra < 0) {
      store_shared(shared_address(front.queries) + swizzled_offset<kHeadSize * 2>(row, vector), part.pack<T>());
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

template <typename T, int kHeadSize, int kBits>
__global__ void __launch_bounds__(kThreads, 3) decode_kernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(128) std::byte shared[];
  using Page = StagedPage<T, kHeadSize, kBits>;
  constexpr CardPage kLayout{kHeadSize, kBits};
  constexpr int kVectors = kHeadSize / kVectorValues;
  const AttentionCall& call = arguments.call;
  const KeySpan span = call.plan.spans[blockIdx.y];
  if (span.sequence < 0) return;  // The first span always exists, so the launch as a whole still waits.

  auto& front = *reinterpret_cast<SharedFront<kHeadSize>*>(shared);
  const int warp = warp_index();
  const int lane = lane_index();
  const int kv_head = blockIdx.x % call.shape.kv_heads;
  const int earlier_heads = blockIdx.x / call.shape.kv_heads * kDecodeHeads;
  const int first_head = kv_head * call.group() + earlier_heads;
  const int head_count = min(kDecodeHeads, call.group() - earlier_heads);
  const int32_t* pages = call.batch.pages + span.page_list;
  const int newest = span.length - 1;
  const auto staged = [&](int stage) { return Page(shared + sizeof(front) + stage * Page::kBytes, warp); };

  // The warp looks pages up a lane each, long before it needs them.
  const auto look_up = [&](int first) { return first + lane < span.end_page ? pages[first + lane] : 0; };
  int in_pool = look_up(span.first_page);
  int later_in_pool = look_up(span.first_page + kWarpLanes);
  const bool has_newest = span.length > 0 && newest / kPageTokens < span.end_page;
  const int newest_in_pool = has_newest ? pages[newest / kPageTokens] : 0;
  const typename Page::Share share(warp);
  int ahead = span.first_page;
  const auto fetch_next = [&](int stage) {
    if (ahead < span.end_page) {
      const int place = static_cast<unsigned>(ahead - span.first_page) % kWarpLanes;
      const std::byte* page = call.page(call.cache, kLayout, __shfl_sync(kAllLanes, in_pool, place), kv_head);
      staged(stage).fetch(page, share, newest - ahead * kPageTokens);
      ++ahead;
      if (place == kWarpLanes - 1) {
        in_pool = later_in_pool;
        later_in_pool = look_up(ahead + kWarpLanes);
      }
    }
    commit_copies();
  };
#pragma unroll 1
  for (int stage = 0; stage < arguments.stages; ++stage) fetch_next(stage);
  std::byte* newest_page = has_newest ? call.page(call.cache, kLayout, newest_in_pool, kv_head) : nullptr;
  for (int row = head_count + threadIdx.x / kVectors; row < kDecodeHeads; row += kThreads / kVectors) {
    store_shared(shared_address(front.queries) + swizzled_offset<kHeadSize * 2>(row, threadIdx.x % kVectors), {});
  }

  wait_for_inputs();
  let_next_kernel_start();  // Its first weights then load while this kernel leaves the memory idle.
  stage_heads<T, kHeadSize, kBits>(call, span, kv_head, first_head, head_count, newest_page, front);
  __syncthreads();
  uint4 queries[kHeadSize / 16];
#pragma unroll
  for (int step = 0; step < kHeadSize / 16; ++step)
    queries[step] = load_queries<kHeadSize>(shared_address(front.queries), step);

  RunningAttention<kHeadSize, Page::kWarpDimensions> running;
  const int window_start = call.window_start(newest);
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
    const Page page = staged(stage);
    const int first_key = index * kPageTokens + warp * kWarpKeys;
    const int visible = span.length - first_key;
    wait_for_copies(arguments.stages - 1);
    __syncwarp();
    if (visible > 0 && visible <= kWarpKeys) {
      page.insert(newest % kPageTokens, front.newest);
      __syncwarp();
    }
    Scores<kWarpKeys> own = {};
    page.add_scores(own, queries);
    if (visible < kWarpKeys || first_key < window_start) {
      mask_scores<kWarpKeys>(own, {visible, visible});
      mask_early_scores<kWarpKeys>(own, {window_start - first_key, window_start - first_key});
    }
    front.scores[0][warp][lane] = {own[0][0], own[0][1], own[1][0], own[1][1]};
    if (head_count > 8) front.scores[1][warp][lane] = {own[0][2], own[0][3], own[1][2], own[1][3]};
    __syncthreads();

#pragma unroll
    for (int query = 0; query < 2; ++query) {
      if (query == 1 && head_count <= 8) break;
      Scores<kPageTokens> scores;
#pragma unroll
      for (int quarter = 0; quarter < kWarps; ++quarter) {
        const float4 four = front.scores[query][quarter][lane];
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
    page.add_values(running.output, weights);
    __syncthreads();
    fetch_next(stage);
    if (++stage == arguments.stages) stage = 0;
  }

  store_result<T>(call, span, partial, first_head, head_count, running);
  if (span.partials > 1) merge_spans<T, kHeadSize>(call, span, first_head, head_count);
}

template <typename T, int kHeadSize, int kBits>
void launch(Launcher& launcher, const AttentionCall& call, int stages) {
  constexpr int kPageBytes = CardPage{kHeadSize, kBits}.bytes();
  const dim3 blocks(call.shape.kv_heads * ceil_div(call.group(), kDecodeHeads), call.plan.span_count);
  const int shared_bytes = sizeof(SharedFront<kHeadSize>) + stages * kPageBytes;
  launcher.launch(decode_kernel<T, kHeadSize, kBits>, {blocks, kThreads, shared_bytes}, {call, stages});
}

}  // namespace

void attend_decode(Launcher& launcher, const AttentionCall& call, int stages) {
  with_heads(call.shape.compute_type, call.shape.head_size, [&]<typename T, typename HeadSize>(T, HeadSize) {
    constexpr int kHeadSize = HeadSize::value;
    const int bits = call.shape.numerics.cache_bits;
    (bits == 16  ? launch<T, kHeadSize, 16>
     : bits == 8 ? launch<T, kHeadSize, 8>
                 : launch<T, kHeadSize, 4>)(launcher, call, stages);
  });
}

}  // namespace tailrace::cuda
