#include "engine/pooling/text_queue.h"

#include "device/batch.h"

namespace tailrace {

int TextQueue::waiting_texts() const {
  auto count = static_cast<int>(alone_.size());
  for (const auto& job : jobs_) count += static_cast<int>(job->request.texts.size()) - job->taken;
  return count;
}

void TextQueue::remove(RequestId id) {
  std::erase_if(jobs_, [id](const auto& job) { return job->update.request_id == id; });
  std::erase_if(alone_, [id](const auto& part) { return part.job->update.request_id == id; });
}

PoolingStep TextQueue::take_step() {
  if (!alone_.empty()) {
    const PoolingStep::Part part = alone_.front();
    alone_.pop_front();
    return {{part}, static_cast<int>(part.job->request.texts[part.first].size()), 1};
  }
  PoolingStep step;
  int blocks = 0;
  const auto admits = [&](int length) {
    blocks += limits_.blocks > 0 ? ceil_div(length, kPageTokens) : 0;
    return step.texts == 0 ||
           (step.texts < limits_.texts && step.rows + length <= limits_.shared_rows && blocks <= limits_.blocks);
  };
  while (!jobs_.empty()) {
    const std::shared_ptr<PoolingJob> job = jobs_.front();
    const auto& texts = job->request.texts;
    const int first = job->taken;
    for (; job->taken < std::ssize(texts); ++job->taken, ++step.texts) {
      const auto length = static_cast<int>(texts[job->taken].size());
      if (!admits(length)) break;
      step.rows += length;
      job->turn_rows += length;
    }
    if (job->taken > first) step.parts.push_back({job, first, job->taken - first});
    const bool is_unfinished = job->taken < std::ssize(texts);
    if (is_unfinished && job->turn_rows < limits_.shared_rows) break;
    jobs_.pop_front();
    if (!is_unfinished) continue;
    job->turn_rows = 0;
    jobs_.push_back(job);
    break;
  }
  return step;
}

}  // namespace tailrace
