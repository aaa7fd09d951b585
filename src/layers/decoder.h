#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "device/communicator.h"
#include "device/device.h"
#include "layers/attention.h"
#include "layers/decoder_spec.h"
#include "layers/mlp.h"
#include "layers/rope_table.h"

namespace tailrace {

class Experts;
class Loras;

/// The most rows in a batch, and in one call of `logits` or `hidden_states`.
struct DecoderLimits {
  int rows = 0;
  int logit_rows = 0;
};

/// One rank's part of a decoder-only transformer.
///
/// Set-up: construct, plan memory, `WeightLoader::load`, `Device::reserve`, `allocate`. After that, `forward`, `logits`
/// and `hidden_states` call nothing but ops and the communicator, on buffers that never move, so they can be replayed.
class Decoder {
 public:
  /// Hands the rank's part of the whole `spec` to `loader`, and allocates nothing.
  Decoder(const DecoderSpec& spec, const Placement& placement, WeightLoader& loader);

  /// A rank may have no heads.
  const AttentionShape& attention_shape() const { return attention_shape_; }
  std::vector<MatrixUse> matrix_uses(const DecoderLimits& limits) const;
  CommunicatorLimits communicator_limits(const DecoderLimits& limits) const;
  /// What `allocate` takes.
  std::size_t activation_bytes(const DecoderLimits& limits) const;

  void allocate(const DecoderLimits& limits);

  /// Runs every layer on the batch, which extends `cache`; that is null on a rank with no heads.
  /// `image_rows` holds all the rows that name the image adapter. Only rank 0's batch has embeddings.
  /// `read_rows`, in host memory, promises that no others will be read afterwards.
  /// `has_lora_rows` is what `names_a_lora` says of the batch's rows.
  void forward(const Batch& batch, KvCache* cache, RowSpan image_rows = {},
               std::optional<std::span<const std::int32_t>> read_rows = {}, bool has_lora_rows = false);
  /// Whether any of `rows`, in host memory, has one of the caller's adapters.
  bool names_a_lora(std::span<const BatchRow> rows) const;

  // These two read `count` rows of the last `forward`, at most `logit_rows`; `row_indices` is device memory. Call them
  // again for further chunks. A result is f32 device memory, which only the next call of the same function overwrites.

  /// [count, vocabulary]. Every rank must ask for the same. `samples` is as in `LinearOptions`.
  Rows logits(const std::int32_t* row_indices, int count, const SampleRow* samples = nullptr,
              const std::uint32_t* masks = nullptr);
  /// [count, width], after the final norm.
  Rows hidden_states(const std::int32_t* row_indices, int count);

 private:
  struct Layer {
    std::optional<Attention> attention;
    std::optional<Mlp> mlp;
  };

  struct Activations {
    Rows residual;
    Rows qkv;
    Rows attended;
    Rows gated;
    Rows gathered;
    Rows hidden_states;
    Rows logits;
    Rows own_logits;
    Rows rope_table;
    Rows reduced;
    Rows addend;
    Rows up_addend;

    std::array<Rows*, 12> all() {
      return {&residual, &qkv,        &attended,   &gated,   &gathered, &hidden_states,
              &logits,   &own_logits, &rope_table, &reduced, &addend,   &up_addend};
    }
  };

  Decoder(const Placement& placement, const DecoderSpec& part, WeightLoader& loader);

  void sum_terms(const Rows& residual, bool has_term) const;
  Activations unplaced_activations(const DecoderLimits& limits) const;
  AdapterStep adapter_step(const Batch& batch, RowSpan image_rows) const;
  Rows gather(const std::int32_t* row_indices, int count);

  Placement placement_;
  DecoderShape shape_;
  AttentionShape attention_shape_;
  RopeTable rope_table_;
  Rope rope_;
  /// The largest; 0 without adapters.
  int adapter_rank_;

  std::vector<int> token_edges_;
  /// The term of a rank that lacks heads or an MLP; otherwise null.
  std::shared_ptr<const Vector> zeros_;
  std::shared_ptr<const Matrix> embeddings_;
  std::vector<Layer> layers_;
  /// They stand in for the MLP of some layers, or all, or none.
  std::shared_ptr<Experts> experts_;
  /// Null if the caller gave no adapters.
  std::shared_ptr<Loras> loras_;
  Norm final_norm_;
  std::shared_ptr<const Matrix> head_;

  Buffer memory_;
  Activations activations_;
};

}  // namespace tailrace
