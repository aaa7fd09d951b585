#include "tailrace/generator.h"

#include <utility>

#include "engine/engine.h"

namespace tailrace {
namespace {

EngineOptions engine_options(const LoadOptions& options) {
  EngineOptions all;
  static_cast<LoadOptions&>(all) = options;
  return all;
}

void throw_if_failed(const Update& update) {
  switch (update.error) {
    case ErrorCode::none:
      return;
    case ErrorCode::invalid_request:
    case ErrorCode::context_length_exceeded:
      throw InvalidArgumentError(update.error_message);
    case ErrorCode::engine_unavailable:
      throw DeviceError(update.error_message);
    case ErrorCode::internal_error:
      throw Error(update.error_message);
  }
}

}  // namespace

struct Stream::State {
  State(std::shared_ptr<Engine> owner, RequestId request) : engine(std::move(owner)), id(request) {}
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State() {
    if (latest.finish_reason == FinishReason::none) engine->abandon(id);
  }

  std::shared_ptr<Engine> engine;
  RequestId id;
  Update latest;
  std::size_t tokens_given = 0;
};

Stream::Stream(std::shared_ptr<State> state) : state_(std::move(state)) {}
Stream& Stream::operator=(Stream&& other) noexcept = default;
Stream::~Stream() = default;

std::optional<std::int32_t> Stream::next() {
  if (!state_) return std::nullopt;
  Update& latest = state_->latest;
  while (state_->tokens_given == latest.token_ids.size()) {
    throw_if_failed(latest);
    if (latest.finish_reason != FinishReason::none) return std::nullopt;
    latest = state_->engine->wait_for(state_->id);
    state_->tokens_given = 0;
  }
  return latest.token_ids[state_->tokens_given++];
}

void Stream::cancel() {
  if (state_) state_->engine->cancel(state_->id);
}

Generator::Generator(const std::filesystem::path& folder, const LoadOptions& options)
    : engine_(Engine::open(folder, engine_options(options), nullptr)) {}

Generator::~Generator() { engine_->close(); }

Stream Generator::submit(std::vector<std::int32_t> prompt, const GenerationOptions& options) {
  std::vector<Request> requests(1);
  static_cast<GenerationOptions&>(requests.front()) = options;
  requests.front().prompt = std::move(prompt);
  requests.front().stream = true;
  return Stream(std::make_shared<Stream::State>(engine_, engine_->submit(std::move(requests)).front()));
}

int Generator::vocab_size() const { return engine_->info().vocab_size; }

int Generator::session_len() const { return engine_->info().session_len; }

std::vector<std::string> Generator::notices() const {
  const EngineInfo& info = engine_->info();
  std::vector<std::string> lines = info.warnings;
  lines.insert(lines.end(), info.notices.begin(), info.notices.end());
  return lines;
}

}  // namespace tailrace
