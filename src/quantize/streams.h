#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <variant>
#include <vector>

#include "layers/attention.h"
#include "layers/mlp.h"
#include "quantize/chunks.h"
#include "quantize/statistics.h"

namespace tailrace {

/// A half of a layer: a norm, a first product, and a second that adds to the residual.
enum class Half : std::uint8_t { attention, mlp };

/// Throws OutOfMemoryError, with the figures, unless the device has both amounts free.
void check_room(Device& device, std::size_t layer_bytes, std::size_t token_bytes, std::int64_t tokens);

/// The calibration tokens' residuals in the original model and in the quantised one. Each passes half a layer at a
/// time.
class Streams {
 public:
  /// `spare_bytes` of the device's memory must remain, or it throws OutOfMemoryError.
  Streams(Workbench& bench, const Placement& placement, const Model& model, std::span<const CalibrationSample> samples,
          std::size_t spare_bytes);

  /// Of the first product, whose `weights` are [inputs, outputs].
  Statistics before_first(const StoredTensor& norm, const Panel& weights);
  /// Of the second product, where in `partly_rounded` only the first is rounded. The original stream passes meanwhile.
  Statistics before_second(Half half, const LayerSpec& original, const LayerSpec& partly_rounded);

  void pass_original(Half half, const LayerSpec& layer) { pass(half, layer, memory_.original); }
  void pass_quantized(Half half, const LayerSpec& layer) { pass(half, layer, memory_.quantized); }

 private:
  using Block = std::variant<Attention, Mlp>;

  struct Memory {
    Rows original;
    Rows quantized;
    // The rest hold one chunk.
    Rows qkv;
    /// What the second product reads.
    Rows inner;
    Rows reduced;
    Rows addend;
    Rows up_addend;
    Rows inputs;
    Rows errors;
    Rows token_weights;

    std::array<Rows*, 10> all() {
      return {&original, &quantized, &qkv, &inner, &reduced, &addend, &up_addend, &inputs, &errors, &token_weights};
    }
  };

  Memory unplaced_memory() const;
  int inner_width(Half half) const;
  std::vector<Block> load(Half half, const std::vector<LayerSpec>& layers);
  /// Adds the block's term to the chunk's `residual`, and returns what its second product read.
  Rows run(const Block& block, const SampleChunk& chunk, const Rows& residual);
  void pass(Half half, const LayerSpec& layer, const Rows& stream);

  Workbench& bench_;
  Placement placement_;
  const DecoderSpec& decoder_;
  ChunkPlan plan_;
  Memory memory_;
  Buffer buffer_;
  std::vector<SampleChunk> chunks_;
  std::unique_ptr<KvCache> cache_;
  DeviceArray<std::int32_t> rope_table_;
  Rope rope_;
};

}  // namespace tailrace
