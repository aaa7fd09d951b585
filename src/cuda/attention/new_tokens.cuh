// How a decode block prepares a step's own rows: its queries, and the keys and values that the cache does not have yet.
#pragma once

#include "cuda/attention/decode_block.cuh"

namespace tailrace::cuda {

/// The step's tokens that lie in a block's span and that its queries see, in shared memory.
template <typename T, int kHeadDim, int kBits>
class NewTokens {
 public:
  static constexpr int kRowBytes = GpuPage{kHeadDim, kBits}.row_bytes();
  /// As `StagedPage::insert` takes them.
  static constexpr int kTokenBytes = 2 * kRowBytes + (kBits < 16 ? 16 : 0);

  __device__ NewTokens(const AttentionCall& call, const KeySpan& span, const DecodeQueries& queries, std::byte* memory)
      : call_(call), span_(span), queries_(queries), memory_(memory), cached_(span.length - span.rows) {
    const int seen = call.layer.causal ? cached_ + queries.row(kDecodeQueries) + 1 : span.length;
    first_ = max(cached_, span.first_page * kPageTokens);
    end_ = max(first_, min(seen, span.end_page * kPageTokens));
    if (first_ == end_) return;
    first_page_ = call.pool_page(span.first_block + first_ / kPageTokens);
    last_page_ = call.pool_page(span.first_block + (end_ - 1) / kPageTokens);
  }

  /// Leaves the queries and the tokens in shared memory. The sequence's last queries also put the tokens in the cache.
  /// `room` holds kMostSplitValues meanwhile.
  __device__ __forceinline__ void stage(std::byte* staged_queries, T* room, uint32_t* spare_word) const {
    constexpr GpuPage kLayout{kHeadDim, kBits};
    const bool is_split = call_.split_qkv.sums != nullptr;
    const Head heads{call_, is_split ? room : nullptr, queries_.head(0)};
    if (is_split) add_up_splits(heads);
    const int vector = threadIdx.x % Head::kVectors;
    const int items = round_up(queries_.count, 2) + 2 * (end_ - first_);
    // Later turns then find their inputs in L1.
    for (int index = kItemsATurn + threadIdx.x / Head::kVectors; index < items && !is_split; index += kItemsATurn) {
      const Item item = item_at(index);
      touch(reinterpret_cast<const uint4*>(heads.input(item.row, item.head)) + vector, spare_word);
      touch(call_.plan.angles + static_cast<size_t>(item.row) * (kHeadDim / 2) + 4 * vector, spare_word);
    }
    for (int first = warp_index() * kWarpLanes / Head::kVectors; first < items; first += kItemsATurn) {
      const int index = first + lane_index() / Head::kVectors;
      const Item item = item_at(min(index, items - 1));
      const bool is_value = index % 2 == 1;
      Part part = heads.load_prepared(item.row, item.head, vector);
      if (item.token > cached_) {
        move_fault_to_key(part, heads.load(item.row, heads.value_head(queries_.kv_head), vector), is_value);
      }
      const CacheRow<T> rounded = round_for_cache<T, kHeadDim>(part, kBits);
      if (index < queries_.count) {
        store_shared(shared_address(staged_queries) + swizzled_offset<kHeadDim * 2>(index, vector), part.pack<T>());
      } else if (index < items && item.token >= 0) {
        std::byte* own = memory_ + (item.token - first_) * kTokenBytes;
        if (vector % kLayout.fields() == 0) {
          *reinterpret_cast<uint4*>(own + is_value * kRowBytes + vector * kBits) = rounded.vector;
        }
        if (kBits < 16 && vector == 0) reinterpret_cast<T*>(own + 2 * kRowBytes)[is_value] = rounded.scale;
        if (!queries_.are_last(span_)) continue;
        const int page = item.token / kPageTokens == first_ / kPageTokens ? first_page_ : last_page_;
        store_row(kLayout, call_.page(call_.cache, kLayout, page, queries_.kv_head),
                  is_value * kPageTokens + item.token % kPageTokens, vector, rounded);
      }
    }
  }

  /// Those among the warp's keys, which start at `first_key`.
  __device__ __forceinline__ void insert(const StagedPage<T, kHeadDim, kBits>& page, int first_key) const {
    if (first_key + kWarpKeys <= first_) return;
#pragma unroll 4
    for (int token = max(first_, first_key); token < min(end_, first_key + kWarpKeys); ++token) {
      page.insert(token % kPageTokens, memory_ + (token - first_) * kTokenBytes);
    }
    __syncwarp();
  }

 private:
  using Head = Heads<T, kHeadDim>;
  static constexpr int kItemsATurn = kDecodeThreads / Head::kVectors;

  /// A head to prepare. The queries come first, made up to an even count, and then each token's key and value.
  struct Item {
    int row;
    int head;
    /// -1 for a query.
    int token;
  };

  __device__ Item item_at(int index) const {
    const int later = index - round_up(queries_.count, 2);
    if (later < 0) {
      const int query = min(index, queries_.count - 1);
      return {span_.first_row + queries_.row(query), queries_.head(query), -1};
    }
    const Head heads{call_};
    const int token = first_ + later / 2;
    return {span_.first_row + token - cached_,
            later % 2 == 0 ? heads.key_head(queries_.kv_head) : heads.value_head(queries_.kv_head), token};
  }

  /// In the order of `split_k_reduce`, and so to the same bits.
  __device__ __forceinline__ void add_up_splits(const Head& heads) const {
    constexpr int kBatch = 6;
    const SplitRows& split = call_.split_qkv;
    const int vector = threadIdx.x % Head::kVectors;
    const int stride = split.rows * split.width / 4;
#pragma unroll 1
    for (int index = threadIdx.x / Head::kVectors; index < 2 + queries_.count; index += kItemsATurn) {
      const int head =
          index < 2 ? heads.key_head(queries_.kv_head) + index * call_.shape.kv_heads : queries_.head(index - 2);
      const int column = head * kHeadDim + vector * kVectorValues;
      const auto* sums = reinterpret_cast<const float4*>(split.sums + span_.first_row * split.width + column);
      const auto* bias = reinterpret_cast<const float4*>(split.bias);
      const float4 biases[2] = {bias == nullptr ? float4{} : __ldg(bias + column / 4),
                                bias == nullptr ? float4{} : __ldg(bias + column / 4 + 1)};
      const uint4 addend = split.addend == nullptr
                               ? uint4{}
                               : __ldcg(static_cast<const uint4*>(split.addend) +
                                        (span_.first_row * call_.qkv_width + column) / kVectorValues);
      float4 totals[2] = {};
#pragma unroll 1
      for (int first = 0; first < split.splits; first += kBatch, sums += kBatch * stride) {
        float4 parts[kBatch][2];
#pragma unroll
        for (int part = 0; part < 2 * kBatch; ++part) {
          parts[part / 2][part % 2] =
              first + part / 2 < split.splits ? __ldcg(sums + part / 2 * stride + part % 2) : float4{};
        }
#pragma unroll
        for (int part = 0; part < 2 * kBatch; ++part) totals[part % 2] = totals[part % 2] + parts[part / 2][part % 2];
      }
      const uint2 halves[2] = {pack_quad<T>(totals[0] + biases[0] + unpack_quad<T>({addend.x, addend.y})),
                               pack_quad<T>(totals[1] + biases[1] + unpack_quad<T>({addend.z, addend.w}))};
      reinterpret_cast<uint4*>(heads.staged + index * kHeadDim)[vector] = bits_as<uint4>(halves);
    }
    __syncthreads();
  }

  static __device__ __forceinline__ void touch(const void* address, uint32_t* spare_word) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(spare_word)), "l"(address) : "memory");
  }

  /// A value that is not finite would survive the weight of zero that earlier rows give it. In the key, it spoils only
  /// the rows that see it.
  static __device__ __forceinline__ void move_fault_to_key(Part& part, const Part& values, bool is_value) {
    float sum = 0;
#pragma unroll
    for (const float value : values.values) sum = fmaf(value, 0, sum);
    if (sum == 0) return;
#pragma unroll
    for (float& value : part.values) value = is_value ? 0 : NAN;
  }

  const AttentionCall& call_;
  const KeySpan& span_;
  const DecodeQueries& queries_;
  std::byte* memory_;
  int cached_;
  int first_;
  int end_;
  int first_page_ = 0;
  int last_page_ = 0;
};

}  // namespace tailrace::cuda
