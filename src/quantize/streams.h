#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "quantize/chunks.h"
#include "quantize/layer_tensors.h"
#include "quantize/routing.h"
#include "quantize/statistics.h"

namespace tailrace {

/// The calibration tokens' residuals in the original model and in the quantised one. Each passes a sublayer at a
/// time.
class Streams {
 public:
  /// An expert as it was, and with only its first GEMM rounded.
  struct Copies {
    const SublayerSpec& spec;
    std::unique_ptr<Sublayer> original;
    std::unique_ptr<Sublayer> partly_rounded;
  };

  /// Throws OutOfMemoryError unless the device has room for them and for a layer.
  Streams(Workbench& bench, const Placement& placement, const Model& model, std::span<const CalibrationSample> samples);

  int rows() const { return plan_.total_rows; }
  Norm load_norm(const NormSpec& spec);

  /// Of a sublayer's first GEMM, whose `weights` are [inputs, outputs]. For an expert, only its `routed` rows count.
  Statistics before_first(const Norm& norm, const Panel& weights, const RoutedRows* routed = nullptr);
  /// Of its second, where in `partly_rounded` only the first is rounded. The original stream passes meanwhile.
  Statistics before_second(const SublayerSpec& original, const AdaptedSublayer& partly_rounded);

  /// As the quantised stream is routed, for each of `experts_of`. Empty if a score is not finite.
  std::optional<std::vector<RoutedRows>> route(const ExpertsSpec& spec, const Norm& norm);
  /// They can run until another member loads weights.
  std::vector<Copies> load_copies(std::span<const SublayerSpec> originals, const LayerTensors& tensors);
  /// Neither stream passes.
  Statistics before_second(const Copies& expert, const RoutedRows& routed);

  /// Adds to both streams any features that images bring after this layer.
  void add_deepstack(std::size_t layer);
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
    Rows terms;
    Rows token_weights;
  };

  /// At most a chunk's worth of a stream's rows: those that `rows` lists, or else those from `first` on.
  struct Piece {
    int first = 0;
    int count = 0;
    const std::int32_t* rows = nullptr;
    const float* shares = nullptr;
  };

  struct Pieces {
    std::vector<Piece> all;
    std::vector<Buffer> memory;
  };

  DType compute_type() const;
  Loaded create(const Source& source, WeightList& weights, Needs& needs) const;
  Memory carve(Arena& arena, std::size_t sublayer_bytes) const;
  std::vector<Loaded> load(const std::vector<Source>& sources);
  /// Adds the sublayer's term to the chunk's `residual`, and returns what its second GEMM read.
  Rows run(const Loaded& loaded, const SampleChunk& chunk, const Rows& residual);
  void pass(const Source& source, const Rows& stream);

  Pieces whole_chunks() const;
  Pieces pieces_of(const RoutedRows& routed);
  /// Copies the piece to the start of `buffer`.
  Rows gather(const Rows& stream, const Piece& piece, const Rows& buffer);

  Statistics empty_second(const SublayerSpec& sublayer);
  /// Sets the weights that `add_second` uses, from the residuals after the sublayer, and returns them as one row.
  Panel weigh_tokens(const Panel& residuals, const NormSpec& norm);
  /// `inner` is what the second GEMM read. It overwrites `reached`.
  void add_second(const Statistics& statistics, const Rows& inner, const Rows& wanted, const Rows& reached);

  Workbench& bench_;
  const DecoderSpec& decoder_;
  ChunkPlan plan_;
  Memory memory_;
  Buffer buffer_;
  std::vector<SampleChunk> chunks_;
  std::unique_ptr<KvCache> cache_;
  /// Of one layer, for each sample of a chunk.
  StatePool states_;
  Buffer states_memory_;
  DeviceArray<std::int32_t> rope_table_;
  Rope rope_;
};

}  // namespace tailrace
