#include "engine/pooling/pooling_engine.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/thread_pool.h"
#include "engine/pooling/pooling_plan.h"

namespace tailrace {

std::unique_ptr<PoolingEngine> PoolingEngine::open(const std::filesystem::path& folder, const EngineOptions& options,
                                                   const PoolingRecipe& recipe, const LoadProgress& progress) {
  const CallerContext kept;
  validate_for_pooling(options);
  const FileWatch::Scope files;
  const PoolingModel model = open_pooling_model(folder, model_options(options), recipe);
  return std::make_unique<PoolingEngine>(model, recipe, choose_devices(options), options, progress);
}

PoolingEngine::PoolingEngine(const PoolingModel& model, const PoolingRecipe& recipe, ChosenDevices chosen,
                             const EngineOptions& options, const LoadProgress& progress)
    : width_(model.head.width()), chosen_(std::move(chosen)) {
  const auto rank_count = static_cast<int>(chosen_.devices.size());
  std::vector<std::unique_ptr<WeightLoader>> loaders;
  std::vector<WeightLoader*> peers;
  for (int rank = 0; rank < rank_count; ++rank) {
    Device& device = *chosen_.devices[rank];
    WeightLoader& loader = *loaders.emplace_back(device.create_loader());
    if (rank > 0) peers.push_back(&loader);
    ranks_.emplace_back(model, recipe, device, *chosen_.communicators.ranks[rank], loader);
    info_.rank_weight_bytes.push_back(ranks_.back().weight_bytes());
    info_.weight_bytes += ranks_.back().weight_bytes();
  }
  const auto [limits, notice] = plan_pooling(model, recipe, ranks_, chosen_.places, options);
  loaders.front()->load_with(
      peers, progress ? progress : [](std::uint64_t, std::uint64_t) {});
  loaders.clear();
  for (int rank = 0; rank < rank_count; ++rank) {
    ranks_[rank].allocate({chosen_.devices[rank].get(), chosen_.communicators.ranks[rank].get()}, limits);
  }
  files_->check();
  queue_ = TextQueue(limits);

  info_.family = model.family;
  info_.model_format = model.format;
  info_.dtype = name_of(model.compute_type());
  info_.device = chosen_.devices.front()->description();
  info_.vocab_size = model.vocabulary;
  info_.hidden_size = model.head.hidden_size;
  info_.session_len = limits.length;
  info_.context_limit = model.context_limit;
  info_.max_batch_size = limits.texts;
  info_.notices = chosen_.notices;
  info_.notices.insert(info_.notices.end(), model.notices.begin(), model.notices.end());
  if (!notice.empty()) info_.notices.push_back(notice);
  info_.warnings = chosen_.warnings;

  const int together = model.decoder ? rank_count : 1;
  try {
    for (int rank = 0; rank < rank_count; rank += together) threads_.emplace_back([=, this] { run(rank, together); });
  } catch (...) {
    close();
    throw;
  }
}

EngineStats PoolingEngine::stats() const {
  const std::lock_guard lock(mutex_);
  EngineStats stats = stats_;
  stats.waiting = queue_.waiting_texts();
  return stats;
}

std::map<int, std::int64_t> PoolingEngine::step_sizes() const {
  const std::lock_guard lock(mutex_);
  return step_sizes_;
}

void PoolingEngine::check(const PoolingRequest& request) const {
  const std::size_t starts = request.second_starts.size();
  if (request.texts.empty() || (starts != 0 && starts != request.texts.size()) || request.prompt_tokens < 0) {
    throw InvalidArgumentError("A request needs at least one text, and the start of all its second texts or of none.");
  }
  for (const std::vector<std::int32_t>& text : request.texts) {
    if (text.empty() || std::ssize(text) > info_.session_len) {
      throw InvalidArgumentError(
          concat("A text has ", text.size(), " tokens. Give it from 1 to ", info_.session_len, "."));
    }
    if (const auto [least, most] = std::ranges::minmax(text); least < 0 || most >= info_.vocab_size) {
      throw InvalidArgumentError(concat("A text holds the token id ", least < 0 ? least : most,
                                        ", but the model's ids run from 0 to ", info_.vocab_size - 1,
                                        ". Use this model's own tokenizer."));
    }
  }
}

std::vector<RequestId> PoolingEngine::submit(std::vector<PoolingRequest> requests) {
  std::vector<RequestId> ids;
  std::vector<Update> refusals;
  for (PoolingRequest& request : requests) {
    const auto job = std::make_shared<PoolingJob>(PoolingJob{std::move(request), {}});
    try {
      check(job->request);
      job->update.hidden_states.resize(job->request.texts.size() * width_);
    } catch (const InvalidArgumentError& error) {
      job->update.fail(ErrorCode::invalid_request, error.what());
    }
    const std::lock_guard lock(mutex_);
    job->update.request_id = ids.emplace_back(next_id_++);
    if (stopping_) {
      job->update.fail(ErrorCode::engine_unavailable, stats_.fault.empty() ? "The engine is closed." : stats_.fault);
    }
    if (job->update.finish_reason != FinishReason::none) {
      refusals.push_back(std::move(job->update));
    } else {
      jobs_[ids.back()] = job;
      queue_.add(job);
    }
  }
  woken_.notify_all();
  outbox_.post(refusals);
  return ids;
}

void PoolingEngine::cancel(RequestId id) {
  const std::lock_guard lock(mutex_);
  if (jobs_.erase(id) == 0) return;
  queue_.remove(id);
  std::vector<Update> last(1);
  last.front().request_id = id;
  last.front().finish_reason = FinishReason::abort;
  outbox_.post(last);
}

PoolingStep PoolingEngine::next_step(bool may_wait) {
  std::unique_lock lock(mutex_);
  if (may_wait) woken_.wait(lock, [this] { return stopping_ || !queue_.empty(); });
  PoolingStep step = queue_.take_step();
  if (step.texts == 0) return step;
  stats_.running += step.texts;
  ++stats_.steps;
  ++step_sizes_[step.rows];
  return step;
}

void PoolingEngine::run(int first_rank, int rank_count) {
  try {
    ThreadPool threads(rank_count);
    // A rank that fails must free those that wait for it.
    const auto on_each_rank = [&](const auto& action) {
      threads.for_each(rank_count, [&](int rank, int /*thread*/) {
        try {
          action(ranks_[first_rank + rank], rank);
        } catch (const std::exception& error) {
          fail(error.what());
          throw;
        }
      });
    };
    const std::size_t most_in_flight = ranks_[first_rank].device().traits().runs_ahead ? PoolingRank::kSlots : 1;
    std::deque<PoolingStep> in_flight;
    while (true) {
      PoolingStep step = in_flight.size() < most_in_flight ? next_step(in_flight.empty()) : PoolingStep{};
      if (step.texts > 0) {
        files_->check();
        on_each_rank([&](PoolingRank& rank, int /*index*/) { rank.launch(step); });
        in_flight.push_back(std::move(step));
        continue;
      }
      if (in_flight.empty()) return;
      const float* vectors = nullptr;
      on_each_rank([&](PoolingRank& rank, int index) {
        const float* own = rank.collect();
        if (index == 0) vectors = own;
      });
      files_->check();
      deliver(in_flight.front(), vectors);
      in_flight.pop_front();
    }
  } catch (const std::exception& error) {
    fail(error.what());
  }
}

void PoolingEngine::deliver(const PoolingStep& step, const float* vectors) {
  const std::size_t width = width_;
  // A GPU's attention gives the next text's values a weight of zero, which still takes in a NaN or an infinity.
  std::vector<PoolingStep::Part> doubted;
  for (const auto& [job, first, count] : step.parts) {
    std::copy_n(vectors, count * width, job->update.hidden_states.data() + first * width);
    for (int text = first; text < first + count; ++text, vectors += width) {
      const bool is_finite = std::all_of(vectors, vectors + width, [](float value) { return std::isfinite(value); });
      if (!is_finite && step.texts > 1) doubted.push_back({job, text, 1});
    }
  }
  std::vector<Update> ended;
  const std::lock_guard lock(mutex_);
  stats_.running -= step.texts;
  for (const auto& [job, text, count] : doubted) {
    if (!jobs_.contains(job->update.request_id)) continue;
    job->done -= count;
    queue_.repeat_alone(job, text);
  }
  for (const auto& [job, first, count] : step.parts) {
    job->done += count;
    if (job->done < std::ssize(job->request.texts) || jobs_.erase(job->update.request_id) == 0) continue;
    job->update.finish_reason = FinishReason::length;
    ended.push_back(std::move(job->update));
  }
  outbox_.post(ended);
}

void PoolingEngine::end_all(const std::string* message) {
  stopping_ = true;
  std::vector<Update> ended;
  for (const auto& [id, job] : jobs_) {
    Update& last = ended.emplace_back();
    last.request_id = id;
    last.finish_reason = FinishReason::abort;
    if (message != nullptr) last.fail(ErrorCode::engine_unavailable, *message);
  }
  jobs_.clear();
  queue_.clear();
  outbox_.post(ended);
  woken_.notify_all();
}

void PoolingEngine::fail(const std::string& reason) {
  for (const auto& communicator : chosen_.communicators.ranks) communicator->abort(reason);
  const std::lock_guard lock(mutex_);
  if (stats_.fault.empty()) stats_.fault = concat("The engine has failed, and must be started again. ", reason);
  end_all(&stats_.fault);
}

void PoolingEngine::close() {
  const CallerContext kept;
  const std::lock_guard closing(closing_);
  {
    const std::lock_guard lock(mutex_);
    end_all(nullptr);
  }
  for (std::thread& thread : threads_) thread.join();
  threads_.clear();
  ranks_.clear();
  chosen_.communicators.ranks.clear();
  chosen_.devices.clear();
  outbox_.close();
}

}  // namespace tailrace
