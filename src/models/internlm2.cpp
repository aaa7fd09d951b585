#include "models/internlm2.h"

#include "models/families.h"
#include "models/standard_config.h"

namespace tailrace {

MatrixSource ungrouped(const MatrixSource& wqkv, const DecoderSettings& settings) {
  const int head = settings.head_size.size;
  const int queries = settings.query_heads.size / settings.kv_heads.size * head;
  MatrixSource qkv;
  for (const auto& [first, outputs] : {std::pair{0, queries}, {queries, head}, {queries + head, head}}) {
    for (int group = 0; group < settings.kv_heads.size; ++group) {
      qkv.slices.push_back({wqkv.slices.front().stored, group * (queries + 2 * head) + first, outputs});
    }
  }
  return qkv;
}

DecoderSpec read_internlm2(const DecoderSource& source) {
  const DecoderReader reader(source, read_standard_settings(source.config, {}));
  const DecoderSettings& settings = reader.settings();
  const bool attention_bias = source.config.flag("bias", true);
  return reader.read({"model.tok_embeddings", "model.norm", "output"}, [&](int index) {
    const std::string name = concat("model.layers.", index, ".");
    LayerSpec layer;
    layer.attention.norm = reader.norm(name + "attention_norm");
    layer.attention.qkv =
        ungrouped(reader.from_residual(name + "attention.wqkv", settings.qkv_width(), attention_bias), settings);
    layer.attention.output = reader.to_residual(name + "attention.wo", settings.query_width(), attention_bias);
    layer.mlp.norm = reader.norm(name + "ffn_norm");
    layer.mlp.gate_up = gated(stacked({reader.from_residual(name + "feed_forward.w1", settings.mlp_width, false),
                                       reader.from_residual(name + "feed_forward.w3", settings.mlp_width, false)}));
    layer.mlp.down = reader.to_residual(name + "feed_forward.w2", settings.mlp_width, false);
    return layer;
  });
}

}  // namespace tailrace
