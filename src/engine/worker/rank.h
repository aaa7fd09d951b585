#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>

#include "device/weight_memory.h"
#include "engine/worker/host_cache.h"
#include "engine/worker/model_shard.h"

namespace tailrace {

/// Waits until the fence's device is done with all host memory, or has failed.
void drain(Fence& fence);

/// A model's shard on its device, with all that its steps use there.
/// Set-up: construct, plan with `facts`, load through `loader`, `switch_over`, `allocate`.
class Rank {
 public:
  /// Allocates and reads nothing.
  Rank(const Model& model, const Placement& placement);
  Rank(const Rank&) = delete;
  Rank& operator=(const Rank&) = delete;

  int index() const { return placement_.communicator->rank(); }
  Device& device() const { return *placement_.device; }
  Decoder& decoder() { return shard_->decoder(); }
  /// Null for a model of text alone.
  ImageEncoder* encoder() { return shard_->encoder(); }

  /// Null but on rank 0 of a model with a learned drafter.
  Drafter* drafter() { return shard_->drafter(); }
  int learned_drafts() const { return shard_->learned_drafts(); }

  MemoryFacts facts() const { return shard_->facts(); }
  /// Serves until `switch_over`.
  WeightLoader& loader() const { return *loader_; }

  /// Lists another model of the same shapes in a new loader. It changes nothing until that loads.
  void prepare(const Model& model, Reread reread);
  /// After the load. With `continues`, sequences that are under way can go on.
  void switch_over(bool continues);
  /// In its place, after a load that failed.
  void abandon_load();
  bool copies_weights() const { return weights_ != nullptr; }
  /// Frees its device's memory. Another `prepare`, load and `allocate` wake it.
  void sleep(bool keeps_weights);

  /// Comes after each `switch_over`, and keeps any caches. `lookup_overrules` is as in `EngineOptions`.
  void allocate(const SchedulerLimits& limits, bool lookup_overrules);
  const StepCapacity& capacity() const { return *capacity_; }
  /// As `ModelShard::embeddings` has them.
  Rows embeddings() const;
  const Buffer& results() const { return results_; }
  const RouteShape& route_shape() const { return shard_->route_shape(); }
  RouteLog route_log() const;
  /// Null without a host tier.
  HostCache* host_cache() { return host_cache_.get(); }

  /// Sees one pass's logits, and the device's list of their rows, before the next pass overwrites them.
  using PassReader = std::function<void(const HeadPass& pass, const Rows& logits, const std::int32_t* rows)>;
  /// Enqueues the layers of a step whose tiles are encoded, unless they can share a CUDA graph with its head. `staged`
  /// holds its inputs; it and `step` must last until a later fence has passed.
  void run_layers(const StepInputs& step, std::span<const std::byte> staged);
  /// Enqueues the rest of that step. `masks` has `step.mask_words` words, and must last as long. `reader` may be null.
  void run_head(const StepInputs& step, std::span<const std::byte> staged, const std::uint32_t* masks,
                const PassReader& reader);

 private:
  /// What a CUDA graph holds.
  enum class Part : std::uint8_t { layers, head, whole };

  void allocate_caches(const SchedulerLimits& limits, const Needs& needs);
  void free_caches();
  void allocate_host_cache(const SchedulerLimits& limits);
  Batch batch_of(const StepInputs& step) const;
  SlotStep slots_of(const StepInputs& step) const;
  bool fits_in_graph(const StepInputs& step, Part part) const;
  void run_graph(const StepInputs& step, std::span<const std::byte> staged, Part part);
  LoraRows lora_rows(const StepInputs& step, std::span<const std::byte> staged);
  bool shortlists(const StepInputs& step, std::span<const std::byte> staged, const HeadPass& pass) const;
  int plan_shared_keys(const StepInputs& step, std::span<const std::byte> staged);
  void enqueue_layers(const StepInputs& step, std::span<const std::byte> staged);
  void enqueue_head(const StepInputs& step, std::span<const std::byte> staged, const PassReader& reader);
  void enqueue_drafter(const StepInputs& step);

  Placement placement_;
  DeviceTraits traits_;
  std::unique_ptr<WeightLoader> loader_;
  /// Null while it sleeps.
  std::unique_ptr<ModelShard> shard_;
  /// The next, between `prepare` and `switch_over`.
  std::unique_ptr<ModelShard> next_shard_;
  /// Null on a device that has no copy of the weights.
  std::unique_ptr<WeightMemory> weights_;
  bool is_encoder_allocated_ = false;

  std::optional<StepCapacity> capacity_;
  /// Null without heads.
  std::unique_ptr<KvCache> cache_;
  // One of each is enough on the device, where steps run in order.
  Buffer inputs_;
  Buffer results_;
  Buffer embeddings_;
  Buffer states_;
  Buffer slots_;
  Buffer page_tokens_;
  Buffer drafts_;
  Buffer row_routes_;
  Buffer page_routes_;
  /// Staging memory.
  Buffer no_drafts_;
  /// Of the step in hand.
  int shared_tiles_ = 0;
  bool looks_up_ = false;
  int overruling_match_ = 0;
  /// After the memory that it copies, so that its transfers end before that is freed.
  std::unique_ptr<HostCache> host_cache_;
};

}  // namespace tailrace
