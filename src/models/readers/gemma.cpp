#include "models/readers/gemma.h"

#include <cmath>
#include <utility>

#include "base/half.h"
#include "models/text/llama.h"

namespace tailrace {
namespace {

constexpr const char* kLlavaBody = "language_model.model.";

std::vector<int> read_gemma_windows(const Config& config, int layers, int usual_window) {
  const std::vector<std::string> types = config.texts("layer_types");
  const int period = config.integer("sliding_window_pattern", 1, kMaxCount, 6);
  if (!types.empty() && std::ssize(types) < layers) {
    config.reject("layer_types", concat("should name the kind of each of the ", layers, " layers"));
  }
  std::vector<int> windows(layers);
  for (int layer = 0; layer < layers; ++layer) {
    const std::string type = !types.empty() ? types[layer] : (layer + 1) % period == 0 ? kFullLayer : kWindowedLayer;
    if (type == kFullLayer) continue;
    if (type != kWindowedLayer)
      config.reject("layer_types", R"(Tailrace runs "full_attention" and "sliding_attention")");
    windows[layer] = read_extent(config, "sliding_window", kMaxContext, usual_window).size;
  }
  return windows;
}

/// The authors round it to the weights' type.
float gemma_embedding_scale(const DecoderSpec& spec) {
  const float scale = std::sqrt(static_cast<float>(spec.shape.hidden_size));
  const bool is_bf16 = spec.embeddings.slices.front().stored->weight.type == DType::bf16;
  return is_bf16 ? bf16_to_float(float_to_bf16(scale)) : scale;
}

}  // namespace

DecoderSource gemma_source(const DecoderSource& whole) {
  const bool is_nested = whole.config.has("text_config");
  return {is_nested ? whole.config.object("text_config") : whole.config, whole.tensors, whole.prefix};
}

DecoderSettings read_gemma_settings(const DecoderSource& whole, StandardDefaults defaults) {
  const Config config = gemma_source(whole).config;
  if (const std::string name = config.text("hidden_activation", "gelu_pytorch_tanh"); name != "gelu_pytorch_tanh") {
    config.reject("hidden_activation", R"(Tailrace runs this family with "gelu_pytorch_tanh" only)");
  }
  if (!config.is_off("attn_logit_softcapping")) {
    config.reject("attn_logit_softcapping", "this family does not cap attention's scores. Set it to null");
  }
  defaults.reads_sizes_alone = true;
  DecoderSettings settings = read_standard_settings(config, defaults);
  if (settings.hidden_size.size > kWidestNormedSum) {
    config.reject("hidden_size", concat("should be at most ", kWidestNormedSum));
  }
  settings.rope.dimensions = settings.head_dim.size;
  settings.rope.trained_length = config.integer("max_position_embeddings", 1, kMaxContext, defaults.max_positions);
  settings.tied_embeddings = config.flag("tie_word_embeddings", true) || whole.config.flag("tie_word_embeddings", true);
  settings.windows = read_gemma_windows(config, settings.layers.size, defaults.window);
  return settings;
}

RopeSettings read_gemma_rope(const Config& fields, RopeSettings rope, double usual_base) {
  rope.base = fields.number("rope_theta", 1, 1e18, usual_base);
  const double share = fields.number("partial_rotary_factor", 0, 1, 1);
  if (fields.text("rope_type", "") == "proportional") {
    // All the dimensions are paired, and only the fastest pairs turn.
    rope.still_pairs = rope.dimensions / 2 - static_cast<int>(share * rope.dimensions / 2);
    rope.factor = fields.number("factor", 1, kMaxRopeFactor, 1);
    rope.scaling = RopeScaling::linear;
    return rope;
  }
  if (share != 1) fields.reject("partial_rotary_factor", R"(should be 1 unless `rope_type` is "proportional")");
  read_rope_scaling(fields, fields, rope);
  if (rope.scaling == RopeScaling::dynamic) {
    fields.reject(fields.has("rope_type") ? "rope_type" : "type",
                  "Tailrace lacks dynamic NTK for a model with two RoPEs");
  }
  return rope;
}

MatrixSource read_gemma_qkv(const DecoderReader& reader, const std::string& name, bool has_values) {
  const DecoderSettings& settings = reader.settings();
  const bool biased = reader.source().config.flag("attention_bias", false);
  MatrixSource queries_and_keys = stacked({reader.from_residual(name + "q_proj", settings.query_width(), biased),
                                           reader.from_residual(name + "k_proj", settings.kv_width(), biased)});
  if (!has_values) return queries_and_keys;
  return stacked({queries_and_keys, reader.from_residual(name + "v_proj", settings.kv_width(), biased)});
}

AttentionSpec read_gemma_attention(const DecoderReader& reader, const std::string& name, const std::string& key_name,
                                   int layer, MatrixSource qkv) {
  const DecoderSettings& settings = reader.settings();
  const bool biased = reader.source().config.flag("attention_bias", false);
  AttentionSpec attention =
      reader.attention(layer, std::move(qkv), reader.to_residual(name + "o_proj", settings.query_width(), biased));
  attention.query_norm = reader.norm(name + "q_norm", settings.head_dim);
  attention.key_norm = reader.norm(key_name + "k_norm", settings.head_dim);
  attention.has_second_rope = attention.window == 0;
  return attention;
}

LayerSpec read_gemma_layer(const DecoderReader& reader, const std::string& layer_name, AttentionSpec attention,
                           const Extent& intermediate_size) {
  const auto norm = [&](const char* name) { return reader.norm(layer_name + name); };
  MlpSpec mlp = read_llama_mlp(reader, layer_name + "mlp.", intermediate_size, false, Gating::gelu_tanh);
  return {{norm("input_layernorm"), std::move(attention), OutputNorm{norm("post_attention_layernorm")}},
          {norm("pre_feedforward_layernorm"), std::move(mlp), OutputNorm{norm("post_feedforward_layernorm")}}};
}

std::string gemma_body(const DecoderSource& source) {
  for (const char* body : {"model.language_model.", kLlavaBody}) {
    if (source.tensors.contains(concat(source.prefix, body, "norm.weight"))) return body;
  }
  return "model.";
}

DecoderSpec read_gemma_layers(const DecoderReader& reader, const RopeSettings& full_rope,
                              const std::function<LayerSpec(int layer)>& read_layer) {
  const std::string body = gemma_body(reader.source());
  const std::string head = body == kLlavaBody ? "language_model.lm_head" : "lm_head";
  DecoderSpec spec = reader.read({body + "embed_tokens", body + "norm", head}, read_layer);
  spec.second_rope = full_rope;
  spec.embedding_scale = gemma_embedding_scale(spec);
  const Config& config = reader.source().config;
  const std::string cap = "final_logit_softcapping";
  if (config.has(cap)) spec.logit_cap = static_cast<float>(config.number(cap, 1e-3, 1e6));
  return spec;
}

}  // namespace tailrace
