#pragma once

#include <cstddef>
#include <optional>

#include "engine/memory_plan.h"
#include "engine/worker/step_inputs.h"
#include "layers/decoder.h"
#include "layers/drafter/drafter.h"
#include "layers/vision/image_encoder.h"
#include "models/model.h"

namespace tailrace {

/// Of a page of `Batch::page_tokens`.
inline constexpr std::size_t kHistoryPageBytes = kPageTokens * sizeof(std::int32_t);

/// One rank's part of a model, and the sizes of all that its steps use. It needs no hardware, and allocates nothing.
class ModelShard {
 public:
  /// Lists its weights in `weights`. The device and the communicator outlive it.
  ModelShard(const Model& model, const DeviceSizes& device, const Communicator& communicator, WeightList& weights);
  ModelShard(const ModelShard&) = delete;
  ModelShard& operator=(const ModelShard&) = delete;

  Decoder& decoder() { return decoder_; }
  /// Null for a model of text alone.
  ImageEncoder* encoder() { return encoder_.get(); }
  /// Only rank 0 has a learned drafter.
  Drafter* drafter() { return drafter_ ? &*drafter_ : nullptr; }
  /// How many drafts that makes at a time, or 0.
  int learned_drafts() const { return learned_drafts_; }
  /// Only rank 0 logs routes.
  const RouteShape& route_shape() const { return route_shape_; }
  bool has_heads() const { return decoder_.attention_shape().kv_heads > 0; }

  /// Takes over the tower and the drafter's cache of an allocated shard that differs only in its adapters.
  void continue_from(ModelShard& earlier);

  /// Its `step_bytes` serves while the shard lives.
  MemoryFacts facts() const;
  StepCapacity capacity(const SchedulerLimits& limits) const { return {device_, shape_, limits, drafting_sequences_}; }
  Needs needs(const StepCapacity& most) const;
  CommunicatorLimits communicator_limits(const Needs& needs, const TileLimits& tiles) const;
  /// What the host tier keeps of one of a cache's pages.
  std::size_t stored_bytes(const AttentionShape& shape) const;
  /// With no memory.
  StatePool states(int max_drafts) const;
  /// With no memory. Rank 0's: a step's own embeddings, then the table of image features.
  Rows embeddings(const StepCapacity& most) const;

 private:
  std::size_t history_page_bytes() const;
  std::size_t step_bytes(const SchedulerLimits& limits) const;

  const DeviceSizes& device_;
  const Communicator& communicator_;
  DecoderShape shape_;
  int context_limit_;
  ImageLayout images_;
  RouteShape route_shape_;
  Decoder decoder_;
  std::unique_ptr<ImageEncoder> encoder_;
  std::optional<Drafter> drafter_;
  int learned_drafts_ = 0;
  int drafting_sequences_ = 0;
  bool reads_next_token_ = false;
  std::size_t weight_bytes_ = 0;
  std::size_t drafter_bytes_ = 0;
};

}  // namespace tailrace
