// How the decode kernel's pages reach shared memory, and what it multiplies them by.
#pragma once

#include "cuda/attention/heads.cuh"
#include "cuda/attention/softmax.cuh"

namespace tailrace::cuda {

inline constexpr int kDecodeWarps = 4;
inline constexpr int kWarpKeys = kPageTokens / kDecodeWarps;

/// A page in shared memory. It lies as in the cache, but that each row's vectors are swizzled.
template <typename T, int kHeadDim, int kBits>
class StagedPage {
 public:
  static constexpr int kBytes = GpuPage{kHeadDim, kBits}.bytes();
  static constexpr int kRowBytes = GpuPage{kHeadDim, kBits}.row_bytes();
  static constexpr int kWarpDimensions = kHeadDim / kDecodeWarps;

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
#pragma unroll
    for (int first = 0; first < 2 * kRowVectors; first += kWarpLanes) {
      const int own = first + lane;
      if (own >= 2 * kRowVectors) break;
      store_shared(address(token, own % kRowVectors) + own / kRowVectors * kValuesOffset,
                   reinterpret_cast<const uint4*>(rows)[own]);
    }
    if (kBits < 16 && lane < 2)
      scales()[lane * kPageTokens + token] = reinterpret_cast<const uint16_t*>(rows + 2 * kRowBytes)[lane];
  }

  /// Over the warp's keys.
  __device__ __forceinline__ void add_scores(Scores<kWarpKeys>& scores, const uint4 (&queries)[kHeadDim / 16]) const {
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

/// Keeps a ring of stages filled with a span's pages of one KV head. Each warp copies its own keys and values.
template <typename T, int kHeadDim, int kBits>
class PageRing {
 public:
  using Page = StagedPage<T, kHeadDim, kBits>;

  __device__ __forceinline__ PageRing(const AttentionCall& call, const KeySpan& span, int kv_head, std::byte* stages)
      : call_(call),
        span_(span),
        kv_head_(kv_head),
        stages_(stages),
        warp_(warp_index()),
        in_pool_(look_up(span.first_page)),
        later_in_pool_(look_up(span.first_page + kWarpLanes)),
        share_(warp_),
        ahead_(span.first_page) {}

  __device__ __forceinline__ Page staged(int stage) const { return Page(stages_ + stage * Page::kBytes, warp_); }

  /// Commits a group of copies even past the span's end, so that waits can count them.
  __device__ __forceinline__ void fetch_next(int stage) {
    if (ahead_ < span_.end_page) {
      const int place = static_cast<unsigned>(ahead_ - span_.first_page) % kWarpLanes;
      const int page = __shfl_sync(kAllLanes, in_pool_, place);
      staged(stage).fetch(call_.page(call_.cache, {kHeadDim, kBits}, page, kv_head_), share_,
                          span_.length - span_.rows - ahead_ * kPageTokens);
      ++ahead_;
      if (place == kWarpLanes - 1) {
        in_pool_ = later_in_pool_;
        later_in_pool_ = look_up(ahead_ + kWarpLanes);
      }
    }
    commit_copies();
  }

 private:
  /// The warp looks pages up a lane each, long before it needs them.
  __device__ __forceinline__ int look_up(int first) const {
    const int own = first + lane_index();
    return own < span_.end_page ? call_.pool_page(span_.first_block + own) : 0;
  }

  const AttentionCall& call_;
  const KeySpan& span_;
  int kv_head_;
  std::byte* stages_;
  int warp_;
  int in_pool_;
  int later_in_pool_;
  typename Page::Share share_;
  int ahead_;
};

}  // namespace tailrace::cuda
