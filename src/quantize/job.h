#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/file_watch.h"
#include "engine/options.h"
#include "models/model.h"
#include "quantize/recipe.h"

namespace tailrace {

struct JobWatcher {
  /// Called often, on the job's thread. What either throws ends the job.
  std::function<void()> poll;
  /// After each layer, with whether it came from an earlier run.
  std::function<void(int layers_done, bool resumed)> layer_done;
};

/// From a checkpoint's folder to the weight files of its quantised copy.
class QuantizationJob {
 public:
  /// Reads only headers, and refuses a model that the recipe does not suit. Of `options`, the type and the device
  /// count.
  QuantizationJob(const std::filesystem::path& source, const EngineOptions& options, const Recipe& recipe);
  QuantizationJob(const QuantizationJob&) = delete;
  QuantizationJob& operator=(const QuantizationJob&) = delete;
  ~QuantizationJob();

  const Model& model() const { return model_; }
  const ChosenDevices& devices() const { return devices_; }
  /// Of the tensors that `run` writes.
  std::uint64_t output_bytes() const;
  /// The modules of the decoder's layers, other than norms, that stay in 16 bits.
  std::vector<std::string> kept_modules() const;

  /// Throws InvalidArgumentError unless the request's prompt and images suit the model.
  void check(const Request& sample) const;
  /// Throws OutOfMemoryError if the device cannot hold so many calibration tokens, which need not exist yet.
  void check_room(std::int64_t tokens) const;

  /// Writes a file for each layer, one for all else, and their index. It goes on from the layers' files that `folder`
  /// already has, which must be from a run with the same source, recipe and samples.
  void run(std::span<const Request> samples, const std::filesystem::path& folder, const JobWatcher& watcher);

 private:
  QuantizationJob(const std::filesystem::path& source, const EngineOptions& options, const Recipe& recipe,
                  const FileWatch::Scope& /*watching*/);

  std::shared_ptr<FileWatch> files_ = FileWatch::current();
  Model model_;
  Recipe recipe_;
  NamedTensors tensors_;
  ChosenDevices devices_;
};

}  // namespace tailrace
