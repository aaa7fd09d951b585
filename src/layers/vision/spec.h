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

struct VisionBlockSpec {
  NormSpec attention_norm;
  /// All the queries, then the keys, then the values.
  MatrixSource qkv;
  /// Both or neither. Each spans all the heads.
  std::optional<NormSpec> query_norm;
  std::optional<NormSpec> key_norm;
  MatrixSource attention_output;
  std::optional<StoredTensor> attention_scale;
  NormSpec mlp_norm;
  MatrixSource up;
  MatrixSource down;
  std::optional<StoredTensor> mlp_scale;
  /// See `GridSettings::window`.
  bool windowed = false;
};

/// Of a tower that takes each picture whole, and places its patches by RoPE. Its tile is one feature.
struct GridSettings {
  /// The patch projection sees this many frames of a video, or an image this many times.
  int frames = 1;
  /// Features a side of the squares within which a windowed block attends, or 0.
  int window = 0;
  float rope_base = 0;
  /// The zeros that each head has gained in the blocks' matrices, a quarter of them after each quarter of the head.
  int head_padding = 0;
  /// `TowerSpec::positions` is a square of this many entries a side, which is resized to each picture. 0: it has none.
  int table_side = 0;
  /// See `ImageLayout::ticks_per_second`.
  double ticks_per_second = 0;
};

struct TowerSpec {
  VisionShape shape;
  std::array<float, 3> mean{};
  std::array<float, 3> deviation{};
  MatrixSource patch_projection;
  StoredTensor positions;
  std::optional<StoredTensor> class_token;
  std::optional<NormSpec> first_norm;
  Activation activation = Activation::gelu;
  std::vector<VisionBlockSpec> blocks;
  std::optional<GridSettings> grid;
};

struct ProjectorSpec {
  /// A feature joins a square of this many patches a side, row by row.
  int merge = 1;
  /// Whether a tile's features go column by column.
  bool transposed = false;
  /// Over each patch or each feature, as its size shows.
  std::optional<NormSpec> norm;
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
  TilingSettings tiling;
  /// Level i follows decoder layer i. Only for a tower with a grid. Each merger has the projector's shapes.
  std::vector<DeepStackSpec> deepstack = {};

  ImageLayout layout() const {
    const GridSettings grid = tower.grid.value_or(GridSettings{});
    return {tower.shape.tile_size,
            tower.shape.grid_side() / projector.merge,
            !projector.separators.empty(),
            tower.grid.has_value(),
            grid.window,
            grid.frames,
            grid.ticks_per_second};
  }
};

}  // namespace tailrace
