#include "models/readers/vision.h"

#include <functional>
#include <numeric>

#include "checkpoint/strided_source.h"
#include "checkpoint/word_list.h"
#include "models/readers/decoder.h"
#include "models/readers/standard_config.h"

namespace tailrace {
namespace {

bool is_pair_of_equals(const Config& config, const std::string& key, int most) {
  try {
    const std::vector<std::int64_t> sides = config.sizes(key);
    return sides.size() == 2 && sides[0] == sides[1] && sides[0] >= 1 && sides[0] <= most;
  } catch (const CheckpointError&) {
    return false;
  }
}

}  // namespace

Extent TowerSettings::tokens(bool class_token) const {
  return {grid_side.size * grid_side.size + (class_token ? 1 : 0),
          concat("(", grid_side.formula, ")^2", class_token ? " + 1" : "")};
}

Extent TowerSettings::merged_width(int merge) const {
  return {merge * merge * hidden_size.size, concat(merge * merge, " * ", hidden_size.formula)};
}

Extent tower_extent(const Config& config, const std::string& key, int most, int fallback) {
  const bool is_square = (key == "patch_size" || key == "image_size") && is_pair_of_equals(config, key, most);
  return {is_square ? static_cast<int>(config.sizes(key).front()) : config.integer(key, 1, most, fallback),
          config.path_of(key)};
}

Activation read_activation(const Config& config, const char* fallback) {
  const std::string name = config.text("hidden_act", fallback);
  if (is_among(" gelu gelu_python ", name)) return Activation::gelu;
  if (is_among(" gelu_pytorch_tanh gelu_new gelu_fast gelu_accurate gelu_python_tanh ", name))
    return Activation::gelu_tanh;
  if (name == "quick_gelu") return Activation::quick_gelu;
  config.reject("hidden_act", "Tailrace runs towers with gelu, gelu_pytorch_tanh, gelu_new and quick_gelu");
}

void reject_other_towers(const Config& config) {
  if (config.flag("is_causal", false)) config.reject("is_causal", "in Tailrace's towers every patch sees the others");
  if (!config.is_off("per_layer_config")) {
    config.reject("per_layer_config", "Tailrace runs every layer with the same settings");
  }
}

TowerSettings read_tower_settings(const Config& config, const TowerDefaults& defaults) {
  reject_other_towers(config);
  TowerSettings settings;
  settings.hidden_size = tower_extent(config, "hidden_size", kMaxTowerWidth, defaults.hidden_size);
  settings.intermediate_size = tower_extent(config, "intermediate_size", kMaxWidth, defaults.intermediate_size);
  settings.patch_size = tower_extent(config, "patch_size", kMaxPatchSize, defaults.patch_size);
  const Extent tile_size = tower_extent(config, "image_size", kMaxTileSize, defaults.tile_size);
  settings.grid_side = {tile_size.size / settings.patch_size.size,
                        concat(tile_size.formula, " / ", settings.patch_size.formula)};
  if (tile_size.size % settings.patch_size.size != 0 || settings.grid_side.size > kMaxGridSide) {
    config.reject("image_size", concat("should be a multiple of `patch_size`, which is ", settings.patch_size.size,
                                       ", and at most ", kMaxGridSide, " times it"));
  }
  settings.layers = config.integer("num_hidden_layers", 1, kMaxCount, defaults.layers);
  settings.heads = config.integer("num_attention_heads", 1, kMaxCount, defaults.heads);
  if (settings.hidden_size.size % (8 * settings.heads) != 0) {
    config.reject("num_attention_heads", concat("should divide `hidden_size`, which is ", settings.hidden_size.size,
                                                ", into heads whose size is a multiple of 8"));
  }
  if (config.integer("num_channels", 1, kMaxCount, 3) != 3) config.reject("num_channels", "images have 3");
  settings.norm_epsilon = static_cast<float>(config.number("layer_norm_eps", 0, 1, 1e-6));
  settings.activation = read_activation(config, defaults.activation);
  return settings;
}

int read_grid_heads(const Config& config, const std::string& key, int usual, const Extent& hidden_size) {
  constexpr int kMaxHeadSize = 256;
  const int heads = config.integer(key, 1, kMaxCount, usual);
  if (hidden_size.size % (8 * heads) != 0 || hidden_size.size > kMaxHeadSize * heads) {
    config.reject(key, concat("should divide `", hidden_size.formula, "`, which is ", hidden_size.size,
                              ", into heads whose size is a multiple of 8, up to ", kMaxHeadSize));
  }
  return heads;
}

float read_tower_rope_base(const Config& config, double usual) {
  const Config rope = rope_scaling_of(config);
  for (const char* key : {"rope_type", "type"}) {
    const std::string type = rope.text(key, "axial");
    if (type != "axial" && type != "default") rope.reject(key, "Tailrace runs this tower with \"axial\" only");
  }
  return static_cast<float>((rope.has("rope_theta") ? rope : config).number("rope_theta", 1, 1e18, usual));
}

StoredTensor with_axes_reordered(const StoredTensor& tensor, const Shape& axes, std::initializer_list<int> order) {
  StoredTensor view = tensor;
  view.shape.clear();
  Shape strides;
  for (const int axis : order) {
    view.shape.push_back(axes[axis]);
    strides.push_back(std::reduce(axes.begin() + axis + 1, axes.end(), std::int64_t{1}, std::multiplies()));
  }
  return {tensor.name, std::make_shared<StridedSource>(view, strides), 0, tensor.type, tensor.shape};
}

MatrixSource with_axes_reordered(const MatrixSource& linear, const Shape& axes, std::initializer_list<int> order) {
  const StoredMatrix& stored = *linear.slices.front().stored;
  return dense_matrix(with_axes_reordered(stored.weight, axes, order), stored.bias);
}

MatrixSource dense_matrix(StoredTensor weight, std::optional<StoredTensor> bias) {
  auto matrix = std::make_shared<StoredMatrix>();
  matrix->outputs = static_cast<int>(weight.shape.front());
  matrix->inputs = static_cast<int>(weight.elements() / matrix->outputs);
  matrix->weight = std::move(weight);
  matrix->weight.shape = {matrix->outputs, matrix->inputs};
  matrix->bias = std::move(bias);
  return {{{matrix, 0, matrix->outputs}}};
}

StoredTensor VisionReader::tensor(const std::string& name, const std::vector<Extent>& extents) const {
  return tensors_.take_floats(name, extents);
}

NormSpec VisionReader::norm(const std::string& name, bool biased) const {
  NormSpec spec{tensor(name + ".weight", {settings_.hidden_size}), {}, settings_.norm_epsilon};
  if (biased) spec.bias = tensor(name + ".bias", {settings_.hidden_size});
  return spec;
}

MatrixSource VisionReader::linear(const std::string& name, const Extent& outputs, const Extent& inputs,
                                  bool biased) const {
  for (const auto& [part, type] : {std::pair{".qweight", DType::i32},
                                   {".weight_packed", DType::i32},
                                   {".weight_scale", DType::f32},
                                   {".weight_scale_inv", DType::f32}}) {
    if (!tensors_.contains(name + part)) continue;
    throw tensor_error(tensors_.take(name + part, type),
                       "is quantised, but Tailrace runs towers and projectors unquantised. Quantise the decoder alone");
  }
  StoredTensor weight = tensor(name + ".weight", {outputs, inputs});
  return dense_matrix(std::move(weight), biased ? std::optional(tensor(name + ".bias", {outputs})) : std::nullopt);
}

MatrixSource VisionReader::convolution(const std::string& name, std::vector<Extent> kernel, bool biased) const {
  kernel.insert(kernel.begin(), settings_.hidden_size);
  StoredTensor weight = tensor(name + ".weight", kernel);
  return dense_matrix(std::move(weight),
                      biased ? std::optional(tensor(name + ".bias", {settings_.hidden_size})) : std::nullopt);
}

TowerSpec VisionReader::start_tower(const std::string& name, bool biased) const {
  const Extent& hidden_size = settings_.hidden_size;
  const Extent& patch = settings_.patch_size;
  TowerSpec tower;
  tower.shape = {settings_.grid_side.size * patch.size, patch.size, hidden_size.size, settings_.intermediate_size.size,
                 settings_.heads};
  tower.activation = settings_.activation;
  tower.patch_projection = convolution(name, {{3, "3"}, patch, patch}, biased);
  return tower;
}

VisionBlockSpec VisionReader::start_block(const std::string& prefix, NormSpec mlp_norm) const {
  VisionBlockSpec block;
  block.mlp_norm = std::move(mlp_norm);
  block.up = linear(prefix + "mlp.fc1", settings_.intermediate_size, settings_.hidden_size);
  block.down = linear(prefix + "mlp.fc2", settings_.hidden_size, settings_.intermediate_size);
  return block;
}

std::vector<VisionBlockSpec> VisionReader::clip_blocks(const std::string& prefix) const {
  std::vector<VisionBlockSpec> blocks;
  for (int layer = 0; layer < settings_.layers; ++layer) {
    const std::string name = concat(prefix, "encoder.layers.", layer, ".");
    const auto square = [&](const char* part) {
      return linear(concat(name, "self_attn.", part, "_proj"), settings_.hidden_size, settings_.hidden_size);
    };
    VisionBlockSpec& block = blocks.emplace_back(start_block(name, norm(name + "layer_norm2")));
    block.attention_norm = norm(name + "layer_norm1");
    block.qkv = stacked({square("q"), square("k"), square("v")});
    block.attention_output = square("out");
  }
  return blocks;
}

TowerSpec VisionReader::siglip_tower(const std::string& prefix) const {
  TowerSpec tower = start_tower(prefix + "embeddings.patch_embedding", true);
  tower.mean = tower.deviation = {0.5F, 0.5F, 0.5F};
  tower.positions =
      tensor(prefix + "embeddings.position_embedding.weight", {settings_.tokens(false), settings_.hidden_size});
  tower.blocks = clip_blocks(prefix);
  return tower;
}

}  // namespace tailrace
