#include "models/pooling/bert.h"

#include <algorithm>

#include "base/text.h"
#include "checkpoint/matrices.h"
#include "checkpoint/word_list.h"
#include "models/pooling/heads.h"
#include "models/readers/decoder.h"

namespace tailrace {
namespace {

Activation read_encoder_activation(const Config& config) {
  const std::string name = config.text("hidden_act", "gelu");
  if (is_among(" gelu gelu_python ", name)) return Activation::gelu;
  if (is_among(" gelu_new gelu_fast gelu_pytorch_tanh ", name)) return Activation::gelu_tanh;
  config.reject("hidden_act", "Tailrace's encoders have only GELU");
}

void reject_other_encoders(const Config& config) {
  if (config.text("position_embedding_type", "absolute") != "absolute") {
    config.reject("position_embedding_type", "Tailrace's encoders have only absolute positions");
  }
  for (const char* key : {"is_decoder", "add_cross_attention"}) {
    if (config.flag(key, false)) config.reject(key, "Tailrace runs this family only as an encoder");
  }
  if (!config.is_off("quantization_config")) {
    config.reject("quantization_config", "Tailrace runs encoders only from weights that are floats");
  }
  if (!config.is_off("auto_map")) {
    config.reject("auto_map",
                  "that code may differ from transformers' encoder, and Tailrace never runs it. If it does "
                  "not, remove this field");
  }
}

/// The first releases of BERT kept TensorFlow's names.
std::string with_torch_norm_names(const std::string& name) {
  if (name.ends_with("LayerNorm.gamma")) return name.substr(0, name.rfind('.')) + ".weight";
  if (name.ends_with("LayerNorm.beta")) return name.substr(0, name.rfind('.')) + ".bias";
  return name;
}

EncoderSpec read_encoder_body(const Config& config, TensorSet& tensors, const std::string& prefix, bool is_bert) {
  const Extent hidden = read_extent(config, "hidden_size", kMostEncoderWidth, 768);
  const Extent inner = read_extent(config, "intermediate_size", kMaxWidth, 3072);
  const int heads = config.integer("num_attention_heads", 1, kMaxCount, 12);
  if (hidden.size % heads != 0) {
    config.reject("num_attention_heads", concat("should divide `hidden_size`, which is ", hidden.size));
  }
  const auto epsilon = static_cast<float>(config.number("layer_norm_eps", 0, 1, 1e-12));
  const auto norm = [&](const std::string& name) {
    return NormSpec{tensors.take_floats(concat(prefix, name, "LayerNorm.weight"), {hidden}),
                    tensors.take_floats(concat(prefix, name, "LayerNorm.bias"), {hidden}), epsilon};
  };
  const auto matrix = [&](const std::string& name, const Extent& outputs, const Extent& inputs, bool biased = true) {
    MatrixSource source{{{take_matrix(tensors, prefix + name, outputs, inputs, biased), 0, outputs.size}}};
    if (const StoredMatrix& stored = *source.slices.front().stored; stored.format != WeightFormat::dense) {
      throw tensor_error(stored.weight, "is quantised, but Tailrace runs encoders only from weights that are floats");
    }
    return source;
  };
  const auto table = [&](const std::string& name, const Extent& entries) {
    return tensors.take_floats(concat(prefix, "embeddings.", name, "_embeddings.weight"), {entries, hidden});
  };

  const Extent positions = read_extent(config, "max_position_embeddings", kMaxWidth, 512);
  EncoderSpec spec{
      .hidden_size = hidden.size,
      .heads = heads,
      .activation = read_encoder_activation(config),
      .words = matrix("embeddings.word_embeddings", read_extent(config, "vocab_size", kMaxWidth, 30522), hidden, false),
      .positions = table("position", positions),
      .types = table("token_type", read_extent(config, "type_vocab_size", kMaxCount, 2)),
      .padding_token = is_bert ? -1 : config.integer("pad_token_id", 0, positions.size - 2, 1),
      .embedding_norm = norm("embeddings.")};
  for (int layer = 0, layers = config.integer("num_hidden_layers", 1, kMaxCount, 12); layer < layers; ++layer) {
    const std::string name = concat("encoder.layer.", layer, ".");
    const auto square = [&](const char* part) { return matrix(concat(name, "attention.", part), hidden, hidden); };
    spec.blocks.push_back({stacked({square("self.query"), square("self.key"), square("self.value")}),
                           square("output.dense"), norm(name + "attention.output."),
                           matrix(name + "intermediate.dense", inner, hidden),
                           matrix(name + "output.dense", hidden, inner), norm(name + "output.")});
  }
  if (spec.blocks.front().up.slices.front().stored->weight.type == DType::bf16) spec.compute_type = DType::bf16;
  return spec;
}

}  // namespace

bool is_text_encoder(const Config& config) {
  return is_among(" bert roberta xlm-roberta camembert ", ascii_lower(config.text("model_type", "")));
}

PoolingModel read_text_encoder(const Config& config, TensorSet& tensors, const PoolingRecipe& recipe) {
  reject_other_encoders(config);
  if (!recipe.scored_tokens.empty()) config.reject("model_type", "only a language model scores by its tokens' logits");
  const std::string family = ascii_lower(config.text("model_type"));
  const bool is_bert = family == "bert";
  const std::string body = is_bert ? "bert" : "roberta";
  const std::string prefix = tensors.has_module(body) ? body + "." : "";
  tensors.rename(with_torch_norm_names);
  EncoderSpec spec = read_encoder_body(config, tensors, prefix, is_bert);

  PoolingModel model{.family = family,
                     .context_limit = static_cast<int>(spec.positions.shape.front()) - spec.padding_token - 1,
                     .vocabulary = spec.words.stacked_outputs(),
                     .head = {spec.hidden_size, recipe.poolings}};
  if (recipe.classifies) {
    add_head_layer(model.head, tensors, is_bert ? prefix + "pooler.dense" : "classifier.dense", HeadActivation::tanh);
    add_head_layer(model.head, tensors, is_bert ? "classifier" : "classifier.out_proj");
  }
  // These served pretraining.
  for (const std::string& module : {prefix + "pooler", std::string("cls"), std::string("lm_head")}) {
    tensors.ignore_module(module);
  }
  tensors.ignore(prefix + "embeddings.token_type_ids");
  model.encoder = std::move(spec);
  return model;
}

}  // namespace tailrace
