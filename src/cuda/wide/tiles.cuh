// How the blocks of wide attention find their work. They read it off the batch while the kernel before still runs.
//
// A tile is some of a sequence's queries for one KV head, which count row by row, and within a row head by head. Each
// tile of a prompt has a block, or several if there are few. The decoding tiles' runs of keys are laid end to end and
// cut into equal shares, as in stream-K, so that no mix of lengths leaves a multiprocessor idle.
#pragma once

#include "cuda/primitives.cuh"
#include "cuda/wide/kernels.h"

namespace tailrace::cuda {

/// A tile, and the part of its keys that a block takes.
struct WideTile {
  int sequence;
  int kv_head;
  int first_query;
  int first_run;
  int end_run;
  int part;
  /// Of its first query.
  WideSplit split;
};

class WideTiles {
 public:
  __device__ WideTiles(const WideCall& call, const WideGrid& grid) : call_(call), grid_(grid) {
    if (!grid.decodes) {
      // Backwards, so that a sequence's longest tiles start first.
      sequence_ = call.batch.decode_count;
      place_ = (gridDim.x - 1 - blockIdx.x) / grid.most_parts;
      end_ = place_ + 1;
      return;
    }
    int total = 0;
#pragma unroll 4
    for (int index = lane_index(); index < call.batch.decode_count; index += kWarpLanes) total += cost_of(index);
    total = __reduce_add_sync(kAllLanes, total);
    share_ = max(1, ceil_div(total, static_cast<int>(gridDim.x)));
    place_ = blockIdx.x * share_;
    end_ = min(place_ + share_, total);
  }

  /// All of a block's threads get the same.
  __device__ bool next(WideTile& tile) {
    while (place_ < end_ && find_sequence()) {
      const BatchSequence& sequence = call_.batch.sequences[sequence_];
      const int each = tile_cost(sequence);
      const int index = (place_ - start_) / each;
      const int tile_start = start_ + index * each;
      tile.sequence = sequence_;
      tile.kv_head = index % call_.layer.kv_heads;
      tile.first_query = index / call_.layer.kv_heads * kWideQueries;
      const bool has_part =
          grid_.decodes ? take_share(tile, tile_start, runs_of(sequence.length)) : take_even_part(tile, sequence);
      place_ = tile_start + each;
      if (has_part) return true;
    }
    return false;
  }

 private:
  /// Starting and ending a tile takes about as long as so many runs.
  static constexpr int kTileOverhead = 2;
  static constexpr int kFewestPromptRuns = 8;

  static __device__ int runs_of(int keys) { return max(1, ceil_div(keys, kWideRunKeys)); }
  __device__ int tile_cost(const BatchSequence& sequence) const {
    return grid_.decodes ? runs_of(sequence.length) + kTileOverhead : 1;
  }
  __device__ int cost_of(int index) const {
    const BatchSequence& sequence = call_.batch.sequences[index];
    return ceil_div(sequence.rows * call_.group(), kWideQueries) * call_.layer.kv_heads * tile_cost(sequence);
  }

  /// Moves on to the sequence that `place_` lies in.
  __device__ bool find_sequence() {
    const int count = grid_.decodes ? call_.batch.decode_count : call_.batch.sequence_count;
    for (; sequence_ < count; sequence_ += kWarpLanes) {
      const int own = sequence_ + lane_index() < count ? cost_of(sequence_ + lane_index()) : 0;
      int through = own;
#pragma unroll
      for (int distance = 1; distance < kWarpLanes; distance *= 2) {
        const int earlier = __shfl_up_sync(kAllLanes, through, distance);
        if (lane_index() >= distance) through += earlier;
      }
      const int passed = __popc(__ballot_sync(kAllLanes, start_ + through <= place_));
      start_ += __reduce_add_sync(kAllLanes, lane_index() < passed ? own : 0);
      if (passed == kWarpLanes) continue;
      sequence_ += passed;
      return true;
    }
    return false;
  }

  // Only a block's first part can continue a tile, and only its last can start a split one. Each has its own rows.
  __device__ bool take_share(WideTile& tile, int tile_start, int runs) const {
    const bool is_whole = grid_.most_parts == 1;
    const int first_block = tile_start / share_;
    tile.first_run = place_ - tile_start;
    tile.end_run = is_whole ? runs : min(end_ - tile_start, runs);
    tile.part = blockIdx.x - first_block;
    tile.split = {static_cast<int>(gridDim.x + first_block) * kWideQueries, first_block * kWideQueries,
                  is_whole ? 1 : (tile_start + runs - 1) / share_ - first_block + 1};
    return tile.first_run < (is_whole ? 1 : runs);
  }

  __device__ bool take_even_part(WideTile& tile, const BatchSequence& sequence) const {
    const int rows = min(ceil_div(tile.first_query + kWideQueries, call_.group()), sequence.rows);
    const int runs = runs_of(sequence.length - sequence.rows + rows);
    const int parts = max(1, min(runs / kFewestPromptRuns, grid_.most_parts));
    tile.part = blockIdx.x % grid_.most_parts;
    tile.first_run = tile.part * runs / parts;
    tile.end_run = (tile.part + 1) * runs / parts;
    const int first = grid_.first_partial + (blockIdx.x - tile.part) * kWideQueries;
    tile.split = {first, first, parts};
    return tile.part < parts;
  }

  const WideCall& call_;
  const WideGrid& grid_;
  /// The block's work is what lies between these two, among all the launch's.
  int place_;
  int end_;
  int share_ = 1;
  int sequence_ = 0;
  /// Where that sequence's starts.
  int start_ = 0;
};

}  // namespace tailrace::cuda
