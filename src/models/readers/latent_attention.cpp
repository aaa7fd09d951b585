#include "models/readers/latent_attention.h"

#include <cmath>

namespace tailrace {
namespace {

struct LatentSizes {
  /// Of size 0 if one matrix makes the queries.
  Extent query_rank;
  Extent latent;
  Extent plain;
  Extent rotated;
  Extent value;
  float score_scale = 0;
  bool biased = false;
};

Extent sum_of(const Extent& left, const Extent& right) {
  return {left.size + right.size, concat("(", left.formula, " + ", right.formula, ")")};
}

Extent read_latent_width(const Config& config, const std::string& key, int usual) {
  Extent width = read_extent(config, key, kMaxCount, usual);
  if (width.size % 8 != 0) config.reject(key, "should be a multiple of 8");
  return width;
}

/// Beside what YaRN does to the dimensions that rotate, DeepSeek has it sharpen all of a score.
double score_growth(const Config& config, const RopeSettings& rope) {
  constexpr double kMostRate = 100;
  const Config scaling = rope_scaling_of(config);
  if (rope.scaling == RopeScaling::none || !scaling.has("mscale_all_dim")) return 1;
  return std::pow(1 + 0.1 * scaling.number("mscale_all_dim", 0, kMostRate) * std::log(rope.factor), 2);
}

LatentAttentionSpec read_latent_attention(const DecoderReader& reader, const std::string& name,
                                          const LatentSizes& sizes) {
  const Extent& heads = reader.settings().query_heads;
  const auto all_heads = [&](const Extent& each) {
    return Extent{heads.size * each.size, concat(heads.formula, " * ", each.formula)};
  };
  // These two ignore `rms_norm_eps`.
  const auto inner_norm = [&](const char* part, const Extent& width) {
    NormSpec norm = reader.norm(name + part, width);
    norm.epsilon = 1e-6F;
    return norm;
  };
  LatentAttentionSpec spec;
  spec.heads = heads.size;
  spec.plain_dim = sizes.plain.size;
  spec.rope_dim = sizes.rotated.size;
  spec.value_dim = sizes.value.size;
  spec.score_scale = sizes.score_scale;
  const Extent queries = all_heads(sum_of(sizes.plain, sizes.rotated));
  if (sizes.query_rank.size > 0) {
    spec.query_down = reader.from_residual(name + "q_a_proj", sizes.query_rank, sizes.biased);
    spec.query_norm = inner_norm("q_a_layernorm", sizes.query_rank);
    spec.queries = reader.matrix(name + "q_b_proj", queries, sizes.query_rank, false);
  } else {
    spec.queries = reader.from_residual(name + "q_proj", queries, false);
  }
  spec.latent = reader.from_residual(name + "kv_a_proj_with_mqa", sum_of(sizes.latent, sizes.rotated), sizes.biased);
  spec.latent_norm = inner_norm("kv_a_layernorm", sizes.latent);
  spec.expansion = reader.matrix(name + "kv_b_proj", all_heads(sum_of(sizes.plain, sizes.value)), sizes.latent, false);
  spec.output = reader.to_residual(name + "o_proj", all_heads(sizes.value), sizes.biased);
  return spec;
}

}  // namespace

LlamaLayout latent_layout(const Config& config, StandardDefaults defaults, const UsualLatents& usual) {
  LatentSizes sizes{.query_rank = config.is_null("q_lora_rank")
                                      ? Extent{}
                                      : read_latent_width(config, "q_lora_rank", usual.query_rank),
                    .latent = read_latent_width(config, "kv_lora_rank", 512),
                    .plain = read_latent_width(config, "qk_nope_head_dim", usual.plain_dim),
                    .rotated = read_latent_width(config, "qk_rope_head_dim", 64),
                    .value = read_latent_width(config, "v_head_dim", usual.value_dim),
                    .biased = config.flag("attention_bias", false)};
  defaults.head_dim = sizes.rotated.size;
  LlamaLayout layout{.settings = read_standard_settings(config, defaults)};
  DecoderSettings& settings = layout.settings;
  if (settings.head_dim.size != sizes.rotated.size) {
    config.reject("head_dim", concat("in this family it stands for `qk_rope_head_dim`, which is ", sizes.rotated.size));
  }
  settings.rope.pairing = config.is_on("rope_interleave", true) ? RopePairing::interleaved : RopePairing::half_split;
  sizes.score_scale =
      static_cast<float>(score_growth(config, settings.rope) / std::sqrt(sizes.plain.size + sizes.rotated.size));
  layout.read_mixer = [sizes](const DecoderReader& reader, const std::string& name, int /*layer*/) -> SublayerBody {
    return read_latent_attention(reader, name + "self_attn.", sizes);
  };
  return layout;
}

}  // namespace tailrace
