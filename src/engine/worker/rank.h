#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>

#include "engine/worker/model_shard.h"

namespace tailrace {

/// Waits until the fence's device is done with all host memory, or has failed.
void drain(Fence& fence);

/// A model's shard on its device, with all that its steps use there.
/// Set-up: construct, plan with `facts`, load through `loader`, `allocate`.
class Rank {
 public:
  /// Allocates and reads nothing.
  Rank(const Model& model, const Placement& placement);
  Rank(const Rank&) = delete;
  Rank& operator=(const Rank&) = delete;

  int index() const { return placement_.communicator->rank(); }
  Device& device() const { return *placement_.device; }
  Decoder& decoder() { return shard_.decoder(); }
  /// Null for a model of text alone.
  ImageEncoder* encoder() { return shard_.encoder(); }

  // These two serve until `allocate`.
  MemoryFacts facts() const { return shard_.facts(); }
  WeightLoader& loader() const { return *loader_; }

  void allocate(const SchedulerLimits& limits);
  const StepCapacity& capacity() const { return *capacity_; }
  /// As `ModelShard::embeddings` has them.
  Rows embeddings() const;
  const Buffer& results() const { return results_; }

  /// Sees one pass's logits, and the device's list of their rows, before the next pass overwrites them.
  using PassReader = std::function<void(const HeadPass& pass, const Rows& logits, const std::int32_t* rows)>;
  /// Enqueues the layers of a step whose tiles are encoded. `staged` holds its inputs; it and `step` must last until
  /// a later fence has passed.
  void run_layers(const StepInputs& step, std::span<const std::byte> staged);
  /// Enqueues the rest of that step. `masks` has `step.mask_words` words, and must last as long. `reader` may be null.
  void run_head(const StepInputs& step, std::span<const std::byte> staged, const std::uint32_t* masks,
                const PassReader& reader);

 private:
  Batch batch_of(const StepInputs& step) const;

  Placement placement_;
  DeviceTraits traits_;
  std::unique_ptr<WeightLoader> loader_;
  ModelShard shard_;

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
