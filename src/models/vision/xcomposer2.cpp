// The config says nothing of the tower or of Partial LoRA, so their sizes come from the tensors.
#include <algorithm>
#include <cmath>

#include "checkpoint/advice.h"
#include "models/families.h"
#include "models/readers/standard_config.h"
#include "models/readers/vision.h"

namespace tailrace {
namespace {

constexpr const char* kTower = "vit.vision_tower.vision_model.";
constexpr const char* kPositions = "vit.vision_tower.vision_model.embeddings.position_embedding.weight";
constexpr const char* kViewSeparator = "plora_glb_GN";
constexpr const char* kLineSeparator = "plora_sub_GN";
constexpr int kPatchSize = 14;
constexpr int kHeadDim = 64;

/// The rows (axis 0) or columns (axis 1) of a stored matrix.
Extent stored_extent(TensorSet& tensors, const std::string& name, int axis, int most) {
  const StoredTensor& tensor = tensors.take(name, DType::f32);
  const char* const kind = axis == 0 ? "rows" : "columns";
  if (tensor.shape.size() != 2 || tensor.shape[axis] < 1 || tensor.shape[axis] > most) {
    throw tensor_error(tensor, concat("has shape ", describe(tensor.shape), ", but should be a matrix of 1 to ", most,
                                      " ", kind, ". ", kCheckConfig));
  }
  return {static_cast<int>(tensor.shape[axis]), concat("the ", kind, " of `", name, "`")};
}

Extent read_grid_side(TensorSet& tensors) {
  const int patches = stored_extent(tensors, kPositions, 0, kMaxGridSide * kMaxGridSide).size - 1;
  const int side = std::max(1, static_cast<int>(std::lround(std::sqrt(patches))));
  return {side, concat(side)};
}

std::string read_variant(TensorSet& tensors) {
  if (!tensors.contains(kViewSeparator) && !tensors.contains(kLineSeparator)) return "vl";
  const int side = read_grid_side(tensors).size;
  if (side == 24) return "4khd";
  if (side == 40) return "2.5";
  const StoredTensor& positions = tensors.take(kPositions, DType::f32);
  throw tensor_error(positions, concat("has ", positions.shape.front(), " rows, but beside `", kViewSeparator,
                                       "` it should have 577 (XComposer2-4KHD) or 1601 (XComposer 2.5)"));
}

TowerSettings read_clip_settings(TensorSet& tensors) {
  const auto first_linear = [](int layer) { return concat(kTower, "encoder.layers.", layer, ".mlp.fc1.weight"); };
  TowerSettings settings{.hidden_size = stored_extent(tensors, kPositions, 1, kMaxTowerWidth),
                         .intermediate_size = stored_extent(tensors, first_linear(0), 0, kMaxWidth),
                         .patch_size = Extent{kPatchSize, concat(kPatchSize)},
                         .grid_side = read_grid_side(tensors),
                         .norm_epsilon = 1e-5F,
                         .activation = Activation::quick_gelu};
  while (tensors.contains(first_linear(settings.layers))) ++settings.layers;
  settings.heads = settings.hidden_size.size / kHeadDim;
  if (settings.hidden_size.size % kHeadDim != 0) {
    throw tensor_error(tensors.take(kPositions, DType::f32),
                       concat("has ", settings.hidden_size.size, " columns, which do not make heads of ", kHeadDim));
  }
  return settings;
}

VisionSpec read_xcomposer_vision(TensorSet& tensors, bool tiled, const Extent& decoder_hidden_size) {
  const VisionReader reader(tensors, read_clip_settings(tensors));
  const TowerSettings& settings = reader.settings();
  VisionSpec vision;
  TowerSpec& tower = vision.tower = reader.start_tower(concat(kTower, "embeddings.patch_embedding"), false);
  tower.mean = {0.48145466F, 0.4578275F, 0.40821073F};
  tower.deviation = {0.26862954F, 0.26130258F, 0.27577711F};
  tower.positions = reader.tensor(kPositions, {settings.tokens(true), settings.hidden_size});
  tower.class_token = reader.tensor(concat(kTower, "embeddings.class_embedding"), {settings.hidden_size});
  tower.first_norm = reader.norm(concat(kTower, "pre_layrnorm"));
  tower.blocks = reader.clip_blocks(kTower);

  ProjectorSpec& projector = vision.projector;
  projector.merge = tiled ? 2 : 1;
  const Extent features = settings.merged_width(projector.merge);
  projector.hidden = reader.linear("vision_proj.0", decoder_hidden_size, features);
  projector.output = reader.linear("vision_proj.2", decoder_hidden_size, decoder_hidden_size);
  if (tiled) {
    const Extent one{1, "1"};
    projector.separators.resize(kSeparatorRows);
    projector.separators[kLineSeparatorRow] = reader.tensor(kLineSeparator, {one, one, one, features});
    projector.separators[kViewSeparatorRow] = reader.tensor(kViewSeparator, {one, one, features});
  }
  return vision;
}

Lora read_partial_lora(const DecoderSource& source, const DecoderSettings& settings, float qkv_scale) {
  const VisionReader reader(source.tensors, {});
  Lora lora;
  for (int index = 0; index < settings.layers.size; ++index) {
    const auto add = [&](const char* linear, const Extent& outputs, const Extent& inputs, float scale = 1) {
      const std::string module = concat("model.layers.", index, ".", linear);
      const Extent rank = stored_extent(source.tensors, module + ".Plora_A.weight", 0, kMaxCount);
      lora.pairs[module] = {reader.linear(module + ".Plora_A", rank, inputs, false).slices.front().stored,
                            reader.linear(module + ".Plora_B", outputs, rank, false).slices.front().stored, scale};
    };
    add("attention.wqkv", settings.qkv_width(), settings.hidden_size, qkv_scale);
    add("attention.wo", settings.hidden_size, settings.query_width());
    add("feed_forward.w1", settings.intermediate_size, settings.hidden_size);
    add("feed_forward.w3", settings.intermediate_size, settings.hidden_size);
    add("feed_forward.w2", settings.hidden_size, settings.intermediate_size);
  }
  return lora;
}

}  // namespace

bool has_partial_lora(const TensorSet& tensors) {
  return tensors.contains("model.layers.0.attention.wqkv.Plora_A.weight");
}

ModelParts read_xcomposer2(const DecoderSource& source, bool language_model_only) {
  TensorSet& tensors = source.tensors;
  ModelParts parts{.decoder = read_internlm2(source), .variant = read_variant(tensors)};
  // The first three serve 2.5's modes for writing articles and web pages.
  for (const char* unused : {".lora_sft_", ".lora_dpo_", ".lora_web_", ".post_layernorm."}) {
    tensors.ignore_containing(unused);
  }
  if (language_model_only) {
    for (const char* part : {".Plora_", kTower, "vision_proj.", "plora_"}) tensors.ignore_containing(part);
    return parts;
  }
  const DecoderSettings settings = read_standard_settings(source.config, {});
  // The scale is stored nowhere: it is the authors' alpha over their rank.
  parts.decoder.lora.image = read_partial_lora(source, settings, parts.variant == "4khd" ? 2 : 1);
  parts.vision = read_xcomposer_vision(tensors, parts.variant != "vl", settings.hidden_size);
  return parts;
}

}  // namespace tailrace
