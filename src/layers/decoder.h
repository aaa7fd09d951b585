#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "device/communicator.h"
#include "device/device.h"
#include "layers/attention.h"
#include "layers/decoder_spec.h"
#include "layers/mlp.h"

namespace tailrace {

/// The most rows in a batch, and in one call of `logits` or `hidden_states`.
struct DecoderLimits {
  int rows = 0;
  int logit_rows = 0;
};

/// One rank's part of a decoder-only transformer.
///
/// Set-up: construct, plan memory, `WeightLoader::load`, `Device::reserve`, `allocate`. After that, `forward`, `logits`
/// and `hidden_states` call nothing but ops on buffers that never move, so they can be recorded and replayed.
class Decoder {
 public:
  /// Hands the weights to `loader` and allocates nothing. The device and the communicator must outlive the decoder.
  Decoder(const DecoderSpec& spec, Device& device, WeightLoader& loader, Communicator& communicator);

  const AttentionShape& attention_shape() const { return attention_shape_; }
  std::vector<MatrixUse> matrix_uses(const DecoderLimits& limits) const;
  /// What `allocate` takes.
  std::size_t activation_bytes(const DecoderLimits& limits) const;

  void allocate(const DecoderLimits& limits);

  /// Runs every layer on the batch, which extends `cache`. `image_rows` holds all the rows that name an adapter.
  void forward(const Batch& batch, KvCache& cache, RowSpan image_rows = {});

  // These two read `count` rows of the last `forward`, at most `logit_rows`; `row_indices` is device memory. Call them
  // again for further chunks. A result is f32 device memory, which only the next call of the same function overwrites.

  /// [count, vocabulary].
  Rows logits(const std::int32_t* row_indices, int count);
  /// [count, width], after the final norm.
  Rows hidden_states(const std::int32_t* row_indices, int count);

 private:
  struct Layer {
    Attention attention;
    Mlp mlp;
  };

  struct Activations {
    Rows residual;
    Rows qkv;
    Rows attended;
    Rows gated;
    Rows gathered;
    Rows hidden_states;
    Rows logits;
    Rows frequencies;
    Rows reduced;
    Rows addend;
    Rows up_addend;

    std::array<Rows*, 11> all() {
      return {&residual, &qkv,         &attended, &gated,  &gathered, &hidden_states,
              &logits,   &frequencies, &reduced,  &addend, &up_addend};
    }
  };

  Activations unplaced_activations(const DecoderLimits& limits) const;
  AdapterStep adapter_step(const Batch& batch, RowSpan image_rows) const;
  Rows gather(const std::int32_t* row_indices, int count);

  Placement placement_;
  DecoderShape shape_;
  AttentionShape attention_shape_;
  std::vector<float> frequencies_;
  Rope rope_;
  /// The largest; 0 without adapters.
  int adapter_rank_;

  std::shared_ptr<const Matrix> embeddings_;
  std::vector<Layer> layers_;
  Norm final_norm_;
  std::shared_ptr<const Matrix> head_;

  Buffer memory_;
  Activations activations_;
};

}  // namespace tailrace
