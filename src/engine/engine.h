#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <filesystem>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "backends/device_choice.h"
#include "device/weights.h"
#include "engine/live_model.h"
#include "engine/options.h"
#include "engine/outbox.h"
#include "engine/requests/request.h"
#include "engine/step_loop.h"
#include "models/model.h"

namespace tailrace {

struct VisionInfo {
  std::string dtype;
  ImageLayout layout;
  TilingSettings tiling;
  TileLimits limits;
};

/// Empty for a model without a tower.
std::optional<VisionInfo> vision_info(const Model& model, const TileLimits& limits);

struct EngineInfo {
  std::string family;
  std::string variant;
  std::optional<VisionInfo> vision;
  std::string model_format;
  std::string dtype;
  std::string device;
  int vocab_size = 0;
  int hidden_size = 0;
  int session_len = 0;
  /// The model's own.
  int context_limit = 0;
  int max_batch_size = 0;
  /// Of each of this process's ranks. The two sizes below are sums over them.
  std::vector<std::size_t> rank_weight_bytes;
  std::size_t weight_bytes = 0;
  std::size_t cache_bytes = 0;
  int cache_tokens = 0;
  std::size_t host_cache_bytes = 0;
  int host_cache_tokens = 0;
  /// As `describe_speculation` and `max_drafts` give them.
  std::string speculation;
  int max_drafts = 0;
  /// The width of a learned drafter's logits, or 0.
  int draft_vocab_size = 0;
  /// Of `Update::routed_experts`.
  RouteShape routes{};
  /// Lines for the user.
  std::vector<std::string> notices;
  std::vector<std::string> warnings;
};

/// A model on its devices, with the threads that run it. Safe to use from many threads.
class Engine {
 public:
  /// `progress` may be null. Nothing is allocated until the whole memory plan is known to fit.
  static std::unique_ptr<Engine> open(const std::filesystem::path& folder, const EngineOptions& options,
                                      const LoadProgress& progress);

  /// The options have passed `validate`, and the first device is rank 0's.
  Engine(const Model& model, ChosenDevices chosen, const EngineOptions& options, const LoadProgress& progress,
         const Peers& peers = {});
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();

  const EngineInfo& info() const { return info_; }
  EngineStats stats() const { return loop_->stats(); }
  std::map<int, std::int64_t> step_sizes() const { return loop_->step_sizes(); }

  /// Names the head's ids that the tokenizer has no token for, which are then neither drawn nor listed among the
  /// likeliest. Call it before the first request.
  void set_unused_ids(std::vector<std::int32_t> ids);

  /// Queues them together. Each ends with exactly one update that has a finish reason, a bad one included.
  std::vector<RequestId> submit(std::vector<Request> requests);
  /// Does nothing to a request that has ended.
  void cancel(RequestId id) { loop_->cancel(id); }
  /// Answers an update's `unprocessed_logits` with the row that the request is to draw from.
  void supply_logits(RequestId id, std::vector<float> logits) { loop_->supply_logits(id, std::move(logits)); }

  // Read either all requests' updates together, or each request's by itself.

  /// At most one update a request. Empty after the timeout, and at once if the engine is closed.
  /// `most_listed` is as in `Outbox::take_all`.
  std::vector<Update> poll(std::chrono::duration<double> timeout, std::size_t most_listed = 0) {
    return outbox_.take_all(timeout, most_listed);
  }
  /// For a request whose last update has not been read.
  Update wait_for(RequestId id) { return outbox_.take(id); }
  /// Cancels such a request and drops its updates.
  void abandon(RequestId id);

  LiveModel& live_model() { return *live_model_; }
  /// Why requests are refused for now, or empty.
  std::string refusal() const { return loop_->refusal(); }

  /// Fails every request, now and later, for a fault that was seen elsewhere, such as in another process.
  void abort(const std::string& reason);
  /// Aborts what is running, whose last updates can still be read, and frees the devices and all their memory.
  void close();

 private:
  EngineInfo info_;
  RequestContext context_;
  std::atomic<RequestId> next_id_ = 0;
  Outbox outbox_;
  /// Null in one process.
  std::shared_ptr<Cluster> cluster_;
  std::mutex closing_;
  /// Guards the pointer below, so that `abort` can free a `close` that waits for a lost rank.
  std::mutex aborting_;
  std::unique_ptr<RankGroup> group_;
  std::unique_ptr<StepRunner> runner_;
  std::unique_ptr<StepLoop> loop_;
  std::unique_ptr<LiveModel> live_model_;
};

}  // namespace tailrace
