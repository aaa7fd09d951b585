#include "models/llama.h"

#include "models/families.h"
#include "models/standard_config.h"

namespace tailrace {

LlamaBiases read_llama_biases(const Config& config) {
  const bool attention_bias = config.flag("attention_bias", false);
  return {.qkv = attention_bias, .attention_output = attention_bias, .mlp = config.flag("mlp_bias", false)};
}

DecoderSpec read_llama_layout(const DecoderReader& reader, const LlamaBiases& biases, const std::string& body) {
  const DecoderSettings& settings = reader.settings();
  return reader.read({body + "embed_tokens", body + "norm", "lm_head"}, [&](int index) {
    const std::string name = concat(body, "layers.", index, ".");
    LayerSpec layer;
    layer.attention.norm = reader.norm(name + "input_layernorm");
    layer.attention.qkv = stacked({reader.from_residual(name + "self_attn.q_proj", settings.query_width(), biases.qkv),
                                   reader.from_residual(name + "self_attn.k_proj", settings.kv_width(), biases.qkv),
                                   reader.from_residual(name + "self_attn.v_proj", settings.kv_width(), biases.qkv)});
    layer.attention.output =
        reader.to_residual(name + "self_attn.o_proj", settings.query_width(), biases.attention_output);
    layer.mlp.norm = reader.norm(name + "post_attention_layernorm");
    layer.mlp.gate_up = gated(stacked({reader.from_residual(name + "mlp.gate_proj", settings.mlp_width, biases.mlp),
                                       reader.from_residual(name + "mlp.up_proj", settings.mlp_width, biases.mlp)}));
    layer.mlp.down = reader.to_residual(name + "mlp.down_proj", settings.mlp_width, biases.mlp);
    return layer;
  });
}

DecoderSpec read_llama(const DecoderSource& source) {
  return read_llama_layout({source, read_standard_settings(source.config, {})}, read_llama_biases(source.config));
}

}  // namespace tailrace
