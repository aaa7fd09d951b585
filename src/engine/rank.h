#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>

#include "engine/image_encoder.h"
#include "engine/memory_plan.h"
#include "engine/step_order.h"
#include "layers/decoder.h"
#include "models/model.h"

namespace tailrace {

/// Waits until the fence's device is done with all host memory, or has failed.
void drain(Fence& fence);

/// One rank's part of a model, and all that its steps use on its device.
/// Set-up: construct, plan with `facts`, load through `loader`, `allocate`.
class Rank {
 public:
  /// Allocates and reads nothing.
  Rank(const Model& model, const Placement& placement);
  Rank(const Rank&) = delete;
  Rank& operator=(const Rank&) = delete;

  int index() const { return placement_.rank(); }
  Device& device() const { return placement_.device(); }
  Decoder& decoder() { return decoder_; }
  /// Null for a model of text alone.
  ImageEncoder* encoder() { return encoder_.get(); }

  // These two serve until `allocate`.
  MemoryFacts facts(bool is_cpu) const;
  WeightLoader& loader() const { return *loader_; }

  void allocate(const MemoryPlan& plan);
  const StepCapacity& capacity() const { return *capacity_; }
  /// Rank 0's: a step's own embeddings, then the table of image features.
  Rows embeddings() const;
  const Buffer& results() const { return results_; }

  /// Sees one pass's logits, and the device's list of their rows, before the next pass overwrites them.
  using PassReader = std::function<void(const HeadPass& pass, const Rows& logits, const std::int32_t* rows)>;
  /// Enqueues the layers of a step whose tiles are encoded. `staged` holds its inputs; it and the order must last until
  /// a later fence has passed.
  void run_layers(const StepOrder& order, std::span<const std::byte> staged);
  /// Enqueues the rest of that step. `masks` has the order's `mask_words`, and must last as long. `reader` may be null.
  void run_head(const StepOrder& order, std::span<const std::byte> staged, const std::uint32_t* masks,
                const PassReader& reader);

 private:
  StepLimits step_limits(const StepCapacity& most) const;
  CommunicatorLimits communicator_limits(const StepCapacity& most) const;
  Rows unplaced_embeddings(const StepCapacity& most) const;
  std::size_t step_bytes(const StepCapacity& most) const;
  bool has_heads() const { return decoder_.attention_shape().query_heads > 0; }
  Batch batch_of(const StepOrder& order) const;

  Placement placement_;
  DecoderShape shape_;
  int context_limit_;
  ImageLayout images_;
  std::unique_ptr<WeightLoader> loader_;
  Decoder decoder_;
  std::unique_ptr<ImageEncoder> encoder_;

  std::optional<StepCapacity> capacity_;
  /// Null without heads.
  std::unique_ptr<KvCache> cache_;
  // One of each is enough on the device, where steps run in order.
  Buffer inputs_;
  Buffer results_;
  Buffer embeddings_;
  Buffer slot_tokens_;
  Buffer page_tokens_;
};

}  // namespace tailrace
