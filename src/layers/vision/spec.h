#pragma once

#include <array>
#include <optional>
#include <vector>

#include "base/stored_tensor.h"
#include "device/device.h"
#include "layers/norm.h"
#include "layers/vision/image_layout.h"

namespace tailrace {

struct VisionShape {
  int tile_size = 0;
  int patch_size = 0;
  int hidden_size = 0;
  int intermediate_size = 0;
  int heads = 0;

  int grid_side() const { return tile_size / patch_size; }
};

/// Two scalars.
struct BoundsSpec {
  StoredTensor least;
  StoredTensor most;
};

/// What a linear layer clamps its input and its output to.
struct ClipSpec {
  BoundsSpec input;
  BoundsSpec output;
};

struct BlockClips {
  std::array<ClipSpec, 3> qkv;
  ClipSpec attention_output;
  ClipSpec gate;
  ClipSpec up;
  ClipSpec down;
};

struct VisionBlockSpec {
  NormSpec attention_norm;
  /// All the queries, then the keys, then the values.
  MatrixSource qkv;
  /// Both or neither. Each spans all the heads, unless `norms_each_head`.
  std::optional<NormSpec> query_norm;
  std::optional<NormSpec> key_norm;
  /// The values' heads are then normed too, with no weight.
  bool norms_each_head = false;
  MatrixSource attention_output;
  std::optional<StoredTensor> attention_scale;
  NormSpec mlp_norm;
  /// Has no slices, unless the MLP's gate cannot be part of a gated `up`. It takes the tower's activation.
  MatrixSource gate;
  MatrixSource up;
  MatrixSource down;
  std::optional<StoredTensor> mlp_scale;
  /// See `GridSettings::window`.
  bool windowed = false;
  /// Both or neither. RMSNorms on the two terms that the residual gains.
  std::optional<NormSpec> attention_output_norm;
  std::optional<NormSpec> mlp_output_norm;
  /// Only with those norms, a `gate`, and a slice each for the queries, keys and values.
  std::optional<BlockClips> clips;
};

/// Of a tower that takes each picture whole, and places its patches by RoPE. Its tile is one feature.
struct GridSettings {
  /// The patch projection sees this many frames of a video, or an image this many times.
  int frames = 1;
  /// Features a side of the squares within which a windowed block attends, or 0.
  int window = 0;
  float rope_base = 0;
  /// As in `GridRope`.
  bool x_first = false;
  /// Whether the second axis has the frequencies that lie between those of the first.
  bool staggers_axes = false;
  /// `TowerSpec::positions` is a square of this many entries a side, which is resized to each picture. 0: it has none.
  int table_side = 0;
  /// Or it has a list of this many entries for each axis, as `GridOps::add_axis_positions` takes them.
  int axis_entries = 0;
  // These are as in `ImageLayout`. The most tiles are those of Qwen's own `max_pixels`.
  double ticks_per_second = 0;
  bool uses_m_rope = true;
  bool breaks_lines = false;
  int most_tiles = 16384;
};

struct TowerSpec {
  VisionShape shape;
  std::array<float, 3> mean{};
  std::array<float, 3> deviation{};
  /// Over a patch's values. Only for a tower with a grid.
  std::optional<NormSpec> patch_norm;
  MatrixSource patch_projection;
  StoredTensor positions;
  std::optional<StoredTensor> class_token;
  /// After a tile's positions are added, or before a grid's are.
  std::optional<NormSpec> first_norm;
  Activation activation = Activation::gelu;
  std::vector<VisionBlockSpec> blocks;
  std::optional<GridSettings> grid;
  /// The zeros that each head has gained in the blocks' matrices, a quarter of them after each quarter of the head.
  int head_padding = 0;
  /// Whether scores are divided by the root of a head's size. Only a tower with a grid may do without.
  bool scales_scores = true;

  int head_dim() const { return blocks.empty() ? 0 : shape.hidden_size / shape.heads; }
};

/// A feature is the mean of its patches, as in `PatchPooling`, under an RMSNorm.
struct PoolingSpec {
  NormSpec norm;
  float factor = 1;
  /// Both or neither.
  std::optional<StoredTensor> shift = {};
  std::optional<StoredTensor> scale = {};
};

struct ProjectorSpec {
  /// A feature joins a square of this many patches a side, row by row.
  int merge = 1;
  /// Whether a tile's features go column by column.
  bool transposed = false;
  /// Over each patch or each feature, as its size shows.
  std::optional<NormSpec> norm;
  /// Without it, a feature is its patches side by side.
  std::optional<PoolingSpec> pooling;
  /// Has no slices, or comes ahead of `hidden` with no activation.
  MatrixSource merging;
  /// Followed by GELU. Has no slices when the projector is one linear layer.
  MatrixSource hidden;
  MatrixSource output;
  /// Empty, or `kSeparatorRows` features, which make the layout stitched.
  std::vector<StoredTensor> separators;
};

/// One level of DeepStack: features from within the tower, which an image's rows gain on their way through the decoder.
struct DeepStackSpec {
  /// The merger takes this block's output.
  int block = 0;
  ProjectorSpec merger;
};

/// What a config says about cutting an image into tiles; zeros where it says nothing.
struct TilingSettings {
  int min_tiles = 0;
  int max_tiles = 0;
  bool thumbnail = false;
};

/// All that turns tiles into the decoder's rows, in terms common to all families. No weight has been read.
struct VisionSpec {
  /// f16 or bf16.
  DType compute_type = DType::f16;
  TowerSpec tower;
  ProjectorSpec projector;
  TilingSettings tiling = {};
  /// Level i follows decoder layer i. Only for a tower with a grid. Each merger has the projector's shapes.
  std::vector<DeepStackSpec> deepstack = {};
  /// As in `ImageLayout`.
  bool seen_whole = false;
  /// Whether its activations may pass float16's range, so that it computes in bfloat16 whatever the decoder does.
  bool overflows_f16 = false;

  ImageLayout layout() const {
    ImageLayout layout{.tile_size = tower.shape.tile_size,
                       .side = tower.shape.grid_side() / projector.merge,
                       .stitched = !projector.separators.empty(),
                       .whole = tower.grid.has_value(),
                       .seen_whole = seen_whole};
    if (!tower.grid) return layout;
    const GridSettings& grid = *tower.grid;
    layout.window = grid.window;
    layout.frames = grid.frames;
    layout.ticks_per_second = grid.ticks_per_second;
    layout.uses_m_rope = grid.uses_m_rope;
    layout.breaks_lines = grid.breaks_lines;
    layout.most_tiles = grid.most_tiles;
    layout.longest_side = grid.axis_entries / projector.merge;
    return layout;
  }
};

}  // namespace tailrace
