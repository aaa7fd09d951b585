#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "device/common/arena.h"
#include "layers/vision/block.h"
#include "layers/vision/patch_embedder.h"
#include "layers/vision/projector.h"

namespace tailrace {

/// Features that are made of one block's output, on the rank that has the block, and that end on rank 0.
struct TowerTap {
  int block = 0;
  /// Null on the other ranks.
  const Projector* merger = nullptr;
  /// For each input, which is a whole picture. They have no memory on a rank that does not carry them.
  std::vector<Rows> outputs = {};
};

/// One rank's part of a vision transformer, for up to `tiles` tiles at once. Its inputs are square tiles, or whole
/// pictures, of which a tile is one feature. Attention stays within a span: a tile, a picture, or one of its windows.
///
/// Ranks hold whole blocks and form a ring. Rank 0 embeds a few tiles or one picture at a time, each rank applies its
/// blocks and passes the rows on, and they end on rank 0 again. That moves far fewer bytes than an all-reduce after
/// every block would.
class VisionTower {
 public:
  VisionTower(const VisionSpec& spec, const LayerSetup& setup);

  /// A tile's rows: the class token, if any, then its patches.
  int tokens() const { return tokens_; }
  /// Only attention needs all of a picture's rows at once, so all else takes this many tiles at most.
  int gemm_tiles(int tiles) const;
  /// The most that one `Communicator::pass_on` carries.
  std::size_t passed_values(int tiles) const;
  bool has_block(int block) const { return block >= own_blocks_.first && block < own_blocks_.end(); }
  /// Whether a tap of that block is made here or comes by.
  bool carries_tap(int block) const { return shard_.rank == 0 || sends_tap(block, shard_.rank); }

  void declare(Needs& needs, int tiles) const;

  struct Buffers {
    Rows residual;
    Rows qkv;
    Rows attended;
    /// The most rows of one GEMM, and what the embedder or a block needs for them.
    int gemm_rows = 0;
    Arena scratch;
  };
  Buffers carve(Arena& arena, int tiles) const;

  /// Returns the last block's f32 rows. Every rank calls it with the same `grids`, one for each input, but only rank 0
  /// reads `inputs` and gets the result.
  Rows forward(const Placement& placement, const Buffers& buffers, std::span<const TileGrid> grids,
               const TowerInputs& inputs, std::span<const TowerTap> taps) const;

 private:
  /// What goes round the ring together.
  struct Parcel {
    int first_input = 0;
    /// Of a whole picture.
    PatchGrid grid;
    Rows residual;
  };

  int parcel_tiles(int tiles) const;
  std::vector<Parcel> make_parcels(std::span<const TileGrid> grids, const Rows& residual) const;
  void run_parcel(Device& device, const Buffers& buffers, const Parcel& parcel, const TowerInputs& inputs,
                  std::span<const TowerTap> taps) const;
  bool sends_tap(int block, int rank) const;
  GridRope rope_of(const PatchGrid& grid, const GridSettings& settings) const;

  Shard shard_;
  VisionShape shape_;
  std::optional<GridSettings> grid_;
  int merge_;
  /// With the padding.
  int head_dim_;
  int head_padding_;
  bool scales_scores_;
  /// Of a tap's rows, or 0.
  int tap_width_;
  int all_blocks_;
  Share own_blocks_;
  DType activation_type_;
  int tokens_;
  int most_gemm_rows_;
  /// Rank 0 alone has one.
  std::unique_ptr<PatchEmbedder> embedder_;
  std::vector<VisionBlock> blocks_;
};

}  // namespace tailrace
