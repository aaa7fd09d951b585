#pragma once

#include <cstdint>
#include <vector>

#include "device/batch.h"
#include "device/speculation.h"
#include "engine/scheduler/transfer_plan.h"

namespace tailrace {

using RequestId = std::int64_t;

/// How far past a step's rows a learned drafter may write.
inline constexpr int kDrafterRows = kMaxDrafts + 1;

/// One request's part in a step: the tokens at positions `start` to `start + rows`.
struct Chunk {
  RequestId request = 0;
  std::int32_t start = 0;
  std::int32_t rows = 0;
  /// This many trailing rows go through the head. No position does so twice, even after a preemption.
  std::int32_t outputs = 0;
  /// The slot that receives the token drawn from the last row, or -1 if none is drawn.
  std::int32_t slot = -1;
  /// Where the blocks that cover positions 0 to `end()` start in `StepPlan::pages`.
  std::int32_t first_block = 0;
  /// Whether its tokens come from its slot. It then starts earlier by as many drafts as the step before rejects.
  bool resumes = false;
  /// This many trailing rows are drafts, and they draw too.
  std::int32_t drafts = 0;
  /// Whether its blocks reach kDrafterRows past its end, for a learned drafter.
  bool has_draft_pages = false;
  /// If it draws nothing, the token after it.
  std::int32_t next_token = 0;
  StateUse states = {};
  /// See `SequenceSpec::restart_length`.
  bool has_restarted = false;

  int end() const { return start + rows; }
  int blocks() const { return ceil_div(end() + (has_draft_pages ? kDrafterRows : 0), kPageTokens); }
  bool draws() const { return slot >= 0; }
  int draw_count() const { return draws() ? 1 + drafts : 0; }
};

/// A sequence's chance to have drafts, in a step in which all decode.
struct DraftOffer {
  RequestId request = 0;
  int length = 0;
  /// Its draws in the step ahead, if that has yet to end.
  int rows_ahead = 0;
  int most = 0;
  /// The answer.
  int drafts = 0;
};

/// A tile to encode ahead of a step's chunks, one of which is its request's.
struct PlannedTile {
  RequestId request = 0;
  /// Among the request's tiles.
  std::int32_t tile = 0;
  std::int32_t slot = 0;
};

/// What one step computes.
struct StepPlan {
  /// Those that decode come first. Only a step in which all do has drafts.
  std::vector<Chunk> chunks;
  /// One a row, in the order of the chunks: a token id, or 0 where the chunk resumes.
  std::vector<std::int32_t> tokens;
  /// One a row: the row of the device's image features that stands in for the token, or -1.
  std::vector<std::int32_t> image_rows;
  /// One a row, as in `BatchRow`.
  std::vector<std::int32_t> sees_ahead;
  /// As in `Batch`.
  std::vector<std::int32_t> pages;
  std::vector<PlannedTile> tiles;
  /// Whether a learned drafter makes the next drafts.
  bool runs_drafter = false;
  /// A plan without chunks may have some too.
  TransferPlan transfers;

  bool only_decodes() const { return chunks.back().rows == 1 + chunks.back().drafts; }
};

}  // namespace tailrace
