#pragma once

#include <algorithm>
#include <chrono>
#include <optional>
#include <span>
#include <vector>

#include "device/sampling.h"
#include "engine/requests/host_draw.h"
#include "engine/requests/mask_workers.h"
#include "engine/requests/request.h"
#include "engine/requests/rope_positions.h"
#include "engine/requests/validation.h"
#include "engine/scheduler/scheduler.h"
#include "engine/speculation/forecast.h"
#include "layers/vision/image_encoder.h"

namespace tailrace {

/// An accepted request: how to sample each of its positions, and what has come of them.
/// The row at position p predicts the token at p + 1.
class RequestState {
 public:
  /// Throws what `validate` does.
  RequestState(RequestId id, Request request, const RequestContext& context);

  RequestId id() const { return update_.request_id; }
  const Request& spec() const { return request_; }
  float rope_log2_stretch(const Chunk& chunk) const {
    return chunk.has_restarted ? later_stretch_ : rope_log2_stretch_;
  }
  /// As in `BatchRow`.
  int adapter() const { return adapter_ ? kFirstLora + adapter_->slot : -1; }
  const RopePositions& positions() const { return positions_; }
  /// Indexed as the sequence's are.
  const PictureTile& tile(int index) const { return tiles_[index]; }
  /// Call it once.
  SequenceSpec take_sequence() { return std::move(sequence_); }

  /// Lacks what depends on the step: the sequence, its later rows and where the ranges start.
  SampleRow sample_row(int position) const;
  std::span<const LogitBias> biases(int position) const;
  /// For `SlotUse`: the replayed token that a position draws, and how many drafts are imposed on a step that starts
  /// there.
  std::int32_t replayed_at(int position) const;
  int imposed_at(int position) const;

  /// How many masks so many draws of one step have.
  int mask_count(int draws) const { return masks_.empty() ? 0 : has_grammar_ ? draws : std::min(draws, 1); }
  /// For the next step's draws. Those of its later drafts may be missing.
  const std::vector<TokenMask>& masks() const { return masks_; }
  void set_masks(std::vector<TokenMask> masks);
  /// Notes that a step with so many drafts is to draw, or that the last one is not after all.
  void expect_draws(int drafts);
  void withdraw_draws() { --masks_lacking_; }
  /// Whether that step's masks have yet to be set.
  bool lacks_masks() const { return has_grammar_ && masks_lacking_ > 0; }
  /// The drafts of that step, or of a step that is to come, for which masks are asked.
  int& masked_drafts() { return masked_drafts_; }
  /// Those whose routed experts its updates have had.
  int& routed_tokens() { return routed_tokens_; }
  DraftForecast& forecast() { return forecast_; }
  /// Null without a grammar.
  std::shared_ptr<GrammarState>& grammar() { return grammar_; }

  /// Notes where and when a chunk began; the first to do so tells how much the cache supplied.
  void begin_chunk(int position, std::chrono::steady_clock::time_point time);
  /// Whether `record` needs each draw's logits.
  bool reads_logits() const { return request_.processes_logits || gives_sampled_logprobs(); }
  /// Takes in a position's result. `mask` is the draw's, or null.
  void record(int position, TokenLogprob chosen, std::span<const TokenLogprob> top, std::span<const float> logits,
              const std::uint32_t* mask);
  /// Whether its last draw was put aside, until the caller has processed the logits.
  bool awaits_logits() const { return held_.has_value(); }
  /// Makes that draw anew from these. The update then has its token, or the request has failed.
  void draw_from(std::span<const float> logits);

  /// What has come since the last `take_update`.
  Update& update() { return update_; }
  Update take_update();
  /// Stays set after the last update is taken.
  bool finished() const { return update_.finish_reason != FinishReason::none; }

 private:
  /// A draw of the device's, which the processed logits overrule.
  struct HeldDraw {
    int position = 0;
    std::vector<float> logits;
    /// What takes a logit to its log-probability.
    float offset = 0;
    std::vector<TokenLogprob> top;
  };

  bool gives_sampled_logprobs() const { return request_.sampled_logprobs && request_.logprobs >= 0; }
  DrawInputs draw_inputs(int position, std::span<const float> logits, const std::uint32_t* mask) const;
  void add_token(int position, TokenLogprob chosen, std::span<const TokenLogprob> top);
  int prompt_length() const { return static_cast<int>(request_.prompt.size()); }
  /// How many tokens are drawn before this position's; negative if it draws none.
  int draw_at(int position) const { return max_new_tokens_ == 0 ? -1 : position - (prompt_length() - 1); }
  void add_images(const ImageLayout& layout);
  std::vector<TokenLogprob> without_gaps(std::span<const TokenLogprob> top, int count) const;
  void fail(int position, std::int32_t failure);

  Request request_;
  DType compute_type_;
  int max_new_tokens_ = 0;
  float rope_log2_stretch_ = 0;
  float later_stretch_ = 0;
  std::shared_ptr<const LoadedAdapter> adapter_;
  RopePositions positions_;
  SequenceSpec sequence_;
  std::vector<PictureTile> tiles_;
  SampleRow drawing_row_;
  std::vector<LogitBias> biases_;
  /// In force until `min_new_tokens` are out.
  std::vector<LogitBias> early_biases_;
  /// Empty, or what every draw is kept to.
  TokenMask fixed_mask_;
  std::vector<TokenMask> masks_;
  std::shared_ptr<GrammarState> grammar_;
  bool has_grammar_ = false;
  int masks_lacking_ = 0;
  int masked_drafts_ = 0;
  int routed_tokens_ = 0;
  DraftForecast forecast_;
  /// That a draft counts as right, or negative if it must be.
  double imposed_chance_ = -1;
  /// Kept only if the request lists likeliest tokens.
  std::vector<std::int32_t> token_gaps_;
  int prompt_top_count_ = 0;
  /// The whole sequence, if `reads_logits`.
  std::vector<std::int32_t> tokens_;
  std::optional<HeldDraw> held_;
  Update update_;
};

}  // namespace tailrace
