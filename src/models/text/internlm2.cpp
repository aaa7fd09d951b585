#include "models/families.h"
#include "models/readers/standard_config.h"

namespace tailrace {

namespace {

/// `wqkv` holds, for each KV head, its query heads, its key and its value.
MatrixSource ungrouped(const MatrixSource& wqkv, const DecoderSettings& settings) {
  const int head = settings.head_dim.size;
  const int queries = settings.query_heads.size / settings.kv_heads.size * head;
  MatrixSource qkv;
  for (const auto& [first, outputs] : {std::pair{0, queries}, {queries, head}, {queries + head, head}}) {
    for (int group = 0; group < settings.kv_heads.size; ++group) {
      qkv.slices.push_back({wqkv.slices.front().stored, group * (queries + 2 * head) + first, outputs});
    }
  }
  return qkv;
}

}  // namespace

DecoderSpec read_internlm2(const DecoderSource& source) {
  const DecoderReader reader(source, read_standard_settings(source.config, {}));
  const DecoderSettings& settings = reader.settings();
  const bool attention_bias = source.config.flag("bias", true);
  return reader.read({"model.tok_embeddings", "model.norm", "output"}, [&](int index) {
    const std::string name = concat("model.layers.", index, ".");
    const NormSpec attention_norm = reader.norm(name + "attention_norm");
    const MatrixSource qkv = reader.from_residual(name + "attention.wqkv", settings.qkv_width(), attention_bias);
    const MatrixSource output = reader.to_residual(name + "attention.wo", settings.query_width(), attention_bias);
    return LayerSpec{
        {attention_norm, reader.attention(index, ungrouped(qkv, settings), output)},
        {reader.norm(name + "ffn_norm"),
         MlpSpec{gated(stacked({reader.from_residual(name + "feed_forward.w1", settings.intermediate_size, false),
                                reader.from_residual(name + "feed_forward.w3", settings.intermediate_size, false)})),
                 reader.to_residual(name + "feed_forward.w2", settings.intermediate_size, false)}}};
  });
}

}  // namespace tailrace
