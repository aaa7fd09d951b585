#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "engine/requests/request_state.h"
#include "engine/scheduler/step_plan.h"
#include "engine/worker/step_inputs.h"

namespace tailrace {

/// One step, from its plan to its results. The device reads and writes its memory until it has been collected.
struct Step {
  /// A chunk's logits or hidden states.
  struct RowCopy {
    std::size_t chunk = 0;
    int first_output = 0;
    int outputs = 0;
    std::vector<float> values;
  };

  /// Where a chunk's rows start in `routes`, and the entries of the tokens before it that its request lacked.
  struct ChunkRoutes {
    int first_row = 0;
    int first_earlier = 0;
    std::vector<std::uint16_t> earlier;
  };

  StepPlan plan;
  /// One for each chunk. A request may finish while its step runs.
  std::vector<std::shared_ptr<RequestState>> requests;

  /// For the step that was launched last: whether a chunk draws for an unfinished request whose masks have not come.
  bool lacks_masks(std::size_t chunk) const {
    return plan.chunks[chunk].draws() && !requests[chunk]->finished() && requests[chunk]->lacks_masks();
  }

  int lacking_masks() const {
    int count = 0;
    for (std::size_t chunk = 0; inputs.mask_words > 0 && chunk < requests.size(); ++chunk) {
      count += lacks_masks(chunk) ? 1 : 0;
    }
    return count;
  }

  // The rest belong to the runner.

  Buffer input_buffer;
  Buffer pixels;
  Buffer results;
  std::unique_ptr<Fence> fence;
  std::chrono::steady_clock::time_point launch_time;
  /// Without its `inputs` bytes, which rank 0 takes straight from `input_buffer`.
  StepInputs inputs;
  std::span<const std::byte> staged;
  std::span<SampleRow> sample_rows;
  /// The length of all the lists of likeliest tokens together.
  int top_count = 0;
  /// By chunk: whether the head ran without its masks, so that its result means nothing.
  std::vector<bool> dropped;
  std::vector<RowCopy> logits;
  std::vector<RowCopy> hidden_states;
  std::vector<RowCopy> draft_logits;
  Buffer routes;
  std::vector<ChunkRoutes> chunk_routes;
};

}  // namespace tailrace
