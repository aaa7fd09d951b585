// Gemma 4 with its images, which keep their shape. The unified model embeds each token's pixels with no blocks at all.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "base/memory_source.h"
#include "checkpoint/strided_source.h"
#include "models/families.h"
#include "models/readers/vision.h"
#include "models/text/gemma.h"
#include "models/vision/head_padding.h"

namespace tailrace {
namespace {

/// The processor's largest `max_soft_tokens`.
constexpr int kMostSoftTokens = 1120;

/// `table` has an entry for each place on each axis, which `strides` lead to. Only those that an image can reach stay.
void set_axis_positions(TowerSpec& tower, StoredTensor table, int entries, Shape strides) {
  entries = std::min(entries, kMostSoftTokens * tower.shape.grid_side());
  table.shape = {2, entries, tower.shape.hidden_size};
  tower.positions = {table.name, std::make_shared<StridedSource>(table, std::move(strides)), 0, table.type,
                     table.shape};
  tower.grid = {.x_first = true, .axis_entries = entries, .uses_m_rope = false, .most_tiles = kMostSoftTokens};
}

Extent patch_values(const Extent& side) { return {3 * side.size * side.size, concat("3 * (", side.formula, ")^2")}; }

/// A patch's values are stored pixel by pixel, and ours go channel by channel.
MatrixSource with_channels_first(const MatrixSource& linear) {
  return with_axes_reordered(linear, {linear.stacked_outputs(), linear.inputs() / 3, 3}, {0, 2, 1});
}

ProjectorSpec read_gemma4_embedder(const VisionReader& reader, const std::string& name, const DecoderSpec& decoder) {
  const TowerSettings& settings = reader.settings();
  ProjectorSpec projector;
  projector.pooling = {{filled_tensor(settings.hidden_size.size, 1), {}, settings.norm_epsilon}};
  projector.output = reader.linear(name + "embedding_projection",
                                   {decoder.shape.hidden_size, "text_config.hidden_size"}, settings.hidden_size, false);
  return projector;
}

TowerSettings read_gemma4_tower_settings(const Config& config) {
  reject_other_towers(config);
  TowerSettings settings;
  settings.hidden_size = tower_extent(config, "hidden_size", kMaxTowerWidth, 768);
  settings.intermediate_size = tower_extent(config, "intermediate_size", kMaxWidth, 3072);
  settings.patch_size = tower_extent(config, "patch_size", kMaxPatchSize, 16);
  settings.layers = config.integer("num_hidden_layers", 1, kMaxCount, 16);
  settings.heads = read_grid_heads(config, "num_attention_heads", 12, settings.hidden_size);
  settings.norm_epsilon = static_cast<float>(config.number("rms_norm_eps", 0, 1, 1e-6));
  if (config.integer("num_key_value_heads", 1, kMaxCount, 12) != settings.heads) {
    config.reject("num_key_value_heads", "in Tailrace's towers it must equal `num_attention_heads`");
  }
  if (config.integer("head_dim", 1, kMaxCount, 64) * settings.heads != settings.hidden_size.size) {
    config.reject("head_dim", "in Tailrace's towers it must be `hidden_size` / `num_attention_heads`");
  }
  if (config.text("hidden_activation", "gelu_pytorch_tanh") != "gelu_pytorch_tanh") {
    config.reject("hidden_activation", R"(Tailrace runs this tower with "gelu_pytorch_tanh" only)");
  }
  return settings;
}

BlockClips read_block_clips(const VisionReader& reader, const std::string& name) {
  const auto clip = [&](const char* part) {
    const auto bounds = [&](const char* side) {
      const std::string own = concat(name, part, "_proj.", side);
      return BoundsSpec{reader.tensor(own + "_min", {}), reader.tensor(own + "_max", {})};
    };
    return ClipSpec{bounds("input"), bounds("output")};
  };
  return {{clip("self_attn.q"), clip("self_attn.k"), clip("self_attn.v")},
          clip("self_attn.o"),
          clip("mlp.gate"),
          clip("mlp.up"),
          clip("mlp.down")};
}

VisionBlockSpec read_gemma4_block(const VisionReader& reader, const std::string& name, bool is_clipped) {
  const TowerSettings& settings = reader.settings();
  const Extent& hidden_size = settings.hidden_size;
  const Extent head_dim{hidden_size.size / settings.heads, "vision_config.head_dim"};
  const auto square = [&](const char* part) {
    return reader.linear(concat(name, "self_attn.", part, "_proj.linear"), hidden_size, hidden_size, false);
  };
  // Each half of a stored head has one axis's pairs. Ours lie half a head apart, so the middle quarters change places.
  const std::int64_t quarter = head_dim.size / 4;
  const auto paired = [&](const char* part) {
    return with_axes_reordered(square(part), {settings.heads, 2, 2, quarter * hidden_size.size}, {0, 2, 1, 3});
  };
  const auto head_norm = [&](const char* part) {
    const StoredTensor weight = reader.tensor(concat(name, "self_attn.", part, "_norm.weight"), {head_dim});
    return NormSpec{with_axes_reordered(weight, {2, 2, quarter}, {1, 0, 2}), {}, settings.norm_epsilon};
  };
  VisionBlockSpec block;
  block.attention_norm = reader.norm(name + "input_layernorm", false);
  block.qkv = stacked({paired("q"), paired("k"), square("v")});
  block.query_norm = head_norm("q");
  block.key_norm = head_norm("k");
  block.norms_each_head = true;
  block.attention_output = square("o");
  block.attention_output_norm = reader.norm(name + "post_attention_layernorm", false);
  block.mlp_norm = reader.norm(name + "pre_feedforward_layernorm", false);
  const MatrixSource gate =
      reader.linear(name + "mlp.gate_proj.linear", settings.intermediate_size, hidden_size, false);
  block.up = reader.linear(name + "mlp.up_proj.linear", settings.intermediate_size, hidden_size, false);
  block.down = reader.linear(name + "mlp.down_proj.linear", hidden_size, settings.intermediate_size, false);
  block.mlp_output_norm = reader.norm(name + "post_feedforward_layernorm", false);
  if (is_clipped) {
    block.gate = gate;
    block.clips = read_block_clips(reader, name);
  } else {
    block.up = gated(stacked({gate, block.up}), Gating::gelu_tanh);
  }
  return block;
}

VisionSpec read_gemma4_vision(const Config& config, TensorSet& tensors, const DecoderSpec& decoder) {
  const std::string name = "model.vision_tower.";
  const VisionReader reader(tensors, read_gemma4_tower_settings(config));
  const TowerSettings& settings = reader.settings();
  const Extent& hidden_size = settings.hidden_size;
  const int merge = config.integer("pooling_kernel_size", 1, kMaxMerge, 3);
  const bool is_clipped = config.flag("use_clipped_linears", false);

  VisionSpec vision;
  vision.overflows_f16 = true;
  TowerSpec& tower = vision.tower;
  tower.shape = {merge * settings.patch_size.size, settings.patch_size.size, hidden_size.size,
                 settings.intermediate_size.size, settings.heads};
  tower.mean = tower.deviation = {0.5F, 0.5F, 0.5F};
  tower.activation = is_clipped ? Activation::gelu_tanh : Activation::none;
  tower.scales_scores = false;
  tower.patch_projection = with_channels_first(
      reader.linear(name + "patch_embedder.input_proj", hidden_size, patch_values(settings.patch_size), false));
  const Extent entries = tower_extent(config, "position_embedding_size", kMaxWidth, 10240);
  if (entries.size < merge) config.reject("position_embedding_size", "should be `pooling_kernel_size` or more");
  set_axis_positions(tower,
                     reader.tensor(name + "patch_embedder.position_embedding_table", {{2, "2"}, entries, hidden_size}),
                     entries.size, {std::int64_t{entries.size} * hidden_size.size, hidden_size.size, 1});
  tower.grid.value().rope_base = read_tower_rope_base(config, 100);
  for (int layer = 0; layer < settings.layers; ++layer) {
    tower.blocks.push_back(read_gemma4_block(reader, concat(name, "encoder.layers.", layer, "."), is_clipped));
  }
  pad_heads(tower);

  vision.projector = read_gemma4_embedder(reader, "model.embed_vision.", decoder);
  vision.projector.merge = merge;
  PoolingSpec& pooling = vision.projector.pooling.value();
  pooling.factor = std::sqrt(static_cast<float>(hidden_size.size));
  if (config.flag("standardize", false)) {
    pooling.shift = reader.tensor(name + "std_bias", {hidden_size});
    pooling.scale = reader.tensor(name + "std_scale", {hidden_size});
  }
  return vision;
}

VisionSpec read_unified_vision(const Config& config, TensorSet& tensors, const DecoderSpec& decoder) {
  TowerSettings settings;
  const Extent& hidden_size = settings.hidden_size = tower_extent(config, "mm_embed_dim", kMaxTowerWidth, 3840);
  if (hidden_size.size % 8 != 0) config.reject("mm_embed_dim", "should be a multiple of 8");
  if (config.integer("output_proj_dims", 1, kMaxTowerWidth, 3840) != hidden_size.size) {
    config.reject("output_proj_dims", "should equal `mm_embed_dim`");
  }
  settings.norm_epsilon = static_cast<float>(config.number("rms_norm_eps", 0, 1, 1e-6));
  const Extent patch = tower_extent(config, "patch_size", kMaxPatchSize, 16);
  const Extent merge = tower_extent(config, "pooling_kernel_size", kMaxMerge, 3);
  const Extent side{patch.size * merge.size, concat(patch.formula, " * ", merge.formula)};
  if (side.size % 4 != 0) config.reject("patch_size", "times `pooling_kernel_size` it should be a multiple of 4");
  const VisionReader reader(tensors, settings);
  // The published names, or those that transformers has in memory.
  const bool is_published = !tensors.has_module("model.embed_vision.patch_dense");
  const std::string name = is_published ? "model.vision_embedder." : "model.embed_vision.";
  const auto layer_norm = [&](const char* part, const Extent& width) {
    return NormSpec{reader.tensor(concat(name, part, ".weight"), {width}),
                    reader.tensor(concat(name, part, ".bias"), {width}), 1e-5F};
  };

  VisionSpec vision;
  TowerSpec& tower = vision.tower;
  tower.shape = {side.size, side.size, hidden_size.size};
  tower.deviation = {1, 1, 1};
  const Extent values = patch_values(side);
  NormSpec& patch_norm = tower.patch_norm.emplace(layer_norm("patch_ln1", values));
  for (StoredTensor* part : {&patch_norm.weight, &patch_norm.bias.value()}) {
    *part = with_axes_reordered(*part, {values.size / 3, 3}, {1, 0});
  }
  tower.patch_projection = with_channels_first(reader.linear(name + "patch_dense", hidden_size, values));
  tower.first_norm = layer_norm("patch_ln2", hidden_size);
  const Extent entries = tower_extent(config, "mm_posemb_size", kMaxWidth, 1120);
  set_axis_positions(tower, reader.tensor(name + "pos_embedding", {entries, {2, "2"}, hidden_size}), entries.size,
                     {hidden_size.size, std::int64_t{2} * hidden_size.size, 1});
  vision.projector =
      read_gemma4_embedder(reader, is_published ? "model.embed_vision." : name + "multimodal_embedder.", decoder);
  vision.projector.norm = layer_norm("pos_norm", hidden_size);
  return vision;
}

ModelParts read_gemma4_parts(const DecoderSource& source, bool language_model_only,
                             decltype(read_gemma4_vision)& read_vision) {
  ModelParts parts{.decoder = read_gemma4_decoder(source)};
  for (const char* part : {"audio_tower.", "embed_audio."}) source.tensors.ignore_containing(part);
  if (language_model_only) {
    for (const char* part : {"vision_tower.", "embed_vision.", "vision_embedder."}) {
      source.tensors.ignore_containing(part);
    }
  } else if (source.config.has("vision_config")) {
    parts.vision = read_vision(source.config.object("vision_config"), source.tensors, parts.decoder);
  }
  return parts;
}

}  // namespace

ModelParts read_gemma4(const DecoderSource& source, bool language_model_only) {
  return read_gemma4_parts(source, language_model_only, read_gemma4_vision);
}

ModelParts read_gemma4_unified(const DecoderSource& source, bool language_model_only) {
  return read_gemma4_parts(source, language_model_only, read_unified_vision);
}

}  // namespace tailrace
