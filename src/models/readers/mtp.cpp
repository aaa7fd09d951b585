#include "models/readers/mtp.h"

#include <algorithm>
#include <array>
#include <utility>

namespace tailrace {
namespace {

// The layer's `embed_tokens` and `shared_head.head` are copies of the model's.
DrafterSpec read_next_layer(const DecoderSource& source, const LlamaLayout& layout, const DecoderSpec& target) {
  const DecoderReader reader(source, layout.settings);
  const int index = layout.settings.layers.size;
  const std::string name = concat(layout.body, "layers.", index, ".");
  return mtp_head(reader, target, {name + "enorm", name + "hnorm", name + "eh_proj", name + "shared_head.norm"},
                  read_llama_layer(reader, name, index, layout));
}

}  // namespace

DrafterSpec mtp_head(const DecoderReader& reader, const DecoderSpec& target, const MtpNames& names, LayerSpec layer) {
  const Extent& hidden_size = reader.settings().hidden_size;
  DrafterSpec spec;
  spec.kind = DrafterKind::mtp;
  spec.name = "MTP";
  spec.hidden_size = hidden_size.size;
  spec.rope = target.rope;
  spec.taps = {reader.settings().layers.size};
  spec.tap_norms = {reader.norm(names.embedding_norm), reader.norm(names.hidden_norm)};
  spec.projection = reader.to_residual(names.projection, {2 * hidden_size.size, "2 * " + hidden_size.formula}, false);
  DraftLayerSpec& own = spec.layers.emplace_back();
  own.input_norm = layer.front().input_norm;
  if (auto* latent = std::get_if<LatentAttentionSpec>(&layer.front().body)) {
    own.latent = std::move(*latent);
  } else {
    own.attention = std::get<AttentionSpec>(std::move(layer.front().body));
  }
  own.mlp_norm = layer.back().input_norm;
  if (auto* experts = std::get_if<ExpertsSpec>(&layer.back().body)) {
    own.experts = std::move(*experts);
  } else {
    own.mlp = std::get<MlpSpec>(std::move(layer.back().body));
  }
  spec.final_norm = reader.norm(names.final_norm);
  spec.head = target.head.slices.empty() ? target.embeddings : target.head;
  return spec;
}

ModelParts read_with_next_layer(const DecoderSource& source, const LlamaLayout& layout) {
  ModelParts parts{.decoder = read_llama_layout(source, layout)};
  const auto module_of = [&](int layer) { return concat(source.prefix, layout.body, "layers.", layer); };
  const auto is_head = [&](int layer) {
    return std::ranges::any_of(std::array{".eh_proj", ".enorm", ".hnorm", ".shared_head"},
                               [&](const char* part) { return source.tensors.has_module(module_of(layer) + part); });
  };
  // Of several heads, the first makes every draft.
  for (int layer = layout.settings.layers.size; is_head(layer); ++layer) {
    source.tensors.ignore_module(module_of(layer));
    parts.read_mtp = [source, layout](const DecoderSpec& target) { return read_next_layer(source, layout, target); };
  }
  return parts;
}

}  // namespace tailrace
