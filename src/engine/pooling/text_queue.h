#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <memory>
#include <vector>

#include "engine/requests/request.h"

namespace tailrace {

/// Texts whose vectors come back together, as the rows of `Update::hidden_states`.
struct PoolingRequest {
  std::vector<std::vector<std::int32_t>> texts;
  /// Empty, or each one's `PackedText::second_start`.
  std::vector<int> second_starts{};
  /// So many leading tokens of each are a prompt that is not pooled.
  int prompt_tokens = 0;
};

struct PoolingJob {
  PoolingRequest request;
  Update update;
  /// Of its texts: those that steps have taken, and those whose vectors are there.
  int taken = 0;
  int done = 0;
  /// The rows that it has had since it came to the front of the queue.
  int turn_rows = 0;
};

/// A step holds at most these.
struct PoolingLimits {
  /// Of one text.
  int length = 0;
  /// Only a text that is alone may have more.
  int shared_rows = 0;
  int texts = 0;
  /// Of the KV cache, which a decoder fills anew in each step. 0 for an encoder.
  int blocks = 0;

  int rows() const { return std::max(length, shared_rows); }
};

struct PoolingStep {
  /// A run of one job's texts.
  struct Part {
    std::shared_ptr<PoolingJob> job;
    int first = 0;
    int count = 0;
  };

  std::vector<Part> parts;
  int rows = 0;
  int texts = 0;
};

/// Packs the waiting texts into steps, across requests and oldest first. A request that has had a whole step's rows
/// goes to the back, so that a long one cannot hold up the others.
class TextQueue {
 public:
  explicit TextQueue(const PoolingLimits& limits) : limits_(limits) {}

  bool empty() const { return jobs_.empty() && alone_.empty(); }
  int waiting_texts() const;

  /// It has a text, and none that is longer than the limit.
  void add(std::shared_ptr<PoolingJob> job) { jobs_.push_back(std::move(job)); }
  /// Gives a text that a step has taken another step, which it shares with no other.
  void repeat_alone(std::shared_ptr<PoolingJob> job, int text) { alone_.push_back({std::move(job), text, 1}); }
  void remove(RequestId id);
  void clear() { *this = TextQueue(limits_); }
  /// With at least one text, unless the queue is empty.
  PoolingStep take_step();

 private:
  PoolingLimits limits_;
  std::deque<std::shared_ptr<PoolingJob>> jobs_;
  std::deque<PoolingStep::Part> alone_;
};

}  // namespace tailrace
