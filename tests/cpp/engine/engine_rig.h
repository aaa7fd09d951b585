#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "engine/deferred_device.h"
#include "engine/engine.h"
#include "engine/tiny_model.h"

namespace tailrace {

Request request_of(int length, int max_new_tokens, unsigned seed = 0);

/// Each request's updates, merged. `on_update` sees each as it comes.
std::vector<Update> await(Engine& engine, const std::vector<RequestId>& ids,
                          const std::function<void(const Update&)>& on_update = nullptr);
std::vector<Update> run(Engine& engine, const std::vector<Request>& requests);

void expect_same(const Update& found, const Update& expected);

/// A tiny model, to run on a deferred device and on the CPU.
class EngineRig : public testing::TestWithParam<Pace> {
 protected:
  explicit EngineRig(void (*write_model)(const test_files::TemporaryFolder&));

  /// On the deferred device, with `options` for all else.
  std::unique_ptr<Engine> open(int sequences, int prompt_rows, double cache_max_entry_count);
  /// On the CPU, with no drafts.
  std::vector<Update> run_alone_in_step(const std::vector<Request>& requests) const;

  DeviceProbe probe;
  test_files::TemporaryFolder folder;
  Model model;
  EngineOptions options;
};

}  // namespace tailrace
