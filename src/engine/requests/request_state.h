#pragma once

#include <chrono>
#include <span>
#include <vector>

#include "device/sampling.h"
#include "engine/requests/mask_workers.h"
#include "engine/requests/request.h"
#include "engine/requests/rope_positions.h"
#include "engine/requests/validation.h"
#include "engine/scheduler/scheduler.h"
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
  float rope_log2_stretch() const { return rope_log2_stretch_; }
  /// As in `BatchRow`.
  int adapter() const { return adapter_; }
  const RopePositions& positions() const { return positions_; }
  /// Indexed as the sequence's are.
  const PictureTile& tile(int index) const { return tiles_[index]; }
  /// Call it once.
  SequenceSpec take_sequence() { return std::move(sequence_); }

  /// Lacks what depends on the step: the sequence, the slot and where the ranges start.
  SampleRow sample_row(int position) const;
  std::span<const LogitBias> biases(int position) const;
  /// Empty unless the position draws under a mask.
  std::span<const std::uint32_t> mask(int position) const;
  /// Whether the position draws, and its mask has yet to be set.
  bool lacks_mask(int position) const { return has_grammar_ && draw_at(position) >= masks_set_; }
  /// For the grammar's next draw.
  void set_mask(TokenMask mask);
  /// Null without a grammar.
  std::shared_ptr<GrammarState>& grammar() { return grammar_; }

  /// Notes where and when a chunk began; the first to do so tells how much the cache supplied.
  void begin_chunk(int position, std::chrono::steady_clock::time_point time);
  /// Takes in a position's result.
  void record(int position, TokenLogprob chosen, std::span<const TokenLogprob> top);

  /// What has come since the last `take_update`.
  Update& update() { return update_; }
  Update take_update();
  /// Stays set after the last update is taken.
  bool finished() const { return update_.finish_reason != FinishReason::none; }

 private:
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
  int adapter_ = -1;
  RopePositions positions_;
  SequenceSpec sequence_;
  std::vector<PictureTile> tiles_;
  SampleRow drawing_row_;
  std::vector<LogitBias> biases_;
  /// In force until `min_new_tokens` are out.
  std::vector<LogitBias> early_biases_;
  /// Empty, or what every draw is kept to.
  TokenMask fixed_mask_;
  TokenMask mask_;
  std::shared_ptr<GrammarState> grammar_;
  bool has_grammar_ = false;
  int masks_set_ = 0;
  /// Kept only if the request lists likeliest tokens.
  std::vector<std::int32_t> token_gaps_;
  int prompt_top_count_ = 0;
  Update update_;
};

}  // namespace tailrace
