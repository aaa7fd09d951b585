#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tailrace/error.h"
#include "tailrace/options.h"

namespace tailrace {

class Engine;

/// The tokens of one request. Destroying the stream cancels the request.
class Stream {
 public:
  Stream(Stream&& other) noexcept = default;
  Stream& operator=(Stream&& other) noexcept;
  ~Stream();

  /// Waits for the next token; a stop token comes as the last. Empty once the request has ended or been cancelled.
  /// Throws InvalidArgumentError for a bad request, DeviceError if the device has failed, and Error for any other
  /// failure. One thread at a time may call it.
  std::optional<std::int32_t> next();

  /// Ends the request soon; `next` still gives the tokens made so far. Any thread may call it.
  void cancel();

 private:
  friend class Generator;
  struct State;

  explicit Stream(std::shared_ptr<State> state);

  std::shared_ptr<State> state_;
};

/// A loaded model, which batches the requests of any number of threads. Destroying it ends those that are running
/// and frees its memory.
class Generator {
 public:
  /// Throws CheckpointError, InvalidArgumentError, OutOfMemoryError or DeviceError.
  explicit Generator(const std::filesystem::path& folder, const LoadOptions& options = {});
  Generator(const Generator&) = delete;
  Generator& operator=(const Generator&) = delete;
  ~Generator();

  /// Queues a request and returns at once.
  Stream submit(std::vector<std::int32_t> prompt, const GenerationOptions& options = {});

  int vocab_size() const;
  int session_len() const;
  /// Lines for the user about choices made while loading, such as the device, warnings first.
  std::vector<std::string> notices() const;

 private:
  std::shared_ptr<Engine> engine_;
};

}  // namespace tailrace
