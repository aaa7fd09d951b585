#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "quantize/chunks.h"
#include "quantize/layer_tensors.h"
#include "quantize/statistics.h"

namespace tailrace {

/// Throws OutOfMemoryError, with the figures, unless the device has both amounts free.
void check_room(Device& device, std::size_t layer_bytes, std::size_t token_bytes, std::int64_t tokens);

/// The calibration tokens' residuals in the original model and in the quantised one. Each passes a sublayer at a
/// time.
class Streams {
 public:
  /// `spare_bytes` of the device's memory must remain, or it throws OutOfMemoryError.
  Streams(Workbench& bench, const Placement& placement, const Model& model, std::span<const CalibrationSample> samples,
          std::size_t spare_bytes);

  /// Of a sublayer's first GEMM, whose `weights` are [inputs, outputs].
  Statistics before_first(const NormSpec& norm, const Panel& weights);
  /// Of its second, where in `partly_rounded` only the first is rounded. The original stream passes meanwhile.
  Statistics before_second(const SublayerSpec& original, const AdaptedSublayer& partly_rounded);

  void pass_original(const SublayerSpec& sublayer) { pass({sublayer, decoder_.lora}, memory_.original); }
  void pass_quantized(const AdaptedSublayer& sublayer) { pass({sublayer.spec, sublayer.lora}, memory_.quantized); }

 private:
  struct Source {
    const SublayerSpec& spec;
    const LoraSpec& lora;
  };

  struct Loaded {
    std::unique_ptr<Sublayer> sublayer;
    std::optional<CacheSpec> cache;
  };

  struct Memory {
    Rows original;
    Rows quantized;
    // The rest hold one chunk.
    Arena sublayer;
    Rows inputs;
    Rows errors;
    Rows token_weights;
  };

  Loaded create(const Source& source, WeightList& weights, Needs& needs) const;
  Memory carve(Arena& arena, std::size_t sublayer_bytes) const;
  std::vector<Loaded> load(std::initializer_list<Source> sources);
  /// Adds the sublayer's term to the chunk's `residual`, and returns what its second GEMM read.
  Rows run(const Loaded& loaded, const SampleChunk& chunk, const Rows& residual);
  void pass(const Source& source, const Rows& stream);

  Workbench& bench_;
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
