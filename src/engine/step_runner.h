#pragma once

#include <array>
#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "device/device.h"
#include "engine/image_encoder.h"
#include "engine/job.h"
#include "engine/step_plan.h"
#include "layers/decoder.h"

namespace tailrace {

/// The worst step, padding included.
struct StepCapacity {
  StepCapacity(const Device& device, const DecoderShape& shape, const SchedulerLimits& limits, int session_len);

  int sequences;
  int rows;
  int logit_rows;
  int vocabulary;
  int width;
  std::size_t page_entries;
  std::size_t biases;
  TileLimits tiles;

  /// What a runner allocates, besides `kPageTokenBytes` for each page.
  std::size_t device_bytes() const;
};

inline constexpr std::size_t kPageTokenBytes = kPageTokens * sizeof(std::int32_t);

/// One step, from its plan to its results. The device reads and writes its memory until it has been collected.
class Step {
 public:
  StepPlan plan;
  /// One for each chunk. A job may finish while its step runs.
  std::vector<std::shared_ptr<Job>> jobs;

 private:
  friend class StepRunner;

  /// Output rows that go through the head together, and their range of `biases_`.
  struct HeadPass {
    int first_output = 0;
    int outputs = 0;
    std::size_t first_bias = 0;
    std::size_t biases = 0;
  };

  /// A chunk's logits or hidden states.
  struct RowCopy {
    Job* job = nullptr;
    int first_output = 0;
    int outputs = 0;
    std::vector<float> values;
  };

  Buffer inputs_;
  Buffer pixels_;
  Buffer results_;
  std::unique_ptr<Fence> fence_;
  std::span<SampleRow> sample_rows_;
  std::vector<LogitBias> biases_;
  std::vector<HeadPass> passes_;
  std::vector<RowCopy> logits_;
  std::vector<RowCopy> hidden_states_;
};

struct InputLayout;

/// Turns plans into the device's work, and its results into jobs' updates. Two steps may be under way at once.
class StepRunner {
 public:
  /// The device and the decoder are ready to run; the encoder, which may be null, has yet to allocate. All must
  /// outlive the runner.
  StepRunner(Device& device, Decoder& decoder, ImageEncoder* encoder, const StepCapacity& capacity, int pages);
  StepRunner(const StepRunner&) = delete;
  StepRunner& operator=(const StepRunner&) = delete;
  ~StepRunner();

  int in_flight() const { return static_cast<int>(launched_ - collected_); }

  /// The step to fill in and launch.
  Step& next() { return steps_[launched_ % steps_.size()]; }
  /// Enqueues `next()` with one upload and one download, unless it has tiles, embeddings, rows to return or a great
  /// many biases.
  void launch();

  /// Called for each job of a step that was unfinished when the step ended, with the tokens that it gained.
  using Receiver = std::function<void(Job& job, std::span<const std::int32_t> tokens)>;
  /// Waits for the oldest step in flight and records its results in its jobs.
  void collect(const Receiver& receiver);

 private:
  void encode_tiles(const Step& step);
  Batch stage_batch(Step& step, const InputLayout& layout, int sequences);
  RowSpan stage_image_rows(Step& step) const;
  Rows embeddings() const;
  int upload_embeddings(const Job& job, const Chunk& chunk, BatchRow* rows, int first_free);
  int stage_sampling(Step& step, const InputLayout& layout) const;
  void request_rows(Step& step) const;
  void run_head(Step& step, const InputLayout& layout, const Batch& batch);
  void download_rows(const Rows& rows, int first_output, std::vector<Step::RowCopy>& copies);

  Device& device_;
  Decoder& decoder_;
  ImageEncoder* encoder_;
  StepCapacity capacity_;
  std::unique_ptr<KvCache> cache_;
  // One of each is enough on the device, where steps run in order.
  Buffer inputs_;
  Buffer results_;
  /// A step's own embeddings, then the table of image features.
  Buffer embeddings_;
  Buffer slot_tokens_;
  Buffer page_tokens_;
  std::array<Step, 2> steps_;
  std::size_t launched_ = 0;
  std::size_t collected_ = 0;
};

}  // namespace tailrace
