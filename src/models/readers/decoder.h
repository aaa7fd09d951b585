#pragma once

#include <initializer_list>
#include <set>
#include <string>
#include <vector>

#include "checkpoint/config.h"
#include "checkpoint/tensor_set.h"
#include "layers/decoder_spec.h"

namespace tailrace {

// Far above any published model, and low enough that no product of sizes overflows.
inline constexpr int kMaxWidth = 1 << 24;
inline constexpr int kMaxCount = 1 << 12;

/// Where a decoder lies in a checkpoint. A vision model nests its config and prefixes its tensors' names.
struct DecoderSource {
  Config config;
  TensorSet& tensors;
  std::string prefix;
};

/// Reads the field `key` as a size from 1 to `most`. If it is left out, it is `usual`, unless that is 0.
Extent read_extent(const Config& config, const std::string& key, int most, int usual = 0);

/// What a family reads from its config.
struct DecoderSettings {
  Extent vocabulary;
  Extent hidden_size;
  Extent intermediate_size;
  Extent layers;
  Extent query_heads;
  Extent kv_heads;
  Extent head_dim;
  double norm_epsilon = 0;
  /// Whether norms scale by 1 + w.
  bool norms_add_one = false;
  RopeSettings rope;
  /// By layer, as in `PagedLayer`. Empty if none has one.
  std::vector<int> windows;
  /// The layers that have no RoPE.
  std::set<int> layers_without_rope;
  bool tied_embeddings = false;
  QueryGrowth query_growth;

  Extent query_width() const;
  Extent kv_width() const;
  Extent qkv_width() const;
};

/// The names of a decoder's parts outside its layers, without `.weight`.
struct OuterNames {
  std::string embeddings;
  std::string final_norm;
  std::string head;
};

/// Takes a decoder's tensors, checking each against the settings. Names lack the source's prefix and `.weight`.
class DecoderReader {
 public:
  DecoderReader(const DecoderSource& source, DecoderSettings settings);

  const DecoderSource& source() const { return source_; }
  const DecoderSettings& settings() const { return settings_; }

  NormSpec norm(const std::string& name) const { return norm(name, settings_.hidden_size); }
  NormSpec norm(const std::string& name, const Extent& width) const;
  /// A linear layer in whichever format its tensors show.
  MatrixSource matrix(const std::string& name, const Extent& outputs, const Extent& inputs, bool biased) const;
  /// A linear layer that reads the residual stream.
  MatrixSource from_residual(const std::string& name, const Extent& outputs, bool biased) const;
  /// A linear layer whose result is added to the residual stream.
  MatrixSource to_residual(const std::string& name, const Extent& inputs, bool biased) const;

  /// With the heads, the window and RoPE that the settings give this layer.
  AttentionSpec attention(int layer, MatrixSource qkv, MatrixSource output) const;

  /// Completes the decoder, but for its compute type. `read_layer` gives the LayerSpec of a layer's index.
  template <typename ReadLayer>
  DecoderSpec read(const OuterNames& names, const ReadLayer& read_layer) const {
    DecoderSpec spec = read_outer(names);
    for (int layer = 0; layer < settings_.layers.size; ++layer) spec.layers.push_back(read_layer(layer));
    return spec;
  }

 private:
  DecoderSpec read_outer(const OuterNames& names) const;

  const DecoderSource& source_;
  DecoderSettings settings_;
};

/// For a norm that scales by 1 + w.
StoredTensor plus_one(const StoredTensor& weight);

/// One matrix whose outputs are those of `parts`, in order.
MatrixSource stacked(std::initializer_list<MatrixSource> parts);

/// `gate_up` holds the gate's outputs, then the up projection's.
MatrixSource gated(MatrixSource gate_up, Gating gating = Gating::silu);

}  // namespace tailrace
