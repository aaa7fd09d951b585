#include "cuda/sizes/shared_keys.h"

#include <algorithm>
#include <utility>

#include "cuda/sizes/attention_plan.h"

namespace tailrace::cuda {
namespace {

constexpr int kMostWaves = 32;
/// Starting a tile, and merging its results, cost as much as this many of its pages.
constexpr int kTileStartPages = 4;
// Costs are in pages that the decode kernel reads for one sequence. It finds many of a shared prefix's in L2.
constexpr double kHopperTileCost = 1.7;
constexpr double kSm80TileCost = 2.5;
/// Of restoring a page of a quantised cache.
constexpr double kWideningCost = 2.5;
/// One more launch takes as long as the decode kernel reads this many values of keys.
constexpr double kLaunchValues = 1e7;

/// The tiles that run at once.
int wave_of(const GpuLimits& gpu, const AttentionShape& shape) {
  return std::max(gpu.multiprocessors / shape.kv_heads, 1);
}

/// Pages that some sequences share, after those of the run before.
struct SharedRun {
  /// Among the runs, or -1.
  int before = -1;
  int first_page = 0;
  int end_page = 0;
  std::span<const int> members;
  int rows = 0;
  int query_tiles = 0;

  int pages() const { return end_page - first_page; }
};

/// Walks the tree of the sequences' prefixes, and keeps the runs that pay.
class RunFinder {
 public:
  RunFinder(const GpuLimits& gpu, const AttentionShape& shape, const SharedKeysRoom& room, const Batch& batch,
            std::vector<int> columns)
      : gpu_(gpu), shape_(shape), batch_(batch), columns_(std::move(columns)), left_(room) {}

  /// Sorts `sequences` so that each run's are neighbours. A run comes after the one before it.
  std::vector<SharedRun> find(std::span<int> sequences) {
    std::vector<Branch> open{{sequences, 0, -1}};
    while (!open.empty()) {
      const Branch branch = open.back();
      open.pop_back();
      const auto next_page = [&](int sequence) {
        return branch.depth < cached_pages(sequence) ? page(sequence, branch.depth, columns_.front()) : -1;
      };
      std::ranges::sort(branch.members, {}, [&](int sequence) { return std::pair(next_page(sequence), sequence); });
      for (auto first = branch.members.begin(); first != branch.members.end();) {
        const int own = next_page(*first);
        const auto end = std::find_if(first, branch.members.end(), [&](int other) { return next_page(other) != own; });
        const std::span members(std::exchange(first, end), end);
        if (own < 0 || members.size() < 2) continue;
        const int depth = common_end(members, branch.depth);
        if (depth > branch.depth) open.push_back({members, depth, consider(members, depth, branch.run)});
      }
    }
    if (gain_ * kPageTokens * shape_.kv_heads * shape_.head_dim < kLaunchValues) runs_.clear();
    return std::move(runs_);
  }

 private:
  /// Sequences that agree in `depth` pages, and the last run that was kept among those.
  struct Branch {
    std::span<int> members;
    int depth;
    int run;
  };

  int cached_pages(int index) const {
    const BatchSequence& sequence = batch_.sequences[index];
    return std::max(sequence.length - sequence.rows, 0) / kPageTokens;
  }

  int page(int index, int block, int column) const {
    return batch_.page(batch_.sequences[index].first_block + block, column);
  }

  int common_end(std::span<const int> members, int depth) const {
    int end = cached_pages(members.front());
    for (const int member : members.subspan(1)) {
      end = std::min(end, cached_pages(member));
      for (const int column : columns_) {
        int block = depth;
        while (block < end && page(member, block, column) == page(members.front(), block, column)) ++block;
        end = block;
      }
    }
    return end;
  }

  /// Returns the members' last run. Pages that are not worth one here go to their later runs.
  int consider(std::span<const int> members, int end_page, int before) {
    SharedRun run{before, before < 0 ? 0 : runs_[before].end_page, end_page, members};
    const int group = shape_.query_heads / shape_.kv_heads;
    int readings = 0;
    for (const int member : members) {
      run.rows += batch_.sequences[member].rows;
      readings += ceil_div(batch_.sequences[member].rows * group, kDecodeQueries);
    }
    run.query_tiles = ceil_div(run.rows * group, prefill_tile_queries(gpu_, shape_));
    const double tiles_cost = run.query_tiles * (gpu_.hopper ? kHopperTileCost : kSm80TileCost);
    const double widening_cost = shape_.numerics.cache_bits < 16 ? kWideningCost : 0;
    const double gain = run.pages() * (readings - tiles_cost - widening_cost) - kTileStartPages * tiles_cost - run.rows;
    if (gain <= 0 || run.rows > left_.rows || run.query_tiles > left_.tiles) return before;
    left_.rows -= run.rows;
    left_.tiles -= run.query_tiles;
    gain_ += gain;
    runs_.push_back(run);
    return static_cast<int>(runs_.size()) - 1;
  }

  const GpuLimits& gpu_;
  const AttentionShape& shape_;
  const Batch& batch_;
  std::vector<int> columns_;
  SharedKeysRoom left_;
  std::vector<SharedRun> runs_;
  double gain_ = 0;
};

/// The fewest pages a tile with which the runs take at most `tiles`, or 0. Hopper's kernel takes two at a time.
int pages_a_tile(std::span<const SharedRun> runs, int tiles, int rows) {
  const auto fits = [&](int pairs) {
    std::int64_t all_tiles = 0;
    std::int64_t all_rows = 0;
    for (const SharedRun& run : runs) {
      const std::int64_t splits = ceil_div(run.pages(), 2 * pairs);
      all_tiles += splits * run.query_tiles;
      all_rows += splits * run.rows;
    }
    return all_tiles <= tiles && all_rows <= rows;
  };
  int least = kTileStartPages / 2;
  int most = std::max(least, ceil_div(std::ranges::max(runs, {}, &SharedRun::pages).pages(), 2));
  if (!fits(most)) return 0;
  while (least < most) {
    if (const int middle = (least + most) / 2; fits(middle)) {
      most = middle;
    } else {
      least = middle + 1;
    }
  }
  return 2 * most;
}

/// The count of tiles, in whole waves, and the pages of each, that should take least time.
std::pair<int, int> choose_tiles(std::span<const SharedRun> runs, int wave, const SharedKeysRoom& room) {
  std::pair<int, int> best{0, 0};
  const auto time_of = [](std::pair<int, int> of) { return std::int64_t{of.first} * (of.second + kTileStartPages); };
  for (int tiles = wave; tiles <= room.tiles; tiles *= 2) {
    const std::pair next{tiles, pages_a_tile(runs, tiles, room.rows)};
    if (next.second > 0 && (best.second == 0 || time_of(next) < time_of(best))) best = next;
  }
  return best;
}

}  // namespace

SharedKeysRoom SharedKeysRoom::of(const GpuLimits& gpu, const AttentionShape& shape, int decode_rows) {
  if (shape.query_heads == 0 || shape.numerics.batch_invariant || decode_rows < 2) return {};
  const int wave = wave_of(gpu, shape);
  const int tile_rows = std::min(ceil_div(kTileQueries, shape.query_heads / shape.kv_heads), decode_rows);
  return {decode_rows, kMostWaves * wave, 2 * (decode_rows + wave * tile_rows)};
}

SharedKeys find_shared_keys(const GpuLimits& gpu, const AttentionShape& shape, const SharedKeysRoom& room,
                            const Batch& batch, std::span<const PagedLayer> layers) {
  std::vector<int> columns;
  for (const PagedLayer& layer : layers) {
    if (layer.window == 0 && std::ranges::count(columns, layer.column) == 0) columns.push_back(layer.column);
  }
  if (columns.empty() || batch.decode_count < 2 || batch.decode_count > room.sequences) return {};
  std::vector<int> sequences(batch.decode_count);
  for (int index = 0; index < batch.decode_count; ++index) sequences[index] = index;
  const std::vector<SharedRun> runs = RunFinder(gpu, shape, room, batch, std::move(columns)).find(sequences);
  if (runs.empty()) return {};

  const auto [tiles, tile_pages] = choose_tiles(runs, wave_of(gpu, shape), room);
  const int tile_queries = prefill_tile_queries(gpu, shape);
  SharedKeys keys;
  keys.starts.resize(batch.decode_count);
  for (const SharedRun& run : runs) {
    const int first_reader = static_cast<int>(keys.readers.size());
    const int first_partial = keys.starts[run.members.front()].partials;
    const int splits = ceil_div(run.pages(), tile_pages);
    for (const int member : run.members) {
      const BatchSequence& sequence = batch.sequences[member];
      for (int row = 0; row < sequence.rows; ++row) keys.readers.push_back(sequence.first_row + row);
      keys.starts[member] = {run.end_page, first_partial + splits};
    }
    const int queries = run.rows * (shape.query_heads / shape.kv_heads);
    const int first_block = batch.sequences[run.members.front()].first_block;
    // Tiles of the same pages are neighbours, so that they meet in L2.
    for (int split = 0; split < splits; ++split) {
      const int first_page = run.first_page + split * tile_pages;
      for (int first = 0; first < queries; first += tile_queries) {
        keys.tiles.push_back({first_block + first_page, std::min(tile_pages, run.end_page - first_page), first_reader,
                              first, std::min(tile_queries, queries - first), first_partial + split});
      }
    }
  }
  keys.tiles.resize(tiles);
  return keys;
}

}  // namespace tailrace::cuda
