#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "layers/attention.h"
#include "layers/experts.h"
#include "layers/latent_attention.h"
#include "layers/mlp.h"
#include "layers/rope.h"

namespace tailrace {

/// DFlash 2's filter on a sublayer's input and output.
struct ConvolutionSpec {
  /// Float [2, taps, hidden_size].
  StoredTensor base_kernel;
  /// From the sublayer's normalised input to [2, taps, hidden_size / group_size].
  MatrixSource projection;
  int taps = 0;
  int group_size = 0;
};

struct DraftLayerSpec {
  /// EAGLE-1 has none. EAGLE-3 applies it to the token's embedding.
  std::optional<NormSpec> input_norm;
  /// In EAGLE-3 its `qkv` has twice the usual inputs.
  AttentionSpec attention;
  /// False: a block's rows see one another.
  bool causal = true;
  NormSpec mlp_norm;
  MlpSpec mlp;
  std::optional<ConvolutionSpec> attention_convolution = {};
  std::optional<ConvolutionSpec> mlp_convolution = {};
  /// In place of `mlp`, which is then empty.
  std::optional<ExpertsSpec> experts = {};
  /// In place of `attention`, likewise. Only in an MTP head.
  std::optional<LatentAttentionSpec> latent = {};
};

/// Makes each of a block's drafts depend on the one before: DSpark's Markov head, or DFlash 2's selector. A candidate's
/// logit gains the dot product of predecessors[previous token] * projection(hidden state) and successors[candidate].
struct SelectorSpec {
  /// Dense, with an output for each of the target's tokens.
  MatrixSource predecessors;
  /// Dense, with an output for each of the head's.
  MatrixSource successors;
  /// Without slices it gives ones.
  MatrixSource projection;
  /// How many of each row's best tokens take part, or 0 for as many as the device can take.
  int candidates = 0;
};

enum class DrafterKind : std::uint8_t { eagle1, eagle3, block, mtp };

/// A learned drafter, checked against its tensors and its target. No weight has been read.
struct DrafterSpec {
  DrafterKind kind = DrafterKind::block;
  /// For people: "EAGLE-1", "EAGLE-3", "DFlash", "DFlash 2", "DSpark" or "MTP".
  std::string name;
  int hidden_size = 0;
  RopeSettings rope;
  /// The tokens that it proposes at a time, from 1 to kMaxDrafts.
  int drafts = 0;

  /// The target's layers whose incoming residuals it reads, side by side. The count of layers stands for the last
  /// residual, to which EAGLE-1 and MTP apply the target's final norm.
  std::vector<int> taps;
  /// None, one for each tap, or (with `norms_all_taps`) one over them all.
  /// MTP has two: one for the embedding, and one for its tap.
  std::vector<NormSpec> tap_norms;
  bool norms_all_taps = false;
  /// `fc`. In EAGLE-1 and MTP the token's embedding leads its inputs.
  MatrixSource projection;
  /// `hidden_norm`, which follows the projection. EAGLE-1 and MTP have none.
  std::optional<NormSpec> hidden_norm;

  /// EAGLE has one. All have the same heads.
  std::vector<DraftLayerSpec> layers;
  /// The target's own, where EAGLE-1 has none, is not applied.
  std::optional<NormSpec> final_norm;
  /// Dense. Without slices, the target's serve.
  MatrixSource embeddings;
  /// Its own, or a copy of the target's.
  MatrixSource head;
  /// Empty if the head's outputs are the target's tokens. Otherwise the token that each stands for.
  std::vector<std::int32_t> head_tokens;

  // EAGLE-3's.
  bool norm_before_residual = false;
  /// The next draft starts from the hidden state after the final norm.
  bool norm_output = false;

  // A block drafter's.
  std::int32_t mask_token = 0;
  /// True: each of the block's `drafts` rows predicts the next token. False: the block has one row more, and each row
  /// after the first predicts its own token.
  bool predicts_next = false;
  std::optional<SelectorSpec> selector;

  /// The rows that a sequence has in one pass.
  int block_rows() const { return kind != DrafterKind::block ? 1 : predicts_next ? drafts : drafts + 1; }
};

}  // namespace tailrace
