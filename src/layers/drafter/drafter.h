#pragma once

#include <memory>
#include <vector>

#include "layers/decoder.h"
#include "layers/drafter/draft_layer.h"

namespace tailrace {

/// The most sequences that a drafter serves in one step. Beyond that, spare rows are not cheap on any device.
int most_drafting_sequences(const DrafterSpec& spec);

/// A learned drafter, whole on one device. Its cache is indexed by the pages of history, so that whatever shares a
/// prefix shares its keys too.
///
/// Set-up: as for a `Decoder`. Its functions come after `Device::accept`, and call nothing but ops.
class Drafter {
 public:
  /// `target` lives as long.
  Drafter(const DrafterSpec& spec, const DecoderSpec& target_spec, Decoder& target, const LayerSetup& setup);

  const AttentionShape& attention_shape() const { return attention_shape_; }
  /// Once it has allocated.
  const KvCache& cache() const { return *cache_; }
  int head_outputs() const { return head_->outputs(); }

  /// After the target has.
  void declare(Needs& needs) const;
  std::size_t activation_bytes(const Needs& needs) const;
  /// Also has the target copy out the residuals that it reads.
  void allocate(Device& device, const Needs& needs, int history_pages);
  /// Before that, in place of a new one.
  void take_cache(Drafter& earlier) { cache_ = std::move(earlier.cache_); }

  /// Every step must do this: it caches what the drafter knows of the step's rows.
  void follow(const Batch& batch, const SlotStep& step);
  /// For a step of at most `most_drafting_sequences`, all decoding. `drafts` has a row for each.
  void propose(const Batch& batch, const SlotStep& step, const Rows& drafts);
  /// One row of the last `propose`.
  Rows logits_of(int sequence, int draft) const;

 private:
  struct Buffers {
    // These have a step's rows.
    Rows features;
    Rows projected;
    Rows embedded;
    /// What the first GEMM of attention takes.
    Rows input;
    BatchRow* rows = nullptr;
    // These have a pass's.
    Rows residual;
    Rows gates;
    Rows logits;
    TokenLogprob* listed = nullptr;
    BatchSequence* sequences = nullptr;
    std::int32_t* last_rows = nullptr;

    Rows head_tokens;
    Rows rope_table;
    Arena layers;
  };

  Buffers carve(Arena& arena, const Needs& needs) const;
  /// The target's batch, with the drafter's own rows.
  Batch with_own_rows(Batch batch) const;
  Batch begin_pass(const Batch& batch, const SlotStep& step, const Rows& drafts, int draft);
  Rows embed(const Batch& batch) const;
  bool is_latent() const { return spec_.layers.front().latent.has_value(); }
  /// Whether the projection takes the token's embedding and one hidden state.
  bool projects_pairs() const { return spec_.kind == DrafterKind::eagle1 || spec_.kind == DrafterKind::mtp; }
  /// Completes the rows of features, which hold the hidden states, and projects them.
  void project(const Batch& batch, const Rows& projected) const;
  /// EAGLE and MTP: what attention takes, given the rows' hidden states.
  Rows attention_input(const Batch& batch, const Rows& hidden) const;
  void propose_block(const Batch& batch, const SlotStep& step, DraftChoice choice, const Rows& drafts);
  void propose_chain(const Batch& batch, const SlotStep& step, DraftChoice choice, const Rows& drafts);

  DrafterSpec spec_;
  Decoder& target_;
  int target_width_;
  DType activation_type_;
  AttentionShape attention_shape_;
  CacheLayout windows_;
  RopeTable rope_table_;

  std::shared_ptr<const Matrix> embeddings_;
  /// The target's final norm, where pairs are projected.
  Norm target_norm_;
  std::vector<Norm> tap_norms_;
  std::shared_ptr<const Matrix> projection_;
  Norm hidden_norm_;
  std::vector<DraftLayer> layers_;
  Norm final_norm_;
  std::shared_ptr<const Matrix> head_;
  std::shared_ptr<const Matrix> predecessors_;
  std::shared_ptr<const Matrix> successors_;
  std::shared_ptr<const Matrix> gates_;

  Device* device_ = nullptr;
  Buffer memory_;
  Buffers buffers_;
  std::unique_ptr<KvCache> cache_;
  Rope rope_;
};

}  // namespace tailrace
