// The decoder of Qwen3.5, 3.6 and 3.8, dense or with experts.
#include "models/text/qwen3_5.h"

#include <algorithm>
#include <map>
#include <memory>
#include <utility>

#include "models/readers/experts.h"
#include "models/readers/hybrid.h"

namespace tailrace {
namespace {

/// The MTP head has experts of its own, and fewer.
SublayerReader bank_reader(const Config& config, const ExpertsLayout& experts) {
  const int count = config.integer("num_blocks", 1, kMaxCount, 4);
  ExpertsLayout head = experts;
  head.count = read_extent(config, "mtp_num_experts", kMaxExperts, experts.count.size);
  head.routing.experts = head.count.size;
  const int most = std::min(head.count.size, kMaxChosenExperts);
  head.routing.chosen = config.integer("mtp_num_experts_per_tok", 1, most, std::min(experts.routing.chosen, most));
  ExpertsLayout routed = experts;
  routed.shared_width = {};
  const auto banks = std::make_shared<std::map<int, ExpertsSpec>>();
  return [=](const DecoderReader& reader, const std::string& name, int layer) -> SublayerBody {
    if (name.starts_with("mtp.")) return read_experts(reader, name + "mlp.", head);
    const int bank = layer % count;
    if (!banks->contains(bank)) {
      const std::string body = name.substr(0, name.rfind("layers."));
      ((*banks)[bank] = read_experts(reader, concat(body, "meta_mlp.", bank, "."), routed)).bank = bank;
    }
    return with_shared_expert(banks->at(bank), reader, name + "mlp.", experts);
  };
}

LlamaLayout qwen3_5_layout(const Config& config, Qwen3_5Mlp mlp) {
  if (mlp == Qwen3_5Mlp::dense) return {.settings = read_hybrid_settings(config, {248320, 4096, 12288, 32, 16, 4})};
  if (!config.flag("norm_topk_prob", true)) {
    config.reject("norm_topk_prob", "in this family the chosen experts' weights always sum to 1");
  }
  ExpertsLayout experts = read_expert_counts(config, "num_experts", "moe_intermediate_size", {256, 8, 512});
  experts.routing.renormalized = true;
  experts.shared_width = read_extent(config, "shared_expert_intermediate_size", kMaxWidth, 512);
  const DecoderSettings settings = read_hybrid_settings(config, {248320, 2048, 512, 40, 16, 2});
  if (mlp == Qwen3_5Mlp::banks) return {.settings = settings, .read_mlp = bank_reader(config, experts)};
  return {.settings = settings,
          .read_mlp = [experts](const DecoderReader& reader, const std::string& name, int /*layer*/) -> SublayerBody {
            return read_experts(reader, name + "mlp.", experts);
          }};
}

ModelParts read_qwen3_5_fields(const DecoderSource& source, Qwen3_5Mlp mlp, bool is_tied_above) {
  LlamaLayout layout = qwen3_5_layout(source.config, mlp);
  RopeSettings& rope = layout.settings.rope;
  rope.axes = read_interleaved_axes(source.config, rope.dimensions / 2, {11, 11, 10});
  layout.settings.tied_embeddings |= is_tied_above;
  // transformers keeps these names when it saves the text alone.
  if (source.tensors.has_module("model.language_model")) layout.body = "model.language_model.";
  return read_hybrid(source, std::move(layout), false);
}

}  // namespace

ModelParts read_qwen3_5_decoder(const DecoderSource& whole, Qwen3_5Mlp mlp) {
  return read_qwen3_5_fields({nested_config(whole.config, "text_config"), whole.tensors, whole.prefix}, mlp,
                             whole.config.flag("tie_word_embeddings", false));
}

ModelParts read_qwen3_5_text(const DecoderSource& source) {
  return read_qwen3_5_fields(source, Qwen3_5Mlp::dense, false);
}

ModelParts read_qwen3_5_moe_text(const DecoderSource& source) {
  return read_qwen3_5_fields(source, Qwen3_5Mlp::experts, false);
}

}  // namespace tailrace
