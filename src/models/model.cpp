#include "models/model.h"

#include <algorithm>
#include <optional>

#include "base/text.h"
#include "checkpoint/advice.h"
#include "checkpoint/declared_quantization.h"
#include "checkpoint/folder.h"
#include "models/drafters/drafter.h"
#include "models/families.h"
#include "models/origin.h"
#include "models/readers/extras.h"
#include "models/readers/lora.h"

namespace tailrace {
namespace {

void keep_experts_whole(DecoderSpec& decoder) {
  bool has_experts = false;
  for (LayerSpec& layer : decoder.layers) {
    for (SublayerSpec& sublayer : layer) {
      if (auto* experts = std::get_if<ExpertsSpec>(&sublayer.body)) has_experts = experts->stay_whole = true;
    }
  }
  if (!has_experts) throw InvalidArgumentError("ep is above 1, but this model has no experts. Use tp alone.");
}

std::optional<DType> half_type_named(const std::string& name) {
  for (const DType type : {DType::f16, DType::bf16}) {
    if (name == name_of(type)) return type;
  }
  return {};
}

void check_options(const ModelOptions& options) {
  if (options.dtype != "auto" && !half_type_named(options.dtype)) {
    throw InvalidArgumentError(
        concat("dtype is '", options.dtype, "', but should be 'auto', 'float16' or 'bfloat16'."));
  }
  const std::string& format = options.model_format;
  if (!format.empty() && std::ranges::find(kFormatNames, format) == kFormatNames.end()) {
    throw InvalidArgumentError(concat("model_format is '", format, "', but should be unset or one of ",
                                      join(kFormatNames), ". ", kFormatsRun, "."));
  }
  const double factor = options.rope_scaling_factor;
  if (factor != 0 && !(factor >= 1 && factor <= kMaxRopeFactor)) {
    throw InvalidArgumentError(concat("rope_scaling_factor is ", factor, ", but should be from 1 to ", kMaxRopeFactor,
                                      ", or 0 for the model's own scaling."));
  }
}

Config parse_overrides(const std::string& text) {
  try {
    return Config::parse(text.empty() ? "{}" : text, "hf_overrides");
  } catch (const CheckpointError& error) {
    throw InvalidArgumentError(error.what());
  }
}

/// A head that is tied need not be stored.
Config as_body(const Config& config, const Family& family) {
  const std::string fields = R"("tie_word_embeddings": true, "is_causal": true)";
  const bool is_nested = !family.decoder_config.empty() && config.has(std::string(family.decoder_config));
  const std::string nested = is_nested ? concat(", \"", family.decoder_config, "\": {", fields, "}") : "";
  return config.with_overrides(parse_overrides(concat("{", fields, nested, "}")));
}

/// The tensors' own type counts for more than the config's, which conversions leave stale.
DType stored_compute_type(const DecoderSpec& decoder, const Config& decoder_config, const Config& config) {
  const StoredMatrix& matrix = *decoder.layers.front().back().matrices().back()->slices.front().stored;
  const DType stored = matrix.format == WeightFormat::dense ? matrix.weight.type : matrix.scales.type;
  if (stored == DType::f16 || stored == DType::bf16) return stored;
  const auto named_in = [](const Config& part) {
    return half_type_named(part.text("dtype", part.text("torch_dtype", "")));
  };
  return named_in(decoder_config).value_or(named_in(config).value_or(DType::f16));
}

void apply_dynamic_ntk(double factor, DecoderSpec& decoder) {
  RopeSettings& rope = decoder.rope;
  if (decoder.second_rope || (rope.scaling != RopeScaling::none && rope.scaling != RopeScaling::dynamic)) {
    throw InvalidArgumentError(concat("rope_scaling_factor is ", factor, ", but dynamic NTK would replace the RoPE ",
                                      "scaling that this model was trained with. Leave it at 0."));
  }
  rope.scaling = RopeScaling::dynamic;
  rope.factor = factor;
}

void check_cache_bits(const DecoderSpec& decoder) {
  const auto is_wide = [](const SublayerSpec* sublayer) {
    return sublayer->cache().value_or(CacheSpec{}).wide_units > 0;
  };
  if (decoder.numerics.cache_bits == 16 || std::ranges::none_of(decoder.sublayers(), is_wide)) return;
  throw InvalidArgumentError(concat("quant_policy is ", decoder.numerics.cache_bits,
                                    ", but this model has latent attention or heads of twice the usual size, which "
                                    "Tailrace caches in 16 bits only. Leave it 0."));
}

/// Within its first period, growth would only cost a kernel in each layer.
void drop_idle_query_growth(DecoderSpec& decoder, int session_len) {
  for (LayerSpec& layer : decoder.layers) {
    auto* attention = std::get_if<AttentionSpec>(&layer.front().body);
    if (attention != nullptr && session_len <= attention->query_growth.period) attention->query_growth = {};
  }
}

/// Most drafters' configs name an ordinary family. EAGLE-1's mark is a first layer with no norm before it.
bool holds_drafter(const TensorSet& tensors) {
  const auto has = [&](const char* module) { return tensors.has_module(module); };
  return has("fc") && (has("hidden_norm") || has("midlayer") || has("layers.0.hidden_norm") ||
                       (has("layers.0.self_attn") && !has("layers.0.input_layernorm")));
}

[[noreturn]] void reject_drafter_as_model(const std::filesystem::path& folder) {
  throw CheckpointError(concat(folder.string(), " holds a drafter, which cannot run alone. Give the model that it was ",
                               "trained for, and name this in `speculative_config` (--speculative-draft-model)."));
}

/// With `problems`, reads on for as long as it can, and returns no model if there were any. `found` gets the family.
std::optional<Model> read_model(const std::filesystem::path& folder, const ModelOptions& options, Problems* problems,
                                std::string& found, ModelOrigin* known = nullptr) {
  const Config overrides = checked_overrides(options);
  // The weights' files can be checked whatever the config is like.
  std::optional<TensorSet> listed;
  if (problems != nullptr) listed = read_tensors(folder, problems);
  if (known != nullptr) listed = std::move(known->tensors);
  const Config stored = known != nullptr ? known->config : read_config(folder);
  const Config asked = overrides.keys().empty() ? stored : stored.with_overrides(overrides);
  if (stored.has("speculators_model_type")) reject_drafter_as_model(folder);
  const Family& claimed = find_family(asked);
  const Config config = options.body_only ? as_body(asked, claimed) : asked;
  found = claimed.name;
  const Config decoder_config =
      claimed.decoder_config.empty() ? config : config.object(std::string(claimed.decoder_config));
  for (const Config& part : {config, decoder_config}) reject_other_attention(part, claimed.name.starts_with("gemma4"));
  const DeclaredQuantization declared(folder, {config, decoder_config});

  TensorSet tensors = listed ? std::move(*listed) : read_tensors(folder);
  reject_other_files(config, tensors);
  if (holds_drafter(tensors)) reject_drafter_as_model(folder);
  tensors.set_hints(declared.hints());
  const Family& family = confirm_family(claimed, tensors);
  found = family.name;
  auto [decoder, vision, variant, read_mtp] = family.read({config, tensors, ""}, options.language_model_only);
  for (const char* head : {"score", "v_head"}) {
    if (options.body_only) tensors.ignore_module(head);
  }
  std::vector<std::string> notices = ignore_extras(folder, tensors, family.has_own_code || config.has("auto_map"));
  tensors.reject_leftovers(concat(decoder.layers.size(), "-layer ", family.name));
  if (problems != nullptr && !problems->empty()) return {};

  declared.check_agrees(tensors.found());
  if (declared.rounds_cache()) {
    notices.emplace_back("The checkpoint's scheme for a quantised KV cache goes unused; `quant_policy` sets its bits.");
  }
  const std::string format = format_name(tensors.found());
  if (!options.model_format.empty() && !goes_by(tensors.found(), options.model_format)) {
    throw InvalidArgumentError(concat("model_format is '", options.model_format, "', but the tensors in ",
                                      folder.string(), " are '", format, "'. Leave model_format unset."));
  }
  decoder.compute_type = half_type_named(options.dtype).value_or(stored_compute_type(decoder, decoder_config, config));
  decoder.numerics = options.numerics;
  check_cache_bits(decoder);
  decoder.numerics.declared_fp8_activations &= declared.rounds_activations();
  const TowerUse tower_use = vision ? TowerUse::runs : family.takes_images ? TowerUse::left_out : TowerUse::none;
  decoder.lora.adapters = read_loras(options.adapters, decoder, tower_use, notices);
  if (vision) {
    const DType own = vision->tower.patch_projection.slices.front().stored->weight.type;
    vision->compute_type = half_type_named(options.dtype).value_or(own == DType::f32 ? decoder.compute_type : own);
    vision->seen_whole = decoder.sees_whole_images();
    if (vision->overflows_f16 && std::exchange(vision->compute_type, DType::bf16) == DType::f16) {
      notices.emplace_back("The vision tower computes in bfloat16, because its values may overflow float16.");
    }
  }
  if (options.session_len > 0) drop_idle_query_growth(decoder, options.session_len);
  if (options.whole_experts) keep_experts_whole(decoder);
  if (options.rope_scaling_factor != 0) apply_dynamic_ntk(options.rope_scaling_factor, decoder);
  reject_unknown_overrides(overrides, stored, config, decoder_config, family.name);

  std::optional<DrafterSpec> drafter;
  if (is_mtp_method(options.drafter.method)) {
    if (!read_mtp) {
      throw InvalidArgumentError(concat("The speculative method is '", options.drafter.method, "', but ",
                                        folder.string(),
                                        " has no MTP head, whose tensors are `mtp.*` or a layer after the last. ",
                                        "Fine-tunes often lack it. Leave the method unset."));
    }
    drafter = finish_mtp(read_mtp(decoder), options.drafter);
  } else if (!options.drafter.method.empty()) {
    drafter = read_drafter(options.drafter, decoder, problems);
  } else if (options.drafter.prefers_mtp && read_mtp) {
    // Nobody asked for the head, so its faults must not stop the model.
    tensors.set_problems(nullptr);
    if (Problems faults; !passes(&faults, [&] { drafter = finish_mtp(read_mtp(decoder), options.drafter); })) {
      notices.push_back("The checkpoint's MTP head goes unused. " + faults.front());
    }
  }
  if (problems != nullptr && !problems->empty()) return {};

  const int context_limit = decoder.rope.context_limit();
  RouteShape routes = options.logs_routes ? decoder.route_shape() : RouteShape{};
  return Model{.family = found,
               .variant = std::move(variant),
               .format = format,
               .context_limit = context_limit,
               .decoder = std::move(decoder),
               .vision = std::move(vision),
               .notices = std::move(notices),
               .drafter = std::move(drafter),
               .origin = std::make_shared<ModelOrigin>(ModelOrigin{folder, options, stored, std::move(tensors)}),
               .routes = std::move(routes)};
}

}  // namespace

Config checked_overrides(const ModelOptions& options) {
  check_options(options);
  return parse_overrides(options.config_overrides);
}

void reject_unknown_overrides(const Config& overrides, const Config& stored, const Config& merged,
                              const Config& decoder_config, std::string_view family) {
  const std::vector<std::string> stored_keys = stored.keys();
  for (const std::string& key : overrides.keys()) {
    if (merged.was_consulted(key)) continue;
    // Some releases of transformers repeat the decoder's fields at the top, where nothing reads them.
    if (decoder_config.was_consulted(key)) {
      throw InvalidArgumentError(concat("hf_overrides sets `", key, "`, but this model reads `",
                                        decoder_config.path_of(key), "`. Set that instead."));
    }
    if (std::count(stored_keys.begin(), stored_keys.end(), key) > 0) continue;
    throw InvalidArgumentError(concat("hf_overrides sets `", key, "`, which is not in ", stored.origin(),
                                      " and means nothing to ", family, ". Check its spelling, or remove it."));
  }
}

Model open_model(const std::filesystem::path& folder, const ModelOptions& options) {
  std::string family;
  return *read_model(folder, options, nullptr, family);
}

Model with_tensors(const Model& model, TensorSet tensors) {
  ModelOrigin known{model.origin->folder, model.origin->options, model.origin->config, std::move(tensors)};
  known.options.dtype = name_of(model.decoder.compute_type);
  known.options.adapters.clear();
  std::string family;
  Model changed = *read_model(known.folder, known.options, nullptr, family, &known);
  changed.decoder.lora.adapters = model.decoder.lora.adapters;
  if (changed.vision) changed.vision->compute_type = model.vision->compute_type;
  return changed;
}

std::vector<StoredTensor> read_weight_files(const std::filesystem::path& folder) { return read_tensors(folder).all(); }

Lora read_adapter(const Model& model, const std::string& name, const std::filesystem::path& folder,
                  std::vector<std::string>& notices) {
  const bool takes_images = find_family(model.origin->config).takes_images;
  const TowerUse tower_use = model.vision ? TowerUse::runs : takes_images ? TowerUse::left_out : TowerUse::none;
  return read_loras({{name, folder.string()}}, model.decoder, tower_use, notices).front();
}

ModelSurvey survey_model(const std::filesystem::path& folder, const ModelOptions& options) {
  ModelSurvey survey;
  passes(&survey.problems, [&] { survey.model = read_model(folder, options, &survey.problems, survey.family); });
  return survey;
}

}  // namespace tailrace
