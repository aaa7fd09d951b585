// Gemma 4's decoder: dense, with experts beside the MLP, or an E size, which has per-layer embeddings and whose last
// layers borrow their keys and values.
#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <optional>

#include "base/half.h"
#include "base/memory_source.h"
#include "models/families.h"
#include "models/readers/experts.h"
#include "models/readers/gemma.h"
#include "models/text/gemma.h"

namespace tailrace {
namespace {

/// `settings` with the full layers' heads. transformers saves those layer by layer, unlike the published configs.
DecoderSettings with_full_heads(const Config& config, DecoderSettings settings) {
  const std::string key = "per_layer_config";
  if (!config.has(key)) {
    const std::string kv_key = "num_global_key_value_heads";
    settings.head_dim = read_extent(config, "global_head_dim", kMaxCount, 512);
    if (config.flag("attention_k_eq_v", false) && config.has(kv_key)) {
      settings.kv_heads = read_extent(config, kv_key, kMaxCount);
    }
    return settings;
  }
  const Config layers = config.object(key);
  const std::array usual{settings.head_dim.size, settings.kv_heads.size};
  std::vector heads(settings.windows.size(), usual);
  for (const std::string& name : layers.keys()) {
    std::size_t layer = heads.size();
    std::from_chars(name.data(), name.data() + name.size(), layer);
    if (layer >= heads.size()) layers.reject(name, "its name should be a layer's number");
    const Config own = layers.object(name);
    for (const std::string& field : own.keys()) {
      if (field != "head_dim" && field != "num_key_value_heads") own.reject(field, "only heads may differ by layer");
    }
    heads[layer] = {own.integer("head_dim", 1, kMaxCount, usual[0]),
                    own.integer("num_key_value_heads", 1, kMaxCount, usual[1])};
  }
  for (std::size_t layer = 0; layer < heads.size(); ++layer) {
    if (heads[layer] == (settings.windows[layer] == 0 ? heads.back() : usual)) continue;
    config.reject(key, "should give all the full layers the same heads, and leave the windowed ones alone");
  }
  settings.head_dim = {heads.back()[0], "per_layer_config's head_dim"};
  if (heads.back() != std::array{heads.back()[0], usual[1]}) settings.kv_heads = {heads.back()[1], key};
  return settings;
}

bool sees_images_both_ways(const Config& config, bool is_unified) {
  const std::string key = "use_bidirectional_attention";
  if (!config.has(key)) return is_unified && !config.is_null(key);
  if (config.text(key) != "vision") config.reject(key, R"(Tailrace runs this family with null or "vision")");
  return true;
}

float read_scalar(const DecoderSource& source, const std::string& name) {
  const StoredTensor tensor = source.tensors.take_floats(source.prefix + name, {{1, "1"}});
  if (is_stand_in(tensor)) return 1;
  std::array<std::byte, sizeof(float)> bytes{};
  tensor.source->read(tensor.offset, std::span(bytes).first(tensor.bytes()));
  return load_float(bytes.data(), tensor.type, 0);
}

class Gemma4Reader {
 public:
  Gemma4Reader(const DecoderSource& source, const DecoderSettings& settings, bool is_unified)
      : config_(source.config),
        body_(gemma_body(source)),
        windowed_(source, settings),
        full_(source, with_full_heads(config_, settings)),
        sees_images_(sees_images_both_ways(config_, is_unified)),
        keys_are_values_(config_.flag("attention_k_eq_v", false)),
        first_borrower_(settings.layers.size - config_.integer("num_kv_shared_layers", 0, settings.layers.size, 0)),
        input_width_{is_unified ? 0 : config_.integer(kInputWidth, 0, kMaxCount, 256), kInputWidth} {
    const Extent& head_dim = full_.settings().head_dim;
    is_wide_ = head_dim.size == 2 * settings.head_dim.size;
    const bool has_same_heads =
        head_dim.size == settings.head_dim.size && full_.settings().kv_heads.size == settings.kv_heads.size;
    if (!is_wide_ && !has_same_heads) {
      config_.reject("head_dim", concat("should be half of the full layers' ", head_dim.size,
                                        ", unless those have just the same heads as the others"));
    }
    if (input_width_.size % 8 != 0) config_.reject(kInputWidth, "should be a multiple of 8");
    if (config_.flag("enable_moe_block", false)) {
      experts_ = read_expert_counts(config_, "num_experts", "moe_intermediate_size", {}, "top_k_experts");
    }
  }

  DecoderSpec read() const {
    RopeSettings rope = windowed_.settings().rope;
    rope = {.dimensions = full_.settings().head_dim.size, .trained_length = rope.trained_length};
    const Config usual = Config::parse(R"({"rope_type": "proportional", "partial_rotary_factor": 0.25})", "defaults");
    const bool is_given = config_.has("rope_parameters");
    rope = read_gemma_rope(is_given ? config_.object("rope_parameters").object(kFullLayer) : usual, rope, 1e6);
    DecoderSpec spec = read_gemma_layers(windowed_, rope, [this](int layer) { return read_layer(layer); });
    if (input_width_.size > 0) spec.layer_inputs = read_layer_inputs();
    return spec;
  }

 private:
  static constexpr const char* kInputWidth = "hidden_size_per_layer_input";

  std::string name_of_layer(int layer) const { return concat(body_, "layers.", layer, "."); }

  /// The last layer of the same kind that has keys and values of its own.
  int lender_for(int layer) const {
    const std::vector<int>& windows = windowed_.settings().windows;
    for (int earlier = first_borrower_ - 1; earlier >= 0; --earlier) {
      if (windows[earlier] == windows[layer]) return earlier;
    }
    config_.reject("num_kv_shared_layers", concat("no earlier layer is of the same kind as layer ", layer));
  }

  AttentionSpec read_attention(int layer) const {
    const bool is_full = windowed_.settings().windows[layer] == 0;
    const DecoderReader& reader = is_full ? full_ : windowed_;
    const std::string name = name_of_layer(layer) + "self_attn.";
    const bool borrows = layer >= first_borrower_;
    const bool stores_values = !(is_full && keys_are_values_);
    MatrixSource qkv;
    if (borrows) {
      qkv =
          reader.from_residual(name + "q_proj", reader.settings().query_width(), config_.flag("attention_bias", false));
      // Some checkpoints have them all the same.
      const DecoderSource& source = reader.source();
      for (const char* part : {"k_proj", "v_proj", "k_norm"}) source.tensors.ignore_module(source.prefix + name + part);
    } else {
      qkv = read_gemma_qkv(reader, name, stores_values);
      if (!stores_values && !is_wide_) qkv.slices.push_back(qkv.slices.back());
    }
    const int lender = lender_for(layer);
    AttentionSpec attention = read_gemma_attention(reader, name, borrows ? name_of_layer(lender) + "self_attn." : name,
                                                   layer, std::move(qkv));
    attention.score_scale = 1;
    attention.sees_whole_images = sees_images_ && !is_full;
    attention.norms_values = true;
    attention.is_wide = is_full && is_wide_;
    attention.has_values = stores_values || !is_wide_;
    const bool lends = layer == lender && first_borrower_ < reader.settings().layers.size;
    attention.sharing = borrows ? KvSharing::borrows : lends ? KvSharing::lends : KvSharing::none;
    return attention;
  }

  LayerSpec read_layer(int layer) const {
    const DecoderSettings& settings = windowed_.settings();
    const std::string name = name_of_layer(layer);
    const auto norm = [&](const char* part) { return windowed_.norm(name + part); };
    Extent mlp_width = settings.intermediate_size;
    if (config_.flag("use_double_wide_mlp", false) && layer >= first_borrower_) {
      mlp_width = {2 * mlp_width.size, "2 * intermediate_size"};
    }
    LayerSpec sublayers = read_gemma_layer(windowed_, name, read_attention(layer), mlp_width);
    if (experts_) {
      sublayers.back().output_norm = {norm("post_feedforward_layernorm_1")};
      sublayers.push_back({norm("pre_feedforward_layernorm_2"), read_gemma_experts(windowed_, name, *experts_),
                           OutputNorm{norm("post_feedforward_layernorm_2"), 1, norm("post_feedforward_layernorm")}});
    }
    if (input_width_.size > 0) {
      // Unless NormSpec is named, GCC 12 destroys it twice when a later part throws.
      sublayers.push_back(
          {NormSpec{filled_tensor(settings.hidden_size.size, 1)},
           LayerInputSpec{windowed_.from_residual(name + "per_layer_input_gate", input_width_, false),
                          windowed_.to_residual(name + "per_layer_projection", input_width_, false), layer},
           OutputNorm{norm("post_per_layer_input_norm")}});
    }
    sublayers.back().output_norm->factor = read_scalar(windowed_.source(), name + "layer_scalar");
    return sublayers;
  }

  LayerInputsSpec read_layer_inputs() const {
    const DecoderSettings& settings = windowed_.settings();
    const Extent width{settings.layers.size * input_width_.size, concat("num_hidden_layers * ", kInputWidth)};
    const Extent tokens = read_extent(config_, "vocab_size_per_layer_input", kMaxWidth, 262144);
    if (tokens.size < settings.vocabulary.size) config_.reject(tokens.formula, "should be at least `vocab_size`");
    LayerInputsSpec spec{windowed_.matrix(body_ + "embed_tokens_per_layer", tokens, width, false),
                         windowed_.from_residual(body_ + "per_layer_model_projection", width, false),
                         windowed_.norm(body_ + "per_layer_projection_norm", input_width_),
                         config_.integer("pad_token_id", 0, tokens.size - 1, 0)};
    if (is_quantized(spec.table)) {
      throw tensor_error(spec.table.slices.front().stored->weight,
                         "is quantised, but embeddings should be stored as floats");
    }
    // That is all that comes of dividing the norm's input by sqrt(hidden_size).
    spec.norm.epsilon *= static_cast<float>(settings.hidden_size.size);
    return spec;
  }

  Config config_;
  std::string body_;
  DecoderReader windowed_;
  DecoderReader full_;
  bool sees_images_;
  bool keys_are_values_;
  int first_borrower_;
  Extent input_width_;
  bool is_wide_ = false;
  std::optional<ExpertsLayout> experts_;
};

}  // namespace

DecoderSpec read_gemma4_decoder(const DecoderSource& whole) {
  const DecoderSource source = gemma_source(whole);
  const bool is_unified = whole.config.text("model_type", "").starts_with("gemma4_unified");
  DecoderSettings settings = read_gemma_settings(whole, {.sizes = {262144, 2304, 9216, 30, 8, 4},
                                                         .max_positions = is_unified ? 262144 : 131072,
                                                         .head_dim = 256,
                                                         .window = is_unified ? 1024 : 512});
  // transformers does so whatever the config says.
  settings.windows.back() = 0;
  if (!source.config.is_off("rope_scaling")) {
    source.config.reject("rope_scaling", "this family reads `rope_parameters.full_attention`. Set that instead");
  }
  settings.rope = read_gemma_rope(source.config.object("rope_parameters").object(kWindowedLayer), settings.rope, 1e4);
  return Gemma4Reader(source, settings, is_unified).read();
}

ModelParts read_gemma4_text(const DecoderSource& source) { return {.decoder = read_gemma4_decoder(source)}; }

ModelParts read_gemma4_unified_text(const DecoderSource& source) { return read_gemma4_text(source); }

}  // namespace tailrace
