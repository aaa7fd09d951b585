#include "checkpoint/advice.h"
#include "models/families.h"

namespace tailrace {
namespace {

/// ChatGLM2 and 3 share GLM-4's `model_type`, but not its tokenizer, nor always its meaning of `rope_ratio`.
constexpr int kOlderChatGlmVocabulary = 65024;

void require_flag(const Config& config, const std::string& key, bool fallback, bool needed) {
  if (config.flag(key, fallback) == needed) return;
  config.reject(key, concat("Tailrace runs GLM-4, where it is ", needed ? "true" : "false"));
}

void reject_other_designs(const Config& config) {
  require_flag(config, "multi_query_attention", false, true);
  require_flag(config, "rmsnorm", true, true);
  require_flag(config, "post_layer_norm", true, true);
  require_flag(config, "apply_residual_connection_post_layernorm", false, false);
  if (config.has("rope_scaling")) config.reject("rope_scaling", "GLM-4 has `rope_ratio` instead");
  if (config.integer("pre_seq_len", 0, kMaxContext, 0) != 0) config.reject("pre_seq_len", "Tailrace runs no P-tuning");
  if (config.integer("quantization_bit", 0, kMaxCount, 0) != 0) {
    config.reject("quantization_bit", std::string(kFormatsRun));
  }
  if (config.integer("padded_vocab_size", 1, kMaxWidth) == kOlderChatGlmVocabulary) {
    config.reject("padded_vocab_size", "that is ChatGLM2's and ChatGLM3's, and Tailrace runs GLM-4");
  }
}

DecoderSettings read_settings(const Config& config) {
  DecoderSettings settings;
  settings.vocabulary = read_extent(config, "padded_vocab_size", kMaxWidth);
  settings.hidden_size = read_extent(config, "hidden_size", kMaxWidth);
  settings.intermediate_size = read_extent(config, "ffn_hidden_size", kMaxWidth);
  settings.layers = read_extent(config, "num_layers", kMaxCount);
  settings.query_heads = read_extent(config, "num_attention_heads", kMaxCount);
  settings.kv_heads = read_extent(config, "multi_query_group_num", kMaxCount);
  settings.head_dim = read_extent(config, "kv_channels", kMaxCount);
  settings.norm_epsilon = config.number("layernorm_epsilon", 0, 1, 1e-5);
  settings.tied_embeddings = config.flag("tie_word_embeddings", false);
  settings.rope.pairing = RopePairing::interleaved;
  settings.rope.dimensions = settings.head_dim.size / 2;
  settings.rope.base = 10000 * config.number("rope_ratio", 1e-4, 1e14, 1);
  settings.rope.trained_length = config.integer("seq_length", 1, kMaxContext, 2048);
  return settings;
}

}  // namespace

// `apply_query_key_layer_scaling` needs no handling: the authors divide the scores by the layer's number and multiply
// them back.
DecoderSpec read_glm4(const DecoderSource& source) {
  reject_other_designs(source.config);
  const DecoderReader reader(source, read_settings(source.config));
  const DecoderSettings& settings = reader.settings();
  const bool bias = source.config.flag("add_bias_linear", false);
  const bool qkv_bias = source.config.flag("add_qkv_bias", false) || bias;
  const Extent gate_up_width{2 * settings.intermediate_size.size, "2 * " + settings.intermediate_size.formula};
  const OuterNames names{"transformer.embedding.word_embeddings", "transformer.encoder.final_layernorm",
                         "transformer.output_layer"};
  return reader.read(names, [&](int index) {
    const std::string name = concat("transformer.encoder.layers.", index, ".");
    const NormSpec attention_norm = reader.norm(name + "input_layernorm");
    const MatrixSource qkv =
        reader.from_residual(name + "self_attention.query_key_value", settings.qkv_width(), qkv_bias);
    const MatrixSource output = reader.to_residual(name + "self_attention.dense", settings.query_width(), bias);
    return LayerSpec{{attention_norm, reader.attention(index, qkv, output)},
                     {reader.norm(name + "post_attention_layernorm"),
                      MlpSpec{gated(reader.from_residual(name + "mlp.dense_h_to_4h", gate_up_width, bias)),
                              reader.to_residual(name + "mlp.dense_4h_to_h", settings.intermediate_size, bias)}}};
  });
}

}  // namespace tailrace
