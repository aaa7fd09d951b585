#pragma once

#include <initializer_list>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "checkpoint/config.h"
#include "checkpoint/tensor_set.h"
#include "layers/vision/spec.h"

namespace tailrace {

// Far above any published model, and low enough that no product of sizes overflows.
inline constexpr int kMaxTowerWidth = 1 << 16;
inline constexpr int kMaxTileSize = 1 << 12;
inline constexpr int kMaxPatchSize = 1 << 8;
inline constexpr int kMaxGridSide = 1 << 8;
inline constexpr int kMaxMerge = 16;

/// What a family learns of its tower from its config or its tensors.
struct TowerSettings {
  Extent hidden_size;
  Extent intermediate_size;
  Extent patch_size;
  /// Patches a side.
  Extent grid_side;
  int layers = 0;
  int heads = 0;
  float norm_epsilon = 1e-6F;
  Activation activation = Activation::gelu;

  Extent tokens(bool class_token) const;
  /// The width of `merge` x `merge` patches side by side.
  Extent merged_width(int merge) const;
};

/// What a family's own config class assumes for a field that `vision_config` leaves out.
struct TowerDefaults {
  int hidden_size = 0;
  int intermediate_size = 0;
  int layers = 0;
  int heads = 0;
  int tile_size = 0;
  int patch_size = 0;
  const char* activation = "";
};

/// Reads a size from 1 to `most`. A square's side may be given twice, as a list.
Extent tower_extent(const Config& config, const std::string& key, int most, int fallback);
Activation read_activation(const Config& config, const char* fallback);
/// Throws CheckpointError for the fields by which transformers changes the arithmetic of any tower.
void reject_other_towers(const Config& config);
TowerSettings read_tower_settings(const Config& config, const TowerDefaults& defaults);
/// Of a tower with a grid.
int read_grid_heads(const Config& config, const std::string& key, int usual, const Extent& hidden_size);
float read_tower_rope_base(const Config& config, double usual);

/// Views `tensor` as having the `axes`, and puts those in the `order`. The shape is the old one.
StoredTensor with_axes_reordered(const StoredTensor& tensor, const Shape& axes, std::initializer_list<int> order);
/// The same for the weight of an unquantised linear layer.
MatrixSource with_axes_reordered(const MatrixSource& linear, const Shape& axes, std::initializer_list<int> order);
/// The weight's first axis is the outputs.
MatrixSource dense_matrix(StoredTensor weight, std::optional<StoredTensor> bias = {});

/// Takes the tensors of a tower and its projector, checking each against the settings. Names lack `.weight`.
class VisionReader {
 public:
  VisionReader(TensorSet& tensors, TowerSettings settings) : tensors_(tensors), settings_(std::move(settings)) {}

  const TowerSettings& settings() const { return settings_; }

  /// By its whole name.
  StoredTensor tensor(const std::string& name, const std::vector<Extent>& extents) const;
  /// Of the tower's hidden size: LayerNorm if `biased`, else RMSNorm.
  NormSpec norm(const std::string& name, bool biased = true) const;
  MatrixSource linear(const std::string& name, const Extent& outputs, const Extent& inputs, bool biased = true) const;

  /// One whose stride is its `kernel`, as a matrix to the tower's hidden size.
  MatrixSource convolution(const std::string& name, std::vector<Extent> kernel, bool biased) const;

  /// A tower with its shape, its activation and the convolution `name`.
  TowerSpec start_tower(const std::string& name, bool biased) const;
  /// A block's MLP, which all families name alike, and the norm before it.
  VisionBlockSpec start_block(const std::string& prefix, NormSpec mlp_norm) const;
  /// The blocks under `prefix`, with the names that CLIP introduced.
  std::vector<VisionBlockSpec> clip_blocks(const std::string& prefix) const;
  /// All of a SigLIP tower but its last norm.
  TowerSpec siglip_tower(const std::string& prefix) const;

 private:
  TensorSet& tensors_;
  TowerSettings settings_;
};

}  // namespace tailrace
