#include "engine/requests/request.h"

#include <algorithm>
#include <utility>

namespace tailrace {
namespace {

using Lists = std::vector<std::vector<TokenLogprob>>;

/// The lists of one request are all as long, but for ids with no token.
std::size_t list_length(const Lists& lists) { return lists.empty() ? 0 : lists.front().size(); }

std::size_t places_within(const Lists& lists, std::size_t entries) {
  return std::max<std::size_t>(entries / std::max<std::size_t>(list_length(lists), 1), 1);
}

template <typename Value>
std::vector<Value> take_first(std::vector<Value>& values, std::size_t count) {
  const auto end = values.begin() + static_cast<std::ptrdiff_t>(std::min(count, values.size()));
  std::vector<Value> first(std::make_move_iterator(values.begin()), std::make_move_iterator(end));
  values.erase(values.begin(), end);
  return first;
}

}  // namespace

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
  move_to_end(prompt_top_logprobs, std::move(later.prompt_top_logprobs));
  move_to_end(logits, std::move(later.logits));
  unprocessed_logits = std::move(later.unprocessed_logits);
  move_to_end(hidden_states, std::move(later.hidden_states));
  move_to_end(routed_experts, std::move(later.routed_experts));
  move_to_end(proposals, std::move(later.proposals));
  move_to_end(draft_logits, std::move(later.draft_logits));
  cached_tokens = later.cached_tokens;
  begun = later.begun;
  finish_reason = later.finish_reason;
  error = later.error;
  error_message = std::move(later.error_message);
}

std::size_t Update::listed() const {
  return top_logprobs.size() * list_length(top_logprobs) +
         prompt_top_logprobs.size() * list_length(prompt_top_logprobs);
}

Update Update::split(std::size_t entries) {
  Update first;
  first.request_id = request_id;
  first.cached_tokens = cached_tokens;
  first.begun = begun;
  // A stop string may end the reply within these tokens.
  first.routed_experts = std::exchange(routed_experts, {});
  if (!prompt_top_logprobs.empty()) {
    const std::size_t places = places_within(prompt_top_logprobs, entries);
    first.prompt_logprobs = take_first(prompt_logprobs, places);
    first.prompt_top_logprobs = take_first(prompt_top_logprobs, places);
  } else if (!token_ids.empty()) {
    // A stop token must stay with the finish reason.
    const std::size_t places = std::min(places_within(top_logprobs, entries), token_ids.size() - 1);
    first.prompt_logprobs = std::exchange(prompt_logprobs, {});
    first.token_ids = take_first(token_ids, places);
    first.logprobs = take_first(logprobs, places);
    first.top_logprobs = take_first(top_logprobs, places);
  }
  return first;
}

}  // namespace tailrace
