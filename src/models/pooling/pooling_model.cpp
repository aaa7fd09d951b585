#include "models/pooling/pooling_model.h"

#include <algorithm>

#include "checkpoint/folder.h"
#include "models/pooling/bert.h"
#include "models/pooling/heads.h"
#include "models/readers/extras.h"

namespace tailrace {
namespace {

PoolingModel open_encoder(const std::filesystem::path& folder, const Config& config, const ModelOptions& options,
                          const PoolingRecipe& recipe) {
  const auto refuse = [](bool is_set, const char* name) {
    if (is_set) throw InvalidArgumentError(concat(name, " is set, but cannot apply to an encoder. Leave it unset."));
  };
  refuse(options.rope_scaling_factor != 0, "rope_scaling_factor");
  refuse(options.numerics.fp8_activations, "activations='fp8'");
  refuse(!options.model_format.empty() && options.model_format != "hf", "model_format");

  TensorSet tensors = read_tensors(folder);
  reject_other_files(config, tensors);
  PoolingModel model = read_text_encoder(config, tensors, recipe);
  model.notices = ignore_extras(folder, tensors, false);
  EncoderSpec& encoder = model.encoder.value();
  tensors.reject_leftovers(concat(encoder.blocks.size(), "-layer ", model.family));
  encoder.numerics = options.numerics;
  if (options.dtype != "auto") encoder.compute_type = options.dtype == name_of(DType::bf16) ? DType::bf16 : DType::f16;
  if (options.session_len > model.context_limit) {
    throw InvalidArgumentError(concat("session_len is ", options.session_len, ", but this encoder has positions for ",
                                      model.context_limit, " tokens at most. Lower it, or leave it unset."));
  }
  return model;
}

/// A step gives each row's `BatchRow::sees_ahead` as the rest of its text, so only a bidirectional model may read that.
void set_direction(DecoderSpec& decoder, const Config& config) {
  std::optional<Config> bidirectional;
  for (const Config& part : {config, config.object("text_config"), config.object("llm_config")}) {
    if (!part.flag("is_causal", true)) bidirectional = part;
  }
  for (LayerSpec& layer : decoder.layers) {
    for (SublayerSpec& sublayer : layer) {
      auto* attention = std::get_if<AttentionSpec>(&sublayer.body);
      if (attention != nullptr) attention->sees_whole_images = bidirectional.has_value();
      if (!bidirectional || (attention != nullptr && attention->window == 0 && !attention->is_wide)) continue;
      if (sublayer.cache() || std::holds_alternative<DeltaNetSpec>(sublayer.body)) {
        bidirectional->reject("is_causal", "Tailrace looks both ways only in ordinary attention with no window");
      }
    }
  }
}

PoolingModel open_decoder(const std::filesystem::path& folder, const Config& config, ModelOptions options,
                          const PoolingRecipe& recipe) {
  options.body_only = recipe.scored_tokens.empty();
  options.language_model_only = true;
  options.numerics.head_shortlist = false;
  options.drafter = {};
  Model whole = open_model(folder, options);
  DecoderSpec& decoder = whole.decoder;
  PoolingHeadSpec head{decoder.shape.hidden_size, recipe.poolings};
  if (recipe.classifies) {
    TensorSet tensors = read_tensors(folder);
    add_decoder_classifier(head, tensors, folder);
  } else if (!recipe.scored_tokens.empty()) {
    if (decoder.logit_cap != 0) config.reject("model_type", "Tailrace cannot rerank by logits that are capped");
    const MatrixSource& table = decoder.head.slices.empty() ? decoder.embeddings : decoder.head;
    add_token_scores(head, *table.slices.front().stored, recipe.scored_tokens);
  }
  decoder.head = {};
  set_direction(decoder, config);
  return {.family = whole.family,
          .format = whole.format,
          .context_limit = whole.context_limit,
          .vocabulary = decoder.shape.vocabulary,
          .decoder = std::move(decoder),
          .head = std::move(head),
          .notices = std::move(whole.notices)};
}

}  // namespace

PoolingModel open_pooling_model(const std::filesystem::path& folder, const ModelOptions& options,
                                const PoolingRecipe& recipe) {
  if (recipe.poolings.empty()) throw InvalidArgumentError("The recipe has no pooling. Give it at least one kind.");
  const Config overrides = checked_overrides(options);
  const Config stored = read_config(folder);
  const Config config = stored.with_overrides(overrides);
  const bool is_encoder = is_text_encoder(config);
  PoolingModel model =
      is_encoder ? open_encoder(folder, config, options, recipe) : open_decoder(folder, config, options, recipe);
  if (is_encoder) reject_unknown_overrides(overrides, stored, config, config, model.family);
  for (const DenseModule& module : recipe.dense) add_dense_module(model.head, module);
  return model;
}

}  // namespace tailrace
