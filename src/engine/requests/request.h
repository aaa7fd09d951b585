#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/arithmetic.h"
#include "device/sampling.h"
#include "engine/scheduler/step_plan.h"
#include "layers/vision/picture.h"
#include "tailrace/options.h"

namespace tailrace {

/// The positions whose logits or hidden states come back: those that tokens are drawn from, or the prompt's too.
enum class OutputRows : std::uint8_t { none, generation, all };

/// Rows that stand in for the embeddings of a run of the prompt's tokens.
struct EmbeddingSpan {
  int first_token = 0;
  int rows = 0;
  int width = 0;
  std::shared_ptr<const std::vector<float>> values;
};

/// A picture whose rows, as the model's `ImageLayout` gives them, stand in for a run of the prompt's tokens.
struct ImageSpan {
  int first_token = 0;
  std::shared_ptr<const Picture> picture;
};

/// The tokens that a draw may choose, as a row of `Sampling::masks`.
using TokenMask = std::vector<std::uint32_t>;
constexpr int mask_words(int vocabulary) { return ceil_div(vocabulary, 32); }

/// A place in a grammar. Any thread may call the const functions while nothing advances it.
class Grammar {
 public:
  virtual ~Grammar() = default;
  /// For the next draw.
  virtual const TokenMask& mask() const = 0;
  virtual std::unique_ptr<Grammar> fork() const = 0;
  /// Returns whether anything may follow the token. What it throws ends its request alone.
  virtual bool advance(std::int32_t token) = 0;
  /// The same for a token that another is known to follow, which need not make a mask.
  virtual void pass(std::int32_t token) { advance(token); }
};

/// The most of the likeliest tokens that a request may ask for in each place of its prompt.
inline constexpr int kMaxPromptTopLogprobs = 20;
/// The device lists more than were asked for where some may be ids with no token.
inline constexpr int kPromptTopRoom = 32;

/// With `max_new_tokens` 0, only the prompt is run.
struct Request : GenerationOptions {
  std::vector<std::int32_t> prompt;
  /// -1: none. N: the chosen token's and the best N.
  int logprobs = -1;
  /// Whether those are of the distribution that was drawn from, which the host then works out from the logits.
  bool sampled_logprobs = false;
  /// Whether each draw waits for `Engine::supply_logits` to answer an update's `unprocessed_logits`.
  bool processes_logits = false;
  bool prompt_logprobs = false;
  /// With `prompt_logprobs`: the best N in each place too.
  int prompt_top_logprobs = 0;
  OutputRows output_logits = OutputRows::none;
  OutputRows output_hidden_states = OutputRows::none;
  bool routed_experts = false;
  /// False: one update, at the end.
  bool stream = false;
  /// Null, or where the reply starts in a grammar. The engine follows a fork of it, on other threads than the loop's.
  std::shared_ptr<const Grammar> grammar;
  /// Requests share cached pages only under equal salts.
  std::string cache_salt;
  /// Callers take turns. 0: one caller for the requests that are submitted together.
  std::uint64_t caller = 0;
  std::vector<EmbeddingSpan> embeddings;
  std::vector<ImageSpan> images;
  // These three are for tests and benchmarks.
  /// If not empty, the model does all its work, but each draw gives the next of these.
  std::vector<std::int32_t> replayed_tokens;
  /// From 1 up, drafts count as right with the odds that would give a step this many tokens, were all verified.
  double imposed_length = 0;
  /// Whether its updates have a learned drafter's proposals and logits.
  bool trace_drafts = false;
  /// If not empty, the request fails with this message: a front end met a value that these fields cannot hold.
  std::string problem;
};

/// `complete`: the grammar allows nothing more. Unlike with `stop`, the last token is part of the reply.
enum class FinishReason : std::uint8_t { none, stop, length, abort, error, complete };

enum class ErrorCode : std::uint8_t {
  none,
  invalid_request,
  context_length_exceeded,
  internal_error,
  engine_unavailable,
};

/// What a request has gained since its last update.
struct Update {
  RequestId request_id = 0;
  /// A stop token is included, as the last.
  std::vector<std::int32_t> token_ids;
  std::vector<float> logprobs;
  std::vector<std::vector<TokenLogprob>> top_logprobs;
  /// Of each prompt token after the first.
  std::vector<float> prompt_logprobs;
  /// One list for each of those places, if the request asks for any.
  std::vector<std::vector<TokenLogprob>> prompt_top_logprobs;
  /// Rows as wide as the vocabulary.
  std::vector<float> logits;
  /// Empty, or the row for the token after `token_ids`, for which the request now waits.
  std::vector<float> unprocessed_logits;
  /// Rows as wide as the model.
  std::vector<float> hidden_states;
  /// An entry of the model's `RouteShape` for each token that has been run, from the prompt's first on.
  std::vector<std::uint16_t> routed_experts;
  /// The sequence's length when each of a drafter's proposals was made, and its drafts.
  std::vector<std::pair<int, std::vector<std::int32_t>>> proposals;
  /// A row for each of those drafts.
  std::vector<float> draft_logits;
  int cached_tokens = 0;
  /// When the request left the queue, and the device began its first step.
  std::optional<std::chrono::steady_clock::time_point> begun;
  FinishReason finish_reason = FinishReason::none;
  ErrorCode error = ErrorCode::none;
  std::string error_message;

  void fail(ErrorCode code, std::string message);
  /// Takes in the same request's next update.
  void extend(Update&& later);
  /// The entries in its lists of likeliest tokens.
  std::size_t listed() const;
  /// Gives up its first places, with lists of about that many entries, as an update that is not the last.
  Update split(std::size_t entries);
};

/// Moves all of `more` to the end of `values`.
template <typename Value>
void move_to_end(std::vector<Value>& values, std::vector<Value>&& more) {
  if (values.empty()) {
    values = std::move(more);
  } else {
    values.insert(values.end(), std::make_move_iterator(more.begin()), std::make_move_iterator(more.end()));
  }
}

}  // namespace tailrace
