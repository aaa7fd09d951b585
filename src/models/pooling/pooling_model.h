// Models that give one vector for a text, and generate nothing.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "layers/encoder/spec.h"
#include "models/model.h"

namespace tailrace {

/// One of sentence-transformers' dense layers, which has a folder of its own.
struct DenseModule {
  std::filesystem::path folder;
  HeadActivation activation = HeadActivation::none;
  bool adds_input = false;
};

/// What follows the model's body. The front end reads it from sentence-transformers' files.
struct PoolingRecipe {
  /// At least one.
  std::vector<Pooling> poolings;
  /// The checkpoint's own classification or reward head comes next.
  bool classifies = false;
  /// Or, with one token, a language model's logit of it. With two, the first's less the second's.
  std::vector<int> scored_tokens{};
  std::vector<DenseModule> dense{};
  /// A run of this token at a text's end is not pooled. -1 for none.
  int unpooled_token = -1;
  /// The most tokens in a text, unless the user sets another limit. 0: the model's own.
  int usual_length = 0;
};

struct PoolingModel {
  // These three are as in `Model`.
  std::string family;
  std::string format = "hf";
  int context_limit = 0;
  int vocabulary = 0;
  /// It has exactly one of the two.
  std::optional<EncoderSpec> encoder{};
  std::optional<DecoderSpec> decoder{};
  PoolingHeadSpec head{};
  std::vector<std::string> notices{};

  DType compute_type() const { return encoder ? encoder->compute_type : decoder.value().compute_type; }
};

/// As `open_model`.
PoolingModel open_pooling_model(const std::filesystem::path& folder, const ModelOptions& options,
                                const PoolingRecipe& recipe);

}  // namespace tailrace
