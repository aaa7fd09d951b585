// What Gemma 3 and 4 share: a norm on each sublayer's output, a gated GELU, and windowed and full layers that each have
// their own RoPE.
#pragma once

#include <functional>
#include <string>

#include "models/readers/standard_config.h"

namespace tailrace {

inline constexpr const char* kWindowedLayer = "sliding_attention";
inline constexpr const char* kFullLayer = "full_attention";

/// The decoder's part of a whole model.
DecoderSource gemma_source(const DecoderSource& whole);

/// All but RoPE's base and scaling.
DecoderSettings read_gemma_settings(const DecoderSource& whole, StandardDefaults defaults);

/// Completes `rope` from one kind of layer's `fields`.
RopeSettings read_gemma_rope(const Config& fields, RopeSettings rope, double usual_base);

/// Under `name`, which ends in a dot. With `has_values` false, the keys' linear comes last.
MatrixSource read_gemma_qkv(const DecoderReader& reader, const std::string& name, bool has_values = true);
/// Also has the norms of queries and keys, the second of which is read from `key_name`.
AttentionSpec read_gemma_attention(const DecoderReader& reader, const std::string& name, const std::string& key_name,
                                   int layer, MatrixSource qkv);

/// `layer_name` is, say, "model.layers.3.".
LayerSpec read_gemma_layer(const DecoderReader& reader, const std::string& layer_name, AttentionSpec attention,
                           const Extent& intermediate_size);

/// What the names of the decoder's tensors start with, but for the head's.
std::string gemma_body(const DecoderSource& source);
DecoderSpec read_gemma_layers(const DecoderReader& reader, const RopeSettings& full_rope,
                              const std::function<LayerSpec(int layer)>& read_layer);

}  // namespace tailrace
