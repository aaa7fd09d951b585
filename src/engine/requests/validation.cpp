#include "engine/requests/validation.h"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <string_view>

#include "base/text.h"
#include "engine/memory_plan.h"
#include "engine/options.h"

namespace tailrace {
namespace {

// Far beyond any use, and small enough that no logit overflows.
constexpr double kMaxAdjustment = 1e6;

void check_range(std::string_view name, double value, double least, double most) {
  if (value >= least && value <= most) return;
  throw InvalidArgumentError(
      concat(std::setprecision(10), name, " is ", value, ". Set it between ", least, " and ", most, "."));
}

void check_not_negative(std::string_view name, int value) {
  if (value < 0) throw InvalidArgumentError(concat(name, " is ", value, ". Set it to 0 or more."));
}

void check_token(std::string_view name, std::int32_t token, int vocabulary) {
  if (token >= 0 && token < vocabulary) return;
  throw InvalidArgumentError(concat(name, " holds the token id ", token, ", but the model's ids run from 0 to ",
                                    vocabulary - 1, ". Take ids from this model's own tokenizer."));
}

void check_lengths(const Request& request, const RequestContext& context) {
  const int session_len = context.session_len;
  if (request.prompt.empty()) throw InvalidArgumentError("The prompt is empty. Give it at least one token.");
  if (request.max_new_tokens != -1) check_not_negative("max_new_tokens", request.max_new_tokens);
  check_not_negative("min_new_tokens", request.min_new_tokens);
  const int longest = request.max_new_tokens == 0 ? session_len : session_len - 1;
  if (std::ssize(request.prompt) > longest) {
    throw ContextLengthError(concat("The prompt is too long: ", request.prompt.size(), " tokens > ", longest,
                                    " maximum, for a context length of ", session_len, ". Shorten it",
                                    session_len < context.context_limit ? ", or raise session_len." : "."));
  }
}

void check_sampling(const Request& request, int vocabulary) {
  check_range("temperature", request.temperature, 0, kMaxAdjustment);
  check_not_negative("top_k", request.top_k);
  check_range("top_p", request.top_p, 0, 1);
  check_range("min_p", request.min_p, 0, 1);
  check_range("repetition_penalty", request.repetition_penalty, 1 / kMaxAdjustment, kMaxAdjustment);
  check_range("presence_penalty", request.presence_penalty, -kMaxAdjustment, kMaxAdjustment);
  check_range("frequency_penalty", request.frequency_penalty, -kMaxAdjustment, kMaxAdjustment);
  if (request.logprobs != -1) check_range("logprobs", request.logprobs, 0, kMaxTopLogprobs);
  check_range("prompt_logprobs", request.prompt_top_logprobs, 0, kMaxPromptTopLogprobs);
  for (const std::int32_t token : request.allowed_token_ids) check_token("allowed_token_ids", token, vocabulary);
  for (const std::int32_t token : request.stop_token_ids) check_token("stop_token_ids", token, vocabulary);
  for (const std::int32_t token : request.bad_token_ids) check_token("bad_token_ids", token, vocabulary);
  for (const auto& [token, bias] : request.logit_bias) {
    check_token("logit_bias", token, vocabulary);
    if (!(bias <= kMaxAdjustment)) check_range(concat("logit_bias[", token, "]"), bias, -HUGE_VAL, kMaxAdjustment);
  }
}

void check_hooks(const Request& request, int vocabulary) {
  for (const std::int32_t token : request.replayed_tokens) check_token("replayed_tokens", token, vocabulary);
  if (const auto count = static_cast<double>(request.replayed_tokens.size()); count > 0) {
    check_range("With replayed_tokens, max_new_tokens", request.max_new_tokens, 1, count);
  }
  if (request.imposed_length != 0) check_range("imposed_length", request.imposed_length, 1, kMaxDrafts + 1);
}

/// Marks the tokens that some rows stand in for. `refuse` throws, with the end of a sentence about those rows.
void cover(std::vector<bool>& covered, int first_token, std::int64_t rows, const auto& refuse) {
  if (first_token < 0 || first_token + rows > std::ssize(covered)) {
    refuse(" lie outside the prompt of ", covered.size(), " tokens. Give each a token to stand in for.");
  }
  for (int token = first_token; token < first_token + rows; ++token) {
    if (covered[token]) refuse(" overlap others at token ", token, ". Give each token one at most.");
    covered[token] = true;
  }
}

/// A long video takes more positions than tokens, and RoPE's floats must still tell them apart.
void check_ticks(std::vector<ImageSpan> images, const ImageLayout& layout, int session_len) {
  std::ranges::sort(images, {}, &ImageSpan::first_token);
  std::int64_t positions = session_len;
  for (std::size_t index = 0; index < images.size(); ++index) {
    const auto& [first_token, picture] = images[index];
    const std::optional<int> tick = picture->tick();
    if (!tick) continue;
    const Picture* before = index > 0 ? images[index - 1].picture.get() : nullptr;
    if (!layout.uses_m_rope || before == nullptr || before->width() != picture->width() ||
        before->height() != picture->height() || before->tick().value_or(0) > *tick ||
        images[index - 1].first_token + layout.rows(layout.grid_of(before->width(), before->height())) != first_token) {
      throw InvalidArgumentError(concat("The picture at token ", first_token,
                                        " has a tick. Put it right after one of "
                                        "its size whose tick is no later, in a model that takes video."));
    }
    positions += *tick - before->tick().value_or(0);
    if (positions > kMaxSessionLength) {
      throw InvalidArgumentError(concat("The videos last so long that the prompt could pass position ",
                                        kMaxSessionLength, ". Send shorter ones, or fewer."));
    }
  }
}

void check_images(const Request& request, const RequestContext& context, std::vector<bool>& covered) {
  if (request.images.empty()) return;
  if (!context.images) {
    throw InvalidArgumentError(
        "The request has an image, but the model was loaded without a vision tower. Send text alone, or load a vision "
        "model without language_model_only.");
  }
  const ImageLayout& layout = *context.images;
  for (const ImageSpan& image : request.images) {
    const int width = image.picture->width();
    const int height = image.picture->height();
    if (width % layout.tile_size != 0 || height % layout.tile_size != 0) {
      throw InvalidArgumentError(concat("A picture is ", width, " x ", height,
                                        " pixels. Resize or pad it to whole tiles of ", layout.tile_size, " x ",
                                        layout.tile_size, "."));
    }
    if (const int frames = image.picture->frames(); frames != 1 && frames != layout.frames) {
      throw InvalidArgumentError(concat("A picture has ", frames, " frames. Give it the model's ", layout.frames, "."));
    }
    const TileGrid grid = layout.grid_of(width, height);
    if ((layout.whole || layout.adds_global_tile(grid)) && grid.tiles() > context.picture_area) {
      throw InvalidArgumentError(concat(
          "An image has ", grid.columns, " x ", grid.rows, " = ", grid.tiles(),
          " tiles, but the memory set aside for one image holds ", context.picture_area,
          layout.whole ? concat(". Lower max_pixels to ",
                                std::int64_t{context.picture_area} * layout.tile_size * layout.tile_size, " or less.")
                       : ". Lower max_dynamic_patch to that or less."));
    }
    if (layout.longest_side > 0 && std::max(grid.columns, grid.rows) > layout.longest_side) {
      throw InvalidArgumentError(concat("A picture is ", width, " x ", height,
                                        " pixels, but the model has positions for sides of ",
                                        std::int64_t{layout.longest_side} * layout.tile_size, " at most. Shrink it."));
    }
    if (const std::int64_t rows = layout.rows_seen_together(grid); rows > context.prompt_rows) {
      throw InvalidArgumentError(concat("An image has ", rows, " tokens that see each other, but one step takes ",
                                        context.prompt_rows, " at most. Raise max_prefill_token_num to ", rows,
                                        layout.whole ? ", or lower the image's max_soft_tokens." : "."));
    }
    cover(covered, image.first_token, layout.rows(grid), [&](const auto&... fault) {
      throw InvalidArgumentError(
          concat("The ", layout.rows(grid), " image rows from token ", image.first_token, fault...));
    });
  }
  check_ticks(request.images, layout, context.session_len);
}

void check_embeddings(const Request& request, int hidden_size, std::vector<bool>& covered) {
  for (const EmbeddingSpan& span : request.embeddings) {
    const auto refuse = [&](const auto&... fault) {
      throw InvalidArgumentError(concat("The ", span.rows, " embeddings from token ", span.first_token, fault...));
    };
    if (span.width != hidden_size)
      refuse(" have width ", span.width, ". Give rows of the model's width, ", hidden_size, ".");
    cover(covered, span.first_token, span.rows, refuse);
    if (!std::ranges::all_of(*span.values, [](float value) { return std::isfinite(value); })) {
      refuse(" hold a NaN or an infinity. Give finite values.");
    }
  }
}

void check_output_size(const Request& request, const RequestContext& context) {
  const auto prompt_rows = static_cast<int>(request.prompt.size());
  const int room = context.session_len - prompt_rows;
  const int reply_rows = request.max_new_tokens < 0 ? room : std::min(request.max_new_tokens, room);
  const auto rows = [&](OutputRows wanted) {
    return wanted == OutputRows::none ? 0.0 : reply_rows + (wanted == OutputRows::all ? prompt_rows : 0);
  };
  const double bytes = sizeof(float) * (rows(request.output_logits) * context.vocabulary +
                                        rows(request.output_hidden_states) * context.hidden_size);
  // The rows are copied once as their array grows.
  const double most = static_cast<double>(context.host_bytes) / 2;
  if (bytes <= most) return;
  throw InvalidArgumentError(
      concat("The logits or hidden states of ", prompt_rows, " prompt tokens and ", reply_rows, " new ones take ",
             describe_bytes(bytes), ", and this machine has room for ", describe_bytes(most),
             ". Lower max_new_tokens, shorten the prompt, or ask for 'generation' in place of 'all'."));
}

}  // namespace

void validate(const Request& request, const RequestContext& context) {
  if (!request.problem.empty()) throw InvalidArgumentError(request.problem);
  check_lengths(request, context);
  for (const std::int32_t token : request.prompt) check_token("The prompt", token, context.vocabulary);
  check_sampling(request, context.vocabulary);
  check_hooks(request, context.vocabulary);
  std::vector<bool> covered(request.prompt.size());
  check_embeddings(request, context.hidden_size, covered);
  check_images(request, context, covered);
  check_output_size(request, context);
  if (request.routed_experts && !context.logs_routes) {
    throw InvalidArgumentError(context.has_experts
                                   ? "return_routed_experts is set, but the engine keeps none. Start it with "
                                     "enable_return_routed_experts=True, or --enable-return-routed-experts."
                                   : "return_routed_experts is set, but this model has no experts. Leave it unset.");
  }
  if (request.grammar && std::ssize(request.grammar->mask()) != mask_words(context.vocabulary)) {
    throw InvalidArgumentError("The grammar was compiled for another vocabulary. Compile it for this model's.");
  }
}

}  // namespace tailrace
