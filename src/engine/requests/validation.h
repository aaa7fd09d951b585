#pragma once

#include <cstddef>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "base/dtype.h"
#include "base/error.h"
#include "engine/requests/adapter_table.h"
#include "engine/requests/request.h"
#include "layers/rope.h"
#include "layers/vision/image_layout.h"

namespace tailrace {

/// What a request must know of the engine that runs it.
struct RequestContext {
  int vocabulary = 0;
  int hidden_size = 0;
  int session_len = 0;
  /// The machine's memory, which bounds the logits that a request may ask for.
  std::size_t host_bytes = 0;
  DType compute_type = DType::f16;
  RopeSettings rope{};
  /// Empty if the model takes no images.
  std::optional<ImageLayout> images{};
  /// As in `TileLimits`.
  int picture_area = 0;
  /// As in `SchedulerLimits`.
  int prompt_rows = std::numeric_limits<int>::max();
  /// The model's own, up to which it is sound to raise `session_len`.
  int context_limit = 0;
  bool head_shortlist = true;
  /// Ids from here on have no token. 0: there are none such.
  int token_count = 0;
  /// The ids below those that have no token either, in order.
  std::vector<std::int32_t> token_gaps{};
  /// How many drafts a learned drafter makes at a time, or 0 without one.
  int learned_drafts = 0;
  bool has_experts = false;
  bool logs_routes = false;
  std::shared_ptr<AdapterTable> adapters = std::make_shared<AdapterTable>();
};

class ContextLengthError : public InvalidArgumentError {
 public:
  using InvalidArgumentError::InvalidArgumentError;
};

/// Throws ContextLengthError for a prompt too long, and InvalidArgumentError for any other fault.
void validate(const Request& request, const RequestContext& context);

}  // namespace tailrace
