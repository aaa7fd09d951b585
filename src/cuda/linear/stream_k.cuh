// Stream-K (Osama et al., 2023). Where whole tiles would leave some blocks idle in the last wave, the first tiles'
// chunks are laid end to end and dealt out evenly. A block that stops short of a tile's end hands its sums on, and the
// block that ends the tile adds them in a fixed order.
//
// A block takes its run backwards, so it hands on before it waits for anything, and it waits only for blocks that
// started before it. So the blocks need not all run at once.
#pragma once

#include "cuda/linear/gemm_tiles.cuh"
#include "cuda/linear/panel_sums.cuh"
#include "cuda/sizes/linear_scratch.h"

namespace tailrace::cuda {

/// Until another block has set it.
__device__ __forceinline__ void wait_for_signal(const int* flag) {
  for (int is_set = 0; is_set == 0;) {
    asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(is_set) : "l"(flag) : "memory");
  }
}

class TileSchedule {
 public:
  TileSchedule(const TileList& tiles, const Tiling& tiling, int chunks, int blocks, const LinearScratch& scratch)
      : tiles_(tiles),
        chunks_(chunks),
        blocks_(blocks),
        streamed_tiles_(tiling.streamed_tiles(tiles.size(), blocks)),
        sums_(reinterpret_cast<float4*>(scratch.sums)),
        flags_(scratch.stream_k_flags) {}

  __device__ int most_rows() const { return tiles_.most_rows(); }

  /// The block's tile, or part of one, for each turn from 0. False once there are no more.
  template <int kRows>
  __device__ __forceinline__ bool find(int turn, Tile& tile) const {
    int begin = 0;
    int end = INT32_MAX;
    int index = blockIdx.x + turn * gridDim.x;
    if (Tiling::may_stream(kRows) && streamed_tiles_ > 0) {
      const int last = (run_start(blockIdx.x + 1) - 1) / chunks_;
      const int parts = last - run_start(blockIdx.x) / chunks_ + 1;
      index = turn < parts ? last - turn : index + streamed_tiles_ - parts * gridDim.x;
      if (turn < parts) {
        begin = run_start(blockIdx.x) - index * chunks_.value();
        end = run_start(blockIdx.x + 1) - index * chunks_.value();
      }
    }
    if (index >= tiles_.size()) return false;
    tile = tiles_[index];
    tile.first_chunk = max(tile.first_chunk, begin);
    tile.end_chunk = min(tile.end_chunk, end);
    return true;
  }

  /// By each consumer warp, after a turn. Returns whether the sums are now the warp's to store.
  template <int kRows>
  __device__ __forceinline__ bool settle(const Tile& tile, int warp, PanelSums<kRows>& sums) const {
    if (!Tiling::may_stream(kRows) || streamed_tiles_ == 0) return true;
    const auto quads_of = [&](int block) {
      return sums_ + (block * kMostTilePanels + warp) * (kRows / 4 * kWarpLanes) + lane_index();
    };
    const auto flag_of = [&](int block) { return flags_ + block * kMostTilePanels + warp; };
    if (tile.end_chunk < chunks_.value()) {
      float4* quads = quads_of(blockIdx.x);
#pragma unroll
      for (int quad = 0; quad < kRows / 4; ++quad) {
        const float(&own)[4] = sums[quad % 2][quad / 2];
        __stcg(quads + quad * kWarpLanes, float4{own[0], own[1], own[2], own[3]});
      }
      __syncwarp();
      if (lane_index() == 0) asm volatile("st.release.gpu.global.b32 [%0], 1;" ::"l"(flag_of(blockIdx.x)) : "memory");
      return false;
    }
    const int tile_start = run_start(blockIdx.x) - tile.first_chunk;
#pragma unroll 1
    for (int block = blockIdx.x - 1; run_start(block + 1) > tile_start; --block) {
      wait_for_signal(flag_of(block));
      const float4* quads = quads_of(block);
#pragma unroll
      for (int quad = 0; quad < kRows / 4; ++quad) {
        const float4 given = __ldcg(quads + quad * kWarpLanes);
        float(&own)[4] = sums[quad % 2][quad / 2];
        own[0] += given.x;
        own[1] += given.y;
        own[2] += given.z;
        own[3] += given.w;
      }
      __syncwarp();
      if (lane_index() == 0) *flag_of(block) = 0;
    }
    return true;
  }

 private:
  __device__ int run_start(int block) const { return block * (streamed_tiles_ * chunks_.value()) / blocks_; }

  TileList tiles_;
  Divisor chunks_;
  Divisor blocks_;
  int streamed_tiles_;
  float4* sums_;
  int* flags_;
};

}  // namespace tailrace::cuda
