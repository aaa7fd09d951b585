#pragma once

#include <string>
#include <vector>

#include "layers/drafter/spec.h"
#include "models/drafters/drafter_config.h"
#include "models/readers/decoder.h"

namespace tailrace {

/// In any format.
bool has_linear(const TensorSet& tensors, const std::string& name);

/// Takes the parts that all kinds of drafter have, checking them against the config and the target.
class DrafterReader {
 public:
  /// Throws CheckpointError if the config is for another target. It keeps references to all three.
  DrafterReader(const DrafterConfig& config, TensorSet& tensors, const DecoderSpec& target);
  DrafterReader(const DrafterReader&) = delete;
  DrafterReader& operator=(const DrafterReader&) = delete;

  const DrafterConfig& config() const { return config_; }
  TensorSet& tensors() const { return source_.tensors; }
  const DecoderReader& parts() const { return parts_; }
  const DecoderSettings& settings() const { return parts_.settings(); }
  int target_layers() const { return static_cast<int>(target_.layers.size()); }
  /// Of `taps` residuals of the target, side by side.
  Extent tapped_width(std::size_t taps) const;
  /// The outputs of its head.
  Extent head_size() const;

  /// A spec with the sizes, RoPE, the embeddings and the head.
  DrafterSpec begin(DrafterKind kind, std::string name) const;
  /// Those that the config names, or else `usual`.
  std::vector<int> taps(std::vector<int> usual) const;
  /// Entering the third layer, the middle one and the third from last, as EAGLE-3 chose.
  std::vector<int> eagle3_taps() const { return {2, target_layers() / 2, target_layers() - 3}; }
  /// With a bias if one is stored.
  MatrixSource projection(const Extent& inputs) const;
  /// All but its input norm. `name` ends in a dot, and `inputs` are those of its queries, keys and values.
  DraftLayerSpec layer(const std::string& name, int index, const Extent& inputs, bool needs_head_norms) const;
  /// A row of floats for each token, stored with or without `.weight`.
  MatrixSource table(const std::string& name, const Extent& tokens, const Extent& width) const;

 private:
  void check_target() const;
  void read_head(DrafterSpec& spec) const;

  const DrafterConfig& config_;
  const DecoderSpec& target_;
  DecoderSource source_;
  DecoderReader parts_;
};

}  // namespace tailrace
