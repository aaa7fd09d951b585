#include "models/text/llama.h"

#include "models/families.h"
#include "models/readers/standard_config.h"

namespace tailrace {
namespace {

AttentionSpec read_attention(const DecoderReader& reader, const std::string& name, int layer,
                             const LlamaLayout& layout) {
  const DecoderSettings& settings = reader.settings();
  const MatrixSource qkv =
      stacked({reader.from_residual(name + "self_attn.q_proj", settings.query_width(), layout.biases.qkv),
               reader.from_residual(name + "self_attn.k_proj", settings.kv_width(), layout.biases.qkv),
               reader.from_residual(name + "self_attn.v_proj", settings.kv_width(), layout.biases.qkv)});
  AttentionSpec attention = reader.attention(
      layer, qkv,
      reader.to_residual(name + "self_attn.o_proj", settings.query_width(), layout.biases.attention_output));
  if (layout.head_norms) {
    attention.query_norm = reader.norm(name + "self_attn.q_norm", settings.head_dim);
    attention.key_norm = reader.norm(name + "self_attn.k_norm", settings.head_dim);
  }
  if (layout.joint_norms) {
    const int queries = settings.query_width().size;
    const int keys = settings.kv_width().size;
    attention.query_norm = reader.norm(name + "self_attn.q_norm", settings.query_width());
    attention.key_norm = reader.norm(name + "self_attn.k_norm", settings.kv_width());
    attention.joint_norms = {nullptr, nullptr, queries, keys, queries, keys};
  }
  if (layout.has_sinks) {
    const DecoderSource& source = reader.source();
    attention.sinks =
        source.tensors.take_floats(concat(source.prefix, name, "self_attn.sinks"), {settings.query_heads});
  }
  return attention;
}

}  // namespace

LlamaLayout llama_layout(const Config& config) {
  const bool attention_bias = config.flag("attention_bias", false);
  return {.settings = read_standard_settings(config, {.sizes = {32000, 4096, 11008, 32, 32}}),
          .biases = {.qkv = attention_bias, .attention_output = attention_bias, .mlp = config.flag("mlp_bias", false)}};
}

MlpSpec read_llama_mlp(const DecoderReader& reader, const std::string& name, const Extent& intermediate_size,
                       bool biased, Gating gating) {
  return {gated(stacked({reader.from_residual(name + "gate_proj", intermediate_size, biased),
                         reader.from_residual(name + "up_proj", intermediate_size, biased)}),
                gating),
          reader.to_residual(name + "down_proj", intermediate_size, biased)};
}

LayerSpec read_llama_layer(const DecoderReader& reader, const std::string& name, int index, const LlamaLayout& layout) {
  return LayerSpec{
      {reader.norm(name + "input_layernorm"),
       layout.read_mixer ? layout.read_mixer(reader, name, index) : read_attention(reader, name, index, layout)},
      {reader.norm(name + "post_attention_layernorm"),
       layout.read_mlp ? layout.read_mlp(reader, name, index)
                       : read_llama_mlp(reader, name + "mlp.", layout.settings.intermediate_size, layout.biases.mlp)}};
}

DecoderSpec read_llama_layout(const DecoderSource& source, const LlamaLayout& layout) {
  const DecoderReader reader(source, layout.settings);
  // transformers' AutoModel saves the body alone, which is a whole model if the head is tied.
  const bool is_bare = source.tensors.contains(source.prefix + "norm.weight") &&
                       !source.tensors.contains(concat(source.prefix, layout.body, "norm.weight"));
  const std::string body = is_bare ? "" : layout.body;
  return reader.read({body + "embed_tokens", body + "norm", layout.head}, [&](int index) {
    return read_llama_layer(reader, concat(body, "layers.", index, "."), index, layout);
  });
}

DecoderSpec read_llava_decoder(const DecoderSource& source, LlamaLayout layout) {
  layout.settings.tied_embeddings |= source.config.flag("tie_word_embeddings", true);
  // The published names, or those that transformers has in memory.
  const bool is_published = !source.tensors.contains("model.language_model.norm.weight");
  if (!is_published) layout.body = "model.language_model.";
  return read_llama_layout({source.config.object("text_config"), source.tensors, is_published ? "language_model." : ""},
                           layout);
}

}  // namespace tailrace
