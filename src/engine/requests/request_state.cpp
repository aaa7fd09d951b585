#include "engine/requests/request_state.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <utility>

#include "base/sip_hash.h"
#include "device/batch.h"

namespace tailrace {
namespace {

// Below this a draw is greedy anyway, and dividing by the temperature could overflow.
constexpr double kLeastTemperature = 1e-6;

// A few gaps among the ids are cheapest as bans, and more as a mask.
constexpr std::size_t kMostBannedGaps = 32;

int token_count(const RequestContext& context) {
  return context.token_count > 0 ? context.token_count : context.vocabulary;
}

/// How many of the likeliest ids to list, so that `wanted` are tokens.
int top_count(int wanted, int room, const RequestContext& context) {
  if (wanted <= 0) return 0;
  return std::min({wanted + static_cast<int>(context.token_gaps.size()), room, token_count(context)});
}

TokenMask fixed_mask(const Request& request, const RequestContext& context) {
  const bool masks_gaps = context.token_gaps.size() > kMostBannedGaps;
  if (request.allowed_token_ids.empty() && !masks_gaps) return {};
  TokenMask mask(mask_words(context.vocabulary), request.allowed_token_ids.empty() ? ~0U : 0U);
  for (const std::int32_t token : request.allowed_token_ids) mask[token / 32] |= 1U << (token % 32);
  for (const std::int32_t token : context.token_gaps) mask[token / 32] &= ~(1U << (token % 32));
  return mask;
}

SampleRow drawing_row(const Request& request, const RequestContext& context) {
  return {.prompt_length = static_cast<std::int32_t>(request.prompt.size()),
          .seed = request.seed,
          .top_k = request.top_k < std::max(token_count(context), 2) ? request.top_k : 0,
          .temperature = request.temperature < kLeastTemperature ? 0 : static_cast<float>(request.temperature),
          .top_p = static_cast<float>(request.top_p),
          .min_p = static_cast<float>(request.min_p),
          .repetition_penalty = static_cast<float>(request.repetition_penalty),
          .presence_penalty = static_cast<float>(request.presence_penalty),
          .frequency_penalty = static_cast<float>(request.frequency_penalty),
          .top_count = top_count(request.logprobs, kMaxTopLogprobs, context),
          .token_count = context.token_count};
}

/// Leaves aside tokens that biases lower or penalties move. 0 if any logit may matter.
std::int32_t best_logits_read(const Request& request, const SampleRow& row, std::span<const LogitBias> biases) {
  const bool shows_logits =
      request.logprobs >= 0 || request.output_logits != OutputRows::none || request.processes_logits;
  const bool is_reordered = std::ranges::any_of(biases, [](const LogitBias& entry) { return entry.bias > 0; });
  if (shows_logits || is_reordered) return 0;
  return row.temperature == 0 ? 1 : row.top_k;
}

std::vector<LogitBias> merged_biases(const Request& request, std::span<const std::int32_t> also_banned) {
  constexpr float kBan = -std::numeric_limits<float>::infinity();
  std::map<std::int32_t, double> by_token = request.logit_bias;
  for (const std::int32_t token : request.bad_token_ids) by_token[token] = kBan;
  for (const std::int32_t token : also_banned) by_token[token] = kBan;
  std::vector<LogitBias> biases;
  biases.reserve(by_token.size());
  for (const auto& [token, bias] : by_token) {
    biases.push_back({token, bias < std::numeric_limits<float>::lowest() ? kBan : static_cast<float>(bias)});
  }
  return biases;
}

/// The chance for each of so many drafts that gives a step `length` tokens on average.
double chance_for_length(double length, int drafts) {
  double low = 0;
  double high = 1;
  while (high - low > 1e-6) {
    const double chance = (low + high) / 2;
    ((1 - std::pow(chance, drafts + 1)) / (1 - chance) < length ? low : high) = chance;
  }
  return low;
}

std::vector<std::string> page_contexts(const Request& request, const LoadedAdapter* adapter, float rope_log2_stretch) {
  // Every later page follows from the first, so the request's own traits need go only there.
  std::vector<std::string> contexts(1);
  append_bytes(contexts.front(), rope_log2_stretch);
  append_bytes(contexts.front(), adapter != nullptr ? adapter->number : 0);
  append_bytes(contexts.front(), request.cache_salt.size());
  contexts.front() += request.cache_salt;
  const auto context_at = [&](int position) -> std::string& {
    const std::size_t page = position / kPageTokens;
    contexts.resize(std::max(contexts.size(), page + 1));
    return contexts[page];
  };
  for (const ImageSpan& image : request.images) {
    // Negative, unlike an embedding's position. The image's later pages follow from this one.
    append_bytes(context_at(image.first_token), -1 - image.first_token);
    context_at(image.first_token) += image.picture->fingerprint();
    append_bytes(context_at(image.first_token), image.picture->tick().value_or(-1));
  }
  for (const EmbeddingSpan& span : request.embeddings) {
    const std::size_t row_bytes = span.width * sizeof(float);
    for (int row = 0; row < span.rows; ++row) {
      const int position = span.first_token + row;
      const auto* bytes = reinterpret_cast<const std::uint8_t*>(span.values->data()) + row * row_bytes;
      append_bytes(context_at(position), position);
      append_bytes(context_at(position), secret_hash({bytes, row_bytes}));
    }
  }
  return contexts;
}

}  // namespace

RequestState::RequestState(RequestId id, Request request, const RequestContext& context)
    : request_(std::move(request)), compute_type_(context.compute_type), forecast_(context.learned_drafts) {
  validate(request_, context);
  adapter_ = context.adapters->find(request_.adapter_name);
  update_.request_id = id;
  const int room = context.session_len - prompt_length();
  max_new_tokens_ = request_.max_new_tokens < 0 ? room : std::min(request_.max_new_tokens, room);
  rope_log2_stretch_ = context.rope.log2_stretch(prompt_length());
  sequence_ = {.tokens = request_.prompt,
               .max_new_tokens = max_new_tokens_,
               .prompt_outputs = request_.prompt_logprobs || request_.output_logits == OutputRows::all ||
                                 request_.output_hidden_states == OutputRows::all,
               .page_contexts = page_contexts(request_, adapter_.get(), rope_log2_stretch_),
               .caller = request_.caller,
               .early_draws = request_.stop_token_ids.empty() ? 0 : request_.min_new_tokens,
               .streams = request_.stream,
               .draws_on_host = request_.processes_logits};
  if (reads_logits()) tokens_ = request_.prompt;
  if (const int length = context.rope.restart_length(); prompt_length() <= length) {
    later_stretch_ = context.rope.log2_stretch(length + 1);
    sequence_.restart_length = length;
    sequence_.restarted_context = page_contexts(request_, adapter_.get(), later_stretch_).front();
  }
  if (!request_.images.empty()) add_images(context.images.value());
  fixed_mask_ = fixed_mask(request_, context);
  if (!fixed_mask_.empty()) masks_ = {fixed_mask_};
  if (request_.grammar) {
    has_grammar_ = true;
    set_masks({request_.grammar->mask()});
    grammar_ = std::make_shared<GrammarState>(GrammarState{std::move(request_.grammar)});
  }
  if (fixed_mask_.empty()) move_to_end(request_.bad_token_ids, std::vector(context.token_gaps));
  if (request_.prompt_logprobs) prompt_top_count_ = top_count(request_.prompt_top_logprobs, kPromptTopRoom, context);
  if (request_.logprobs > 0 || prompt_top_count_ > 0) token_gaps_ = context.token_gaps;
  drawing_row_ = drawing_row(request_, context);
  biases_ = merged_biases(request_, {});
  if (context.head_shortlist) drawing_row_.reads_best = best_logits_read(request_, drawing_row_, biases_);
  if (request_.min_new_tokens > 0) early_biases_ = merged_biases(request_, request_.stop_token_ids);
  std::ranges::sort(request_.stop_token_ids);
  if (request_.imposed_length > 0) {
    imposed_chance_ =
        chance_for_length(request_.imposed_length, context.learned_drafts > 0 ? context.learned_drafts : kMaxDrafts);
  }
}

void RequestState::add_images(const ImageLayout& layout) {
  positions_ = RopePositions(request_.images, layout);
  sequence_.images.rows.assign(prompt_length(), -1);
  sequence_.images.seen_whole = layout.seen_whole;
  int next_tile = 0;
  for (const auto& [first_token, picture] : request_.images) {
    const TileGrid grid = layout.grid_of(picture->width(), picture->height());
    const int first_tile = next_tile;
    layout.arrange(grid, first_tile, std::span(sequence_.images.rows).subspan(first_token, layout.rows(grid)));
    for (const PictureTile& tile : tiles_of(*picture, layout)) {
      std::string key = picture->fingerprint();
      append_bytes(key, next_tile - first_tile);
      const auto tiles = static_cast<int>(tile.grid.tiles());
      sequence_.images.tiles.push_back(
          {key + request_.cache_salt, tile.global ? grid.columns * grid.rows : tiles, tiles});
      tiles_.push_back(tile);
      next_tile += tiles;
    }
  }
}

SampleRow RequestState::sample_row(int position) const {
  if (draw_at(position) < 0) {
    return {.forced_token = position + 1 < prompt_length() ? request_.prompt[position + 1] : 0,
            .top_count = prompt_top_count_,
            .token_count = drawing_row_.token_count};
  }
  SampleRow row = drawing_row_;
  row.draw = draw_at(position);
  row.bias_count = static_cast<std::int32_t>(biases(position).size());
  if (row.reads_best > 0) row.reads_best += row.bias_count;  // Each token that a bias lowers lets one more in.
  return row;
}

std::span<const LogitBias> RequestState::biases(int position) const {
  if (draw_at(position) < 0) return {};
  return draw_at(position) < request_.min_new_tokens ? early_biases_ : biases_;
}

std::int32_t RequestState::replayed_at(int position) const {
  return request_.replayed_tokens[std::clamp(draw_at(position), 0, max_new_tokens_ - 1)];
}

int RequestState::imposed_at(int position) const {
  if (imposed_chance_ <= 0) return imposed_chance_ < 0 ? -1 : 0;
  // The exponential of minus a Gumbel variate is an exponential one, whose whole parts are geometric.
  const double wait =
      std::exp(-gumbel_noise(request_.seed, position, static_cast<std::int32_t>(id()))) / -std::log(imposed_chance_);
  return static_cast<int>(std::min<double>(wait, kMaxDrafts));
}

void RequestState::set_masks(std::vector<TokenMask> masks) {
  --masks_lacking_;
  masks_ = std::move(masks);
  for (TokenMask& mask : masks_) {
    for (std::size_t word = 0; word < fixed_mask_.size(); ++word) mask[word] &= fixed_mask_[word];
  }
}

void RequestState::expect_draws(int drafts) {
  ++masks_lacking_;
  masked_drafts_ = drafts;
}

std::vector<TokenLogprob> RequestState::without_gaps(std::span<const TokenLogprob> top, int count) const {
  std::vector<TokenLogprob> tokens(top.begin(), top.end());
  std::erase_if(tokens, [this](TokenLogprob entry) { return std::ranges::binary_search(token_gaps_, entry.token); });
  if (std::ssize(tokens) > count) tokens.resize(count);
  return tokens;
}

void RequestState::begin_chunk(int position, std::chrono::steady_clock::time_point time) {
  if (update_.begun) return;
  update_.begun = time;
  update_.cached_tokens = position;
}

void RequestState::record(int position, TokenLogprob chosen, std::span<const TokenLogprob> top,
                          std::span<const float> logits, const std::uint32_t* mask) {
  if (chosen.token < 0) {
    fail(position, chosen.token);
    return;
  }
  if (draw_at(position) < 0) {
    if (position + 1 == prompt_length()) {
      update_.finish_reason = FinishReason::length;
    } else if (request_.prompt_logprobs) {
      update_.prompt_logprobs.push_back(chosen.logprob);
      if (!top.empty()) update_.prompt_top_logprobs.push_back(without_gaps(top, request_.prompt_top_logprobs));
    }
    return;
  }
  if (request_.processes_logits) {
    update_.unprocessed_logits.assign(logits.begin(), logits.end());
    held_ = {position, update_.unprocessed_logits, chosen.logprob - logits[chosen.token], {top.begin(), top.end()}};
  } else if (gives_sampled_logprobs()) {
    const HostDraw draw = draw_on_host(draw_inputs(position, logits, mask), request_.logprobs, chosen.token);
    add_token(position, draw.chosen, draw.top);
  } else {
    add_token(position, chosen, top);
  }
}

DrawInputs RequestState::draw_inputs(int position, std::span<const float> logits, const std::uint32_t* mask) const {
  return {logits, sample_row(position), tokens_, biases(position), mask};
}

void RequestState::draw_from(std::span<const float> logits) {
  const HeldDraw held = std::exchange(held_, std::nullopt).value();
  if (logits.size() != held.logits.size() || std::ranges::any_of(logits, [](float each) { return std::isnan(each); })) {
    return update_.fail(ErrorCode::invalid_request, concat("logits_processors must give ", held.logits.size(),
                                                           " logits, and no NaN. Ban a token with minus infinity."));
  }
  const std::uint32_t* mask = masks_.empty() ? nullptr : masks_.front().data();
  const int top_count = gives_sampled_logprobs() ? request_.logprobs : 0;
  const HostDraw draw = draw_on_host(draw_inputs(held.position, logits, mask), top_count);
  const std::int32_t token = draw.chosen.token;
  if (token < 0) return fail(held.position, token);
  if (gives_sampled_logprobs()) return add_token(held.position, draw.chosen, draw.top);
  add_token(held.position, {token, held.logits[token] + held.offset}, held.top);
}

void RequestState::add_token(int position, TokenLogprob chosen, std::span<const TokenLogprob> top) {
  if (reads_logits()) tokens_.push_back(chosen.token);
  update_.token_ids.push_back(chosen.token);
  if (request_.logprobs >= 0) {
    update_.logprobs.push_back(chosen.logprob);
    update_.top_logprobs.push_back(without_gaps(top, request_.logprobs));
  }
  if (std::ranges::binary_search(request_.stop_token_ids, chosen.token)) {
    update_.finish_reason = FinishReason::stop;
  } else if (draw_at(position) + 1 == max_new_tokens_) {
    update_.finish_reason = FinishReason::length;
  }
}

Update RequestState::take_update() {
  Update taken = std::exchange(update_, {});
  update_.request_id = taken.request_id;
  update_.cached_tokens = taken.cached_tokens;
  update_.finish_reason = taken.finish_reason;
  update_.begun = taken.begun;
  return taken;
}

void RequestState::fail(int position, std::int32_t failure) {
  if (failure == kAllTokensBanned) {
    update_.fail(ErrorCode::invalid_request,
                 concat("Every token", has_grammar_ ? " that the grammar allows" : "",
                        request_.allowed_token_ids.empty() ? "" : " in allowed_token_ids",
                        " is banned, so none can be drawn. Ban fewer through bad_token_ids, logit_bias",
                        request_.processes_logits ? ", logits_processors" : "", " and min_new_tokens."));
    return;
  }
  update_.fail(ErrorCode::internal_error,
               concat("The model's logits after token ", position, " hold a NaN or an infinity. ",
                      compute_type_ == DType::f16
                          ? "Its values may overflow float16: try dtype='bfloat16', or check the weights for damage."
                          : "Check the weights for damage."));
}

}  // namespace tailrace
