#include "engine/request.h"

#include <utility>

namespace tailrace {

void Update::fail(ErrorCode code, std::string message) {
  finish_reason = FinishReason::error;
  error = code;
  error_message = std::move(message);
}

void Update::extend(Update&& later) {
  move_to_end(token_ids, std::move(later.token_ids));
  move_to_end(logprobs, std::move(later.logprobs));
  move_to_end(top_logprobs, std::move(later.top_logprobs));
  move_to_end(prompt_logprobs, std::move(later.prompt_logprobs));
  move_to_end(prompt_likeliest, std::move(later.prompt_likeliest));
  move_to_end(logits, std::move(later.logits));
  move_to_end(hidden_states, std::move(later.hidden_states));
  cached_tokens = later.cached_tokens;
  running_seconds = later.running_seconds;
  finish_reason = later.finish_reason;
  error = later.error;
  error_message = std::move(later.error_message);
}

}  // namespace tailrace
