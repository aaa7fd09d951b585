#pragma once

#include <atomic>
#include <filesystem>
#include <functional>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "engine/step_loop.h"
#include "models/model.h"

namespace tailrace {

/// Changes a model that an engine is serving: sleep, new weights and adapters. Each change pauses the step loop, builds
/// the ranks' layers anew over the device memory that they have, and leaves the loop serving or saying why it cannot.
/// Safe to use from many threads. What throws InvalidArgumentError has changed nothing.
class LiveModel {
 public:
  /// The group and the loop last until `close`. A model on several nodes cannot change.
  LiveModel(Model model, RankGroup& group, StepLoop& loop, std::shared_ptr<AdapterTable> adapters, bool has_nodes);

  /// Aborts all requests and frees the devices' memory. Level 1 keeps the weights in host memory. Level 2 drops them,
  /// so those that an update gave must be given again, and the rest are read from their files.
  void sleep(int level);
  /// It serves once both are awake.
  void wake(bool weights, bool cache);
  bool is_sleeping() const { return is_sleeping_; }

  /// Waits for running requests, while new ones wait for it. Until a call that is `finished`, requests are refused.
  /// The tensors' bytes are needed only during the call.
  void update_weights(const std::vector<StoredTensor>& tensors, bool finished);
  void update_weights(const std::filesystem::path& folder, bool finished);
  /// Waits as `update_weights` does.
  void reset_prefix_cache();

  /// Requests go on, and those that have begun keep the adapter that they had. Returns notices for the user.
  std::vector<std::string> load_adapter(const std::string& name, const std::filesystem::path& folder);
  void unload_adapter(const std::string& name);
  std::vector<std::string> adapter_names() const { return adapters_->names(); }

  /// Waits for a change that is under way. Later ones throw.
  void close();

 private:
  std::unique_lock<std::mutex> begin();
  void change(Pause how, const std::function<void()>& work);
  /// Why it cannot serve, or empty.
  std::string refusal() const;
  void load_weights();
  /// The model with only the adapters that are still in use.
  Model without_spare_adapters() const;
  void use_adapters(Model model);

  Model model_;
  RankGroup& group_;
  StepLoop& loop_;
  std::shared_ptr<AdapterTable> adapters_;
  bool has_nodes_;
  /// If not, the model's tensors must stay in host memory.
  bool copies_weights_;

  std::mutex mutex_;
  bool is_closed_ = false;
  bool are_weights_awake_ = true;
  bool is_cache_awake_ = true;
  std::atomic<bool> is_sleeping_ = false;
  /// Whether the ranks have `model_`.
  bool is_loaded_ = true;
  bool is_update_unfinished_ = false;
  /// Whether the caches hold what the weights now would not give, or are gone.
  bool are_caches_stale_ = false;
  /// The large tensors that updates gave, and those of them whose values are lost.
  std::set<std::string> updated_;
  std::set<std::string> lost_;
};

}  // namespace tailrace
