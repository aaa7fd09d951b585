#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "layers/cache_layout.h"
#include "layers/decoder_spec.h"
#include "layers/normed_residual.h"
#include "layers/placement.h"
#include "layers/rope_table.h"

namespace tailrace {

/// The residuals that a drafter reads.
struct Taps {
  /// Each is the residual that enters a layer, or with the count of layers the last.
  std::vector<int> layers;
  /// They fill its last columns, side by side. It has the activation type, and no rows on a rank without the drafter.
  Rows features = {};
};

/// Features that an image's rows gain after each of the first layers, besides those that they start from.
struct DeepStack {
  /// The row of `Batch::embeddings` at which the images' features start.
  int first_row = 0;
  /// f32, one for each of those layers, and in the order of those features.
  std::vector<Rows> tables = {};
};

/// One tensor parallel rank's shard of a decoder-only transformer. It embeds, runs its sublayers in turn, and has a
/// head.
///
/// Set-up: construct, `declare`, plan memory, `WeightLoader::load`, `Device::reserve`, `allocate`. After that,
/// `forward`, `logits` and `hidden_states` call nothing but ops and the communicator, on buffers that never move, so
/// they can be captured in a CUDA graph.
class Decoder {
 public:
  struct ReadRows {
    /// Distinct rows of a batch, in device memory.
    const std::int32_t* indices = nullptr;
    int count = 0;
  };

  /// Lists the rank's part of the whole `spec` in the setup's weights.
  Decoder(const DecoderSpec& spec, const LayerSetup& setup);

  /// A rank may have no heads.
  const AttentionShape& attention_shape() const { return attention_shape_; }
  /// The same on every rank.
  const CacheLayout& cache_layout() const { return cache_layout_; }

  /// With no memory and no drafts. It has no layers if the decoder keeps no recurrent state.
  const StatePool& state_layout() const { return states_; }
  /// A pool of that layout, for every `forward`.
  void use_states(const StatePool& states) { states_ = states; }
  const std::shared_ptr<const Matrix>& embeddings() const { return embeddings_; }

  void declare(Needs& needs) const;
  // These three take needs that it has declared.
  CommunicatorLimits communicator_limits(const Needs& needs) const;
  /// What `allocate` takes.
  std::size_t activation_bytes(const Needs& needs) const;
  void allocate(const Placement& placement, const Needs& needs);

  /// Every `forward` then copies these out.
  void tap(Taps taps) { taps_ = std::move(taps); }
  /// For rank 0 alone, whose terms take them to the others.
  void use_deepstack(DeepStack deepstack) { deepstack_ = std::move(deepstack); }
  /// Every `forward` then writes to it. Its entries have the spec's `route_shape`.
  void log_routes(const RouteLog& log) { route_log_ = log; }

  /// `rows` are a step's, in host memory.
  LoraRows lora_rows(std::span<const BatchRow> rows) const;

  /// Runs every layer on the batch, which extends `cache`; that is null on a rank with no heads. Only rank 0's batch
  /// has embeddings. `read_rows` promises that no others will be read afterwards, so the last MLP can skip them.
  void forward(const Batch& batch, KvCache* cache, const LoraRows& lora = {}, std::optional<ReadRows> read_rows = {});

  // These read `count` rows of the last `forward`, at most `Needs::sample_rows`; `row_indices` is device memory.
  // Call them again for further chunks. A result is f32 device memory, which only the next call of the same function
  // overwrites.

  /// [count, vocabulary]. Every rank must ask for the same. The rest are as in `LinearOptions` and `HeadPart`.
  Rows logits(const std::int32_t* row_indices, int count, const SampleRow* samples, const std::uint32_t* masks,
              const Batch& batch);
  /// What that returned last, given its count.
  Rows last_logits(int count) const { return first_rows(buffers_.logits, count); }
  /// [count, hidden_size], after the final norm.
  Rows hidden_states(const std::int32_t* row_indices, int count);
  /// The same for all the rows of the last `forward`, however many. It overwrites them, so no other read may follow.
  Rows all_hidden_states(int count);

 private:
  struct Buffers {
    Rows residual;
    Rows gathered;
    Rows hidden_states;
    Rows logits;
    Rows own_logits;
    Rows rope_table;
    Rows second_rope_table;
    NormedResidual::Copies copies;
    Rows layer_inputs;
    std::array<Rows, 2> lent;
    Arena sublayers;
  };

  Buffers carve(Arena& arena, const Needs& needs) const;
  void add_sublayers(const DecoderSpec& spec, const LayerSetup& setup);
  /// Embeds the batch, and does what else its layers share.
  StepContext begin(const Batch& batch, KvCache* cache, const LoraRows& lora, const Rows& residual) const;
  /// Those that enter sublayer number `next`.
  void copy_taps(std::size_t next, const Rows& residual) const;
  /// The level that comes before sublayer number `next`, if any does.
  void add_deepstack(std::size_t next, const Batch& batch, const Rows& residual) const;
  Rows gather(const std::int32_t* row_indices, int count) const;

  Shard shard_;
  DecoderShape shape_;
  CacheLayout cache_layout_;
  AttentionShape attention_shape_;
  RopeTable rope_table_;
  RopeTable second_rope_table_;
  DType activation_type_;
  std::vector<int> token_edges_;
  bool has_lora_;
  bool adapts_images_;
  bool ends_in_cache_;
  bool has_joint_norms_;
  float logit_cap_;
  /// Of `StepExtras::lent`.
  std::array<int, 2> lent_widths_ = {};

  std::shared_ptr<const Matrix> embeddings_;
  std::vector<std::unique_ptr<Sublayer>> sublayers_;
  /// The first sublayer of each layer, and then their count.
  std::vector<std::size_t> layer_starts_ = {0};
  std::optional<NormedResidual> normed_residual_;
  std::optional<LayerInputs> layer_inputs_;
  Norm final_norm_;
  std::shared_ptr<const Matrix> head_;

  Placement placement_;
  Buffer memory_;
  Buffers buffers_;
  Rope rope_;
  Rope second_rope_;
  bool plans_second_rope_ = false;
  Taps taps_;
  DeepStack deepstack_;
  StatePool states_;
  RouteLog route_log_;
};

}  // namespace tailrace
