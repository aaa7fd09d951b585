#include <algorithm>

#include "cuda/attention/heads.cuh"

namespace tailrace::cuda {
namespace {

constexpr int kThreads = 128;

/// A block takes one row.
template <typename T, int kHeadDim>
__global__ void __launch_bounds__(kThreads) write_cache_kernel(const __grid_constant__ AttentionCall call) {
  using Head = Heads<T, kHeadDim>;
  const Head heads{call};
  let_next_kernel_start();
  const int row = call.batch.decode_count + blockIdx.x;
  const BatchSequence sequence = call.batch.sequences[call.batch.rows[row].sequence];
  const int place = sequence.length - sequence.rows + row - sequence.first_row;
  const int pool_page = sequence.length == 0 ? 0 : call.pool_page(sequence.first_block + place / kPageTokens);
  wait_for_inputs();
  if (sequence.length == 0) return;

  const GpuPage layout{kHeadDim, call.shape.numerics.cache_bits};
  const int vector = threadIdx.x % Head::kVectors;
  // Each iteration takes some keys with their values, or later some queries.
  const int kv_heads = call.shape.kv_heads;
  const int count = kv_heads + (call.has_simple_queries() ? 0 : call.shape.query_heads);
  for (int first = warp_index() * kWarpLanes / Head::kVectors; first < count; first += kThreads / Head::kVectors) {
    const int index = first + lane_index() / Head::kVectors;
    const int head = index < kv_heads ? heads.key_head(index) : index < count ? index - kv_heads : heads.value_head(0);
    const int value_head = heads.value_head(min(index, kv_heads - 1));
    const Part value_part = call.rope.norms.values && first < kv_heads ? heads.load_prepared(row, value_head, vector)
                                                                       : heads.load(row, value_head, vector);
    const Part part = heads.load_prepared(row, head, vector);
    __syncwarp();
    if (head < call.shape.query_heads) reinterpret_cast<uint4*>(heads.input(row, head))[vector] = part.pack<T>();
    if (first >= kv_heads) continue;
    const CacheRow<T> key = round_for_cache<T, kHeadDim>(part, layout.bits);
    const CacheRow<T> value = round_for_cache<T, kHeadDim>(value_part, layout.bits);
    if (index >= kv_heads) continue;
    std::byte* page = call.page(call.cache, layout, pool_page, index);
    store_row(layout, page, place % kPageTokens, vector, key);
    store_row(layout, page, kPageTokens + place % kPageTokens, vector, value);
    if (place != sequence.length - 1 || call.shape.query_heads == 0) continue;
      // Whole pages are multiplied, and a stale NaN would survive its weight of zero.
#pragma unroll 1
    for (int unused = place % kPageTokens + 1; unused < kPageTokens; ++unused) {
      store_row(layout, page, kPageTokens + unused, vector, CacheRow<T>{{}, T(0.0F)});
    }
  }
}

/// The blocks of a row take the pages of some rows of `Batch::pages`, each one page of one KV head at a time.
template <typename T, int kHeadDim>
__device__ __forceinline__ void widen(const AttentionCall& call, int first_block, int blocks) {
  constexpr int kVectors = kHeadDim / kVectorValues;
  constexpr int kBatch = 8;
  const GpuPage layout{kHeadDim, call.shape.numerics.cache_bits};
  const int kv_heads = call.shape.kv_heads;
  const int shift = threadIdx.x * layout.bits % 16;
  let_next_kernel_start();
  wait_for_inputs();

  for (int item = blockIdx.x; item < blocks * kv_heads; item += gridDim.x) {
    const int pool_page = call.pool_page(first_block + item / kv_heads);
    const std::byte* page = call.page(call.cache, layout, pool_page, item % kv_heads);
    auto* wide = reinterpret_cast<uint4*>(call.page(call.wide_cache, {kHeadDim, 16}, pool_page, item % kv_heads));
    for (int start = threadIdx.x; start < 2 * kPageTokens * kVectors; start += kBatch * kThreads) {
      uint4 vectors[kBatch];
      uint32_t scales[kBatch];
#pragma unroll
      for (int turn = 0; turn < kBatch; ++turn) {
        const int index = start + turn * kThreads;
        vectors[turn] = reinterpret_cast<const uint4*>(page)[index * layout.bits / 16];
        scales[turn] = reinterpret_cast<const uint16_t*>(page + layout.scales_offset())[index / kVectors] * 0x10001U;
      }
#pragma unroll
      for (int turn = 0; turn < kBatch; ++turn) {
        const auto restore = [&](uint32_t word) {
          return layout.bits == 8 ? restore_pair<T, 8>(word >> shift, 0, scales[turn])
                                  : restore_pair<T, 4>(word >> shift, 0, scales[turn]);
        };
        const uint4 vector = vectors[turn];
        wide[start + turn * kThreads] = {restore(vector.x), restore(vector.y), restore(vector.z), restore(vector.w)};
      }
    }
  }
}

template <typename T, int kHeadDim>
__global__ void __launch_bounds__(kThreads) widen_prompts_kernel(const __grid_constant__ AttentionCall call) {
  const BatchSequence sequence = call.batch.sequences[call.batch.decode_count + blockIdx.y];
  const int first = call.first_page_seen(sequence.length - sequence.rows);
  widen<T, kHeadDim>(call, sequence.first_block + first, ceil_div(sequence.length, kPageTokens) - first);
}

/// Of the tiles that have the same pages, the first widens them.
template <typename T, int kHeadDim>
__global__ void __launch_bounds__(kThreads) widen_shared_kernel(const __grid_constant__ AttentionCall call) {
  const SharedTile tile = call.plan.shared_tiles[blockIdx.y];
  widen<T, kHeadDim>(call, tile.first_block, tile.first_query == 0 ? tile.pages : 0);
}

}  // namespace

void widen_shared_pages(Launcher& launcher, const AttentionCall& call) {
  const int tiles = call.batch.shared_tiles;
  const dim3 blocks(std::max(2 * call.shape.kv_heads, 12 * launcher.limits().multiprocessors / tiles), tiles);
  with_heads(call.shape.compute_type, call.shape.head_dim, [&]<typename T, typename HeadDim>(T, HeadDim) {
    launcher.launch(widen_shared_kernel<T, HeadDim::value>, {blocks, kThreads}, call);
  });
}

void write_prefill_cache(Launcher& launcher, const AttentionCall& call) {
  const Batch& batch = call.batch;
  with_heads(call.shape.compute_type, call.shape.head_dim, [&]<typename T, typename HeadDim>(T, HeadDim) {
    launcher.launch(write_cache_kernel<T, HeadDim::value>, {dim3(batch.row_count - batch.decode_count), kThreads},
                    call);
    if (call.wide_cache == call.cache) return;
    const int sequences = batch.sequence_count - batch.decode_count;
    const int multiprocessors = launcher.limits().multiprocessors;
    const dim3 blocks(std::max(multiprocessors, 8 * multiprocessors / sequences), sequences);
    launcher.launch(widen_prompts_kernel<T, HeadDim::value>, {blocks, kThreads}, call);
  });
}

}  // namespace tailrace::cuda
