// The warpgroup that feeds Hopper's grouped GEMMs. One warp claims tiles and fetches their weights, two gather their
// rows of input, which TMA cannot do through an index, and one tells other blocks when a tile is stored.
#pragma once

#include "cuda/experts/grouped_gemm.cuh"
#include "cuda/hopper.cuh"

namespace tailrace::cuda::grouped {

inline constexpr int kMostTileRows = 160;
inline constexpr int kTilePanels = 8;
inline constexpr int kGatherThreads = 2 * kWarpLanes;
inline constexpr int kTileSlots = 4;

struct Arguments {
  CUtensorMap weights[2];
  /// The second, if any, reads what the first writes.
  GroupedGemm gemms[2];
  int gemm_count;
  Rows members;
  Rows counts;
  /// Zeros at the start: the tiles claimed, and for each expert the first GEMM's tiles that are stored.
  int* claimed;
  int* stored;
  int tile_rows;
  int stages;
  int input_bytes;
  int piece_bytes;
  /// An expert with no more is multiplied by mma.sync.
  int most_synchronous_rows;

  __host__ __device__ int stage_bytes() const { return input_bytes + kTilePanels * piece_bytes; }
  __device__ int column_tiles(int gemm) const { return ceil_div(gemms[gemm].bank.first.panels(), kTilePanels); }
};

struct __align__(16) TileSlot {
  /// 0 once there are no more tiles.
  int rows;
  int gemm;
  int expert;
  int first_panel;
  /// The gathering warps copy them from `members`, before the tile's first stage is full.
  int pairs[kMostTileRows];
  const int* members;
};

/// It follows every stage's input, and then every stage's weights.
struct Board {
  TileSlot tiles[kTileSlots];
  uint64_t stage_barriers[2 * StageRing::kMaxStages];
  uint64_t slot_barriers[2 * kTileSlots];
  uint64_t store_barriers[2 * kTileSlots];
  /// Only those of the experts that are held have memory.
  int counts[kMaxExperts + 1];
};

/// A thread's view of its block's shared memory.
struct Pipeline {
  __device__ Pipeline(const Arguments& arguments, std::byte* shared)
      : board(*reinterpret_cast<Board*>(shared + arguments.stages * arguments.stage_bytes())),
        inputs(shared_address(shared)),
        weights(inputs + arguments.stages * arguments.input_bytes),
        stages(shared_address(board.stage_barriers), arguments.stages),
        slots(shared_address(board.slot_barriers), kTileSlots),
        stores(shared_address(board.store_barriers), kTileSlots) {}

  /// Waits for it.
  __device__ TileSlot& next_tile() const {
    slots.wait_until_full();
    return board.tiles[slots.stage()];
  }

  Board& board;
  uint32_t inputs;
  uint32_t weights;
  StageRing stages;
  StageRing slots;
  /// In step with the slots. One is full when its tile is stored.
  StageRing stores;
};

template <typename Weights>
inline constexpr bool kIsChunked = Weights::kInputs == kChunkInputs;

/// Counts as the thread's arrival once its copies so far have landed.
__device__ __forceinline__ void arrive_after_copies(const StageRing& ring) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(ring.full_barrier()) : "memory");
}

__device__ __forceinline__ int claim_tile(const Arguments& arguments) {
  return lane_index() == 0 ? atomicAdd(arguments.claimed, 1) : 0;
}

/// Returns the next claim, which it makes just early enough to hide its latency.
template <typename Weights>
__device__ __forceinline__ int fetch_weights(const Arguments& arguments, Pipeline& pipe, int gemm,
                                             const GroupTile& tile) {
  const PackedMatrix& matrix = arguments.gemms[gemm].bank.first;
  const int bytes = kTilePanels * Weights::bytes(matrix);
  const int pieces = ceil_div(matrix.inputs, Weights::kInputs);
  const int chunk_rows = matrix.value_bytes() / 1024;
  // Weights that no other tile reads must not push the rows out of L2.
  uint64_t policy;
  if (pipe.board.counts[tile.expert] <= arguments.tile_rows) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  }
  int claim = 0;
#pragma unroll 1
  for (int piece = 0; piece < pieces; ++piece, pipe.stages.advance()) {
    if (piece + 1 == pieces) claim = claim_tile(arguments);
    pipe.stages.wait_until_empty();
    const int3 place = kIsChunked<Weights> ? int3{0, piece * chunk_rows, tile.first_panel}
                                           : int3{piece * kBoxColumns, tile.first_panel * kPanelQuads, 0};
    if (elect_one()) {
      pipe.stages.expect(bytes);
      asm volatile(
          "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
          " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(pipe.weights +
                                                           pipe.stages.stage() * kTilePanels * arguments.piece_bytes),
          "l"(&arguments.weights[gemm]), "r"(place.x), "r"(place.y), "r"(place.z), "r"(tile.expert),
          "r"(pipe.stages.full_barrier()), "l"(policy)
          : "memory");
    }
    __syncwarp();
  }
  return claim;
}

/// `claim` is the first lane's result of `claim_tile`. A tile waits only for tiles that running blocks claimed before
/// it, so the blocks need not all run at once.
template <typename Weights>
__device__ __forceinline__ void schedule(const Arguments& arguments, Pipeline& pipe, int claim) {
  const int lane = lane_index();
  const Rows counts{pipe.board.counts, DType::i32, 1, arguments.counts.width};
  int earlier_tiles = 0;
  for (int gemm = 0; gemm < arguments.gemm_count; ++gemm) {
    const TileGrid grid{arguments.members, counts, arguments.tile_rows, kTilePanels, arguments.column_tiles(gemm)};
    TileFinder finder;
    GroupTile tile;
    while (finder.find(grid, __shfl_sync(kAllLanes, claim, 0) - earlier_tiles, tile)) {
      pipe.slots.wait_until_empty();
      TileSlot& slot = pipe.board.tiles[pipe.slots.stage()];
      if (lane == 0) {
        *reinterpret_cast<int4*>(&slot) = {tile.rows, gemm, tile.expert, tile.first_panel};
        slot.members = tile.pairs;
        pipe.slots.expect(0);
      }
      pipe.slots.advance();
      claim = fetch_weights<Weights>(arguments, pipe, gemm, tile);
    }
    earlier_tiles += finder.row_tiles() * grid.column_tiles;
  }
  pipe.slots.wait_until_empty();
  if (lane == 0) {
    pipe.board.tiles[pipe.slots.stage()].rows = 0;
    pipe.slots.expect(0);
  }
}

__device__ __forceinline__ void wait_for_first_gemm(const Arguments& arguments, const Pipeline& pipe, int expert) {
  const int tiles = ceil_div(pipe.board.counts[expert], arguments.tile_rows) * arguments.column_tiles(0);
  int stored;
  do {
    asm volatile("ld.acquire.gpu.b32 %0, [%1];" : "=r"(stored) : "l"(arguments.stored + expert) : "memory");
  } while (stored < tiles);
}

/// `thread` counts among the kGatherThreads. What rows past a tile's last hold reaches no stored sum.
template <typename Weights>
__device__ __forceinline__ void gather_rows(const Arguments& arguments, Pipeline& pipe, int thread) {
  constexpr int kBoxes = Weights::kInputs / kBoxColumns;
  constexpr int kOwnRows = 4;
  constexpr int kTurnRows = kGatherThreads / kBoxRowVectors * kOwnRows;
  const int own_row = thread / kBoxRowVectors * kOwnRows;
  const int own_vector = thread % kBoxRowVectors;
  const int own_input = own_vector * kVectorValues;
  for (;; pipe.slots.advance()) {
    TileSlot& tile = pipe.next_tile();
    const int rows = tile.rows;
    if (rows == 0) break;
    const GroupedGemm& gemm = arguments.gemms[tile.gemm];
    const int inputs = gemm.input.width;
    // The quotients by `sharers` are exact for any pair under 2^25.
    const uint32_t inverse = (1U << 31) / gemm.sharers + 1;
    int pairs[ceil_div(kMostTileRows, kGatherThreads)];
#pragma unroll
    for (int turn = 0; turn * kGatherThreads < kMostTileRows; ++turn) {
      pairs[turn] = turn * kGatherThreads + thread < rows ? tile.members[turn * kGatherThreads + thread] : -1;
    }
    if (tile.gemm > 0) wait_for_first_gemm(arguments, pipe, tile.expert);
#pragma unroll
    for (int turn = 0; turn * kGatherThreads < kMostTileRows; ++turn) {
      if (turn * kGatherThreads + thread < kMostTileRows) tile.pairs[turn * kGatherThreads + thread] = pairs[turn];
    }
    asm volatile("bar.sync 3, %0;" ::"n"(kGatherThreads) : "memory");
#pragma unroll 1
    for (int done = 0; done < inputs; done += Weights::kInputs, pipe.stages.advance()) {
      const uint16_t* source = static_cast<const uint16_t*>(gemm.input.data) + done + own_input;
      uint32_t to = pipe.inputs + pipe.stages.stage() * arguments.input_bytes;
      pipe.stages.wait_until_empty();
#pragma unroll 1
      for (int row = own_row; row < rows; row += kTurnRows, to += kTurnRows * kBoxRowBytes) {
        const int4 four = *reinterpret_cast<const int4*>(tile.pairs + row);
        const int own_pairs[kOwnRows] = {four.x, four.y, four.z, four.w};
#pragma unroll
        for (int index = 0; index < kOwnRows; ++index) {
          const uint16_t* from = source + static_cast<size_t>(__umulhi(2 * max(own_pairs[index], 0), inverse)) * inputs;
#pragma unroll
          for (int box = 0; box < kBoxes; ++box) {
            copy_async_or_zero(to + box * arguments.tile_rows * kBoxRowBytes +
                                   swizzled_offset<kBoxRowBytes>(own_row + index, own_vector),
                               from + box * kBoxColumns,
                               own_pairs[index] >= 0 && done + box * kBoxColumns + own_input < inputs);
          }
        }
      }
      arrive_after_copies(pipe.stages);
    }
  }
}

/// The fence takes about a microsecond, which the warps that multiply are spared.
__device__ __forceinline__ void announce_tiles(const Arguments& arguments, Pipeline& pipe) {
  for (;; pipe.slots.advance(), pipe.stores.advance()) {
    const TileSlot& tile = pipe.next_tile();
    if (tile.rows == 0) break;
    pipe.stores.wait_until_full();
    if (tile.gemm + 1 < arguments.gemm_count && lane_index() == 0) {
      asm volatile("fence.acq_rel.gpu; red.relaxed.gpu.add.s32 [%0], 1;" ::"l"(arguments.stored + tile.expert)
                   : "memory");
    }
    __syncwarp();
    pipe.slots.release(pipe.slots.stage());
  }
}

}  // namespace tailrace::cuda::grouped
