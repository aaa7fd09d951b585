#pragma once

#include <array>
#include <memory>
#include <optional>
#include <span>

#include "engine/pooling/text_queue.h"
#include "layers/decoder.h"
#include "layers/encoder/pooling_head.h"
#include "layers/encoder/text_encoder.h"
#include "models/pooling/pooling_model.h"

namespace tailrace {

/// A whole encoder, or one rank's shard of a decoder, with all that its steps use.
/// Set-up: construct, plan, load the weights, `allocate`. Only the last needs hardware.
class PoolingRank {
 public:
  /// The most steps that may have been launched and not collected.
  static constexpr int kSlots = 2;

  /// Lists its weights in `weights`. The device and the communicator outlive it.
  PoolingRank(const PoolingModel& model, const PoolingRecipe& recipe, const DeviceSizes& device,
              const Communicator& communicator, WeightList& weights);
  PoolingRank(const PoolingRank&) = delete;
  PoolingRank& operator=(const PoolingRank&) = delete;
  ~PoolingRank();

  const DeviceSizes& device() const { return device_; }
  bool has_states() const { return decoder_ && decoder_->state_layout().layers > 0; }
  std::size_t weight_bytes() const { return weight_bytes_; }
  std::size_t step_bytes(const PoolingLimits& limits) const;
  void allocate(const Placement& placement, const PoolingLimits& limits);

  void launch(const PoolingStep& step);
  /// Waits for the oldest step. Its vectors last until the next launch; a decoder's ranks above 0 have none.
  const float* collect();

 private:
  /// A step's inputs, which have the same layout on the host and on the device.
  struct Inputs {
    BatchRow* rows;
    BatchSequence* sequences;
    PackedText* texts;
    TextTile* tiles;

    Inputs(Arena& arena, int row_count, int text_count);
  };

  struct Buffers {
    std::byte* inputs;
    std::int32_t* pages;
    std::byte* states;
    Arena encoder;
    Arena head;
  };

  struct Slot {
    Buffer inputs;
    Buffer vectors;
    std::unique_ptr<Fence> fence;
  };

  static std::size_t input_bytes(const PoolingLimits& limits);
  Needs needs(const PoolingLimits& limits) const;
  int page_tables() const;
  Buffers carve(Arena& arena, const PoolingLimits& limits) const;
  /// Returns its counts, with no pointers.
  PackedTexts stage(const PoolingStep& step, const Inputs& inputs) const;
  void stage_rows(std::span<const std::int32_t> tokens, int text, BatchRow* rows) const;

  const DeviceSizes& device_;
  const Communicator& communicator_;
  int vocabulary_;
  int unpooled_token_;
  /// As in `EncoderSpec`.
  int padding_token_ = -1;
  bool has_types_ = false;
  RopeSettings rope_;
  std::optional<TextEncoder> encoder_;
  std::optional<Decoder> decoder_;
  std::optional<PoolingHead> head_;
  std::size_t weight_bytes_ = 0;

  Placement placement_;
  Buffer memory_;
  Buffers buffers_{};
  std::unique_ptr<KvCache> cache_;
  std::vector<std::int32_t> pages_;
  std::array<Slot, kSlots> slots_;
  std::size_t launched_ = 0;
  std::size_t collected_ = 0;
};

}  // namespace tailrace
